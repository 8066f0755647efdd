//! Tensors that share another's memory.

use std::ops::{Bound, RangeBounds};

use super::layout::{self, Dims};
use super::owned::Placement;
use super::{Keeper, Storage, Tensor};
use crate::base::{Context, DataType, Result, ensure, limits};
use crate::device::{Descriptor, DeviceState, KERNEL_ALIGNMENT};

impl Tensor {
    /// The same elements in another shape.
    ///
    /// # Errors
    /// If the number of elements differs, or the tensor is not contiguous.
    #[inline]
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let (shape, own) = (shape.as_ref(), self.shape());
        let count = shape.iter().try_fold(1usize, |count, extent| count.checked_mul(*extent));
        ensure!(
            count == Some(self.len()),
            VALUE,
            "reshape: cannot view the shape {own:?} as {shape:?}"
        );
        if self.0.kernel_ready && count != Some(0) && shape.len() <= limits::RANK {
            // SAFETY: the view has the same elements as this tensor, and no extent is above their number.
            return Ok(unsafe { self.derive(0, shape, None, self.dtype()) });
        }
        self.view(shape, self.dtype(), 0)
    }

    /// Part of a contiguous tensor's bytes, from `byte_offset` on, as a compact tensor of any type.
    ///
    /// # Errors
    /// If the view reaches outside this tensor, or this tensor is not contiguous.
    #[inline]
    pub fn view(
        &self,
        shape: impl AsRef<[usize]>,
        dtype: DataType,
        byte_offset: usize,
    ) -> Result<Self> {
        self.bounded_view(shape.as_ref(), None, dtype, byte_offset).context(|| "view")
    }

    /// A contiguous tensor's elements in any layout. Strides count elements, and may be negative.
    ///
    /// # Errors
    /// If the view reaches outside this tensor, or this tensor is not contiguous.
    pub fn as_strided(
        &self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
        byte_offset: usize,
    ) -> Result<Self> {
        self.bounded_view(shape.as_ref(), Some(strides.as_ref()), self.dtype(), byte_offset)
            .context(|| "as_strided")
    }

    #[inline]
    fn bounded_view(
        &self,
        shape: &[usize],
        strides: Option<&[isize]>,
        dtype: DataType,
        offset: usize,
    ) -> Result<Self> {
        let (own, len) = (self.strides(), self.byte_len());
        ensure!(
            self.is_contiguous(),
            VALUE,
            "expected a contiguous tensor, got the strides {own:?}"
        );
        let span = match strides {
            Some(strides) => layout::span(shape, strides, dtype)?,
            None => 0..layout::byte_len(shape, dtype)? as isize,
        };
        let (start, end) = (offset as i128 + span.start as i128, offset as i128 + span.end as i128);
        ensure!(
            start >= 0 && end <= len as i128,
            VALUE,
            "bytes {start} to {end} are outside a tensor of {len} bytes"
        );
        // SAFETY: the view lies within this tensor's bytes.
        Ok(unsafe { self.derive(offset as isize, shape, strides, dtype) })
    }

    /// The part of the tensor where `axis` is within `range`.
    ///
    /// # Errors
    /// If the axis or the range is out of bounds, or elements are packed across bytes.
    pub fn slice(&self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        let mut shape = Dims::from_slice(self.shape());
        ensure!(
            axis < shape.len(),
            INDEX,
            "slice: expected an axis of the shape {shape:?}, got {axis}"
        );
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => shape[axis],
        };
        let extent = std::mem::replace(&mut shape[axis], end.wrapping_sub(start));
        ensure!(
            start <= end && end <= extent,
            INDEX,
            "slice: {start}..{end} is outside 0..{extent}"
        );
        let item = self.whole_bytes("slice")? as isize;
        let shift =
            if shape.contains(&0) { 0 } else { start as isize * self.strides()[axis] * item };
        // SAFETY: every element of the view is one of this tensor's.
        Ok(unsafe { self.derive(shift, &shape, Some(self.strides()), self.dtype()) })
    }

    /// The tensor with its axes in the given order.
    ///
    /// # Errors
    /// If `axes` does not name each axis once, or elements are packed across bytes.
    pub fn permute(&self, axes: impl AsRef<[usize]>) -> Result<Self> {
        let (axes, rank) = (axes.as_ref(), self.shape().len());
        let complete = axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
        ensure!(complete, VALUE, "permute: expected each of {rank} axes once, got {axes:?}");
        self.whole_bytes("permute")?;
        let shape: Dims<_> = axes.iter().map(|axis| self.shape()[*axis]).collect();
        let strides: Dims<_> = axes.iter().map(|axis| self.strides()[*axis]).collect();
        // SAFETY: the view has the same elements as this tensor.
        Ok(unsafe { self.derive(0, &shape, Some(&strides), self.dtype()) })
    }

    /// Whole bytes for each packed element, as classic TVM has it, if the pool's block is as long.
    pub(crate) fn unpacked_bytes(&self) -> Option<Self> {
        let storage = self.storage();
        let lead = self.0.raw.data.addr().checked_sub(storage.data().addr())?;
        let (dtype, offset) = (self.dtype(), lead.checked_add(self.byte_offset())?);
        let len = self.len().checked_mul(dtype.item_bits().div_ceil(8))?;
        let view = || Self::in_storage(storage.clone(), offset, &[len], DataType::U8).ok();
        dtype.item_size().is_none().then(view)?
    }

    fn whole_bytes(&self, operation: &str) -> Result<usize> {
        let dtype = self.dtype();
        dtype.item_size().ok_or_else(|| {
            crate::base::error!(UNSUPPORTED, "{operation}: {dtype} is packed across bytes")
        })
    }

    /// # Safety
    /// The layout does not overflow. With its first element `shift` bytes after this tensor's, the
    /// view stays within its memory.
    #[inline]
    unsafe fn derive(
        &self,
        shift: isize,
        shape: &[usize],
        strides: Option<&[isize]>,
        dtype: DataType,
    ) -> Self {
        let data = self.0.raw.data;
        let (data, byte_offset) = match self.byte_offset().checked_add_signed(shift) {
            Some(offset) => (data, offset),
            // Only imported addresses can have elements before `data`.
            None => (data.wrapping_byte_offset(shift), self.byte_offset()),
        };
        // SAFETY: the caller vouches that the layout was checked and stays within this tensor's
        // memory, which the cloned storage keeps. Either branch above moves the start by `shift`.
        self.hand_down(unsafe {
            Self::assemble(
                self.storage().clone(),
                Placement { data, byte_offset, shape, strides, dtype },
            )
        })
    }

    /// A new object for the same elements.
    pub(super) fn another_handle(&self) -> Self {
        let strides = (!self.0.kernel_ready).then(|| self.strides());
        // SAFETY: the layout is this tensor's own.
        unsafe { self.derive(0, self.shape(), strides, self.dtype()) }
    }

    /// The same elements in a form that, if they are aligned, a call need not adapt each time.
    ///
    /// # Errors
    /// If the device is absent.
    pub fn for_kernels(self) -> Result<Self> {
        if self.0.kernel_ready {
            return Ok(self);
        }
        Ok(self.folded(KERNEL_ALIGNMENT)?.unwrap_or(self))
    }

    /// A view of a contiguous tensor with its offset folded into `data`, if that leaves it aligned.
    pub(crate) fn folded(&self, alignment: usize) -> Result<Option<Self>> {
        let (address, device) = (self.as_ref().address(), self.device());
        let mut placement =
            Placement { byte_offset: 0, strides: None, ..self.as_ref().placement() };
        let mut storage = self.storage().clone();
        if self.is_empty() {
            placement.data = std::ptr::null_mut();
        } else if !self.is_contiguous() {
            return Ok(None);
        } else if device.uses_descriptors() {
            if !address.offset.is_multiple_of(DeviceState::of(device)?.api.info().offset_alignment)
            {
                return Ok(None);
            }
            let keeper =
                std::sync::Arc::new((Descriptor { address, len: self.byte_len() }, storage));
            placement.data = (&raw const keeper.0).cast_mut().cast();
            storage =
                Storage::foreign(device, Keeper::Boxed(Box::new(keeper)), self.is_read_only());
            // The storage inside waits for the device by itself.
            storage.release_at_once();
        } else if address.pointer().addr().is_multiple_of(alignment) {
            placement.data = address.pointer().cast();
        } else {
            return Ok(None);
        }
        // SAFETY: the view has the same elements as this tensor, whose storage it keeps.
        Ok(Some(self.hand_down(unsafe { Self::assemble(storage, placement) })))
    }
}
