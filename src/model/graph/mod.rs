//! The graph executor of classic TVM.

pub(crate) mod executor;
mod factory;
mod model;
mod parse;
mod plan;

pub(crate) use factory::{Factory, read};
pub(crate) use model::GraphModel;
pub(crate) use parse::Graph;
