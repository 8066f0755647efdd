//! NVIDIA GPUs, through the driver interface of CUDA 11 to 13.

mod compiler;
mod device;
mod error;
mod launch;
mod sys;

pub(crate) use device::discover;

use super::cuda_family::functions;
