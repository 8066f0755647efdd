//! Modules that go with offloaded subgraphs: their constants, and code that is already linked.

use std::sync::Mutex;

use super::{Module, ModuleKind, Role, imports};
use crate::base::{FastMap, Reader, Result, ensure, error, locked};
use crate::function::Function;
use crate::object::Value;
use crate::tensor::Tensor;
use crate::weights::record;

/// Hands a subgraph its constants when its function is first looked up.
struct ConstLoader {
    pending: Mutex<FastMap<String, Value>>,
}

pub(crate) fn read(_: &str, reader: &mut Reader<'_>) -> Result<Module> {
    let (names, tensors) = (reader.names()?, reader.list(record::SMALLEST, record::read)?);
    let (symbols, uses) = (reader.names()?, reader.list(8, Reader::names)?);
    let lengths = [names.len(), tensors.len(), symbols.len(), uses.len()];
    ensure!(
        lengths[0] == lengths[1] && lengths[2] == lengths[3],
        VALUE,
        "expected two pairs of equal lists, got the lengths {lengths:?}"
    );
    let constants: FastMap<String, Tensor> = names.into_iter().zip(tensors).collect();
    let constant = |name: &String| {
        let tensor =
            constants.get(name).ok_or_else(|| error!(VALUE, "the constant `{name}` is missing"))?;
        Ok(tensor.clone().into())
    };
    let pending = symbols
        .into_iter()
        .zip(uses)
        .map(|(symbol, names)| Ok((symbol, Value::array(names.iter().map(constant))?)));
    let pending = Mutex::new(pending.collect::<Result<_>>()?);
    Ok(Module::with_role(ConstLoader { pending }, Role::StandsForImports))
}

impl ModuleKind for ConstLoader {
    fn kind(&self) -> &str {
        "const_loader"
    }

    fn function(&self, this: &Module, name: &str) -> Result<Option<Function>> {
        let initialiser = || {
            let others = imports::walk(this.imports());
            let mut others = others.filter(|module| module.downcast::<Self>().is_none());
            others.find_map(|module| module.own_function(&format!("__init_{name}")).transpose())
        };
        let mut pending = locked(&self.pending);
        if let Some(constants) = pending.get(name)
            && let Some(initialise) = initialiser().transpose()?
        {
            let status: Option<i64> = initialise.call((constants,))?;
            ensure!(status.unwrap_or(0) == 0, RUNTIME, "`__init_{name}` returned {status:?}");
            pending.remove(name);
        }
        Ok(None)
    }

    fn function_names(&self) -> Vec<String> {
        Vec::new()
    }
}

/// Object code that the exporter has already linked into the library.
pub(crate) fn read_static_library(kind: &str, reader: &mut Reader<'_>) -> Result<Module> {
    reader.framed(|_| Ok(()))?;
    reader.names()?;
    Ok(Module::inert(kind))
}
