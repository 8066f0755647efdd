//! The shape heap, a tensor of integers through which a function passes extents around.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::base::{DataType, Device, Result, error, fail};
use crate::object::ValueRef;
use crate::object::convert::sealed;
use crate::tensor::Tensor;

/// The values of a function's symbolic extents. An instrument or a callee may share it between threads.
pub(crate) struct Heap<'a>(&'a [AtomicI64]);

impl sealed::Parameter for Heap<'_> {
    type Borrowed<'a> = Heap<'a>;
}

impl<'a> sealed::FromValue<'a> for Heap<'a> {
    #[inline(always)]
    fn from_value(value: &'a ValueRef<'_>) -> Result<Self> {
        Self::within(value).ok_or_else(|| value.mismatch("a shape heap"))
    }
}

/// A heap of `len` slots from among a thread's `spares`, or else a new one that joins them.
#[inline]
pub(super) fn reusing(spares: &mut Vec<Tensor>, len: usize) -> Option<Tensor> {
    let spare = spares.iter().find(|heap| heap.shape() == [len] && heap.is_unshared());
    spare.cloned().or_else(|| add_spare(spares, len))
}

/// Spares are not from the pool, whose figures would show them as in use.
#[cold]
fn add_spare(spares: &mut Vec<Tensor>, len: usize) -> Option<Tensor> {
    const MOST_SPARES: usize = 8;
    const MOST_SLOTS: usize = 1 << 10;
    #[derive(Clone, Default)]
    #[repr(align(64))]
    struct Line(#[expect(dead_code, reason = "used through a tensor")] [i64; 8]);

    let mut lines = (len <= MOST_SLOTS).then(|| vec![Line::default(); len / 8 + 1])?;
    let data = lines.as_mut_ptr().cast();
    // SAFETY: the lines hold `len` integers, and only the tensor uses them.
    let heap =
        unsafe { Tensor::from_raw_parts(data, 0, &[len], None, DataType::I64, Device::CPU, lines) };
    spares.truncate(MOST_SPARES - 1);
    spares.insert(0, heap.ok()?);
    spares.first().cloned()
}

impl<'a> Heap<'a> {
    pub(super) const EMPTY: Self = Self(&[]);
    /// The code for an operand that is the extent itself.
    pub(super) const IMMEDIATE: i64 = 0;

    /// A function that has no symbolic extents passes none for its heap.
    #[inline(always)]
    pub(super) fn within(value: &'a ValueRef<'_>) -> Option<Self> {
        let Some(tensor) = value.object().and_then(Tensor::downcast) else {
            return value.is_none().then_some(Self::EMPTY);
        };
        let (storage, raw) = (tensor.storage(), tensor.as_ref().raw());
        let is_vector = (tensor.dtype(), tensor.device(), raw.ndim)
            == (DataType::I64, Device::CPU, 1)
            && tensor.as_ref().is_kernel_ready();
        let is_writable =
            storage.access.is_always_native() && !storage.is_weight && !tensor.is_read_only();
        if !(is_vector && is_writable) || raw.data.is_null() {
            return None;
        }
        // SAFETY: the tensor is an aligned vector of this many integers, of which no slice can exist.
        Some(Self(unsafe { std::slice::from_raw_parts(raw.data.cast(), tensor.shape()[0]) }))
    }

    #[inline]
    fn slot(&self, index: i64) -> Result<&AtomicI64> {
        self.0.get(index as usize).ok_or_else(|| {
            error!(INDEX, "expected a slot of a shape heap of {}, got {index}", self.0.len())
        })
    }

    #[inline]
    pub(crate) fn load(&self, code: i64, operand: i64) -> Result<i64> {
        match code {
            Self::IMMEDIATE => Ok(operand),
            1 => self.slot(operand).map(|slot| slot.load(Relaxed)),
            _ => fail!(VALUE, "expected a shape code of 0 or 1, got {code}"),
        }
    }

    /// Records or compares `found`, and returns the value that it should have had.
    #[inline]
    pub(crate) fn unify(&self, found: i64, code: i64, operand: i64) -> Result<i64> {
        match code {
            0 => Ok(operand),
            1 => self.slot(operand).map(|slot| slot.store(found, Relaxed)).map(|()| found),
            2 => Ok(found),
            3 => self.slot(operand).map(|slot| slot.load(Relaxed)),
            _ => fail!(VALUE, "expected a match code from 0 to 3, got {code}"),
        }
    }
}
