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

use crate::base::DeviceKind;
use crate::device::Backend;

pub(crate) const BUILT_IN: &[Backend] = &[
    Backend::new(DeviceKind::CPU, cpu::discover),
    #[cfg(feature = "cuda")]
    Backend { kind: DeviceKind::CUDA, discover: cuda::discover, cuda_like: cuda::cuda_like },
    #[cfg(feature = "rocm")]
    Backend { kind: DeviceKind::ROCM, discover: rocm::discover, cuda_like: rocm::cuda_like },
    #[cfg(feature = "metal")]
    Backend::new(DeviceKind::METAL, metal::discover),
    #[cfg(feature = "opencl")]
    Backend::new(DeviceKind::OPENCL, opencl::discover),
    #[cfg(feature = "vulkan")]
    Backend::new(DeviceKind::VULKAN, vulkan::discover),
];
