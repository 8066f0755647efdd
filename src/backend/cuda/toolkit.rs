//! Finds NVRTC, cuBLAS and CUDA's headers, in a toolkit or in NVIDIA's packages for pip.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use crate::backend::installations;

/// Each major release, with its file on Linux and on Windows.
type Releases = [(c_int, &'static str, &'static str); 3];

const COMPILERS: Releases = [
    (13, "libnvrtc.so.13", "nvrtc64_130_0.dll"),
    (12, "libnvrtc.so.12", "nvrtc64_120_0.dll"),
    (11, "libnvrtc.so.11.2", "nvrtc64_112_0.dll"),
];
const BLAS: Releases = [
    (13, "libcublas.so.13", "cublas64_13.dll"),
    (12, "libcublas.so.12", "cublas64_12.dll"),
    (11, "libcublas.so.11", "cublas64_11.dll"),
];
const USUAL_TOOLKIT: &str = "/usr/local/cuda";

fn named_toolkit() -> Option<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os);
    named.map(PathBuf::from).find(|folder| folder.is_dir())
}

pub(super) fn compilers(driver_major: c_int) -> Vec<PathBuf> {
    files(&COMPILERS, "nvidia/cuda_nvrtc", driver_major)
}

pub(super) fn blas(driver_major: c_int) -> Vec<PathBuf> {
    files(&BLAS, "nvidia/cublas", driver_major)
}

/// The files to try, newest release first. A driver cannot load what a later major release compiles.
fn files(releases: &Releases, package: &str, driver_major: c_int) -> Vec<PathBuf> {
    let packages = |site: PathBuf| ["nvidia/cu13", package].map(|name| site.join(name));
    let toolkit = named_toolkit().unwrap_or(USUAL_TOOLKIT.into());
    let roots =
        [toolkit].into_iter().chain(installations::python_sites().into_iter().flat_map(packages));
    let inside: &[_] =
        if cfg!(windows) { &["bin/x64", "bin/x86_64", "bin"] } else { &["lib64", "lib"] };
    let installed = roots.flat_map(|root| inside.iter().map(move |name| root.join(name)));
    let folders: Vec<_> =
        [PathBuf::new()].into_iter().chain(installed.filter(|it| it.is_dir())).collect();
    let releases = releases.iter().filter(|(major, ..)| *major <= driver_major);
    let names = releases.map(|(_, linux, windows)| if cfg!(windows) { windows } else { linux });
    names.flat_map(|name| folders.iter().map(move |folder| folder.join(name))).collect()
}

/// NVRTC opens its built-ins by name alone, which fails in a folder that the system does not search.
pub(super) fn load_built_ins(compiler: &Path) {
    let start = if cfg!(windows) { "nvrtc-builtins64" } else { "libnvrtc-builtins.so." };
    for file in
        compiler.parent().into_iter().flat_map(|folder| installations::entries(folder, start))
    {
        // SAFETY: it is part of the compiler, which is trusted. If it does not load, NVRTC says so.
        std::mem::forget(unsafe { libloading::Library::new(file) });
    }
}

/// The folders of headers for the compiler in that file. Those that came with it go before a
/// toolkit that merely happens to be there, whose release may be another.
pub(super) fn header_folders(compiler: &Path) -> Vec<PathBuf> {
    let is_top =
        |folder: &&Path| ["lib", "bin"].iter().any(|name| installations::is_named(folder, name));
    let own = compiler.ancestors().skip(1).take(2).find(is_top).and_then(Path::parent);
    // Before CUDA 13, each part is a package of its own.
    let parts =
        own.filter(|root| root.ends_with("nvidia/cuda_nvrtc")).into_iter().flat_map(|root| {
            ["cuda_runtime", "cuda_cccl", "cuda_nvcc"].map(|part| root.with_file_name(part))
        });
    let own = own.map(Path::to_owned).filter(|root| root.join("include/cuda_fp16.h").is_file());
    let roots = named_toolkit().into_iter().chain(own).chain(parts).chain([USUAL_TOOLKIT.into()]);
    let folders = roots.flat_map(|root| ["include", "include/cccl"].map(|name| root.join(name)));
    folders.filter(|folder| folder.is_dir()).collect()
}
