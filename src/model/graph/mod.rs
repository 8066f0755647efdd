//! The graph executor of classic TVM.

mod factory;
mod model;
mod parse;
mod plan;
mod schema;
pub(crate) mod session;

pub(crate) use factory::read;
pub(crate) use model::GraphModel;
pub(crate) use parse::Graph;
