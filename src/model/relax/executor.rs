//! A linked program as a model: its functions, less the parameters that are bound to weights.

use std::sync::Arc;

use super::binding::Binding;
use super::{Vm, destinations};
use crate::base::{Device, DeviceKind, Result, ensure};
use crate::function::Function;
use crate::function::holdings::{Holdings, Holds};
use crate::model::{inputs, resources};
use crate::module::{Executor, Port, Signature};
use crate::object::{Value, ValueRef};
use crate::tensor::Tensor;
use crate::weights::Weights;

pub(super) struct RelaxModel {
    pub(super) vm: Arc<Vm>,
    binding: Binding,
}

impl RelaxModel {
    pub(super) fn new(vm: Arc<Vm>) -> Self {
        Self { vm, binding: Binding::default() }
    }

    fn function(&self, index: usize) -> (String, Function, Signature) {
        let (declaration, whole) = (&self.vm.program.functions[index], self.vm.entry_point(index));
        let bound = self.binding.values.get(&index);
        let free =
            (0..declaration.arity).filter(|at| bound.is_none_or(|bound| bound[*at].is_none()));
        let name =
            |at: usize| declaration.parameter_names.get(at).cloned().unwrap_or(at.to_string());
        let homes = self.vm.annotations.homes(&declaration.name, &self.vm.devices);
        let elsewhere = |at| Some(homes.of(at, 0)).filter(|home| *home != self.device());
        let mut inputs = Vec::with_capacity(declaration.arity);
        let description = self.vm.program.description.as_ref();
        let described = description.and_then(|all| all.functions.get(&declaration.name));
        let port = |at| described.and_then(|signature| signature.inputs.get(at)).cloned();
        inputs.extend(free.map(|at| Port {
            device: elsewhere(at),
            ..port(at).unwrap_or_else(|| Port::new(name(at)))
        }));
        let mut function = match bound {
            Some(bound) => inputs::with_bound(whole, bound.clone(), &declaration.name, &inputs),
            None => whole,
        };
        if let Some(description) = description.filter(|_| described.is_some()) {
            function =
                checked(function, &declaration.name, &inputs, description.device, self.device());
        }
        let outputs = described.map(|signature| signature.outputs.clone()).unwrap_or_default();
        (declaration.name.clone(), function, Signature::new(inputs, outputs))
    }
}

/// `function`, with its device and its inputs checked in the library's own terms.
fn checked(
    function: Function,
    name: &str,
    ports: &[Port],
    wanted: DeviceKind,
    device: Device,
) -> Function {
    let (name, ports) = (name.to_owned(), ports.to_vec());
    Function::holding(function, move |function, args| {
        ensure!(
            device.kind() == wanted,
            VALUE,
            "{name}: the library is compiled for {wanted}, and the model is on {device}"
        );
        inputs::check(&name, &ports, args)?;
        function.call_packed(args)
    })
}

impl Executor for RelaxModel {
    fn device(&self) -> Device {
        self.vm.devices[0]
    }

    fn functions(&self) -> Vec<(String, Function, Signature)> {
        self.vm.program.offered().map(|(index, _)| self.function(index)).collect()
    }

    fn with_weights(&self, weights: &Weights) -> Result<Box<dyn Executor>> {
        Ok(Box::new(Self { vm: self.vm.clone(), binding: self.binding.with(&self.vm, weights)? }))
    }

    fn call_into(
        &self,
        function: &Function,
        args: &[ValueRef<'_>],
        outputs: &[Option<&Tensor>],
    ) -> Result<Value> {
        destinations::offer(&self.vm.program, args, outputs, || function.call_packed(args))
    }

    fn weight_bytes(&self) -> usize {
        // Functions share their weights.
        let bound =
            self.binding.values.values().map(|all| resources::bytes_in(all.iter().flatten()));
        resources::bytes_in(&self.vm.constants) + bound.max().unwrap_or(0)
    }

    fn declare(&self, held: &mut Holdings) {
        self.vm.declare(held);
    }

    fn unused_weights(&self) -> Vec<String> {
        self.binding.unused.clone()
    }
}
