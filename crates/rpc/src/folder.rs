//! The `tvm.rpc.server.*` functions, through which a client uses the files in its session's folder.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use packrt::{Error, ErrorKind, Module, Result, registry};

use crate::wire::invalid;

#[derive(Clone, Copy)]
struct Folder(&'static Path);

/// Registers the functions for the rest of this process.
pub(crate) fn offer(folder: &Path) -> Result<()> {
    let folder = Folder(Box::leak(folder.into()));
    macro_rules! offer {
        ($name:literal, $function:expr) => {
            registry::replace(concat!("tvm.rpc.server.", $name), $function)
        };
    }
    offer!("workpath", move |name: &str| folder
        .path(name)
        .map(|path| path.to_string_lossy().into_owned()));
    offer!("upload", move |name: &str, content: &[u8]| {
        folder.with(name, "uploading", |path| {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            Ok(fs::write(path, content)?)
        })
    });
    offer!("download", move |name: &str| folder
        .with(name, "downloading", |path| Ok(fs::read(path)?)));
    offer!("download_linked_module", move |name: &str| {
        folder.with(name, "linking", |path| Ok(fs::read(folder.linked(path)?)?))
    });
    offer!("remove", move |name: &str| folder.with(name, "removing", |path| folder.remove(path)));
    offer!("listdir", move |name: &str| folder.with(name, "listing", list));
    offer!("load_module", move |name: &str| {
        folder.with(name, "load_module", |path| {
            // SAFETY: whoever runs the server trusts its clients with native code.
            let load = unsafe { registry::get_unchecked("ffi.ModuleLoadFromFile") }?;
            load.call::<Module>((folder.linked(path)?.as_os_str().as_encoded_bytes(),))
        })
    });
    offer!("ImportModule", registry::get("ffi.ModuleImportModule")?);
    offer!("ModuleGetFunction", registry::get("ffi.ModuleGetFunction")?);
    Ok(())
}

/// The names, each followed by a comma.
fn list(path: &Path) -> Result<String> {
    let names =
        fs::read_dir(path)?.map(|entry| Ok(format!("{},", entry?.file_name().to_string_lossy())));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    names.sort_unstable();
    Ok(names.concat())
}

impl Folder {
    fn path(self, name: &str) -> Result<PathBuf> {
        // A client may hand back what `workpath` gave it.
        let relative = Path::new(name).strip_prefix(self.0).unwrap_or(name.as_ref());
        match relative
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            true => Ok(self.0.join(relative)),
            false => {
                Err(invalid(format!("expected a name inside the session's folder, got {name:?}")))
            }
        }
    }

    fn with<T>(
        self,
        name: &str,
        operation: &str,
        act: impl FnOnce(&Path) -> Result<T>,
    ) -> Result<T> {
        self.path(name)
            .and_then(|path| act(&path))
            .map_err(|error| error.context(format_args!("{operation} {name:?}")))
    }

    /// Tuners remove files that were never made, and then the folder itself, which goes with the session.
    fn remove(self, path: &Path) -> Result<()> {
        let outcome = match path.is_dir() {
            true if path == self.0 => Ok(()),
            true => fs::remove_dir_all(path),
            false => fs::remove_file(path),
        };
        outcome.or_else(|error| {
            if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error.into()) }
        })
    }

    /// A library made from an object file or an archive of them. Any other file stands for itself.
    fn linked(self, path: &Path) -> Result<PathBuf> {
        let is =
            |ending: &str| path.extension().is_some_and(|found| found.eq_ignore_ascii_case(ending));
        if !is("o") && !is("tar") {
            return Ok(path.into());
        }
        fs::metadata(path)?;
        let (scratch, mut objects) = (tempfile::tempdir_in(self.0)?, vec![path.to_owned()]);
        if is("tar") {
            self.run(
                "tar".as_ref(),
                "an archive needs tar",
                ["-xf".as_ref(), path, "-C".as_ref(), scratch.path()],
            )?;
            objects =
                fs::read_dir(&scratch)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
            objects.sort_unstable();
        }
        let mut library = path.as_os_str().to_owned();
        library.push(".so");
        let compiler = env::var_os("CC").unwrap_or("cc".into());
        let options = ["-shared", "-fPIC", "-o"].map(OsStr::new).into_iter().chain([&*library]);
        let arguments = options
            .chain(objects.iter().map(|object| object.as_os_str()))
            .chain([OsStr::new("-lm")]);
        self.run(
            &compiler,
            "linking needs a C compiler on the server; upload a .so instead",
            arguments,
        )?;
        Ok(library.into())
    }

    /// Every path in `arguments` is absolute, so none can be taken for an option.
    fn run(
        self,
        program: &OsStr,
        need: &str,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<()> {
        let (name, mut command) = (program.to_string_lossy(), Command::new(program));
        let output = command.args(arguments).env("TMPDIR", self.0).stdin(Stdio::null()).output();
        let output = output.map_err(|cause| {
            Error::new(ErrorKind::UNSUPPORTED, format!("{need} (`{name}`: {cause})"))
        })?;
        match output.status.success() {
            true => Ok(()),
            false => Err(invalid(format!(
                "`{name}` failed: {}",
                String::from_utf8_lossy(&output.stderr).trim_end()
            ))),
        }
    }
}
