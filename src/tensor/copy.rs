//! Copies between any two layouts and devices.

use super::layout::compact_strides;
use super::{Tensor, TensorRef, Use, strided};
use crate::base::{Device, Element, Result, ensure, zeroed};
use crate::device::pool::Purpose;
use crate::device::stream::Stream;
use crate::device::{Address, DeviceState};

impl TensorRef<'_> {
    /// The elements in row-major order, from any device and layout. This waits for the current stream.
    ///
    /// # Errors
    /// If `T` is not the tensor's type, safe code is writing to the memory, or the device fails.
    pub fn to_vec<T: Element>(self) -> Result<Vec<T>> {
        self.expect_type::<T>("to_vec")?;
        let mut stored = zeroed::<T::Bits>(self.len())?;
        let _claim = self.claim(Use::CopyOut)?;
        // SAFETY: the vector has the tensor's packed size, and any bits are valid in it.
        unsafe { self.pack(stored.as_mut_ptr().cast()) }?;
        Ok(stored.into_iter().map(T::from_stored).collect())
    }

    /// Like [`to_vec`](Self::to_vec) for any type: the packed elements, in the host's byte order.
    ///
    /// # Errors
    /// If safe code is writing to the memory, or the device fails.
    pub fn to_bytes(self) -> Result<Vec<u8>> {
        let _claim = self.claim(Use::CopyOut)?;
        self.packed()
    }

    /// A new compact tensor on `device` with the same content.
    ///
    /// # Errors
    /// As for [`Tensor::empty`] and [`copy_from`](Self::copy_from).
    pub fn copy_to(self, device: Device) -> Result<Tensor> {
        self.duplicate(device, Purpose::InStreamOrder)
    }

    pub(crate) fn duplicate(self, device: Device, purpose: Purpose) -> Result<Tensor> {
        let copy = Tensor::allocate(self.shape(), self.dtype(), device, purpose)?;
        copy.copy_from(self)?;
        Ok(copy)
    }

    /// Overwrites the elements with those of `source`, which may overlap them.
    ///
    /// A copy within one GPU is enqueued on its current stream. Any other has ended on return.
    ///
    /// # Errors
    /// If shape or type differ, this tensor is read-only, a slice or another copy conflicts, or a
    /// device fails.
    pub fn copy_from<'b>(self, source: impl Into<TensorRef<'b>>) -> Result<()> {
        let source = source.into();
        self.expect_match(source, "copy_from")?;
        let shared = self
            .owner()
            .zip(source.owner())
            .is_some_and(|(a, b)| a.storage().object() == b.storage().object());
        let _claims =
            (self.claim(Use::CopyIn)?, if shared { None } else { source.claim(Use::CopyOut)? });
        // SAFETY: `expect_match` made the sizes equal, and the claims rule out slices of the target
        // and mutable ones of the source. Lent memory is its lender's to keep free of them.
        unsafe { self.transfer(source) }
    }

    /// Overwrites the elements with `elements`, taken in row-major order.
    ///
    /// # Errors
    /// As for [`copy_from`](Self::copy_from).
    pub fn copy_from_slice<T: Element>(self, elements: &[T]) -> Result<()> {
        self.expect_type::<T>("copy_from_slice")?;
        let (expected, given) = (self.len(), elements.len());
        ensure!(
            given == expected,
            VALUE,
            "copy_from_slice: expected {expected} elements, got {given}"
        );
        self.copy_from_bytes(bytemuck::cast_slice(elements))
    }

    pub(crate) fn copy_from_bytes(self, bytes: &[u8]) -> Result<()> {
        let (expected, given) = (self.byte_len(), bytes.len());
        ensure!(given == expected, VALUE, "expected {expected} bytes, got {given}");
        let _claim = self.claim(Use::CopyIn)?;
        // SAFETY: the slice has the packed size, and the claim shows that it is not of this memory.
        unsafe { self.unpack(bytes.as_ptr()) }
    }

    pub(super) fn expect_type<T: Element>(self, operation: &str) -> Result<()> {
        let (asked, own) = (T::DTYPE, self.dtype());
        ensure!(asked == own, TYPE, "{operation}: asked for {asked}, but the tensor holds {own}");
        Ok(())
    }

    pub(super) fn expect_match(self, source: TensorRef<'_>, operation: &str) -> Result<()> {
        let (to, from) = ((self.dtype(), self.shape()), (source.dtype(), source.shape()));
        ensure!(
            to == from,
            VALUE,
            "{operation}: expected {}{:?}, got {}{:?}",
            to.0,
            to.1,
            from.0,
            from.1
        );
        Ok(())
    }

    pub(crate) fn packed(self) -> Result<Vec<u8>> {
        let mut bytes = zeroed(self.byte_len())?;
        // SAFETY: the vector is new and has the packed size.
        unsafe { self.pack(bytes.as_mut_ptr()) }?;
        Ok(bytes)
    }

    fn item_size(self) -> usize {
        self.dtype().item_bits() / 8
    }

    /// The bytes from the lowest element to the highest, and the first element's place in them.
    fn download_span(self) -> Result<(Vec<u8>, usize)> {
        let span = self.span()?;
        let mut bytes = zeroed(span.len())?;
        // SAFETY: the span lies in the tensor's allocation, and the vector is as long.
        unsafe {
            download(
                self.device(),
                self.address().advance(span.start as usize),
                bytes.as_mut_ptr(),
                span.len(),
            )
        }?;
        Ok((bytes, span.start.unsigned_abs()))
    }

    /// Writes the packed elements to host memory.
    ///
    /// # Safety
    /// `to` has room for `byte_len` bytes, none of them the tensor's.
    pub(crate) unsafe fn pack(self, to: *mut u8) -> Result<()> {
        // SAFETY: the tensor's layout is valid for its own memory and for a copy of its span, and
        // the caller's `to` has room for the packed elements outside both.
        unsafe {
            if self.is_contiguous() {
                return download(self.device(), self.address(), to, self.byte_len());
            }
            let copy = (!self.device().is_host()).then(|| self.download_span()).transpose()?;
            let from =
                copy.as_ref().map_or(self.address().pointer().cast_const(), |(bytes, first)| {
                    bytes.as_ptr().add(*first)
                });
            strided::copy(
                self.shape(),
                self.item_size(),
                (from, &self.strides()),
                (to, &compact_strides(self.shape())),
            );
        }
        Ok(())
    }

    /// Reads packed elements from host memory.
    ///
    /// # Safety
    /// `from` holds `byte_len` bytes, none of them the tensor's, and no slice of the tensor exists.
    pub(crate) unsafe fn unpack(self, from: *const u8) -> Result<()> {
        // SAFETY: the tensor's layout is valid for its own memory and for a copy of its span. The
        // caller's `from` holds the packed elements outside both, and no slice sees the writes.
        unsafe {
            if self.is_contiguous() {
                return upload(from, self.device(), self.address(), self.byte_len());
            }
            let source = (from, &*compact_strides(self.shape()));
            let scatter =
                |to| strided::copy(self.shape(), self.item_size(), source, (to, &self.strides()));
            if self.device().is_host() {
                scatter(self.address().pointer());
                return Ok(());
            }
            let (mut bytes, first) = self.download_span()?;
            scatter(bytes.as_mut_ptr().add(first));
            upload(
                bytes.as_ptr(),
                self.device(),
                self.address().advance(first.wrapping_neg()),
                bytes.len(),
            )
        }
    }

    /// Copies from a tensor of the same packed size, with no check of who else uses either.
    ///
    /// # Safety
    /// The packed sizes are equal. No slice of this tensor exists, and no mutable one of `source`.
    pub(crate) unsafe fn transfer(self, source: TensorRef<'_>) -> Result<()> {
        let (from, to, bytes) = (source.address(), self.address(), self.byte_len());
        if bytes == 0 {
            return Ok(());
        }
        let flat_on_host =
            |tensor: TensorRef<'_>| tensor.device().is_host() && tensor.is_contiguous();
        // SAFETY: the caller vouches for equal sizes and for no conflicting slice. Direct copies
        // are made only between tensors that do not overlap; others go through a packed copy.
        unsafe {
            if !self.overlaps(source)? {
                if flat_on_host(self) {
                    return source.pack(to.pointer());
                } else if flat_on_host(source) {
                    return self.unpack(from.pointer());
                } else if self.is_contiguous()
                    && source.is_contiguous()
                    && copy_on_devices((source.device(), from), (self.device(), to), bytes)?
                {
                    return Ok(());
                }
            }
            self.unpack(source.packed()?.as_ptr())
        }
    }
}

/// # Safety
/// Both ranges are valid and distinct.
unsafe fn download(device: Device, from: Address, to: *mut u8, bytes: usize) -> Result<()> {
    // SAFETY: the caller's ranges are valid and distinct, and an empty copy is skipped. `finish`
    // waits, so the device is done with `to` on return.
    unsafe {
        match bytes {
            0 => {}
            _ if device.is_host() => from.pointer().copy_to_nonoverlapping(to, bytes),
            _ => finish(device, |stream| {
                stream.enqueue("copying to the host", |api| api.download(from, to, bytes))
            })?,
        }
    }
    Ok(())
}

/// # Safety
/// Both ranges are valid and distinct.
unsafe fn upload(from: *const u8, device: Device, to: Address, bytes: usize) -> Result<()> {
    // SAFETY: the caller's ranges are valid and distinct, and an empty copy is skipped. `finish`
    // waits, so the device is done with `from` on return.
    unsafe {
        match bytes {
            0 => {}
            _ if device.is_host() => from.copy_to_nonoverlapping(to.pointer(), bytes),
            _ => finish(device, |stream| {
                stream.enqueue("copying from the host", |api| api.upload(from, to, bytes))
            })?,
        }
    }
    Ok(())
}

/// Enqueues on the current stream and waits, even after a failure: part may have been enqueued.
fn finish<T>(device: Device, enqueue: impl FnOnce(&Stream) -> Result<T>) -> Result<T> {
    let stream = Stream::current(device)?;
    let outcome = enqueue(&stream);
    stream.synchronize().and(outcome)
}

/// Copies without the host's memory, if the devices can.
///
/// # Safety
/// Both ranges are valid, distinct and not empty.
unsafe fn copy_on_devices(
    from: (Device, Address),
    to: (Device, Address),
    bytes: usize,
) -> Result<bool> {
    if from.0 == to.0 {
        Stream::current(to.0)?
            // SAFETY: the caller's ranges are valid, distinct and not empty. A storage's device
            // memory is not reused or released before the work queued on it has run.
            .enqueue("copying", |api| unsafe { api.copy(from.1, to.1, bytes) })?;
        return Ok(true);
    }
    let peer = &*DeviceState::of(from.0)?.api;
    Stream::current(from.0)?.synchronize()?;
    finish(to.0, |stream| {
        // SAFETY: the caller's ranges are valid, distinct and not empty, and `from` is on `peer`'s
        // device. `finish` waits, so the copy is done with the peer's memory on return.
        stream.enqueue("copying from a peer", |api| unsafe {
            api.copy_from_peer(peer, from.1, to.1, bytes)
        })
    })
}
