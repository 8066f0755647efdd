//! The module that embeds a graph and its weights in a library.

use std::sync::Arc;

use super::{Graph, GraphModel, session};
use crate::base::{DataType, Device, Reader, Result, ensure, error};
use crate::function::{Function, Rest};
use crate::module::{Executor, Module, ModuleKind};
use crate::object::Value;
use crate::weights::{Weights, record};

#[derive(Clone)]
struct Factory {
    json: Value,
    graph: Arc<Graph>,
    weights: Weights,
    name: String,
}

pub(crate) fn read(_: &str, reader: &mut Reader<'_>) -> Result<Module> {
    let (json, weights) = (reader.bytes()?, read_weights(reader)?);
    let graph = Arc::new(Graph { is_embedded: true, ..Graph::parse(&json)? });
    Ok(Module::new(Factory {
        json: Value::from_text_bytes(&json),
        graph,
        weights,
        name: reader.name()?,
    }))
}

pub(in crate::model) fn read_weights(reader: &mut Reader<'_>) -> Result<Weights> {
    let (count, names) = (reader.u64()?, reader.names()?);
    ensure!(
        count == names.len() as u64,
        VALUE,
        "expected {count} names of weights, found {}",
        names.len()
    );
    let weight = |name| {
        let tensor = record::read_with(reader, DataType::out_of_classic)?;
        tensor.make_read_only()?;
        tensor.give_up_slices()?;
        Ok((name, tensor))
    };
    Weights::unique(names.into_iter().map(weight).collect::<Result<_>>()?)
}

impl Factory {
    /// `this` is the factory's own module, whose first import has the kernels.
    fn instantiate(&self, this: &Module, devices: &[Device]) -> Result<GraphModel> {
        let library = this
            .imports()
            .into_iter()
            .next()
            .ok_or_else(|| error!(VALUE, "the graph's factory imports no library"))?;
        GraphModel::link(self.graph.clone(), &library, devices)?.bind(&self.weights)
    }
}

impl ModuleKind for Factory {
    fn kind(&self) -> &str {
        "GraphExecutorFactory"
    }

    fn function(&self, this: &Module, name: &str) -> Result<Option<Function>> {
        let own = || (self.clone(), this.clone());
        Ok(Some(match name {
            _ if name == self.name => {
                let (factory, this) = own();
                Function::new(move |devices: Rest<'_>| {
                    let devices = devices.each().collect::<Result<Vec<_>>>()?;
                    session::create(factory.instantiate(&this, &devices)?)
                })
            }
            "get_graph_json" => {
                let json = self.json.clone();
                Function::new(move || json.clone())
            }
            "get_graph_params" => {
                let weights = self.weights.clone();
                Function::new(move || {
                    Value::map(weights.iter().map(|(name, tensor)| {
                        Ok((Value::new(name)?, tensor.copy_to(Device::CPU)?.into()))
                    }))
                })
            }
            "remove_params" => {
                let (factory, this) = own();
                Function::new(move || {
                    let bare = Module::new(Self { weights: Weights::default(), ..factory.clone() });
                    this.imports().iter().try_for_each(|import| bare.import(import)).map(|()| bare)
                })
            }
            _ => return Ok(None),
        }))
    }

    fn function_names(&self) -> Vec<String> {
        [&self.name, "get_graph_json", "get_graph_params", "remove_params"]
            .map(str::to_owned)
            .into()
    }

    fn executor(&self, this: &Module, device: Device) -> Result<Option<Box<dyn Executor>>> {
        Ok(Some(Box::new(self.instantiate(this, &[device])?)))
    }

    fn callees(&self) -> Vec<String> {
        self.graph.operators.iter().filter_map(|operator| operator.function.clone()).collect()
    }
}
