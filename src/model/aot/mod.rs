//! The AOT executor. Its whole model is one compiled function, which runs here as a graph of one call.

mod metadata;

use std::sync::Arc;

use smallvec::SmallVec;

use self::metadata::Metadata;
pub(super) use self::metadata::TensorInfo;
use super::graph::{self, Graph, GraphModel};
use crate::base::{Context, DataType, Device, Reader, Result};
use crate::device::pool::Purpose;
use crate::function::{Function, Rest};
use crate::module::{Executor, Module, ModuleKind};
use crate::object::Value;
use crate::tensor::{Tensor, layout};
use crate::weights::Weights;

#[derive(Clone)]
struct Factory {
    weights: Weights,
    name: String,
}

pub(crate) fn read(_: &str, reader: &mut Reader<'_>) -> Result<Module> {
    Ok(Module::new(Factory { weights: graph::read_weights(reader)?, name: reader.name()? }))
}

/// The module that stands for the metadata has no payload, as that is in the library's code.
pub(crate) fn read_metadata_module(kind: &str, _: &mut Reader<'_>) -> Result<Module> {
    Ok(Module::inert(kind))
}

/// A model whose memory was planned statically takes its pools last. Each call has its own workspaces.
fn with_pools(main: Function, constants: Tensor, workspaces: Vec<TensorInfo>) -> Function {
    Function::packed(move |args| {
        let allocate = |pool: &TensorInfo| {
            let bytes = layout::byte_len(&pool.shape, pool.dtype)?;
            Tensor::allocate(&[bytes], DataType::U8, Device::CPU, Purpose::InStreamOrder)
        };
        let own = workspaces.iter().map(allocate).collect::<Result<SmallVec<[_; 2]>>>()?;
        let pools = [&constants].into_iter().chain(&own).map(Into::into);
        main.call_packed(&args.iter().copied().chain(pools).collect::<SmallVec<[_; 16]>>())
    })
}

impl Factory {
    fn instantiate(&self, this: &Module, devices: &[Device]) -> Result<GraphModel> {
        let Metadata { name, inputs, outputs, constants, workspaces } =
            Metadata::of(this).context(|| "the AOT metadata")?;
        let main = this.function(&format!("{name}___tvm_main__"))?;
        let main = match constants {
            Some(constants) => with_pools(main, constants, workspaces),
            None => main,
        };
        let library = Module::from_functions("aot", [("main", main)]);
        // The graph asks its library whether it may copy arguments.
        library.import(this)?;
        let graph = Graph::of_one_call("main", [&inputs, &outputs])?;
        GraphModel::link(Arc::new(graph), &library, devices)?.bind(&self.weights)
    }
}

impl ModuleKind for Factory {
    fn kind(&self) -> &str {
        "AotExecutorFactory"
    }

    fn function(&self, this: &Module, name: &str) -> Result<Option<Function>> {
        Ok(Some(match name {
            _ if name == self.name => {
                let (factory, this) = (self.clone(), this.clone());
                Function::new(move |devices: Rest<'_>| {
                    let devices = devices.each().collect::<Result<Vec<_>>>()?;
                    graph::session::create(factory.instantiate(&this, &devices)?)
                })
            }
            "list_module_names" => {
                let names = Value::new((&self.name,))?;
                Function::new(move || names.clone())
            }
            _ => return Ok(None),
        }))
    }

    fn function_names(&self) -> Vec<String> {
        vec![self.name.clone(), "list_module_names".into()]
    }

    fn executor(&self, this: &Module, device: Device) -> Result<Option<Box<dyn Executor>>> {
        Ok(Some(Box::new(self.instantiate(this, &[device])?)))
    }
}
