//! Write a tvm-ffi kernel library in safe Rust.
//!
//! ```
//! use packrt_export::{Result, TensorMut, TensorRef, export};
//!
//! /// Adds `x` to `total`.
//! #[export]
//! fn accumulate(x: TensorRef, mut total: TensorMut) -> Result<()> {
//!     total.expect_shape(x.shape())?;
//!     let pairs = total.as_mut_slice::<f32>()?.iter_mut().zip(x.as_slice::<f32>()?);
//!     pairs.for_each(|(total, x)| *total += x);
//!     Ok(())
//! }
//! ```
//!
//! Built as a `cdylib`, it loads in packrt and in `tvm_ffi.load_module`. That program is the *host*.
//! Tensors, strings, errors, streams and global functions are all the host's, reached through its C
//! functions. [`Parameter`] and [`Output`] list the types that a function may take and return.
//!
//! A function cannot keep what it is only lent:
//!
//! ```compile_fail
//! #[packrt_export::export]
//! fn keep(name: &'static str) {}
//! ```

mod host;

mod tensor;

mod parameter;

mod output;

mod new_tensor;

mod function;

mod entry;

pub use function::{Arguments, Function};
pub use host::current_stream;
pub use new_tensor::Tensor;
pub use output::Output;
#[doc(no_inline)]
pub use packrt::{
    Complex, DataType, Device, DeviceKind, Element, Error, ErrorKind, Result, bf16, f16,
};
pub use packrt_export_macros::export;
pub use parameter::Parameter;
pub use tensor::{Number, TensorMut, TensorRef};

/// What the expansion of [`export`] names.
#[doc(hidden)]
pub mod __private {
    pub use crate::entry::*;
    pub use crate::host::Any;
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/writing-kernels.md")]
struct Manual;
