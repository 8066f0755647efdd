//! Whole models: Relax programs, and graphs for the classic graph executor.

mod boundary;
pub(crate) mod graph;
mod handle;
pub(crate) mod relax;
mod scratch;

pub use handle::{Model, Port, Signature};
