//! Whole models: Relax programs, and graphs for the classic graph executor.

mod callees;
mod context;
pub(crate) mod graph;
mod handle;
mod inputs;
pub(crate) mod relax;
mod scratch;

pub(crate) use context::Context;
pub use context::RunningModel;
pub use handle::Model;
