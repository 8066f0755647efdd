//! A graph as a model: a plan, its bound weights, and calls with the other inputs.

use std::sync::Arc;

use smallvec::SmallVec;

use super::parse::Graph;
use super::plan::Plan;
use crate::base::{Context, Device, Result, error};
use crate::device::pool::Purpose;
use crate::function::Function;
use crate::function::adapt::{self, Recipient};
use crate::function::holdings::{Holdings, Holds};
use crate::model::placement;
use crate::module::{Axis, Executor, Module, Port, Signature};
use crate::object::{Value, ValueRef};
use crate::tensor::{Tensor, TensorRef};
use crate::weights::Weights;

/// A plan, and the inputs that are bound to weights.
#[derive(Clone)]
pub(crate) struct GraphModel {
    pub(super) plan: Arc<Plan>,
    /// For each of the graph's inputs.
    pub(super) weights: Vec<Option<Tensor>>,
    unused: Vec<String>,
}

impl GraphModel {
    pub(crate) fn link(graph: Arc<Graph>, library: &Module, devices: &[Device]) -> Result<Self> {
        let plan = Arc::new(Plan::new(graph, library, devices)?);
        // TVM 0.8 keeps linked weights in the library, and finds them by storage id.
        let lookup = library.find("_lookup_linked_param", true)?.filter(crate::loader::is_compiled);
        let linked = |(_, index): &(String, usize)| {
            let (Some(lookup), entry) = (&lookup, &plan.graph.entries[*index]) else {
                return Ok(None);
            };
            let data: *mut std::ffi::c_void = lookup.call((entry.storage_id,))?;
            if data.is_null() {
                return Ok(None);
            }
            // SAFETY: the library keeps this entry's bytes there, and stays mapped. They are only copied.
            let constant = unsafe {
                Tensor::from_raw_parts(data, 0, &entry.shape, None, entry.dtype, Device::CPU, ())
            }?;
            constant.as_ref().duplicate(plan.devices[*index], Purpose::Lasting).map(Some)
        };
        let weights = plan.graph.inputs.iter().map(linked).collect::<Result<_>>()?;
        Ok(Self { plan, weights, unused: Vec::new() })
    }

    /// As [`link`](Self::link), with a client's own function that finds linked weights.
    ///
    /// It takes the library, a storage id, a tensor of the wanted shape and type, and the device.
    pub(crate) fn link_with(
        graph: Arc<Graph>,
        library: &Module,
        devices: &[Device],
        lookup: &Function,
    ) -> Result<Self> {
        let plan = Arc::new(Plan::new(graph, library, devices)?);
        let find = |input: &(String, usize)| {
            let (id, device) = (plan.graph.entries[input.1].storage_id, plan.devices[input.1]);
            let found: Option<Tensor> =
                lookup.call((library, id, plan.allocate(input.1)?, device))?;
            found
                .map(|tensor| {
                    plan.check(input, tensor.as_ref()).and_then(|()| tensor.as_weight_on(device))
                })
                .transpose()
        };
        Ok(Self {
            weights: plan.graph.inputs.iter().map(find).collect::<Result<_>>()?,
            plan,
            unused: Vec::new(),
        })
    }

    pub(in crate::model) fn bind(&self, weights: &Weights) -> Result<Self> {
        let (inputs, positions) = (&self.plan.graph.inputs, self.plan.graph.positions());
        let mut bound = Self { unused: Vec::new(), ..self.clone() };
        for (name, tensor) in weights.iter() {
            match positions.get(&*self.plan.graph.spelling(name)) {
                Some(&position) => {
                    self.plan.check(&inputs[position], tensor.as_ref())?;
                    bound.weights[position] =
                        Some(tensor.bound_on(self.plan.devices[inputs[position].1])?);
                }
                None => bound.unused.push(name.to_owned()),
            }
        }
        Ok(bound)
    }

    fn free_inputs(&self) -> impl Iterator<Item = &(String, usize)> {
        self.plan
            .graph
            .inputs
            .iter()
            .zip(&self.weights)
            .filter(|(_, weight)| weight.is_none())
            .map(|(input, _)| input)
    }

    fn signature(&self) -> Signature {
        let own = self.device();
        let port = |(name, entry): &(String, usize)| {
            let (device, entry) = (self.plan.devices[*entry], &self.plan.graph.entries[*entry]);
            Port {
                name: name.clone(),
                axes: Some(entry.shape.iter().copied().map(Axis::fixed).collect()),
                dtype: Some(entry.dtype),
                device: Some(device).filter(|device| *device != own),
            }
        };
        Signature {
            inputs: self.free_inputs().map(port).collect(),
            outputs: self.plan.graph.outputs.iter().map(port).collect(),
        }
    }

    fn function(&self) -> Function {
        let arity = self.free_inputs().count();
        Function::holding(self.clone(), move |model, args| {
            let (given, outputs) = (args.len(), model.plan.graph.outputs.len());
            if given != arity && given != arity + outputs {
                let names: Vec<_> = model.free_inputs().map(|(name, _)| name).collect();
                return Err(error!(
                    TYPE,
                    "main: expected the inputs {names:?} and perhaps {outputs} outputs, got {given} arguments"
                ));
            }
            let (inputs, targets) = args.split_at(arity);
            adapt::call(inputs, Recipient::Graph(model.plan.copies), |inputs| {
                model.call(inputs, targets)
            })
        })
    }

    fn call(&self, args: &[ValueRef<'_>], targets: &[ValueRef<'_>]) -> Result<Value> {
        let plan = &*self.plan;
        fn checked<'a>(
            plan: &Plan,
            port: &(String, usize),
            arg: &'a ValueRef<'_>,
        ) -> Result<TensorRef<'a>> {
            let tensor = arg.get().context(|| format!("main: `{}`", port.0))?;
            plan.check(port, tensor).map(|()| tensor).context(|| "main")
        }
        let mut inputs = SmallVec::<[Tensor; 4]>::new();
        for (port, arg) in self.free_inputs().zip(args) {
            let (tensor, device) = (checked(plan, port, arg)?, plan.devices[port.1]);
            inputs.push(if tensor.device() == device {
                arg.get()?
            } else {
                tensor.copy_to(device)?
            });
        }
        let (mut outputs, mut copies) = (SmallVec::<[Tensor; 4]>::new(), SmallVec::<[_; 4]>::new());
        for (position, port) in plan.graph.outputs.iter().enumerate() {
            let target =
                targets.get(position).map(|target| checked(plan, port, target)).transpose()?;
            let is_usable = |tensor: &&Tensor| {
                let is_apart = |other: &Tensor| {
                    tensor.as_ref().overlaps(other.as_ref()).is_ok_and(|overlaps| !overlaps)
                };
                tensor.device() == plan.devices[port.1]
                    && tensor.is_contiguous()
                    && !tensor.is_read_only()
                    && inputs.iter().chain(&outputs).all(is_apart)
            };
            let direct = target.and_then(TensorRef::owner).filter(is_usable).cloned();
            copies.extend(target.filter(|_| direct.is_none()).map(|target| (position, target)));
            outputs.push(direct.map_or_else(|| plan.allocate(port.1), Ok)?);
        }
        let mut given = inputs.iter();
        plan.run(
            self.weights.iter().filter_map(|weight| weight.as_ref().or_else(|| given.next())),
            &outputs,
        )?;
        copies
            .into_iter()
            .try_for_each(|(position, target)| target.copy_from(&outputs[position]))?;
        match &outputs[..] {
            _ if !targets.is_empty() => Ok(Value::NONE),
            [only] => Ok(only.clone().into()),
            _ => Value::array(outputs.into_iter().map(|tensor| Ok(tensor.into()))),
        }
    }
}

impl Holds for GraphModel {
    fn declare(&self, held: &mut Holdings) {
        self.plan.declare(held);
    }
}

impl Executor for GraphModel {
    fn declare(&self, held: &mut Holdings) {
        Holds::declare(self, held);
    }

    fn device(&self) -> Device {
        placement::principal(&self.plan.devices, self.plan.requested)
    }

    fn functions(&self) -> Vec<(String, Function, Signature)> {
        vec![("main".into(), self.function(), self.signature())]
    }

    fn with_weights(&self, weights: &Weights) -> Result<Box<dyn Executor>> {
        Ok(Box::new(self.bind(weights)?))
    }

    fn call_into(
        &self,
        function: &Function,
        args: &[ValueRef<'_>],
        outputs: &[Option<&Tensor>],
    ) -> Result<Value> {
        let place = |(at, (_, entry)): (usize, &(String, usize))| match outputs.get(at) {
            Some(Some(given)) => Ok(Value::from((*given).clone())),
            _ => self.plan.allocate(*entry).map(Value::from),
        };
        let places = self.plan.graph.outputs.iter().enumerate().map(place);
        let places = places.collect::<Result<SmallVec<[_; 4]>>>()?;
        let all = args.iter().copied().chain(places.iter().map(Value::as_ref));
        function.call_packed(&all.collect::<SmallVec<[_; 8]>>())?;
        Value::array(places.into_iter().map(Ok))
    }

    fn weight_bytes(&self) -> usize {
        self.weights.iter().flatten().map(Tensor::byte_len).sum()
    }

    fn unused_weights(&self) -> Vec<String> {
        self.unused.clone()
    }

    fn warnings(&self) -> Vec<String> {
        placement::warnings(self.device(), self.plan.requested)
    }
}
