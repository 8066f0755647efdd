//! AMD GPUs, through HIP 5 to 7.

mod compiler;
mod device;
mod error;
mod launch;
mod sys;

use std::path::PathBuf;

pub(crate) use device::BACKEND;

use super::cuda_family::functions;

/// Each of `names` on the system's search path, then in the ROCm installation.
fn candidates(names: &[String]) -> Vec<PathBuf> {
    let named = ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(std::env::var_os);
    let root = named.map(PathBuf::from).chain(["/opt/rocm".into()]).find(|root| root.is_dir());
    let installed = root.map(|root| root.join(if cfg!(windows) { "bin" } else { "lib" }));
    let folders = [PathBuf::new()].into_iter().chain(installed);
    folders.flat_map(|folder| names.iter().map(move |name| folder.join(name))).collect()
}
