//! The stateful `GraphExecutor` module, through which classic clients run a graph.

use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::GraphModel;
use super::plan::Plan;
use crate::base::warn_user;
use crate::base::{Context, Reader, Result, ensure, error, locked};
use crate::function::{CallArgs, Callable, Function};
use crate::module::{Executor, Module, ModuleKind};
use crate::object::{Shape, Value, ValueKind, ValueRef};
use crate::tensor::{Keeper, Tensor, TensorRef};
use crate::weights::params;

type Method = fn(&Session, CallArgs<'_>) -> Result<Value>;

const METHODS: [(&str, Method); 16] = [
    ("set_input", Session::set_input),
    ("get_input", |this, args| {
        Value::new(this.input_position(args)?.map(|position| this.own_input(position)).transpose()?)
    }),
    ("get_output", Session::get_output),
    ("set_input_zero_copy", Session::lend_input),
    ("set_output_zero_copy", Session::lend_output),
    ("run", |this, _| this.run().map(|()| Value::NONE)),
    ("run_from_inputs", Session::run_from_inputs),
    ("load_params", Session::load_params),
    ("share_params", Session::share_params),
    ("get_num_inputs", |this, _| Value::new(this.plan.graph.inputs.len())),
    ("get_num_outputs", |this, _| Value::new(this.plan.graph.outputs.len())),
    ("get_input_index", |this, args| {
        Value::new(this.input_position(args)?.map_or(-1, |position| position as i64))
    }),
    ("get_input_name", |this, args| {
        Value::new(this.input_position(args)?.map(|position| &this.plan.graph.inputs[position].0))
    }),
    ("get_output_index", |this, args| {
        Value::new(this.output_position(args).map_or(-1, |position| position as i64))
    }),
    ("get_input_info", Session::input_info),
    ("get_output_info", |this, _| this.output_info()),
];

/// An input or output: the executor's own tensor, and one that the client has lent in its place.
#[derive(Clone)]
struct Slot {
    own: Tensor,
    lent: Option<Tensor>,
    is_weight: bool,
    /// The factory's tensor, which must be copied before a client may write to it.
    is_shared: bool,
}

impl Slot {
    fn active(&self) -> &Tensor {
        self.lent.as_ref().unwrap_or(&self.own)
    }
}

struct Session {
    plan: Arc<Plan>,
    inputs: Mutex<Vec<Slot>>,
    outputs: Mutex<Vec<Slot>>,
}

struct SessionModule(Arc<Session>);

pub(crate) fn create(model: GraphModel) -> Result<Module> {
    model.warnings().iter().for_each(warn_user);
    let plan = model.plan;
    let slot = |(_, index): &(String, usize), weight: Option<Tensor>| {
        let (entry, is_weight) = (&plan.graph.entries[*index], weight.is_some());
        let own = weight.map_or_else(
            || Tensor::zeros_of(&entry.shape, entry.dtype, plan.devices[*index]),
            Ok,
        )?;
        Ok(Slot { own, lent: None, is_weight, is_shared: is_weight })
    };
    let inputs = plan
        .graph
        .inputs
        .iter()
        .zip(model.weights)
        .map(|(input, weight)| slot(input, weight))
        .collect::<Result<Vec<_>>>()?;
    let outputs =
        plan.graph.outputs.iter().map(|output| slot(output, None)).collect::<Result<Vec<_>>>()?;
    Ok(Module::new(SessionModule(Arc::new(Session {
        plan,
        inputs: inputs.into(),
        outputs: outputs.into(),
    }))))
}

/// The port that the first argument names or numbers. An unknown name gives `None`.
fn position(
    ports: &[(String, usize)],
    args: CallArgs<'_>,
    matches: impl Fn(&str, &str) -> bool,
) -> Result<Option<usize>> {
    if args.at(0)?.kind() == ValueKind::String {
        let name = args.get(0)?;
        return Ok(ports.iter().position(|(own, _)| matches(own, name)));
    }
    let (index, count) = (args.get::<i64>(0)?, ports.len());
    ensure!(
        (0..count as i64).contains(&index),
        INDEX,
        "{}: expected an index below {count}, got {index}",
        args.name
    );
    Ok(Some(index as usize))
}

/// TVM only compares the sizes. Here the types must match, and the shapes may only differ where the
/// order of the elements is beyond doubt: by axes of extent 1, or by the client's tensor being flat.
fn expect_fit(own: TensorRef<'_>, given: TensorRef<'_>, name: &str) -> Result<()> {
    let long_axes = |tensor: TensorRef<'_>| {
        tensor.shape().iter().copied().filter(|extent| *extent != 1).collect::<Vec<_>>()
    };
    let is_same_order = long_axes(given) == long_axes(own) || given.shape() == [own.len()];
    ensure!(
        given.dtype() == own.dtype() && is_same_order,
        VALUE,
        "{name}: expected {}{:?} ({} bytes), got {}{:?} ({} bytes)",
        own.dtype(),
        own.shape(),
        own.byte_len(),
        given.dtype(),
        given.shape(),
        given.byte_len()
    );
    Ok(())
}

fn copy(from: TensorRef<'_>, to: TensorRef<'_>) -> Result<()> {
    match from.shape() == to.shape() {
        true => to.copy_from(from),
        false => to.copy_from_bytes(&from.to_bytes()?),
    }
}

impl Session {
    fn input_position(&self, args: CallArgs<'_>) -> Result<Option<usize>> {
        let graph = &self.plan.graph;
        let found = position(&graph.inputs, args, |own, name| own == graph.spelling(name))?;
        ensure!(
            found.is_some() || !graph.is_aot,
            KEY,
            "{}: no input is called {:?}",
            args.name,
            args.values[0]
        );
        Ok(found)
    }

    /// Releases differ in whether an output's name ends in its position, so both forms are accepted.
    fn output_position(&self, args: CallArgs<'_>) -> Result<usize> {
        let matches = |own: &str, name: &str| {
            own == name || own.rsplit_once(':').is_some_and(|(node, _)| node == name)
        };
        position(&self.plan.graph.outputs, args, matches)?
            .ok_or_else(|| error!(KEY, "{}: no output is called {:?}", args.name, args.values[0]))
    }

    /// The tensor that a client may write an input to.
    fn own_input(&self, position: usize) -> Result<Tensor> {
        let slot = &mut locked(&self.inputs)[position];
        if slot.is_shared && slot.lent.is_none() {
            (slot.own, slot.is_shared) = (slot.own.copy_to(slot.own.device())?, false);
        }
        Ok(slot.active().clone())
    }

    fn write_input(&self, position: usize, tensor: TensorRef<'_>) -> Result<()> {
        let own = locked(&self.inputs)[position].own.clone();
        expect_fit(own.as_ref(), tensor, &self.plan.graph.inputs[position].0)?;
        let _lent = locked(&self.inputs)[position].lent.take();
        copy(tensor, self.own_input(position)?.as_ref())
    }

    /// As in TVM, a graph ignores an unknown name.
    fn set_input(&self, args: CallArgs<'_>) -> Result<Value> {
        let tensor = args.get(1)?;
        self.input_position(args)?
            .map(|position| self.write_input(position, tensor))
            .transpose()
            .context(|| args.name)?;
        Ok(Value::NONE)
    }

    fn get_output(&self, args: CallArgs<'_>) -> Result<Value> {
        let position = self.output_position(args)?;
        let output = locked(&self.outputs)[position].active().clone();
        match args.optional(1)? {
            Some(target) => {
                expect_fit(output.as_ref(), target, args.name)?;
                copy(output.as_ref(), target).map(|()| Value::NONE)
            }
            None => Ok(output.into()),
        }
    }

    fn borrow(&self, port: &(String, usize), args: CallArgs<'_>) -> Result<Tensor> {
        let (tensor, device) = (args.get::<TensorRef<'_>>(1)?, self.plan.devices[port.1]);
        self.plan.check(port, tensor).context(|| args.name)?;
        ensure!(
            tensor.device() == device && tensor.is_contiguous(),
            VALUE,
            "{}: expected a contiguous tensor on {device}",
            args.name
        );
        args.get(1)
    }

    fn lend_input(&self, args: CallArgs<'_>) -> Result<Value> {
        if let Some(position) = self.input_position(args)? {
            let tensor = self.borrow(&self.plan.graph.inputs[position], args)?;
            let _previous = locked(&self.inputs)[position].lent.replace(tensor);
        }
        Ok(Value::NONE)
    }

    fn lend_output(&self, args: CallArgs<'_>) -> Result<Value> {
        let position = self.output_position(args)?;
        let tensor = self.borrow(&self.plan.graph.outputs[position], args)?;
        let _previous = locked(&self.outputs)[position].lent.replace(tensor);
        Ok(Value::NONE)
    }

    fn run(&self) -> Result<()> {
        let active = |slots: &Mutex<Vec<Slot>>| {
            locked(slots).iter().map(Slot::active).cloned().collect::<SmallVec<[_; 8]>>()
        };
        self.plan.run(active(&self.inputs).iter(), &active(&self.outputs))
    }

    /// Takes the type and id of a device for the results, then names and tensors in turn.
    fn run_from_inputs(&self, args: CallArgs<'_>) -> Result<Value> {
        let device = crate::Device::from_c(args.get(0)?, args.get(1)?);
        for values in args.rest(2)?.chunks(2) {
            self.set_input(CallArgs { values, ..args })?;
        }
        self.run()?;
        let outputs = locked(&self.outputs).clone();
        Value::array(outputs.iter().map(|slot| slot.active().copy_to(device).map(Value::from)))
    }

    /// The tensors in a `.params` blob whose names the graph uses, with their positions.
    fn known_params(&self, blob: &[u8]) -> Result<Vec<(usize, Tensor)>> {
        let (named, positions) = (Reader::decode(blob, params::read)?, self.plan.graph.positions());
        let known = |(name, tensor): (String, _)| Some((*positions.get(&*name)?, tensor));
        Ok(named.into_iter().filter_map(known).collect())
    }

    fn load_params(&self, args: CallArgs<'_>) -> Result<Value> {
        for (position, tensor) in self.known_params(args.get(0)?).context(|| args.name)? {
            self.write_input(position, tensor.as_ref()).context(|| args.name)?;
            locked(&self.inputs)[position].is_weight = true;
        }
        Ok(Value::NONE)
    }

    fn share_params(&self, args: CallArgs<'_>) -> Result<Value> {
        let module: Module = args.get(0)?;
        let SessionModule(other) = module.downcast().ok_or_else(|| {
            error!(TYPE, "share_params: expected a graph executor, got a {} module", module.kind())
        })?;
        let their_positions = other.plan.graph.positions();
        for (position, _) in self.known_params(args.get(1)?).context(|| args.name)? {
            let port = &self.plan.graph.inputs[position];
            let theirs = their_positions.get(&*port.0).copied();
            let slot = locked(&other.inputs)[theirs.ok_or_else(|| {
                error!(KEY, "share_params: the other executor has no `{}`", port.0)
            })?]
            .clone();
            self.plan.check(port, slot.own.as_ref()).context(|| args.name)?;
            let own = slot.own.as_weight_on(self.plan.devices[port.1])?;
            locked(&self.inputs)[position] = Slot { own, lent: None, is_weight: true, ..slot };
        }
        Ok(Value::NONE)
    }

    fn input_info(&self, _: CallArgs<'_>) -> Result<Value> {
        let slots = locked(&self.inputs).clone();
        self.describe(
            self.plan
                .graph
                .inputs
                .iter()
                .zip(&slots)
                .filter(|(_, slot)| !slot.is_weight)
                .map(|(port, _)| port),
        )
    }

    /// TVM leaves the position out of these names.
    fn output_info(&self) -> Result<Value> {
        let bare = |(name, entry): &(String, usize)| {
            (name.rsplit_once(':').map_or(&**name, |(node, _)| node).to_owned(), *entry)
        };
        self.describe(self.plan.graph.outputs.iter().map(bare).collect::<Vec<_>>().iter())
    }

    fn describe<'a>(
        &self,
        ports: impl Iterator<Item = &'a (String, usize)> + Clone,
    ) -> Result<Value> {
        let entries = ports.map(|(name, entry)| (name, &self.plan.graph.entries[*entry]));
        let shapes =
            Value::map(entries.clone().map(|(name, entry)| {
                Ok((Value::new(name)?, Value::new(Shape::new(&entry.shape))?))
            }))?;
        let dtypes =
            Value::map(entries.map(|(name, entry)| {
                Ok((Value::new(name)?, Value::new(entry.dtype.to_string())?))
            }))?;
        Value::map(
            [("shape", shapes), ("dtype", dtypes)].map(|(key, map)| Ok((Value::new(key)?, map))),
        )
    }
}

struct BoundMethod {
    session: Arc<Session>,
    name: &'static str,
    method: Method,
}

impl Callable for BoundMethod {
    fn call(&self, values: &[ValueRef<'_>]) -> Result<Value> {
        (self.method)(&self.session, CallArgs { name: self.name, values })
    }

    /// TVM's API has a C client keep a bare tensor valid after lending it for zero-copy use.
    fn call_for_c(&self, values: &[ValueRef<'_>]) -> Result<Value> {
        match values {
            [port, tensor] if self.name.ends_with("_zero_copy") && tensor.object().is_none() => {
                // SAFETY: only C callers come here, and TVM's API has them keep a tensor valid for
                // as long as it is lent for zero-copy use, so the wrapper needs no keeper.
                let kept = unsafe {
                    CallArgs { name: self.name, values }
                        .get::<TensorRef<'_>>(1)?
                        .wrap(Keeper::Nobody, false)
                };
                self.call(&[*port, (&kept).into()])
            }
            _ => self.call(values),
        }
    }
}

impl ModuleKind for SessionModule {
    fn kind(&self) -> &str {
        if self.0.plan.graph.is_aot { "AotExecutor" } else { "GraphExecutor" }
    }

    fn function(&self, _: &Module, name: &str) -> Result<Option<Function>> {
        let session = self.0.clone();
        let method = METHODS.into_iter().find(|(method, _)| *method == name);
        Ok(method
            .map(|(name, method)| Function::from_callable(BoundMethod { session, name, method })))
    }

    fn function_names(&self) -> Vec<String> {
        METHODS.iter().map(|(name, _)| (*name).to_owned()).collect()
    }
}
