//! A graph's JSON, checked once so that running it needs no checks.

use serde_json::Value as Json;

use crate::base::file::{self, JsonExt};
use crate::base::{Context, DataType, DeviceKind, FastMap, Result, ensure, error, fail};
use crate::tensor::layout;

/// One tensor that flows through the graph.
pub(super) struct GraphTensor {
    pub(super) shape: Vec<usize>,
    pub(super) dtype: DataType,
    pub(super) bytes: usize,
    pub(super) device: Option<DeviceKind>,
    /// Entries with one id take turns in one buffer.
    pub(super) storage_id: usize,
    /// The entry whose bytes this one views: itself, unless it comes from a `__nop`.
    pub(super) root: usize,
}

pub(super) struct Operator {
    /// `None` copies the first argument to the second.
    pub(super) function: Option<String>,
    /// Entries: the inputs, then the outputs.
    pub(super) arguments: Vec<usize>,
    pub(super) flatten: bool,
}

pub(crate) struct Graph {
    pub(super) entries: Vec<GraphTensor>,
    pub(super) operators: Vec<Operator>,
    /// Names and entries. Weights are inputs too.
    pub(super) inputs: Vec<(String, usize)>,
    pub(super) outputs: Vec<(String, usize)>,
}

/// Finds entries by `[node, output]`.
struct Rows(Vec<usize>);

impl Rows {
    fn entry(&self, reference: &Json, nodes: usize) -> Result<(usize, usize)> {
        let [node, output, ..] = reference.sizes("a reference to a node")?[..] else {
            fail!(VALUE, "expected [node, output], got {reference}");
        };
        ensure!(node < nodes, VALUE, "expected one of the first {nodes} nodes, got {node}");
        let count = self.0[node + 1] - self.0[node];
        ensure!(
            output < count,
            VALUE,
            "node {node} has {count} outputs, but output {output} is used"
        );
        Ok((node, self.0[node] + output))
    }
}

impl Graph {
    pub(crate) fn parse(json: &[u8]) -> Result<Self> {
        // Each output has a copy of its node's name, so a small file could otherwise fill memory.
        let mut name_budget = json.len() * 16;
        let json = file::parse_json(json)?;
        let (nodes, entries) = (json.list_at("nodes")?, entries(json.field("attrs")?)?);
        let rows = Rows(json.field("node_row_ptr")?.sizes("node_row_ptr")?);
        let (count, total) = (nodes.len(), entries.len());
        let consistent = rows.0.len() == count + 1
            && rows.0.is_sorted()
            && rows.0[0] == 0
            && rows.0[count] == total;
        ensure!(
            consistent,
            VALUE,
            "`node_row_ptr` does not divide {total} entries among {count} nodes"
        );

        let mut graph =
            Self { entries, operators: Vec::new(), inputs: Vec::new(), outputs: Vec::new() };
        let mut unlisted = foldhash::HashSet::default();
        for (index, node) in nodes.iter().enumerate() {
            match node.text_at("op")? {
                "null" => _ = unlisted.insert(index),
                "tvm_op" => {
                    graph.add_operator(node, index, &rows).context(|| format!("node {index}"))?
                }
                other => fail!(
                    UNSUPPORTED,
                    "node {index}: expected the op null or tvm_op, got {other:?}"
                ),
            }
        }
        for node in json.field("arg_nodes")?.sizes("arg_nodes")? {
            ensure!(
                unlisted.remove(&node) && rows.0[node + 1] == rows.0[node] + 1,
                VALUE,
                "`arg_nodes` names node {node}, which is not a new input"
            );
            graph.inputs.push((nodes[node].text_at("name")?.to_owned(), rows.0[node]));
        }
        ensure!(unlisted.is_empty(), VALUE, "`arg_nodes` leaves out {} inputs", unlisted.len());
        for (position, head) in json.list_at("heads")?.iter().enumerate() {
            let (node, entry) = rows.entry(head, count).context(|| "`heads`")?;
            let name = nodes[node].text_at("name")?;
            name_budget = name_budget.checked_sub(name.len()).ok_or_else(|| {
                error!(VALUE, "the names of the outputs add up to over 16 times the graph's size")
            })?;
            graph.outputs.push((format!("{name}:{position}"), entry));
        }
        Ok(graph)
    }

    /// Where each input is, by name.
    pub(super) fn positions(&self) -> FastMap<&str, usize> {
        self.inputs.iter().enumerate().rev().map(|(at, (name, _))| (name.as_str(), at)).collect()
    }

    fn add_operator(&mut self, node: &Json, index: usize, rows: &Rows) -> Result<()> {
        let attributes =
            node.field("attrs").or_else(|missing| node.field("attr").map_err(|_| missing))?;
        let inputs = node.list_at("inputs")?.iter().map(|input| Ok(rows.entry(input, index)?.1));
        let mut arguments = inputs.collect::<Result<Vec<_>>>()?;
        let (input_count, name) = (arguments.len(), attributes.text_at("func_name")?);
        arguments.extend(rows.0[index]..rows.0[index + 1]);
        if matches!(name, "__nop" | "__copy") {
            let sizes: Vec<_> = arguments.iter().map(|entry| self.entries[*entry].bytes).collect();
            // A `__nop` may have further inputs, which only gave the new shape.
            let matching =
                input_count > 0 && sizes.len() == input_count + 1 && sizes[0] == sizes[input_count];
            ensure!(
                matching,
                VALUE,
                "{name} needs an input and an output of one size, got the sizes {sizes:?}"
            );
            arguments.drain(1..input_count);
        }
        if name == "__nop" {
            self.entries[arguments[1]].root = self.entries[arguments[0]].root;
        } else {
            let flatten =
                attributes.get("flatten_data").is_some_and(|flag| flag != "0" && *flag != 0);
            self.operators.push(Operator {
                function: (name != "__copy").then(|| name.to_owned()),
                arguments,
                flatten,
            });
        }
        Ok(())
    }
}

fn entries(attributes: &Json) -> Result<Vec<GraphTensor>> {
    let column = |name: &str| match attributes.list_at(name)? {
        [_tag, items] => items.list(name),
        _ => Err(error!(VALUE, "expected a tag and a list for `{name}`")),
    };
    let optional = |name| attributes.get(name).map(|_| column(name)).transpose();
    let (dtypes, shapes, storage_ids) =
        (column("dltype")?, column("shape")?, column("storage_id")?);
    let devices = optional("device_index")?;
    let lengths =
        [dtypes.len(), shapes.len(), storage_ids.len(), devices.map_or(dtypes.len(), <[_]>::len)];
    ensure!(
        lengths.iter().all(|len| *len == lengths[0]),
        VALUE,
        "the lists in `attrs` have the different lengths {lengths:?}"
    );
    for scope in optional("storage_scope")?.unwrap_or_default() {
        crate::abi::classic::expect_global_scope(Some(scope.text("storage_scope")?))?;
    }
    let entry = |index: usize| {
        let (shape, dtype) =
            (shapes[index].sizes("shape")?, parse_dtype(dtypes[index].text("dltype")?)?);
        let code = devices.map(|devices| devices[index].size("device_index")).transpose()?;
        ensure!(code <= Some(i32::MAX as usize), VALUE, "expected a device type, got {code:?}");
        Ok::<_, crate::Error>(GraphTensor {
            bytes: layout::byte_len(&shape, dtype)?,
            device: code.filter(|code| *code != 0).map(|code| DeviceKind::from_code(code as i32)),
            storage_id: storage_ids[index].size("storage_id")?,
            root: index,
            shape,
            dtype,
        })
    };
    (0..dtypes.len()).map(|index| entry(index).context(|| format!("entry {index}"))).collect()
}

fn parse_dtype(name: &str) -> Result<DataType> {
    let dtype = if name == "uint1" { DataType::BOOL } else { name.parse()? };
    ensure!(
        dtype.item_size().is_some(),
        UNSUPPORTED,
        "expected a type of whole bytes, got {dtype}"
    );
    Ok(dtype)
}
