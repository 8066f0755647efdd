//! Named tensors, and the files that hold them.

mod checksum;
mod index;
pub mod npy;
#[cfg(feature = "npz")]
mod npz;
pub(crate) mod params;
mod place;
pub(crate) mod record;
mod safetensors;
mod set;
mod source;
mod tensor_cache;

pub use set::Weights;
