//! The stateful `VirtualMachine` module, through which classic clients run a Relay program.

use std::sync::{Arc, Mutex};

use super::executable::Executable;
use super::executor::{RelayModel, detach, place};
use super::format::Program;
use crate::base::{Context, Device, Result, ensure, error, locked};
use crate::function::{CallArgs, Function};
use crate::model::turns::Turns;
use crate::model::{outputs, placement};
use crate::module::{Executor, Module};
use crate::object::Value;
use crate::tensor::Tensor;

type Method = fn(&Session, CallArgs<'_>) -> Result<Value>;

const METHODS: [(&str, Method); 10] = [
    ("init", Session::initialise),
    ("set_input", Session::set_input),
    ("set_one_input", Session::set_one_input),
    ("set_outputs", Session::set_outputs),
    ("invoke", |this, args| for_classic_client(this.invoke(args.get(0)?)?)),
    ("invoke_stateful", |this, args| this.invoke(args.get(0)?).map(|_| Value::NONE)),
    ("invoke_return_to_device", Session::invoke_to_device),
    ("get_output", |this, args| {
        let index = args.get(0)?;
        let result = this.turns.lock().take_result(&Place::Result, &[index]);
        let result = result.context(|| args.name)?;
        Value::new(outputs(result)?)?.view().item(index).cloned().and_then(for_classic_client)
    }),
    ("get_num_outputs", |this, _| {
        let result = this.turns.lock().look(&Place::Result, &[0]).cloned();
        Value::new(outputs(result)?.len())
    }),
    ("get_input_index", |this, args| {
        Value::new(this.parameter(args.get(1)?, args.get(0)?)?.map_or(-1, |at| at as i64))
    }),
];

struct Session {
    executable: Module,
    state: Mutex<State>,
    turns: Turns<Place, Value>,
}

#[derive(PartialEq, Eq, Hash)]
enum Place {
    /// By function and position.
    Input(usize, usize),
    /// By function: the tensors that its next call's results are also copied to.
    Targets(usize),
    Result,
}

#[derive(Default)]
struct State {
    model: Option<RelayModel>,
    /// In the order of the program's functions.
    functions: Vec<Function>,
}

pub(super) fn create(executable: Module) -> Module {
    let session =
        Arc::new(Session { executable, state: Mutex::default(), turns: Turns::default() });
    let bound = METHODS.map(|(name, method)| {
        let session = session.clone();
        (name, Function::packed(move |values| method(&session, CallArgs { name, values })))
    });
    Module::from_functions("VirtualMachine", bound)
}

/// A result or a field as classic clients know it: a tuple is algebraic data with the tag 0.
pub(crate) fn for_classic_client(value: Value) -> Result<Value> {
    match value.view().items() {
        Some(items) => Value::adt(0, items.iter().cloned().map(Ok)),
        None => detach(value, 0),
    }
}

/// The fields of a record, or else the value itself.
fn parts(value: &Value) -> &[Value] {
    value.view().record().map_or(std::slice::from_ref(value), |(_, fields)| fields)
}

fn outputs(result: Option<Value>) -> Result<Vec<Value>> {
    let result =
        result.ok_or_else(|| error!(VALUE, "call invoke before asking for its outputs"))?;
    Ok(parts(&result).to_vec())
}

impl Session {
    fn program(&self) -> Result<&Program> {
        Ok(&Executable::of(&self.executable)?.program)
    }

    /// A function's position and the number of its parameters.
    fn function(&self, name: &str) -> Result<(usize, usize)> {
        let program = self.program()?;
        program.position(name).map(|index| (index, program.functions[index].parameters.len()))
    }

    fn parameter(&self, function: &str, name: &str) -> Result<Option<usize>> {
        let parameters = &self.program()?.functions[self.function(function)?.0].parameters;
        Ok(parameters.iter().position(|(known, _)| known == name))
    }

    fn initialise(&self, args: CallArgs<'_>) -> Result<Value> {
        let model = Executable::of(&self.executable)?
            .link(&self.executable, &placement::from_triples(args)?)?;
        let functions = model.functions().into_iter().map(|(_, function, _)| function).collect();
        let ready = State { model: Some(model), functions };
        let _previous = std::mem::replace(&mut *locked(&self.state), ready);
        self.turns.lock().clear();
        Ok(Value::NONE)
    }

    fn model(&self) -> Result<RelayModel> {
        locked(&self.state)
            .model
            .clone()
            .ok_or_else(|| error!(RUNTIME, "call init before setting an input"))
    }

    fn set_input(&self, args: CallArgs<'_>) -> Result<Value> {
        let (index, arity) = self.function(args.get(0)?)?;
        args.expect_len(1 + arity)?;
        let model = self.model()?;
        let input = |at| Ok((Place::Input(index, at), model.input(index, at, args.at(1 + at)?)?));
        self.set((0..arity).map(input).collect::<Result<Vec<_>>>()?)
    }

    fn set(&self, values: impl IntoIterator<Item = (Place, Value)>) -> Result<Value> {
        let mut turn = self.turns.lock();
        turn.start_setting();
        values.into_iter().for_each(|(place, value)| turn.put(place, value));
        Ok(Value::NONE)
    }

    /// Takes a function's name, a parameter's name or position, and a value.
    fn set_one_input(&self, args: CallArgs<'_>) -> Result<Value> {
        let function = args.get(0)?;
        let (index, arity) = self.function(function)?;
        let position = match args.get(1) {
            Ok(name) => self.parameter(function, name)?,
            Err(_) => Some(args.get(1)?).filter(|position| *position < arity),
        };
        let position = position.ok_or_else(|| {
            error!(KEY, "set_one_input: `{function}` has no input {:?}", args.values[1])
        })?;
        let value = self.model()?.input(index, position, args.at(2)?)?;
        self.set([(Place::Input(index, position), value)])
    }

    fn set_outputs(&self, args: CallArgs<'_>) -> Result<Value> {
        let (index, _) = self.function(args.get(0)?)?;
        let targets = (1..args.len()).map(|at| args.get(at)).collect::<Result<Vec<Tensor>>>()?;
        self.set([(Place::Targets(index), Value::new(targets)?)])
    }

    fn invoke(&self, name: &str) -> Result<Value> {
        let (index, arity) = self.function(name)?;
        let function = locked(&self.state).functions.get(index).cloned();
        let function = function.ok_or_else(|| error!(RUNTIME, "call init before `{name}`"))?;
        let mut turn = self.turns.lock();
        let _running = turn.start_running();
        let args =
            (0..arity).filter_map(|at| turn.take_input(&Place::Input(index, at)).transpose());
        let args: Vec<_> = args.collect::<Result<_>>().context(|| name)?;
        let set = args.len();
        ensure!(set == arity, VALUE, "{name}: expected {arity} inputs to be set, got {set}");
        let targets = turn.take_target_once(&Place::Targets(index)).context(|| name)?;
        turn.answer_givers(&Place::Result);
        drop(turn);
        let mut result = function.call_packed(Value::views(&args))?;
        if let Some(targets) = targets {
            let targets: Vec<Tensor> = targets.get()?;
            let (results, given) = (parts(&result), targets.len());
            ensure!(
                results.len() == given,
                VALUE,
                "{name}: expected {} outputs to be set, got {given}",
                results.len()
            );
            let mut results: Vec<Tensor> = results.iter().map(Value::get).collect::<Result<_>>()?;
            for (at, target) in targets.iter().enumerate() {
                outputs::deliver(&mut results, at, target)?;
            }
            result = match result.view().record() {
                Some((tag, _)) => Value::adt(tag, results.into_iter().map(Value::new))?,
                None => results.remove(0).into(),
            };
        }
        self.turns.lock().put(Place::Result, result.clone());
        Ok(result)
    }

    /// Takes a function's name, the type and id of a device for the results, and then the inputs.
    fn invoke_to_device(&self, args: CallArgs<'_>) -> Result<Value> {
        let device = Device::from_c(args.get(1)?, args.get(2)?);
        self.set_input(CallArgs { values: &[&args.values[..1], args.rest(3)?].concat(), ..args })?;
        for_classic_client(place(self.invoke(args.get(0)?)?.view(), device, 0)?)
    }
}
