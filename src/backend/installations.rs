//! Where the vendors' libraries are, other than on the system's search path.

use std::path::{Path, PathBuf};

/// The files that this process has mapped, each with its addresses. Only Linux lists them.
fn mapped_files() -> Vec<(std::ops::Range<usize>, PathBuf)> {
    let listing = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let parse = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let address = |text| usize::from_str_radix(text, 16).ok();
        Some((address(start)?..address(end)?, line[line.find('/')?..].into()))
    };
    listing.lines().filter_map(parse).collect()
}

pub(super) fn is_named(path: &Path, start: &str) -> bool {
    path.file_name().and_then(|name| name.to_str()).is_some_and(|name| name.starts_with(start))
}

/// A library that the process has already loaded, by the start of its file's name.
pub(super) fn loaded(start: &str) -> Option<PathBuf> {
    mapped_files().into_iter().map(|(_, path)| path).find(|path| is_named(path, start))
}

/// What is in `folder` with a name that begins with `start`, in order.
pub(super) fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> = all.filter(|path| is_named(path, start)).collect();
    found.sort();
    found
}

/// The folder of Python packages that this code is installed in, if it is the Python package's.
pub(super) fn own_python_site() -> Option<PathBuf> {
    let here = (own_python_site as *const ()).addr();
    let (_, file) = mapped_files().into_iter().find(|(range, _)| range.contains(&here))?;
    let package = file.parent().filter(|package| package.join("__init__.py").is_file())?;
    package.parent().map(Path::to_owned)
}

/// The folders into which pip installs for this user, most specific first.
#[cfg(feature = "cuda")]
pub(super) fn python_sites() -> Vec<PathBuf> {
    use std::env;
    let list =
        |variable| Vec::from_iter(env::split_paths(&env::var_os(variable).unwrap_or_default()));
    let programs = env::current_exe().ok().and_then(|program| program.parent().map(Path::to_owned));
    let programs = programs.into_iter().chain(list("PATH"));
    let prefixes = [list("VIRTUAL_ENV"), list("CONDA_PREFIX")].into_iter().flatten();
    let prefixes =
        prefixes.chain(programs.filter_map(|folder| folder.parent().map(Path::to_owned)));
    let within = |prefix: PathBuf| {
        let libraries =
            entries(&prefix.join("lib"), "python3").into_iter().chain([prefix.join("Lib")]);
        libraries
            .flat_map(|library| ["site-packages", "dist-packages"].map(|name| library.join(name)))
    };
    let sites =
        own_python_site().into_iter().chain(list("PYTHONPATH")).chain(prefixes.flat_map(within));
    // A relative entry would make the working folder a source of code.
    sites.filter(|site| site.is_absolute() && site.is_dir()).collect()
}
