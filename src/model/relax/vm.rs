//! A Relax program that is linked to its callees and placed on its devices.

use std::sync::{Arc, Weak};

use super::annotations::Annotations;
use super::bytecode::{Instruction, Operand};
use super::executable::{Body, Executable, Program};
use super::instrument::Instrument;
use super::replay::Replays;
use super::shortcuts::{Linked, Shortcut};
use super::{Closure, destinations, steady};
use crate::abi::classic;
use crate::base::{Device, FastMap, Result, ensure, error, fail, limits};
use crate::function::adapt::{self, Copies, Homes, Recipient};
use crate::function::holdings::{Holdings, Holds};
use crate::function::{Callable, Function, reading, unclaimed};
use crate::model::context::OwnedContext;
use crate::model::{Recordings, callees, scratch, stack};
use crate::module::{Generation, Module};
use crate::object::{RawValue, Value, ValueKind, ValueRef, type_index as ty};
use crate::tensor::Tensor;

/// In a linked operand, marks the payload as a register's number.
pub(super) const REGISTER: i32 = -1;

pub(super) struct Vm {
    pub(super) program: Arc<Program>,
    /// The program's operands as values, which borrow from `functions`, `constants` and `context`.
    pub(super) operands: Vec<RawValue>,
    /// A function for each declaration. The program's own hold the VM weakly.
    functions: Vec<Value>,
    /// The same, typed.
    pub(super) callees: Vec<Function>,
    /// By the instruction at which each starts.
    pub(super) shortcuts: Vec<Option<Box<Shortcut>>>,
    pub(super) constants: Vec<Value>,
    context: OwnedContext,
    /// The machine code of compiled functions, by declaration.
    compiled: FastMap<usize, Function>,
    /// As the caller gave them. Constants are on the first.
    pub(super) devices: Vec<Device>,
    pub(super) annotations: Annotations,
    copies: Copies,
    /// Present if the program uses TVM's built-ins for CUDA graphs.
    replays: Option<Replays>,
    /// The graphs of the functions that its description lists as replayed.
    recordings: Recordings,
    pub(super) instrument: Instrument,
    /// The constants and the functions again, in the form that classic machine code reads.
    classic_lists: Option<[Vec<Value>; 2]>,
}

impl Vm {
    pub(super) fn link(module: &Module, devices: &[Device]) -> Result<Arc<Self>> {
        let Some((Executable { program, constants, .. }, &device)) =
            module.downcast().zip(devices.first())
        else {
            fail!(VALUE, "expected a Relax executable and at least one device");
        };
        let with_body = |body| {
            program.functions.iter().enumerate().filter(move |(_, function)| function.body == body)
        };
        let compiled_names: Vec<_> = with_body(Body::Compiled)
            .map(|(_, function)| format!("__vmtir__{}", function.name))
            .collect();
        let indirect = module.required_globals();
        let names = with_body(Body::External)
            .map(|(_, function)| &function.name)
            .chain(&compiled_names)
            .chain(&indirect);
        let uses_graphs = names.clone().any(|name| name.starts_with("vm.builtin.cuda_graph."));
        let find = |name: &str| {
            Ok(module.import_table().callee(name)?.map(|callee| callee.function().clone()))
        };
        let mut resolved = callees::resolve_all(names.map(String::as_str), find)?.into_iter();
        let mut external: FastMap<_, _> =
            with_body(Body::External).map(|(index, _)| index).zip(resolved.by_ref()).collect();
        let compiled: FastMap<_, _> =
            with_body(Body::Compiled).map(|(index, _)| index).zip(resolved).collect();

        let place = |constant: &Value| match constant.kind() {
            ValueKind::Tensor => Ok(constant.get::<Tensor>()?.as_weight_on(device)?.into()),
            _ => Ok(constant.clone()),
        };
        let constants = constants.iter().map(place).collect::<Result<Vec<Value>>>()?;
        let context = OwnedContext::new(devices)?;
        let is_classic_code = program.generation == Generation::Classic && !compiled.is_empty();
        let for_classic_code = |values: &[Value]| {
            values.iter().cloned().map(classic::to_list_item).collect::<Result<Vec<_>>>()
        };
        let classic_constants =
            is_classic_code.then(|| for_classic_code(&constants)).transpose()?;
        Ok(Arc::new_cyclic(|vm: &Weak<Self>| {
            let function = |index| {
                external.remove(&index).unwrap_or_else(|| Self::weak_function(vm.clone(), index))
            };
            let callees: Vec<_> = (0..program.functions.len()).map(function).collect();
            let functions: Vec<_> = callees.iter().cloned().map(Value::from).collect();
            let link = |operand: &Operand| match *operand {
                Operand::Register(number) => RawValue::new(REGISTER, number as u64),
                Operand::Immediate(number) => RawValue::new(ty::INT, number as u64),
                Operand::Constant(index) => constants[index].view().raw,
                Operand::Function(index) => functions[index].view().raw,
                Operand::None | Operand::Context => RawValue::NONE,
            };
            let mut operands: Vec<_> = program.code.operands.iter().map(link).collect();
            for instruction in &program.code.instructions {
                if let Instruction::Call { callee, operands: range, .. } = instruction
                    && callees[*callee].takes_model()
                {
                    let is_context =
                        |at: &usize| matches!(program.code.operands[*at], Operand::Context);
                    range
                        .clone()
                        .filter(is_context)
                        .for_each(|at| operands[at] = context.as_object());
                }
            }
            let linked = Linked {
                program,
                callees: &callees,
                constants: &constants,
                devices: context.devices(),
            };
            Self {
                shortcuts: linked.shortcuts(),
                program: program.clone(),
                annotations: Annotations::among(&constants),
                classic_lists: classic_constants.map(|constants| {
                    [constants, for_classic_code(&functions).expect("any function can be boxed")]
                }),
                instrument: Instrument::default(),
                operands,
                functions,
                callees,
                constants,
                context,
                compiled,
                devices: devices.to_vec(),
                copies: module.copies(),
                replays: uses_graphs.then(Replays::default),
                recordings: Recordings::default(),
            }
        }))
    }

    /// One of the program's own functions as a value inside the program.
    fn weak_function(vm: Weak<Self>, index: usize) -> Function {
        Function::packed(move |args| {
            let vm = vm
                .upgrade()
                .ok_or_else(|| error!(RUNTIME, "the closure's model has been dropped"))?;
            if !vm.program.functions[index].is_replayed {
                return vm.invoke(index, args);
            }
            // SAFETY: the library's maker vouches that the function only enqueues work. Beyond its
            // arguments, that uses the kernels and constants that the VM keeps.
            unsafe {
                vm.recordings.call(vm.devices[0], index, args, &|args| vm.invoke(index, args))
            }
        })
    }

    /// One of the program's own functions, as callers outside it see it.
    pub(super) fn entry_point(self: &Arc<Self>, index: usize) -> Function {
        let homes = self.annotations.homes(&self.program.functions[index].name, &self.devices);
        Function::holding(self.clone(), move |vm, args| {
            vm.enter(&homes, args, |args| vm.invoke(index, args))
        })
    }

    /// Makes a call into the program, adapting what goes in and detaching what comes out.
    #[inline]
    fn enter(
        self: &Arc<Self>,
        homes: &Homes,
        args: &[ValueRef<'_>],
        call: impl Fn(&[ValueRef<'_>]) -> Result<Value>,
    ) -> Result<Value> {
        let run = |args: &[ValueRef<'_>]| match &self.replays {
            Some(replays) => replays.lend(self.devices[0], || call(args)),
            None => call(args),
        };
        let result = if !self.compiled.is_empty() {
            let recipient = Recipient::CompiledProgram(self.copies, homes);
            adapt::call(args, recipient, |args| unclaimed::run(|| run(args)))
        } else if self.program.description.is_some() {
            let recipient = Recipient::Described(self.copies, homes);
            reading::call(
                args,
                |_| true,
                |given| adapt::call(given, recipient, |adapted| steady::call(given, adapted, run)),
            )
        } else {
            adapt::call(args, Recipient::Bytecode(self.copies, homes), run)
        }?;
        Ok(self.detach(result.view(), 0)?.unwrap_or(result))
    }

    /// A replacement for a result that is one of the model's weights or closures, or holds one.
    fn detach(self: &Arc<Self>, value: &ValueRef<'_>, depth: usize) -> Result<Option<Value>> {
        limits::check_depth(depth)?;
        if let Some(tensor) = value.object().and_then(Tensor::downcast) {
            return tensor
                .stays_in_its_model()
                .then(|| tensor.copy_to(tensor.device()).map(Value::from))
                .transpose();
        } else if value.kind() == ValueKind::Function {
            let closure = Closure::new([value.keep()])?;
            let homes = Homes::new(FastMap::default(), self.devices[0]);
            let exposed = Function::holding((self.clone(), closure), move |(vm, closure), args| {
                vm.enter(&homes, args, |args| closure.call(args))
            });
            return Ok(Some(exposed.into()));
        }
        value.with_items_replaced(|item| self.detach(item, depth + 1))
    }

    #[inline]
    pub(super) fn check_arity(&self, index: usize, given: usize) -> Result<()> {
        let function = &self.program.functions[index];
        let (name, arity, names) = (&function.name, function.arity, &function.parameter_names);
        let plural = if arity == 1 { "" } else { "s" };
        ensure!(
            given == arity,
            TYPE,
            "{name}: expected {arity} argument{plural} ({}), got {given}",
            names.join(", ")
        );
        Ok(())
    }

    fn invoke(&self, index: usize, args: &[ValueRef<'_>]) -> Result<Value> {
        self.check_arity(index, args.len())?;
        let function = &self.program.functions[index];
        let mut usage = stack::enter(&function.name, function.registers)?;
        let mut destinations = destinations::take();
        scratch::with(|scratch| {
            scratch.values.reserve(function.registers);
            for arg in args {
                scratch.values.push(match self.classic_lists {
                    Some(_) => classic::to_list_item(arg.keep()?)?,
                    None => arg.keep()?,
                });
            }
            scratch.values.resize_with(function.registers, Value::default);
            if let Body::Bytecode(start) = function.body {
                return self.interpret(start, scratch, &mut usage, destinations.as_deref_mut());
            }
            let list = |first: *const Value| RawValue::pointing(ty::POINTER, first);
            let [constants, functions] = match &self.classic_lists {
                Some(lists) => lists.each_ref(),
                None => [&self.constants, &self.functions],
            };
            let lists = [
                self.context.as_address(),
                list(scratch.values.as_mut_ptr()),
                list(constants.as_ptr()),
                list(functions.as_ptr()),
            ];
            // SAFETY: compiled code takes these four, which outlive the call; it only writes registers.
            let lists = lists.map(|list| unsafe { ValueRef::from_raw(list) });
            self.compiled[&index].call_packed(&lists)?;
            let result = std::mem::take(&mut scratch.values[function.arity]);
            if self.classic_lists.is_some() { classic::from_list_item(result) } else { Ok(result) }
        })
    }
}

impl Holds for Vm {
    fn declare(&self, held: &mut Holdings) {
        self.functions.declare(held);
        self.callees.declare(held);
        self.instrument.get().iter().for_each(|function| function.declare(held));
        self.compiled.values().for_each(|function| function.declare(held));
    }
}
