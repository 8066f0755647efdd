//! The graph executor of classic TVM.

pub(crate) mod executor;
mod factory;
mod linked;
mod parse;

pub(crate) use factory::{Factory, read};
pub(crate) use linked::GraphModel;
pub(crate) use parse::Graph;
