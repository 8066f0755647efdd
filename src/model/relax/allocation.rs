//! Makes a tensor in one step, where a program takes up to four calls of built-ins to do it.
//!
//! Those calls are most of a small model's time. The instructions stay in the program, and run if the
//! shortcut fails, so every error is still the built-in's own.

use smallvec::SmallVec;

use super::bytecode::{Instruction, Operand};
use super::destinations::{Destinations, results_by_register};
use super::executable::{Body, Program};
use super::heap::Heap;
use crate::base::{DataType, Device, FastMap};
use crate::device::pool::Purpose;
use crate::function::{Function, registry};
use crate::object::Value;
use crate::object::convert::sealed;
use crate::tensor::layout::{self, Dims};
use crate::tensor::{Storage, Tensor};

const MAKE_SHAPE: &str = "vm.builtin.make_shape";
const ALLOC_STORAGE: &str = "vm.builtin.alloc_storage";
const ALLOC_TENSOR: &str = "vm.builtin.alloc_tensor";

pub(super) struct Allocation {
    memory: Memory,
    tensor: Layout,
    result: usize,
    /// The position of the function's result that it becomes.
    output: Option<usize>,
    /// The instruction after the last one that it stands for.
    next: usize,
}

enum Memory {
    /// A storage that nothing but this tensor uses.
    New(Device, Layout),
    InRegister(usize),
}

struct Layout {
    /// The register of the shape heap, unless the shape is a constant.
    heap: Option<usize>,
    /// For each axis, the code and the operand that the heap takes.
    extents: SmallVec<[(i64, i64); 4]>,
    dtype: DataType,
}

impl Layout {
    #[inline(always)]
    fn shape<'a>(&self, registers: &[Value], room: &'a mut Dims<i64>) -> Option<&'a [usize]> {
        let heap = match self.heap {
            Some(at) => sealed::FromValue::from_value(registers[at].view()).ok()?,
            None => Heap::EMPTY,
        };
        for &(code, operand) in &self.extents {
            room.push(heap.load(code, operand).ok()?);
        }
        layout::unsigned(room).ok()
    }
}

impl Allocation {
    /// Gives the instruction to go on at, or changes nothing.
    #[inline]
    pub(super) fn run(
        &self,
        registers: &mut [Value],
        destinations: Option<&mut Destinations>,
    ) -> Option<usize> {
        if let Some(tensor) = destinations.and_then(|all| self.take_from(all, registers)) {
            registers[self.result].set(tensor.into());
            return Some(self.next);
        }
        let storage = match &self.memory {
            Memory::New(device, size) => {
                let bytes = layout::byte_len(size.shape(registers, &mut Dims::new())?, size.dtype);
                Storage::allocate(*device, bytes.ok()?, Purpose::InStreamOrder).ok()?
            }
            Memory::InRegister(at) => Storage::of(registers[*at].view()).ok()?.clone(),
        };
        let mut room = Dims::new();
        let shape = self.tensor.shape(registers, &mut room)?;
        let tensor = Tensor::in_storage(storage, 0, shape, self.tensor.dtype).ok()?;
        registers[self.result].set(tensor.into());
        Some(self.next)
    }

    /// The caller's own tensor for this result, if that fits.
    fn take_from(&self, destinations: &mut Destinations, registers: &[Value]) -> Option<Tensor> {
        let given = destinations.get_mut(self.output?)?.take()?;
        let Memory::New(device, _) = self.memory else { return None };
        let mut room = Dims::new();
        let shape = self.tensor.shape(registers, &mut room)?;
        let view = given.view(shape, self.tensor.dtype, 0).ok()?;
        (view.byte_len() == given.byte_len() && given.device() == device).then_some(view)
    }
}

/// What a program has been linked to.
pub(super) struct Linked<'a> {
    pub(super) program: &'a Program,
    pub(super) callees: &'a [Function],
    pub(super) constants: &'a [Value],
    /// The model's devices, with the host last.
    pub(super) devices: &'a [Device],
}

impl Linked<'_> {
    /// For each instruction, the allocation that starts there. The list may end early.
    pub(super) fn allocations(&self) -> Vec<Option<Box<Allocation>>> {
        let [make_shape, alloc_storage, alloc_tensor] =
            [MAKE_SHAPE, ALLOC_STORAGE, ALLOC_TENSOR].map(|name| self.built_in(name));
        if alloc_tensor.is_none() {
            return Vec::new();
        }
        let starts = self.program.functions.iter().filter_map(|function| match function.body {
            Body::Bytecode(start) => Some(start),
            _ => None,
        });
        let ends = starts.clone().skip(1).chain([self.program.code.instructions.len()]);
        let in_function = |(start, end)| {
            let reads = self.count_reads(start, end);
            let outputs = results_by_register(self.program, start..end);
            let finder =
                Finder { linked: self, reads, outputs, make_shape, alloc_storage, alloc_tensor };
            (start..end).map(move |at| finder.allocation(at).map(Box::new))
        };
        starts.zip(ends).flat_map(in_function).collect()
    }

    /// The declaration of `name`, unless the user or the library has put another function in its place.
    fn built_in(&self, name: &str) -> Option<usize> {
        let index = self.program.functions.iter().position(|function| function.name == name)?;
        (registry::original(name)?.object() == self.callees[index].object()).then_some(index)
    }

    fn count_reads(&self, start: usize, end: usize) -> FastMap<usize, usize> {
        let mut reads = FastMap::default();
        let mut read = |register: usize| *reads.entry(register).or_default() += 1;
        for instruction in &self.program.code.instructions[start..end] {
            match instruction {
                Instruction::Call { operands, .. } => {
                    for operand in &self.program.code.operands[operands.clone()] {
                        if let Operand::Register(register) = operand {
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

/// Recognises allocations in one function. Its methods move `at` past what they have matched.
struct Finder<'a> {
    linked: &'a Linked<'a>,
    /// How often each register is read. A shortcut leaves out only values that it alone would read.
    reads: FastMap<usize, usize>,
    outputs: FastMap<usize, usize>,
    make_shape: Option<usize>,
    alloc_storage: Option<usize>,
    alloc_tensor: Option<usize>,
}

/// A call that makes a shape: its result's register, and its operands.
type ShapeCall<'a> = (usize, &'a [Operand]);

impl Finder<'_> {
    fn allocation(&self, start: usize) -> Option<Allocation> {
        let mut next = start;
        let new = self.storage(&mut next).or_else(|| {
            next = start;
            None
        });
        let made = self.call(self.make_shape, &mut next);
        let (result, operands) = self.call(self.alloc_tensor, &mut next)?;
        let [Operand::Register(storage), Operand::Immediate(0), shape, dtype] = *operands else {
            return None;
        };
        let memory = match new {
            None => Memory::InRegister(storage),
            Some((register, memory)) if register == storage && self.is_read_once(register) => {
                memory
            }
            Some(_) => return None,
        };
        let output = self.outputs.get(&result).copied();
        Some(Allocation { memory, tensor: self.layout(made, shape, dtype)?, result, output, next })
    }

    fn storage(&self, at: &mut usize) -> Option<(usize, Memory)> {
        let made = self.call(self.make_shape, at);
        let (result, operands) = self.call(self.alloc_storage, at)?;
        let [Operand::Context, shape, Operand::Immediate(device), dtype, ref scope @ ..] =
            *operands
        else {
            return None;
        };
        if let Some(&scope) = scope.first() {
            self.constant(scope).filter(|scope| scope.view().text_bytes() == Some(b"global"))?;
        }
        let devices = self.linked.devices;
        let device = if device == -1 { devices.last() } else { devices.get(device as usize) };
        Some((result, Memory::New(*device?, self.layout(made, shape, dtype)?)))
    }

    fn layout(
        &self,
        made: Option<ShapeCall<'_>>,
        shape: Operand,
        dtype: Operand,
    ) -> Option<Layout> {
        let dtype = self.constant(dtype)?.get().ok()?;
        let Some((register, operands)) = made else {
            let extents = self.constant(shape)?.view().extents()?;
            let extents = extents.iter().map(|extent| (Heap::IMMEDIATE, *extent)).collect();
            return Some(Layout { heap: None, extents, dtype });
        };
        let [Operand::Register(heap), Operand::Immediate(rank), ref pairs @ ..] = *operands else {
            return None;
        };
        let extent = |pair: &[Operand]| match *pair {
            [Operand::Immediate(code), Operand::Immediate(operand)] => Some((code, operand)),
            _ => None,
        };
        let extents: SmallVec<_> = pairs.chunks(2).map(extent).collect::<Option<_>>()?;
        let is_this_shape = matches!(shape, Operand::Register(read) if read == register);
        (is_this_shape && self.is_read_once(register) && extents.len() as i64 == rank)
            .then_some(Layout { heap: Some(heap), extents, dtype })
    }

    /// The result's register and the operands, if the instruction calls `wanted`.
    fn call(&self, wanted: Option<usize>, at: &mut usize) -> Option<(usize, &[Operand])> {
        let code = &self.linked.program.code;
        let Instruction::Call { result: Some(result), callee, ref operands } =
            code.instructions[*at]
        else {
            return None;
        };
        // A function ends with a return, so an instruction follows every call.
        *at += usize::from(Some(callee) == wanted);
        (Some(callee) == wanted).then(|| (result, &code.operands[operands.clone()]))
    }

    fn constant(&self, operand: Operand) -> Option<&Value> {
        let Operand::Constant(index) = operand else { return None };
        Some(&self.linked.constants[index])
    }

    fn is_read_once(&self, register: usize) -> bool {
        self.reads.get(&register) == Some(&1)
    }
}
