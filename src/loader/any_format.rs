//! Loading as TVM's clients ask for it: by a format's name, or else by the file's ending.

use std::env;
use std::path::{Path, PathBuf};

use crate::base::{Context, Result, ensure};
use crate::function::registry;
use crate::module::Module;
use crate::module::device::formats;

/// Loads a library, a device module that was saved by itself, or a registered loader's format.
///
/// # Safety
/// As for [`Module::load`].
pub(crate) unsafe fn load_any(path: &[u8], stated: &str) -> Result<Module> {
    let as_text = || {
        str::from_utf8(path).map_err(|_| {
            crate::base::error!(VALUE, "expected a path in UTF-8, got {}", path.escape_ascii())
        })
    };
    #[cfg(unix)]
    let file: &Path = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(path).as_ref();
    #[cfg(not(unix))]
    let file = Path::new(as_text()?);
    let given = match stated {
        "" => file.extension().and_then(|ending| ending.to_str()).unwrap_or_default(),
        stated => stated,
    };
    let format = given.to_ascii_lowercase();
    let registered = |format: &str| {
        let prefixes = ["runtime.module.loadfile_", "ffi.Module.load_from_file."];
        prefixes.iter().find_map(|prefix| registry::lookup(format!("{prefix}{format}").as_bytes()))
    };
    if let Some(loader) = registered(given).or_else(|| registered(&format)) {
        return loader.call((as_text()?, given));
    } else if formats::target_of(&format).is_ok() {
        return formats::read_file(file, &format).context(|| format!("loading {}", file.display()));
    }
    ensure!(
        stated.is_empty() || ["so", "dll", "dylib", "dso"].contains(&&*format),
        UNSUPPORTED,
        "loading {}: no loader knows the format `{stated}`",
        file.display()
    );
    // SAFETY: the caller vouches for the library.
    unsafe { Module::load(located(file)) }
}

/// TVM hands a bare name to the system's loader, so its clients expect that search path to be used.
fn located(file: &Path) -> PathBuf {
    let is_bare = file.parent() == Some(Path::new("")) && !file.exists();
    let folders = env::var_os("LD_LIBRARY_PATH").filter(|_| is_bare).unwrap_or_default();
    let mut places = env::split_paths(&folders).map(|folder| folder.join(file));
    places.find(|place| place.is_file()).unwrap_or_else(|| file.into())
}
