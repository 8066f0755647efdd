//! Vulkan 1.1 and later, through whichever loader is installed.
//!
//! A device has one queue. Each stream gathers its commands into batches, each with a fence.

mod batch;
mod device;
mod driver;
mod error;
mod event;
mod features;
pub mod interop;
mod memory;
mod program;
mod spirv;
mod stream;

pub(crate) use device::discover;

#[cfg(fuzzing)]
pub(crate) fn check_only(code: &[u8]) -> crate::Result<()> {
    let info = crate::device::DeviceInfo::new("small");
    spirv::Shader::parse(code)?.check("main", &info, &features::Features::default())
}
