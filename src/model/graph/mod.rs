//! The graph executor of classic TVM.

mod factory;
mod model;
mod parse;
mod plan;
mod schema;
pub(crate) mod session;

pub(crate) use factory::read;
#[cfg(feature = "aot")]
pub(super) use factory::read_weights;
pub(crate) use model::GraphModel;
pub(crate) use parse::Graph;
