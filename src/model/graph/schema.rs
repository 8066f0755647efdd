//! A graph's JSON as it is written.

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::base::json::Name;

#[derive(Deserialize)]
pub(super) struct File {
    pub(super) nodes: Vec<Node>,
    pub(super) arg_nodes: Vec<usize>,
    pub(super) heads: Vec<Reference>,
    pub(super) node_row_ptr: Vec<usize>,
    pub(super) attrs: Columns,
}

/// A node, one of its outputs, and perhaps a version.
pub(super) type Reference = Vec<usize>;

#[derive(Deserialize)]
pub(super) struct Node {
    pub(super) op: Name,
    #[serde(default)]
    pub(super) name: Name,
    pub(super) inputs: Option<Vec<Reference>>,
    #[serde(alias = "attr")]
    pub(super) attrs: Option<Attributes>,
}

#[derive(Deserialize)]
pub(super) struct Attributes {
    pub(super) func_name: Option<Name>,
    /// A number, or a number in a string.
    pub(super) flatten_data: Option<serde_json::Value>,
}

/// The name of the list's type, and an item for each tensor.
#[derive(Deserialize)]
pub(super) struct Column<T>(IgnoredAny, pub(super) Vec<T>);

#[derive(Deserialize)]
pub(super) struct Columns {
    pub(super) dltype: Column<Name>,
    pub(super) shape: Column<Vec<usize>>,
    pub(super) storage_id: Column<usize>,
    pub(super) device_index: Option<Column<usize>>,
    pub(super) storage_scope: Option<Column<Name>>,
}
