//! The built-in implementations of [`DeviceApi`](crate::device::DeviceApi).

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(any(feature = "cuda", feature = "rocm"))]
mod cuda_family;
#[cfg(any(feature = "cuda", feature = "opencl", feature = "rocm", feature = "vulkan"))]
mod driver_file;
#[cfg(feature = "metal")]
pub(crate) mod metal;
#[cfg(feature = "opencl")]
pub(crate) mod opencl;
#[cfg(feature = "rocm")]
pub(crate) mod rocm;
#[cfg(feature = "vulkan")]
pub(crate) mod vulkan;
