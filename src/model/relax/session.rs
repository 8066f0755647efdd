//! The stateful `VirtualMachine` module, through which TVM's C clients run a Relax program.

use std::sync::{Arc, Mutex};

use super::Vm;
use super::executor::RelaxModel;
use crate::base::{Context, FastMap, Result, ensure, error, locked};
use crate::function::holdings::{Holdings, Holds};
use crate::function::{CallArgs, Function, registry};
use crate::model::turns::{Part, Turns};
use crate::model::{inputs, placement};
use crate::module::{Executor, Module, ModuleKind, Signature, no_such_function};
use crate::object::Value;

type Method = fn(&Session, CallArgs<'_>) -> Result<Value>;

const METHODS: [(&str, Method); 13] = [
    ("vm_initialization", Session::initialise),
    ("set_input", Session::set_input),
    ("set_input_with_param_module", Session::set_input_with_weights),
    ("set_named_inputs", Session::set_named_inputs),
    ("get_named_output", Session::named_output),
    ("invoke_stateful", Session::invoke_stateful),
    ("get_output", |session, args| session.output(args, &indices(args)?, true)),
    ("get_output_arity", |session, args| {
        let output = session.output(args, &indices(args)?, false)?;
        Value::new(output.view().items().map_or(-1, |items| items.len() as i64))
    }),
    ("invoke_closure", |_, args| args.get::<Function>(0)?.call_packed(args.rest(1)?)),
    ("save_function", Session::save_function),
    ("set_instrument", Session::set_instrument),
    ("get_function_arity", |session, args| Value::new(session.entry(args.get(0)?)?.1.inputs.len())),
    ("get_function_param_name", Session::parameter_name),
];

struct Session {
    executable: Module,
    state: Mutex<State>,
    /// A function's inputs, or its one result.
    turns: Turns<Place, Arc<[Value]>>,
}

/// By a function's name.
#[derive(PartialEq, Eq, Hash)]
enum Place {
    Inputs(String),
    Result(String),
}

#[derive(Default)]
struct State {
    vm: Option<Arc<Vm>>,
    functions: FastMap<String, (Function, Arc<Signature>)>,
}

struct SessionModule(Arc<Session>);

pub(super) fn create(executable: Module) -> Module {
    let session = Session { executable, state: Mutex::default(), turns: Turns::default() };
    Module::new(SessionModule(Arc::new(session)))
}

/// The arguments after a function's name.
fn indices(args: CallArgs<'_>) -> Result<Part> {
    (1..args.len()).map(|at| args.get(at)).collect()
}

impl Session {
    fn initialise(&self, args: CallArgs<'_>) -> Result<Value> {
        let model = RelaxModel::new(Vm::link(&self.executable, &placement::from_triples(args)?)?);
        let functions = model
            .functions()
            .into_iter()
            .map(|(name, function, signature)| (name, (function, Arc::new(signature))));
        let ready = State { vm: Some(model.vm), functions: functions.collect() };
        let _previous = std::mem::replace(&mut *locked(&self.state), ready);
        self.turns.lock().clear();
        Ok(Value::NONE)
    }

    fn entry(&self, name: &str) -> Result<(Function, Arc<Signature>)> {
        let state = locked(&self.state);
        ensure!(!state.functions.is_empty(), RUNTIME, "call vm_initialization before `{name}`");
        state
            .functions
            .get(name)
            .cloned()
            .ok_or_else(|| no_such_function("the model", name, &self.executable.function_names()))
    }

    fn set_input(&self, args: CallArgs<'_>) -> Result<Value> {
        let name: &str = args.get(0)?;
        args.expect_len(1 + self.entry(name)?.1.inputs.len())?;
        let inputs = args.rest(1)?.iter().map(inputs::keep).collect::<Result<_>>()?;
        let mut turn = self.turns.lock();
        turn.start_setting();
        turn.put(Place::Inputs(name.to_owned()), inputs);
        Ok(Value::NONE)
    }

    /// Takes a function's name, and then a name and a value for each of its inputs.
    fn set_named_inputs(&self, args: CallArgs<'_>) -> Result<Value> {
        let function = args.get(0)?;
        let pair = |at| Ok((args.get::<&str>(at)?, *args.at(at + 1)?));
        let given = (1..args.len()).step_by(2).map(pair).collect::<Result<Vec<_>>>()?;
        let ordered = self.entry(function)?.1.in_order(&given).context(|| function)?;
        let values = Vec::from_iter(args.values[..1].iter().chain(ordered).copied());
        self.set_input(CallArgs { values: &values, ..args })
    }

    fn named_output(&self, args: CallArgs<'_>) -> Result<Value> {
        let ((_, signature), name) = (self.entry(args.get(0)?)?, args.get::<&str>(1)?);
        let names: Vec<_> = signature.outputs.iter().map(|port| port.name.as_str()).collect();
        let position = names.iter().position(|other| *other == name);
        let position = position
            .ok_or_else(|| error!(KEY, "{}: expected one of {names:?}, got `{name}`", args.name))?;
        self.output(args, (names.len() > 1).then_some(position as i64).as_slice(), true)
    }

    /// The last argument is a module, whose `get_params` gives the last input.
    fn set_input_with_weights(&self, args: CallArgs<'_>) -> Result<Value> {
        let last = args.len().max(2) - 1;
        let weights: Value = args.get::<Module>(last)?.function("get_params")?.call(())?;
        self.set_input(CallArgs {
            values: &[&args.values[..last], &[weights.as_ref()]].concat(),
            ..args
        })
    }

    fn invoke_stateful(&self, args: CallArgs<'_>) -> Result<Value> {
        let name: &str = args.get(0)?;
        let (result, mut turn) = (Place::Result(name.to_owned()), self.turns.lock());
        let inputs = turn
            .take_input(&Place::Inputs(name.to_owned()))
            .context(|| args.name)?
            .ok_or_else(|| error!(VALUE, "invoke_stateful: call set_input for `{name}` first"))?;
        let _running = turn.start_running();
        turn.answer_givers(&result);
        drop(turn);
        let output = self.entry(name)?.0.call_packed(Value::views(&inputs))?;
        self.turns.lock().put(result, [output].into());
        Ok(Value::NONE)
    }

    /// A part of the last result of the function that the first argument names.
    fn output(&self, args: CallArgs<'_>, part: &[i64], is_read: bool) -> Result<Value> {
        let name: &str = args.get(0)?;
        let (place, mut turn) = (Place::Result(name.to_owned()), self.turns.lock());
        let whole = match is_read {
            true => turn.take_result(&place, part).context(|| args.name)?,
            false => turn.look(&place, part).cloned(),
        };
        drop(turn);
        let whole = whole.ok_or_else(|| {
            error!(VALUE, "{}: call invoke_stateful for `{name}` first", args.name)
        })?;
        part.iter().try_fold(&whole[0], |value, index| value.view().item(*index)).cloned()
    }

    /// Takes a function's name, a new name, whether to give the result, and then the arguments that
    /// the new function always passes.
    fn save_function(&self, args: CallArgs<'_>) -> Result<Value> {
        let ((function, signature), name) = (self.entry(args.get(0)?)?, args.get::<String>(1)?);
        args.expect_len(3 + signature.inputs.len())?;
        let gives_result: bool = args.get(2)?;
        let saved = args.rest(3)?.iter().map(inputs::keep).collect::<Result<Vec<_>>>()?;
        let own_name = name.clone();
        let call = Function::holding((function, saved), move |(function, saved), values| {
            CallArgs { name: &own_name, values }.expect_len(0)?;
            let result = function.call_packed(Value::views(saved))?;
            Ok(if gives_result { result } else { Value::NONE })
        });
        let entry = (call, Arc::new(Signature::new(Vec::new(), signature.outputs.clone())));
        let _previous = locked(&self.state).functions.insert(name, entry);
        Ok(Value::NONE)
    }

    /// Takes a function, or the name of a global one that makes it from the other arguments.
    fn set_instrument(&self, args: CallArgs<'_>) -> Result<Value> {
        let instrument = match args.get::<&str>(0) {
            Ok(factory) => registry::get(factory)?.call_packed(args.rest(1)?)?.get()?,
            Err(_) => args.get(0)?,
        };
        let vm = locked(&self.state).vm.clone();
        let vm =
            vm.ok_or_else(|| error!(RUNTIME, "call vm_initialization before set_instrument"))?;
        ensure!(
            vm.program.description.is_none(),
            UNSUPPORTED,
            "set_instrument: a model from packrt-compile takes none, as it could undo the checks that the kernels rely on; to time them, use `packrt bench --profile`"
        );
        vm.instrument.set(instrument);
        Ok(Value::NONE)
    }

    fn parameter_name(&self, args: CallArgs<'_>) -> Result<Value> {
        let ((_, signature), index) = (self.entry(args.get(0)?)?, args.get::<usize>(1)?);
        let inputs = &signature.inputs;
        let port = inputs.get(index).ok_or_else(|| {
            error!(INDEX, "{}: expected an index below {}, got {index}", args.name, inputs.len())
        })?;
        Value::new(&port.name)
    }
}

impl Holds for Session {
    fn declare(&self, held: &mut Holdings) {
        self.executable.declare(held);
        let state = locked(&self.state);
        state.vm.iter().for_each(|vm| vm.declare(held));
        state.functions.values().for_each(|(function, _)| function.declare(held));
    }
}

impl ModuleKind for SessionModule {
    fn declare(&self, held: &mut Holdings) {
        self.0.declare(held);
    }

    fn kind(&self) -> &str {
        "relax.VirtualMachine"
    }

    fn function(&self, _: &Module, name: &str) -> Result<Option<Function>> {
        let session = self.0.clone();
        Ok(match METHODS.into_iter().find(|(method, _)| *method == name) {
            Some((name, method)) => Some(Function::holding(session, move |it, values| {
                method(it, CallArgs { name, values })
            })),
            None => locked(&self.0.state).functions.get(name).map(|(function, _)| function.clone()),
        })
    }

    fn function_names(&self) -> Vec<String> {
        METHODS
            .iter()
            .map(|(name, _)| (*name).to_owned())
            .chain(locked(&self.0.state).functions.keys().cloned())
            .collect()
    }
}
