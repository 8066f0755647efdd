//! Tensors: their memory, who may touch it, views, copies and DLPack.

mod access;
mod async_copy;
mod borrowed;
mod changes;
mod copy;
mod create;
mod display;
mod dlpack;
mod guard;
pub(crate) mod layout;
mod managed;
#[cfg(feature = "ndarray")]
mod ndarray;
pub(crate) mod overlap;
mod owned;
#[cfg(any(feature = "cblas", feature = "cuda"))]
mod product;
mod read_only;
mod scalars;
mod storage;
mod strided;
mod view;

// `access` takes its atomic from here, so that the model checker can supply another.
use std::sync::atomic::AtomicU64;

pub(crate) use access::{Claim, OwnedClaim, Use};
pub use borrowed::TensorRef;
pub use guard::{ReadGuard, WriteGuard};
pub(crate) use managed::Managed;
pub use managed::ManagedTensor;
pub use owned::Tensor;
#[cfg(any(feature = "cblas", feature = "cuda"))]
pub(crate) use product::Product;
pub(crate) use scalars::Scalar;
pub(crate) use storage::{Keeper, Storage};
