//! A tensor runtime in pure Rust that runs what Apache TVM compiles.
//!
//! ```
//! use packrt::{Device, Model, Module, Tensor};
//!
//! # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
//! // SAFETY: a compiled library is native code, and we trust this one.
//! let module = unsafe { Module::load("examples/assets/digits.so")? };
//! let model = Model::new(&module, Device::CPU)?;
//! let images = Tensor::zeros::<f32>([2, 64], Device::CPU)?;
//! let (scores, digits): (Tensor, Tensor) = model.call("main", (&images,))?;
//! assert_eq!((scores.shape(), digits.shape()), (&[2, 10][..], &[2][..]));
//! # }
//! # Ok::<(), packrt::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | load a compiled library and call its kernels | [`Module`], [`Function`] |
//! | run a Relax or graph model | [`Model`], [`ModelFunction`], [`Weights`] |
//! | stop a call, or give it a deadline | [`Cancellation`] |
//! | hold, view, copy and exchange data | [`Tensor`] |
//! | offer your own functions to kernels, C and Python | [`register`], [`registry`] |
//! | use a library's classes | [`Class`], [`Instance`] |
//! | add stateful built-ins, module kinds or executors | [`Native`], [`ModuleKind`], [`Executor`] |
//! | choose a device, order work and watch memory | [`Device`], [`Stream`], [`device`] |
//! | share the kernels' threads | [`parallel`] |
//!
//! Loading a library is the unsafe act: its caller vouches for the native code in it. Apart from
//! that and from taking raw handles, the API is safe, and reports bad input as an [`Error`].
//!
//! The element types [`f16`](struct@f16), [`bf16`] and [`Complex`] are those of `half` 2 and
//! `num-complex` 0.4, and the DLPack structures those of [`dlpack_rs`] 0.3. The feature `ndarray`
//! uses `ndarray` 0.17. Hidden items, and the private supertraits of sealed traits, are not part of
//! the API.

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("packrt needs a 64-bit little-endian target");

// Each layer uses only those listed before it, except for the four constants in `wiring`.
mod base;

mod object;

pub mod device;

mod tensor;

mod weights;

pub mod parallel;

mod function;

mod class;

mod backend;

mod module;

mod abi;

mod loader;

mod model;

mod builtins;

pub mod census;

mod wiring;

#[cfg(fuzzing)]
pub mod fuzzing;

#[doc(hidden)]
pub use abi::symbols::prelude as __abi;
#[cfg(feature = "opencl")]
pub use backend::opencl::interop as opencl;
#[cfg(feature = "vulkan")]
pub use backend::vulkan::interop as vulkan;
pub use base::{Cancellation, DataType, Device, DeviceKind, Element, Error, ErrorKind, Result};
pub use class::{Class, Instance};
pub use device::memory::MemoryStats;
pub use device::stream::{Event, Stream};
#[doc(no_inline)]
pub use dlpack_rs;
pub use function::registry::{self, register};
pub use function::{Arguments, Function, IntoFunction};
#[doc(no_inline)]
pub use half::{bf16, f16};
pub use loader::LoadOptions;
pub use model::{
    AsKey, Key, Model, ModelFunction, ModelStats, Outputs, PendingOutputs, Recordings, RunningModel,
};
pub use module::{Axis, Executor, Module, ModuleKind, Port, Signature};
#[doc(no_inline)]
pub use num_complex::Complex;
pub use object::{
    Argument, FromValue, IntoValue, Member, MemberKind, Native, NativeType, Parameter, Shape,
    Value, ValueKind, ValueRef,
};
pub use tensor::{ManagedTensor, ReadGuard, Tensor, TensorRef, WriteGuard};
pub use weights::{Weights, npy};

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(Error, Value, Tensor, Function, Module, Model, Weights, Stream, Event)>();
};

// These pages' programs load fixtures that were compiled for this platform.
#[cfg(all(doctest, target_os = "linux", target_arch = "x86_64"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/compiling-models.md")]
#[doc = include_str!("../docs/services.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../docs/libraries.md")]
struct Libraries;
