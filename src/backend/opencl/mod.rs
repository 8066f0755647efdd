//! OpenCL 1.2 and later, through whichever loader is installed.

mod device;
mod driver;
mod error;
pub mod interop;
mod memory;
mod program;
mod stream;

pub(crate) use device::discover;
