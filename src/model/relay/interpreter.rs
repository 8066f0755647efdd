//! Runs bytecode. Frames are on the heap, and a tail call takes its caller's place.

use std::mem;
use std::sync::Arc;

use smallvec::SmallVec;

use super::bytecode::{Given, Instruction};
use super::format::Program;
use crate::base::{Device, Result, cancel, ensure, error, fail};
use crate::device::pool::Purpose;
use crate::function::Function;
use crate::model::scratch::{self, Frame};
use crate::model::stack;
use crate::object::{Native, NativeType, Value, ValueRef};
use crate::tensor::layout::{self, Dims};
use crate::tensor::{Storage, Tensor, TensorRef};

/// A program that is linked to its kernels and placed on its devices.
#[derive(Clone)]
pub(super) struct Machine {
    pub(super) program: Arc<Program>,
    pub(super) kernels: Vec<Function>,
    /// None stands for a late-bound one that has not been given.
    pub(super) constants: Vec<Value>,
    pub(super) devices: Vec<Device>,
}

struct Closure {
    program: Arc<Program>,
    function_index: usize,
    /// A tuple of its first arguments.
    captured: Value,
}

impl NativeType for Closure {
    const TYPE_KEY: &'static str = "packrt.RelayClosure";
}

#[inline]
fn integer(value: &Value) -> Result<i64> {
    if value.view().object().is_none() {
        return value.get();
    }
    match value.get::<TensorRef<'_>>()?.integers()?[..] {
        [only] => Ok(only),
        ref all => fail!(VALUE, "expected one integer, got {}", all.len()),
    }
}

#[inline]
fn size(value: &Value) -> Result<usize> {
    let number = integer(value)?;
    number.try_into().map_err(|_| error!(VALUE, "expected a size of 0 or more, got {number}"))
}

fn extents(value: &Value) -> Result<Dims<i64>> {
    let tensor: TensorRef<'_> = value.get()?;
    // The shape function of a scalar gives a tensor with no axes, whose element means nothing.
    if tensor.shape().is_empty() { Ok(Dims::new()) } else { tensor.integers() }
}

fn record(value: &Value) -> Result<(i32, &[Value])> {
    value.view().record().ok_or_else(|| value.view().mismatch("a tuple or algebraic data"))
}

impl Machine {
    /// `args` are as many as the function's parameters.
    pub(super) fn run(
        &self,
        function_index: usize,
        args: impl Iterator<Item = Result<Value>>,
    ) -> Result<Value> {
        let function = &self.program.functions[function_index];
        let mut usage = stack::enter(&function.name, function.registers)?;
        scratch::with(|scratch| {
            let (registers, frames) = (&mut scratch.values, &mut scratch.frames);
            for arg in args {
                registers.push(arg?);
            }
            registers.resize_with(function.registers, Value::default);
            let (mut next, mut base) = (function.start, 0);
            loop {
                let (instruction, own) = (&self.program.code[next], &mut registers[base..]);
                next += 1;
                match *instruction {
                    Instruction::Goto { target } => next = target,
                    Instruction::If { left, right, target_if_equal, target_otherwise } => {
                        // Tags have 32 bits, and TVM compares no more.
                        let is_equal = integer(&own[left])? as i32 == integer(&own[right])? as i32;
                        next = if is_equal { target_if_equal } else { target_otherwise };
                    }
                    Instruction::Call { ref callee, ref args, to, is_tail } => {
                        // A loop need not have a kernel in it.
                        cancel::check()?;
                        let (index, args) = self.resolve(callee, args, own)?;
                        let callee = &self.program.functions[index];
                        if is_tail {
                            usage.shrink(registers.len() - base);
                            registers.truncate(base);
                        } else {
                            frames.push(Frame {
                                resume_at: next,
                                first_register: base,
                                result: Some(to),
                            });
                        }
                        usage.grow(&callee.name, callee.registers)?;
                        (next, base) = (callee.start, registers.len());
                        registers.extend(args);
                        registers.resize_with(base + callee.registers, Value::default);
                    }
                    Instruction::Return(register) => {
                        let value = mem::take(&mut own[register]);
                        let Some(Frame { resume_at, first_register, result: Some(to) }) =
                            frames.pop()
                        else {
                            return Ok(value);
                        };
                        usage.shrink(registers.len() - base);
                        registers.truncate(base);
                        (next, base) = (resume_at, first_register);
                        registers[base + to] = value;
                    }
                    _ => self.step(instruction, own)?,
                }
            }
        })
    }

    /// The function that a call means, and all its arguments.
    fn resolve(
        &self,
        callee: &Given<usize>,
        args: &[usize],
        own: &[Value],
    ) -> Result<(usize, SmallVec<[Value; 8]>)> {
        let (index, captured): (_, &[Value]) = match *callee {
            Given::Fixed(index) => (index, &[]),
            Given::InRegister(register) => {
                let closure: &Native<Closure> = own[register].get()?;
                ensure!(
                    Arc::ptr_eq(&closure.program, &self.program),
                    VALUE,
                    "the closure is another model's"
                );
                (closure.function_index, closure.captured.get()?)
            }
        };
        let (function, given) = (&self.program.functions[index], captured.len() + args.len());
        let arity = function.parameters.len();
        ensure!(given == arity, TYPE, "{}: expected {arity} arguments, got {given}", function.name);
        Ok((index, captured.iter().chain(args.iter().map(|arg| &own[*arg])).cloned().collect()))
    }

    /// Carries out an instruction after which the next one runs.
    #[inline(always)]
    fn step(&self, instruction: &Instruction, own: &mut [Value]) -> Result<()> {
        let gather = |registers| Self::gather(registers, own);
        let (to, value) = match *instruction {
            Instruction::Kernel { index, ref args, has_one_output } => {
                return self.call_kernel(index, args, has_one_output, own);
            }
            Instruction::Move { from, to } => (to, own[from].clone()),
            Instruction::Clear(register) => (register, Value::NONE),
            Instruction::Integer { value, to } => (to, Value::int(value)),
            Instruction::Constant { index, to } => (to, self.constants[index].clone()),
            Instruction::Storage { ref bytes, device_index, to } => {
                let bytes = match *bytes {
                    Given::Fixed(bytes) => bytes,
                    Given::InRegister(register) => size(&own[register])?,
                };
                let storage =
                    Storage::allocate(self.devices[device_index], bytes, Purpose::InStreamOrder)?;
                (to, Value::from_object(storage.into_object()))
            }
            Instruction::Tensor { storage, offset, ref shape, dtype, to } => {
                let (storage, offset) =
                    (Storage::of(own[storage].view())?.clone(), size(&own[offset])?);
                let tensor = match shape {
                    Given::Fixed(shape) => Tensor::in_storage(storage, offset, shape, dtype),
                    Given::InRegister(register) => Tensor::in_storage(
                        storage,
                        offset,
                        layout::unsigned(&extents(&own[*register])?)?,
                        dtype,
                    ),
                };
                (to, tensor?.into())
            }
            Instruction::Reshape { tensor, shape, to } => {
                let tensor: Tensor = own[tensor].get()?;
                (to, tensor.reshape(layout::unsigned(&extents(&own[shape])?)?)?.into())
            }
            Instruction::ShapeOf { tensor, to } => {
                let shape = own[tensor].get::<TensorRef<'_>>()?.signed_shape();
                (to, Tensor::from_slice(shape, [shape.len()])?.into())
            }
            Instruction::Copy { tensor, device_index, to } => (
                to,
                own[tensor].get::<TensorRef<'_>>()?.copy_to(self.devices[device_index])?.into(),
            ),
            Instruction::Record { tag: 0, ref fields, to } => (to, Value::array(gather(fields))?),
            Instruction::Record { tag, ref fields, to } => (to, Value::adt(tag, gather(fields))?),
            Instruction::Field { record: from, index, to } => {
                let (_, fields) = record(&own[from])?;
                let count = fields.len();
                (
                    to,
                    fields.get(index).cloned().ok_or_else(|| {
                        error!(INDEX, "expected more than {index} fields, got {count}")
                    })?,
                )
            }
            Instruction::Tag { record: from, to } => (to, Value::int(record(&own[from])?.0.into())),
            Instruction::Closure { function_index, ref captured, to } => {
                let captured = Value::array(gather(captured))?;
                (
                    to,
                    Native::new(Closure {
                        program: self.program.clone(),
                        function_index,
                        captured,
                    })?
                    .into(),
                )
            }
            Instruction::Fatal => fail!(RUNTIME, "no pattern of a `match` fits its value"),
            Instruction::Call { .. }
            | Instruction::If { .. }
            | Instruction::Goto { .. }
            | Instruction::Return(_) => {
                unreachable!("`run` handles jumps")
            }
        };
        own[to].set(value);
        Ok(())
    }

    fn gather<'a>(registers: &'a [usize], own: &'a [Value]) -> impl Iterator<Item = Result<Value>> {
        registers.iter().map(|register| Ok(own[*register].clone()))
    }

    #[inline]
    fn call_kernel(
        &self,
        index: usize,
        args: &[usize],
        has_one_output: bool,
        own: &[Value],
    ) -> Result<()> {
        let mut flat = SmallVec::<[ValueRef<'_>; 16]>::new();
        for arg in args.iter().map(|register| &own[*register]) {
            match arg.view().record() {
                Some((_, fields)) => flat.extend(fields.iter().map(Value::as_ref)),
                None => flat.push(arg.as_ref()),
            }
        }
        // Kernels were never tried on an empty output, as TVM leaves such calls out.
        let output = flat
            .last()
            .filter(|_| has_one_output)
            .map(ValueRef::get::<TensorRef<'_>>)
            .transpose()?;
        if output.is_some_and(TensorRef::is_empty) {
            return Ok(());
        }
        self.kernels[index].call_into(&flat, &mut Value::default())
    }
}
