//! Runs bytecode. Frames are on the heap, since Relax writes its loops as recursion.

use std::{mem, slice};

use super::bytecode::Instruction;
use super::destinations::Destinations;
use super::executable::Body;
use super::instrument::observe;
use super::vm::{REGISTER, Vm};
use crate::base::{Context, Result, cancel, ensure, limits};
use crate::model::scratch::{Frame, Scratch};
use crate::model::stack::Entered;
use crate::object::{RawValue, Value, ValueRef};

impl Vm {
    /// Runs the function at `start`, whose registers are `scratch.values`.
    pub(super) fn interpret(
        &self,
        start: usize,
        scratch: &mut Scratch,
        usage: &mut Entered,
        mut destinations: Option<&mut Destinations>,
    ) -> Result<Value> {
        let Scratch { values: registers, arguments, frames, heaps } = scratch;
        let (mut next, mut base, instrument) = (start, 0, self.instrument.get());
        loop {
            let instruction = &self.program.code.instructions[next];
            next += 1;
            match *instruction {
                Instruction::Clear(register) => registers[base + register] = Value::NONE,
                Instruction::Call { result, callee, ref operands } => {
                    if let Some(Some(shortcut)) = self.shortcuts.get(next - 1)
                        && instrument.is_none()
                        && let Some(after) = shortcut.run(
                            &mut registers[base..],
                            frames.is_empty().then_some(heaps),
                            destinations.as_deref_mut().filter(|_| frames.is_empty()),
                        )
                    {
                        next = after;
                        continue;
                    }
                    let operands = &self.operands[operands.clone()];
                    if arguments.len() < operands.len() {
                        arguments.resize(operands.len(), RawValue::NONE);
                    }
                    let own = &registers[base..];
                    for (argument, operand) in arguments.iter_mut().zip(operands) {
                        *argument = *match operand.type_index {
                            REGISTER => &own[operand.payload as usize].view().raw,
                            _ => operand,
                        };
                    }
                    // SAFETY: each is owned by the VM, or by a register that stays set during the call.
                    let args = unsafe {
                        slice::from_raw_parts(
                            arguments.as_ptr().cast::<ValueRef<'_>>(),
                            operands.len(),
                        )
                    };
                    let declaration = &self.program.functions[callee];
                    if let Some(instrument) = &instrument {
                        let value =
                            observe(instrument, &declaration.name, &self.callees[callee], args)?;
                        if let Some(at) = result {
                            registers[base + at] = value;
                        }
                    } else if let Body::Bytecode(start) = declaration.body
                        && !declaration.is_replayed
                    {
                        // A loop need not have a kernel in it.
                        cancel::check()?;
                        self.check_arity(callee, args.len())?;
                        let (depth, end) =
                            (frames.len() + 1, registers.len() + declaration.registers);
                        usage.grow(&declaration.name, declaration.registers)?;
                        ensure!(
                            depth < limits::CALL_DEPTH,
                            RECURSION,
                            "{}: recursion reached its limit at a depth of {depth}",
                            declaration.name
                        );
                        frames.push(Frame { resume_at: next, first_register: base, result });
                        (next, base) = (start, registers.len());
                        for arg in args {
                            registers.push(arg.keep()?);
                        }
                        registers.resize_with(end, Value::default);
                    } else {
                        let mut unused = Value::NONE;
                        let place = result.map_or(&mut unused, |at| &mut registers[base + at]);
                        self.callees[callee].call_into(args, place)?;
                    }
                }
                Instruction::Return(register) => {
                    let value = register
                        .map_or(Value::NONE, |register| mem::take(&mut registers[base + register]));
                    let Some(caller) = frames.pop() else { return Ok(value) };
                    usage.shrink(registers.len() - base);
                    registers.truncate(base);
                    (next, base) = (caller.resume_at, caller.first_register);
                    if let Some(register) = caller.result {
                        registers[base + register] = value;
                    }
                }
                Instruction::Goto(target) => next = target,
                Instruction::If { condition, target } => {
                    if !registers[base + condition]
                        .get::<bool>()
                        .context(|| "the condition of an `if`")?
                    {
                        next = target;
                    }
                }
            }
        }
    }
}
