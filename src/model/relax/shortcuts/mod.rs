//! Does the work of the commonest built-ins with their operands already decoded, and several at a time.
//!
//! Those calls are most of a small model's time. The instructions stay in the program, and run if a
//! shortcut fails, so every error is still the built-in's own.

mod finder;

pub(super) use finder::Linked;
use smallvec::SmallVec;

use super::destinations::Destinations;
use super::heap::{self, Heap};
use super::steady::STEERING;
use crate::base::{DataType, Device};
use crate::device::pool::Purpose;
use crate::object::Value;
use crate::tensor::layout::{self, Dims};
use crate::tensor::{Storage, Tensor};

pub(super) struct Shortcut {
    step: Step,
    result: Option<usize>,
    /// The instruction after the last one that it stands for.
    next: usize,
}

/// A `usize` is a register unless it says otherwise.
enum Step {
    NewHeap { len: usize },
    CheckTensor { tensor: usize, rank: usize, dtype: DataType },
    MatchShape { tensor: usize, pattern: Extents },
    Load { heap: usize, code: i64, operand: i64 },
    Reshape { tensor: usize, shape: Extents },
    Allocate(Allocation),
}

struct Allocation {
    memory: Memory,
    shape: Extents,
    dtype: DataType,
    /// The position of the function's result that it becomes.
    output: Option<usize>,
}

enum Memory {
    /// A storage that nothing but this tensor uses.
    New(Device, Extents, DataType),
    InRegister(usize),
}

struct Extents {
    /// The register of the shape heap, unless the shape is a constant.
    heap: Option<usize>,
    /// For each axis, the code and the operand that the heap takes.
    axes: SmallVec<[(i64, i64); 4]>,
}

#[inline(always)]
fn heap_in(register: Option<usize>, registers: &[Value]) -> Option<Heap<'_>> {
    let Some(at) = register else { return Some(Heap::EMPTY) };
    Heap::within(registers[at].view())
}

#[inline(always)]
fn tensor_in(register: usize, registers: &[Value]) -> Option<&Tensor> {
    registers[register].view().object().and_then(Tensor::downcast)
}

impl Extents {
    #[inline(always)]
    fn load<'a>(&self, registers: &[Value], room: &'a mut Dims<i64>) -> Option<&'a [usize]> {
        let heap = heap_in(self.heap, registers)?;
        for &(code, operand) in &self.axes {
            room.push(heap.load(code, operand).ok()?);
        }
        layout::unsigned(room).ok()
    }

    #[inline(always)]
    fn unify(&self, registers: &[Value], shape: &[i64]) -> Option<()> {
        let heap = heap_in(self.heap, registers).filter(|_| shape.len() == self.axes.len())?;
        let agrees = |(&found, &(code, operand))| {
            heap.unify(found, code, operand).is_ok_and(|expected| expected == found)
        };
        shape.iter().zip(&self.axes).all(agrees).then_some(())
    }
}

impl Shortcut {
    /// Gives the instruction to go on at, or else leaves the built-ins to do it all.
    #[inline]
    pub(super) fn run(
        &self,
        registers: &mut [Value],
        spare_heaps: Option<&mut Vec<Tensor>>,
        destinations: Option<&mut Destinations>,
    ) -> Option<usize> {
        let value = match self.step {
            Step::NewHeap { len } => heap::reusing(spare_heaps?, len)?.into(),
            Step::CheckTensor { tensor, rank, dtype } => {
                let tensor = tensor_in(tensor, registers)?;
                ((tensor.shape().len(), tensor.dtype()) == (rank, dtype)).then_some(Value::NONE)?
            }
            Step::MatchShape { tensor, ref pattern } => {
                pattern.unify(registers, tensor_in(tensor, registers)?.as_ref().signed_shape())?;
                Value::NONE
            }
            Step::Load { heap, code, operand } => {
                Value::int(heap_in(Some(heap), registers)?.load(code, operand).ok()?)
            }
            Step::Reshape { tensor, ref shape } => {
                let tensor = tensor_in(tensor, registers)?;
                tensor.reshape(shape.load(registers, &mut Dims::new())?).ok()?.into()
            }
            Step::Allocate(ref allocation) => allocation.run(registers, destinations)?.into(),
        };
        if let Some(at) = self.result {
            registers[at].set(value);
        }
        Some(self.next)
    }
}

impl Allocation {
    #[inline]
    fn run(&self, registers: &[Value], destinations: Option<&mut Destinations>) -> Option<Tensor> {
        let mut room = Dims::new();
        let shape = self.shape.load(registers, &mut room)?;
        if let Some(tensor) = destinations.and_then(|all| self.take_from(all, shape)) {
            return Some(tensor);
        }
        let storage = match self.memory {
            Memory::New(device, ref size, dtype) => {
                let bytes = layout::byte_len(size.load(registers, &mut Dims::new())?, dtype);
                Storage::allocate(device, bytes.ok()?, Purpose::InStreamOrder).ok()?
            }
            Memory::InRegister(at) => Storage::of(registers[at].view()).ok()?.clone(),
        };
        Tensor::in_storage(storage, 0, shape, self.dtype).ok()
    }

    /// The caller's own tensor for this result, if that fits.
    fn take_from(&self, destinations: &mut Destinations, shape: &[usize]) -> Option<Tensor> {
        let given = destinations.get_mut(self.output?)?.take()?;
        let Memory::New(device, ..) = self.memory else { return None };
        // In a tensor of another type, indices would escape the rule that keeps them private.
        let fits = given.device() == device
            && (given.dtype() == self.dtype || !STEERING.contains(&self.dtype));
        given.view(shape, self.dtype, 0).ok().filter(|it| fits && it.byte_len() == given.byte_len())
    }
}
