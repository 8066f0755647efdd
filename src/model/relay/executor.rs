//! A Relay program as a model: linking, weights, and what goes into and comes out of a call.

use std::sync::Arc;

use super::format::{Content, Program};
use super::interpreter::Machine;
use crate::base::{Context, Device, FastMap, FastSet, Result, ensure, error, limits};
use crate::function::Function;
use crate::function::adapt::{self, Copies, Recipient};
use crate::function::holdings::{Holdings, Holds};
use crate::model::{callees, inputs, placement};
use crate::module::{Executor, Module, Port, Signature};
use crate::object::{Value, ValueRef};
use crate::tensor::{Tensor, TensorRef};
use crate::weights::Weights;

/// The function whose parameters may be bound to weights.
const MAIN: &str = "main";

#[derive(Clone)]
pub(super) struct RelayModel {
    machine: Arc<Machine>,
    copies: Copies,
    requested: Device,
    /// By the position of `main`'s parameters.
    bound: FastMap<usize, Value>,
    unused: Vec<String>,
}

impl RelayModel {
    pub(super) fn link(
        program: &Arc<Program>,
        module: &Module,
        offered: &[Device],
    ) -> Result<Self> {
        let requested =
            *offered.first().ok_or_else(|| error!(VALUE, "expected at least one device"))?;
        let devices = program
            .devices
            .iter()
            .map(|kind| placement::find(*kind, offered))
            .collect::<Result<Vec<_>>>()?;
        let kernels = callees::resolve_all(program.kernels.iter().map(String::as_str), |name| {
            module.import_table().find(name)
        })?;
        let constants = program.constants.iter().map(|constant| match &constant.content {
            Content::Stored(tensor) => {
                tensor.as_weight_on(devices[constant.device_index]).map(Value::from)
            }
            Content::LateBound(_) => Ok(Value::NONE),
        });
        let machine = Machine {
            program: program.clone(),
            kernels,
            constants: constants.collect::<Result<_>>()?,
            devices,
        };
        Ok(Self {
            machine: Arc::new(machine),
            copies: module.copies(),
            requested,
            bound: FastMap::default(),
            unused: Vec::new(),
        })
    }

    /// Gives late-bound constants, and parameters of `main`, the weights of their names.
    pub(super) fn bind(&self, weights: &Weights) -> Result<Self> {
        let (mut machine, mut bound, mut used) =
            (Machine::clone(&self.machine), self.bound.clone(), FastSet::default());
        let Machine { program, constants, devices, .. } = &mut machine;
        let mut take = |name: &str, device_index: usize| {
            let weight = weights.get(name).inspect(|_| _ = used.insert(name.to_owned()));
            weight.map(|weight| weight.bound_on(devices[device_index]).map(Value::from)).transpose()
        };
        for (constant, place) in program.constants.iter().zip(constants) {
            if let Content::LateBound(name) = &constant.content
                && let Some(weight) = take(name, constant.device_index)?
            {
                *place = weight;
            }
        }
        let main = program.functions.iter().find(|function| function.name == MAIN);
        for (position, (name, device_index)) in
            main.iter().flat_map(|main| &main.parameters).enumerate()
        {
            bound.extend(take(name, *device_index)?.map(|weight| (position, weight)));
        }
        let unused = weights
            .iter()
            .map(|(name, _)| name.to_owned())
            .filter(|name| !used.contains(name))
            .collect();
        Ok(Self { machine: Arc::new(machine), bound, unused, ..self.clone() })
    }

    /// An input, on the device of the parameter that it is for.
    pub(super) fn input(
        &self,
        function: usize,
        position: usize,
        value: &ValueRef<'_>,
    ) -> Result<Value> {
        let (_, device_index) = self.machine.program.functions[function].parameters[position];
        place(inputs::keep(value)?.view(), self.machine.devices[device_index], 0)
    }

    /// Why no function can run yet, if that is so.
    fn lacking(&self) -> Option<String> {
        let all = self.machine.program.constants.iter().zip(&self.machine.constants);
        let mut absent = all.filter_map(|(constant, value)| match &constant.content {
            Content::LateBound(name) if value.view().is_none() => Some(name),
            _ => None,
        });
        let (first, more) = (absent.next()?, absent.count());
        Some(format!(
            "its late-bound constants are missing (`{first}` and {more} more); give their file as its weights"
        ))
    }

    /// A function with all its parameters, as callers outside the program see it.
    fn entry_point(&self, index: usize, lacking: Option<String>) -> Function {
        let copies = self.copies;
        Function::holding(self.machine.clone(), move |machine, args| {
            let function = &machine.program.functions[index];
            let (parameters, given) = (&function.parameters, args.len());
            let names = || parameters.iter().map(|(name, _)| name).collect::<Vec<_>>();
            let call = || {
                ensure!(lacking.is_none(), VALUE, "{}", lacking.as_deref().unwrap_or_default());
                ensure!(
                    given == parameters.len(),
                    TYPE,
                    "expected the inputs {:?}, got {given} arguments",
                    names()
                );
                let result = adapt::call(args, Recipient::Graph(copies), |args| {
                    let placed = args.iter().zip(parameters).map(|(arg, (name, device_index))| {
                        place(arg, machine.devices[*device_index], 0)
                            .context(|| format!("`{name}`"))
                    });
                    machine.run(index, placed)
                })?;
                detach(result, 0)
            };
            call().context(|| &function.name)
        })
    }
}

fn is_all_on(values: &[Value], device: Device) -> bool {
    let (mut pending, mut seen) = (Vec::from_iter(values), FastSet::default());
    while let Some(value) = pending.pop() {
        match value.view().record() {
            Some((_, fields)) if seen.insert(fields.as_ptr()) => pending.extend(fields),
            None if value.get().is_ok_and(|tensor: TensorRef<'_>| tensor.device() != device) => {
                return false;
            }
            _ => {}
        }
    }
    true
}

/// The value with its tensors on `device`.
pub(super) fn place(value: &ValueRef<'_>, device: Device, depth: usize) -> Result<Value> {
    if let Some((tag, fields)) = value.record() {
        // A list may be longer than the limit, and is usually where it belongs already.
        if tag != 0 && is_all_on(fields, device) {
            return value.keep();
        }
        let limit = limits::NESTING;
        ensure!(depth < limit, RECURSION, "expected data nested at most {limit} deep");
        let fields = fields.iter().map(|field| place(field.view(), device, depth + 1));
        return if tag == 0 { Value::array(fields) } else { Value::adt(tag, fields) };
    }
    ensure!(value.object().is_some(), TYPE, "{}", value.mismatch("a tensor").message());
    match value.get::<TensorRef<'_>>() {
        Ok(tensor) if tensor.device() != device => tensor.copy_to(device).map(Value::from),
        _ => value.keep(),
    }
}

/// A result in which any of the model's weights is a copy. Algebraic data is done as it is read.
pub(super) fn detach(value: Value, depth: usize) -> Result<Value> {
    limits::check_depth(depth)?;
    match (value.view().object().and_then(Tensor::downcast), value.view().items()) {
        (Some(tensor), _) if tensor.stays_in_its_model() => {
            tensor.copy_to(tensor.device()).map(Value::from)
        }
        (_, Some(items)) => Value::array(items.iter().map(|item| detach(item.clone(), depth + 1))),
        _ => Ok(value),
    }
}

impl Holds for Machine {
    fn declare(&self, held: &mut Holdings) {
        self.kernels.declare(held);
    }
}

impl Executor for RelayModel {
    fn declare(&self, held: &mut Holdings) {
        self.machine.declare(held);
    }

    fn weight_bytes(&self) -> usize {
        crate::model::resources::bytes_in(self.machine.constants.iter().chain(self.bound.values()))
    }

    fn device(&self) -> Device {
        placement::principal(&self.machine.devices, self.requested)
    }

    fn functions(&self) -> Vec<(String, Function, Signature)> {
        let (own, lacking) = (self.device(), self.lacking());
        let functions =
            self.machine.program.functions.iter().enumerate().map(|(index, function)| {
                let bound =
                    |position| self.bound.get(&position).filter(|_| function.name == MAIN).cloned();
                let bound: Vec<_> = (0..function.parameters.len()).map(bound).collect();
                let free =
                    function.parameters.iter().zip(&bound).filter(|(_, weight)| weight.is_none());
                let port = |((name, device_index), _): (&(String, usize), _)| Port {
                    device: Some(self.machine.devices[*device_index])
                        .filter(|device| *device != own),
                    ..Port::new(name)
                };
                let (ports, mut entry) =
                    (free.map(port).collect::<Vec<_>>(), self.entry_point(index, lacking.clone()));
                if ports.len() < bound.len() {
                    entry = inputs::with_bound(entry, bound, &function.name, &ports);
                }
                (function.name.clone(), entry, Signature::new(ports, Vec::new()))
            });
        functions.collect()
    }

    fn with_weights(&self, weights: &Weights) -> Result<Box<dyn Executor>> {
        Ok(Box::new(self.bind(weights)?))
    }

    fn unused_weights(&self) -> Vec<String> {
        self.unused.clone()
    }

    fn warnings(&self) -> Vec<String> {
        placement::warnings(self.device(), self.requested)
    }
}
