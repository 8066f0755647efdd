//! A Relax program that is linked to its callees and placed on its devices.

use std::sync::{Arc, Weak};

use super::bytecode::{Instruction, Operand};
use super::executable::{Body, Executable, Program};
use super::{Closure, stack};
use crate::base::{Device, FastMap, Result, ensure, error, fail, limits};
use crate::function::adapt::{self, Policy};
use crate::function::registry::{self, Callee, GIVEN_THE_MODEL};
use crate::function::{Callable, Function};
use crate::model::{Port, Signature, boundary, scratch};
use crate::module::Module;
use crate::object::{RawValue, Value, ValueKind, ValueRef, type_index as ty};
use crate::tensor::Tensor;

/// In a linked operand, marks the payload as a register's number.
pub(super) const REGISTER: i32 = -1;

/// What built-ins get as their `vm` argument.
pub(crate) struct VmContext {
    /// The last one is the host.
    devices: Vec<Device>,
}

impl VmContext {
    #[inline]
    pub(crate) fn device(&self, index: i64) -> Result<Device> {
        let device =
            if index == -1 { self.devices.last() } else { self.devices.get(index as usize) };
        device
            .copied()
            .ok_or_else(|| error!(INDEX, "the model asks for device {index} of {:?}", self.devices))
    }
}

pub(crate) struct Vm {
    pub(super) program: Arc<Program>,
    /// The program's operands as values, which borrow from `functions`, `constants` and `context`.
    pub(super) operands: Vec<RawValue>,
    /// A function for each declaration. The program's own hold the VM weakly.
    functions: Vec<Value>,
    /// The same, typed.
    pub(super) callees: Vec<Function>,
    constants: Vec<Value>,
    context: Box<VmContext>,
    /// The machine code of compiled functions, by declaration.
    compiled: FastMap<usize, Function>,
    policy: Policy,
}

/// Functions that a program has registered get none in place of the context's address.
fn hide_context(program: &Program, linked: &mut [RawValue]) {
    for instruction in &program.code.instructions {
        let Instruction::Call { callee, operands, .. } = instruction else { continue };
        for (position, operand) in linked[operands.clone()].iter_mut().enumerate() {
            let name = program.functions[*callee].name.as_str();
            if operand.type_index == ty::POINTER
                && (position > 0 || !GIVEN_THE_MODEL.contains(&name))
            {
                *operand = RawValue::NONE;
            }
        }
    }
}

impl Vm {
    pub(crate) fn link(module: &Module, devices: &[Device]) -> Result<Arc<Self>> {
        let Some((Executable { program, constants }, &device)) =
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
        let find = |name: &str| {
            let global = || registry::callee(name).map(Callee::into_function);
            match GIVEN_THE_MODEL.contains(&name) {
                true => Ok(global()),
                false => Ok(module.import_table().find(name)?.or_else(global)),
            }
        };
        let mut resolved = boundary::resolve_all(names.map(String::as_str), find)?.into_iter();
        let mut external: FastMap<_, _> =
            with_body(Body::External).map(|(index, _)| index).zip(resolved.by_ref()).collect();
        let compiled: FastMap<_, _> =
            with_body(Body::Compiled).map(|(index, _)| index).zip(resolved).collect();

        let place = |constant: &Value| match constant.kind() {
            ValueKind::Tensor => Ok(constant.get::<Tensor>()?.as_weight_on(device)?.into()),
            _ => Ok(constant.clone()),
        };
        let constants = constants.iter().map(place).collect::<Result<Vec<Value>>>()?;
        let host = (devices.last() != Some(&Device::CPU)).then_some(Device::CPU);
        let context =
            Box::new(VmContext { devices: devices.iter().copied().chain(host).collect() });
        let policy = Policy {
            // Compiled code calls its kernels directly.
            claim: !compiled.is_empty(),
            copy_tuples: indirect.iter().any(|name| name == "vm.builtin.tuple_reset_item"),
            ..boundary::input_policy(module, device)
        };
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
                Operand::None => RawValue::NONE,
                Operand::Context => RawValue::pointing(ty::POINTER, &raw const *context),
            };
            let mut operands: Vec<_> = program.code.operands.iter().map(link).collect();
            hide_context(program, &mut operands);
            Self {
                program: program.clone(),
                operands,
                functions,
                callees,
                constants,
                context,
                compiled,
                policy,
            }
        }))
    }

    /// One of the program's own functions as a value inside the program.
    fn weak_function(vm: Weak<Self>, index: usize) -> Function {
        Function::packed(move |args| {
            vm.upgrade()
                .ok_or_else(|| error!(RUNTIME, "the closure's model has been dropped"))?
                .invoke(index, args)
        })
    }

    /// The program's own functions, as callers outside it see them.
    pub(crate) fn entry_points(self: &Arc<Self>) -> FastMap<String, (Function, Signature)> {
        let own = self
            .program
            .functions
            .iter()
            .enumerate()
            .filter(|(_, function)| function.body != Body::External);
        own.map(|(index, function)| {
            let name = |position: usize| {
                function
                    .parameter_names
                    .get(position)
                    .cloned()
                    .unwrap_or_else(|| position.to_string())
            };
            let inputs = (0..function.arity)
                .map(|position| Port { name: name(position), shape: None, dtype: None })
                .collect();
            (
                function.name.clone(),
                (
                    self.expose(move |vm, args| vm.invoke(index, args)),
                    Signature { inputs, outputs: Vec::new() },
                ),
            )
        })
        .collect()
    }

    /// Wraps a call into the program, adapting what goes in and detaching what comes out.
    fn expose(
        self: &Arc<Self>,
        call: impl Fn(&Self, &[ValueRef<'_>]) -> Result<Value> + Send + Sync + 'static,
    ) -> Function {
        let vm = self.clone();
        Function::packed(move |args| {
            let result = adapt::call(args, vm.policy, |args| call(&vm, args))?;
            Ok(vm.detach(&result, 0)?.unwrap_or(result))
        })
    }

    /// A replacement for a result that is one of the model's weights or closures, or holds one.
    fn detach(self: &Arc<Self>, value: &Value, depth: usize) -> Result<Option<Value>> {
        let limit = limits::NESTING;
        ensure!(depth <= limit, RECURSION, "the result's tuples are nested more than {limit} deep");
        if let Some(tensor) = value.view().object().and_then(Tensor::downcast) {
            return tensor
                .storage()
                .is_weight
                .then(|| tensor.copy_to(tensor.device()).map(Value::from))
                .transpose();
        } else if value.kind() == ValueKind::Function {
            let closure = Closure::new([Ok(value.clone())])?;
            return Ok(Some(self.expose(move |_, args| closure.call(args)).into()));
        }
        let items = value.view().items().unwrap_or_default();
        let mut rebuilt = None;
        for (index, item) in items.iter().enumerate() {
            if let Some(replacement) = self.detach(item, depth + 1)? {
                rebuilt.get_or_insert_with(|| items.to_vec())[index] = replacement;
            }
        }
        rebuilt.map(Value::new).transpose()
    }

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
        scratch::with(|scratch| {
            scratch.values.reserve(function.registers);
            for arg in args {
                scratch.values.push(arg.keep()?);
            }
            scratch.values.resize_with(function.registers, Value::default);
            if let Body::Bytecode(start) = function.body {
                return self.interpret(start, scratch, &mut usage);
            }
            let lists = [
                (&raw const *self.context).cast(),
                scratch.values.as_mut_ptr().cast_const(),
                self.constants.as_ptr(),
                self.functions.as_ptr(),
            ];
            // SAFETY: compiled code takes these four, which outlive the call; it only writes registers.
            let lists = lists
                .map(|list| unsafe { ValueRef::from_raw(RawValue::pointing(ty::POINTER, list)) });
            self.compiled[&index].call_packed(&lists)?;
            Ok(std::mem::take(&mut scratch.values[function.arity]))
        })
    }
}
