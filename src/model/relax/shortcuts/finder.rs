//! Recognises the calls for which there are shortcuts.

use smallvec::SmallVec;

use super::{Allocation, Extents, Memory, Shortcut, Step};
use crate::base::{Device, FastMap};
use crate::function::{Function, registry};
use crate::model::relax::bytecode::Instruction;
use crate::model::relax::bytecode::Operand::{self, Constant, Context, Immediate, Register};
use crate::model::relax::destinations::results_by_register;
use crate::model::relax::executable::{Body, Program};
use crate::model::relax::heap::Heap;
use crate::object::Value;

/// What a program has been linked to.
pub(in crate::model::relax) struct Linked<'a> {
    pub(crate) program: &'a Program,
    pub(crate) callees: &'a [Function],
    pub(crate) constants: &'a [Value],
    /// The model's devices, with the host last.
    pub(crate) devices: &'a [Device],
}

impl Linked<'_> {
    /// For each instruction, the shortcut that starts there.
    pub(in crate::model::relax) fn shortcuts(&self) -> Vec<Option<Box<Shortcut>>> {
        let built_ins = &self.built_ins();
        let starts = self.program.functions.iter().filter_map(|function| match function.body {
            Body::Bytecode(start) => Some(start),
            _ => None,
        });
        let ends = starts.clone().skip(1).chain([self.program.code.instructions.len()]);
        let in_function = |(start, end)| {
            let reads = self.count_reads(start, end);
            let outputs = results_by_register(self.program, start..end);
            let finder = Finder { linked: self, built_ins, reads, outputs };
            (start..end).map(move |at| finder.shortcut(at).map(Box::new))
        };
        starts.zip(ends).flat_map(in_function).collect()
    }

    /// Each declaration's short name, unless the user or the library has put another function there.
    fn built_ins(&self) -> Vec<Option<&str>> {
        let declared = self.program.functions.iter().zip(self.callees);
        Vec::from_iter(declared.map(|(function, callee)| {
            let short = function.name.strip_prefix("vm.builtin.")?;
            (registry::original(&function.name)?.object() == callee.object()).then_some(short)
        }))
    }

    fn count_reads(&self, start: usize, end: usize) -> FastMap<usize, usize> {
        let mut reads = FastMap::default();
        let mut read = |register: usize| *reads.entry(register).or_default() += 1;
        for instruction in &self.program.code.instructions[start..end] {
            match instruction {
                Instruction::Call { operands, .. } => {
                    for operand in &self.program.code.operands[operands.clone()] {
                        if let Register(register) = operand {
                            read(*register);
                        }
                    }
                }
                Instruction::Return(Some(register))
                | Instruction::If { condition: register, .. } => read(*register),
                Instruction::Return(None) | Instruction::Clear(_) | Instruction::Goto(_) => {}
            }
        }
        reads
    }
}

/// Looks in one function. Its methods move `at` past what they have matched.
struct Finder<'a> {
    linked: &'a Linked<'a>,
    built_ins: &'a [Option<&'a str>],
    /// How often each register is read. A shortcut leaves out only values that it alone would read.
    reads: FastMap<usize, usize>,
    outputs: FastMap<usize, usize>,
}

struct Call<'a> {
    name: &'a str,
    result: Option<usize>,
    operands: &'a [Operand],
}

impl Finder<'_> {
    fn shortcut(&self, start: usize) -> Option<Shortcut> {
        let mut next = start;
        let new = self.storage(&mut next);
        next = if new.is_some() { next } else { start };
        let made = self.call_of("make_shape", &mut next);
        let Call { name, result, operands } = self.call(next)?;
        let is_alone = next == start;
        let step = match (name, operands) {
            ("alloc_tensor", &[Register(storage), Immediate(0), shape, dtype]) => {
                let memory = match new {
                    None => Memory::InRegister(storage),
                    Some((register, memory)) => {
                        (register == storage && self.is_read_once(register)).then_some(memory)?
                    }
                };
                let (shape, dtype) = (self.shape(made, shape)?, self.constant(dtype)?.get().ok()?);
                let output = self.outputs.get(&result?).copied();
                Step::Allocate(Allocation { memory, shape, dtype, output })
            }
            ("reshape", &[Register(tensor), shape]) if new.is_none() => {
                Step::Reshape { tensor, shape: self.shape(made, shape)? }
            }
            _ if !is_alone => return None,
            ("alloc_shape_heap", &[Context, Immediate(len)]) => {
                Step::NewHeap { len: len.try_into().ok()? }
            }
            ("check_tensor_info", &[Register(tensor), Immediate(rank), dtype, _place]) => {
                let (rank, dtype) = (rank.try_into().ok()?, self.constant(dtype)?.get().ok()?);
                Step::CheckTensor { tensor, rank, dtype }
            }
            ("match_shape", &[Register(tensor), ref pattern @ .., _place]) => {
                Step::MatchShape { tensor, pattern: extents(pattern)? }
            }
            ("make_prim_value", &[Register(heap), Immediate(code), Immediate(operand)]) => {
                Step::Load { heap, code, operand }
            }
            _ => return None,
        };
        Some(Shortcut { step, result, next: next + 1 })
    }

    fn storage(&self, at: &mut usize) -> Option<(usize, Memory)> {
        let made = self.call_of("make_shape", at);
        let Call { result, operands, .. } = self.call_of("alloc_storage", at)?;
        let [Context, shape, Immediate(device), dtype, ref scope @ ..] = *operands else {
            return None;
        };
        if let Some(&scope) = scope.first() {
            self.constant(scope).filter(|scope| scope.view().text_bytes() == Some(b"global"))?;
        }
        let devices = self.linked.devices;
        let device = if device == -1 { devices.last() } else { devices.get(device as usize) };
        let dtype = self.constant(dtype)?.get().ok()?;
        Some((result?, Memory::New(*device?, self.shape(made, shape)?, dtype)))
    }

    /// `made` is a call of `make_shape` just before the one that has this operand.
    fn shape(&self, made: Option<Call<'_>>, shape: Operand) -> Option<Extents> {
        let Some(Call { result, operands, .. }) = made else {
            let extents = self.constant(shape)?.view().extents()?;
            let axes = extents.iter().map(|extent| (Heap::IMMEDIATE, *extent)).collect();
            return Some(Extents { heap: None, axes });
        };
        let Register(read) = shape else { return None };
        extents(operands).filter(|_| result == Some(read) && self.is_read_once(read))
    }

    /// The instruction, if it calls a built-in.
    fn call(&self, at: usize) -> Option<Call<'_>> {
        let code = &self.linked.program.code;
        let Instruction::Call { result, callee, ref operands } = code.instructions[at] else {
            return None;
        };
        let name = self.built_ins[callee]?;
        Some(Call { name, result, operands: &code.operands[operands.clone()] })
    }

    fn call_of(&self, name: &str, at: &mut usize) -> Option<Call<'_>> {
        // A function ends with a return, so an instruction follows every call.
        self.call(*at).filter(|call| call.name == name).inspect(|_| *at += 1)
    }

    fn constant(&self, operand: Operand) -> Option<&Value> {
        let Constant(index) = operand else { return None };
        Some(&self.linked.constants[index])
    }

    fn is_read_once(&self, register: usize) -> bool {
        self.reads.get(&register) == Some(&1)
    }
}

/// Reads a heap, a rank, and a code and an operand for each axis.
fn extents(operands: &[Operand]) -> Option<Extents> {
    let [Register(heap), Immediate(rank), ref pairs @ ..] = *operands else { return None };
    let axis = |pair: &[Operand]| match *pair {
        [Immediate(code), Immediate(operand)] => Some((code, operand)),
        _ => None,
    };
    let axes: SmallVec<_> = pairs.chunks(2).map(axis).collect::<Option<_>>()?;
    (axes.len() as i64 == rank).then_some(Extents { heap: Some(heap), axes })
}
