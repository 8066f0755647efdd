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

use crate::base::DeviceKind;
use crate::device::Backend;

pub(crate) const BUILT_IN: &[Backend] = &[
    Backend { kind: DeviceKind::CPU, discover: cpu::discover },
    #[cfg(feature = "cuda")]
    Backend { kind: DeviceKind::CUDA, discover: cuda::discover },
    #[cfg(feature = "rocm")]
    Backend { kind: DeviceKind::ROCM, discover: rocm::discover },
    #[cfg(feature = "metal")]
    Backend { kind: DeviceKind::METAL, discover: metal::discover },
    #[cfg(feature = "opencl")]
    Backend { kind: DeviceKind::OPENCL, discover: opencl::discover },
    #[cfg(feature = "vulkan")]
    Backend { kind: DeviceKind::VULKAN, discover: vulkan::discover },
];
