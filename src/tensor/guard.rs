use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::{Claim, Tensor, Use};
use crate::base::{Element, Result, ensure, error};

/// A tensor's elements as `&[T]`. While it lives, nothing writes to the tensor's memory.
pub struct ReadGuard<'a, T> {
    elements: NonNull<[T]>,
    _claim: Claim<'a>,
}

/// A tensor's elements as `&mut [T]`. While it lives, nothing else uses the tensor's memory.
pub struct WriteGuard<'a, T>(ReadGuard<'a, T>);

// SAFETY: a guard is as good as a slice, and any thread may end its claim.
unsafe impl<T: Element> Send for ReadGuard<'_, T> {}
// SAFETY: a shared guard gives only `&[T]`, and every `Element` is `Sync`.
unsafe impl<T: Element> Sync for ReadGuard<'_, T> {}

impl Tensor {
    /// Borrows the elements of a contiguous CPU tensor.
    ///
    /// # Errors
    /// If `T` is not the tensor's type, the tensor is elsewhere, strided or misaligned, a stored
    /// `bool` is neither 0 nor 1, or the memory may be written meanwhile: by a [`WriteGuard`], a
    /// kernel, or the owner of imported memory. [`to_vec`](Self::to_vec) has fewer conditions.
    pub fn read<T: Element>(&self) -> Result<ReadGuard<'_, T>> {
        self.as_ref().expect_type::<T>("read")?;
        self.guard(Use::Slice)
    }

    /// Borrows the elements of a contiguous CPU tensor mutably.
    ///
    /// # Errors
    /// As for [`read`](Self::read), and if it is read-only or any view of the same memory is in use.
    pub fn write<T: Element>(&self) -> Result<WriteGuard<'_, T>> {
        self.as_ref().expect_type::<T>("write")?;
        self.guard(Use::MutableSlice).map(WriteGuard)
    }

    /// Rules out [`read`](Self::read) and [`write`](Self::write) on this memory for good.
    ///
    /// Calls then need not record their use of it, which saves two atomic operations in each, and keeps
    /// threads that share weights from contending. Copies still work.
    ///
    /// # Errors
    /// If a slice of the memory exists, or a copy into it is under way.
    pub fn give_up_slices(&self) -> Result<()> {
        self.storage().access.make_always_native()
    }

    /// Whether no other handle, view or weak reference reaches the storage.
    #[inline]
    pub(crate) fn is_unshared(&self) -> bool {
        self.0.object().is_unique() && self.storage().object().is_unique()
    }

    /// A claim that costs no locked instruction if the tensor is new.
    #[inline]
    pub(crate) fn claim_owned(&mut self, how: Use) -> Result<Claim<'_>> {
        match self.is_unshared() {
            // SAFETY: the only way to the storage is this handle, which is borrowed mutably.
            true => unsafe { self.storage().access.claim_alone(how) },
            false => self.storage().access.claim(how),
        }
    }

    /// The bytes of a new host tensor of any type, for a reader to fill.
    pub(crate) fn write_bytes(&self) -> Result<WriteGuard<'_, u8>> {
        self.guard(Use::MutableSlice).map(WriteGuard)
    }

    fn guard<T: Element>(&self, how: Use) -> Result<ReadGuard<'_, T>> {
        let (device, strides) = (self.device(), self.strides());
        ensure!(device.is_host(), VALUE, "a slice needs a tensor on the CPU, got one on {device}");
        ensure!(
            self.is_contiguous(),
            VALUE,
            "a slice needs a contiguous tensor, got the strides {strides:?}"
        );
        let claim = self.storage().access.claim(how)?;
        let start = NonNull::new(self.as_ptr().cast::<T>())
            .filter(|_| !self.is_empty())
            .unwrap_or(NonNull::dangling());
        // SAFETY: the contiguous host tensor has this many bytes at `start`. Only pooled memory,
        // which is initialised, grants the claim, and that stops writers.
        let bytes =
            unsafe { std::slice::from_raw_parts(start.as_ptr().cast::<u8>(), self.byte_len()) };
        let elements =
            bytemuck::checked::try_cast_slice::<u8, T>(bytes).map_err(|_| {
                match start.is_aligned() {
                    true => error!(VALUE, "a slice of bool needs bytes that are 0 or 1"),
                    false => {
                        error!(VALUE, "a slice needs aligned elements, got the address {start:?}")
                    }
                }
            })?;
        Ok(ReadGuard {
            elements: NonNull::slice_from_raw_parts(start, elements.len()),
            _claim: claim,
        })
    }
}

impl<T> Deref for ReadGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `guard` checked alignment and content, and `_claim` still stops writers.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> Deref for WriteGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for WriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: `guard` checked alignment and content. A `WriteGuard`'s claim excludes every
        // other use, and `&mut self` every other slice from this guard.
        unsafe { self.0.elements.as_mut() }
    }
}

impl<T: fmt::Debug> fmt::Debug for ReadGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: fmt::Debug> fmt::Debug for WriteGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
