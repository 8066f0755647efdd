//! Modules of device kernels, shared by every GPU back end and both TVM generations.

pub(crate) mod formats;
mod kernels;
mod launch;

pub(crate) use kernels::DeviceModule;
pub(crate) use launch::select_device;
