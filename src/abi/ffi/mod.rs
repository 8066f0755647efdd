//! The C functions of tvm-ffi.

mod environment;
mod errors;
mod functions;
mod objects;
mod reflection;
mod tensors;

pub use environment::*;
pub use errors::*;
pub use functions::*;
pub use objects::*;
pub use reflection::*;
pub use tensors::*;
