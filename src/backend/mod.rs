//! The built-in implementations of [`DeviceApi`](crate::device::DeviceApi).

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(any(feature = "cuda", feature = "rocm"))]
mod cuda_family;
#[cfg(any(feature = "cuda", feature = "opencl", feature = "rocm", feature = "vulkan"))]
mod driver_file;
#[cfg(any(feature = "cuda", feature = "rocm"))]
mod installations;
#[cfg(feature = "metal")]
pub(crate) mod metal;
#[cfg(feature = "opencl")]
pub(crate) mod opencl;
#[cfg(feature = "rocm")]
pub(crate) mod rocm;
#[cfg(feature = "vulkan")]
pub(crate) mod vulkan;

use std::any::Any;

use crate::base::{DeviceKind, Result, error};
use crate::device::Backend;

pub(crate) const BUILT_IN: &[Backend] = &[
    Backend::new(DeviceKind::CPU, cpu::discover),
    #[cfg(feature = "cuda")]
    cuda::BACKEND,
    #[cfg(feature = "rocm")]
    rocm::BACKEND,
    #[cfg(feature = "metal")]
    Backend::new(DeviceKind::METAL, metal::discover),
    #[cfg(feature = "opencl")]
    Backend::new(DeviceKind::OPENCL, opencl::discover),
    #[cfg(feature = "vulkan")]
    Backend::new(DeviceKind::VULKAN, vulkan::discover),
];

/// A back end's own type for an event, a kernel or a stream that it is handed.
#[inline]
fn own<T: Any>(object: &dyn Any) -> Result<&T> {
    object
        .downcast_ref()
        .ok_or_else(|| error!(VALUE, "expected an object of this device, got one of another kind"))
}
