//! Named tensors, and the files that hold them.

pub(crate) mod params;
pub(crate) mod record;
mod safetensors;
mod set;
pub(crate) mod tensor_cache;

pub use set::Weights;
