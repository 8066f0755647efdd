//! NVIDIA GPUs, through the driver interface of CUDA 11 to 13.

mod blas;
mod compiler;
mod device;
mod error;
mod graph;
mod launch;
mod sys;
mod tensor_map;
mod toolkit;

pub(crate) use blas::multiply;
pub(crate) use device::BACKEND;
pub(crate) use graph::Graph;
pub(crate) use tensor_map::Tiling;

use super::cuda_family::functions;
