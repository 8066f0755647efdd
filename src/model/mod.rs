//! Whole models, with an executor for each of TVM's formats.

#[cfg(feature = "aot")]
pub(crate) mod aot;
mod callees;
mod context;
mod function;
pub(crate) mod graph;
mod handle;
mod inputs;
mod outputs;
mod pending;
mod placement;
mod recordings;
pub(crate) mod relax;
#[cfg(feature = "relay-vm")]
pub(crate) mod relay;
mod resources;
mod scratch;
mod stack;
mod turns;

pub use context::RunningModel;
pub use function::ModelFunction;
pub use handle::Model;
pub use outputs::{AsKey, Key, Outputs};
pub use pending::PendingOutputs;
pub use recordings::Recordings;
pub use resources::ModelStats;
