//! Copies that return before they have ended.

use super::{OwnedClaim, Tensor, Use};
use crate::base::{Context, Result, ensure};
use crate::device::stream::Stream;

impl Stream {
    /// Enqueues a copy between contiguous tensors, each on the host or on this stream's device.
    ///
    /// The stream keeps host tensors, and refuses conflicting uses of them, until a wait shows that
    /// the copy has ended. [Pinned](Tensor::pinned) memory lets the copy overlap other work.
    ///
    /// # Errors
    /// As for [`Tensor::copy_from`], and if a tensor is strided, on another device, or overlaps the other.
    pub fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        let (source, target, device) = (from.as_ref(), to.as_ref(), self.device());
        target.expect_match(source, "Stream::copy")?;
        for tensor in [from, to] {
            let place = tensor.device();
            ensure!(
                place.is_host() || place == device,
                VALUE,
                "Stream::copy: expected cpu or {device}, got {place}"
            );
            ensure!(
                tensor.is_contiguous(),
                VALUE,
                "Stream::copy: expected a contiguous tensor, got the strides {:?}",
                tensor.strides()
            );
        }
        ensure!(!to.is_read_only(), VALUE, "Stream::copy: the target is read-only");
        ensure!(!target.overlaps(source)?, VALUE, "Stream::copy: the tensors overlap");
        let (start, end, bytes) = (source.address(), target.address(), to.byte_len());
        let claim = |tensor: &Tensor, how| {
            OwnedClaim::new(tensor.storage(), how).context(|| "Stream::copy")
        };
        // A back end may copy at once, through a mapping.
        let on_device = |tensor: &Tensor, how| {
            (!tensor.device().is_host()).then(|| claim(tensor, how)).transpose()
        };
        let is_apart = from.storage().object() != to.storage().object();
        let _while_enqueuing = (
            on_device(to, Use::CopyIn)?,
            is_apart.then(|| on_device(from, Use::CopyOut)).transpose()?,
        );
        // SAFETY: both tensors are contiguous, `bytes` long, not empty and apart. The stream holds
        // a host tensor's claim, and device memory is not reused, until it has passed the copy.
        let (claim, outcome) = unsafe {
            match (from.device().is_host(), to.device().is_host()) {
                _ if bytes == 0 => return Ok(()),
                (false, false) => {
                    return self.enqueue("copying", |api| api.copy(start, end, bytes));
                }
                (true, true) => return self.synchronize().and_then(|()| to.copy_from(from)),
                (true, false) => (
                    claim(from, Use::CopyOut)?,
                    self.enqueue("copying from the host", |api| {
                        api.upload(start.pointer(), end, bytes)
                    }),
                ),
                (false, true) => (
                    claim(to, Use::CopyIn)?,
                    self.enqueue("copying to the host", |api| {
                        api.download(start, end.pointer(), bytes)
                    }),
                ),
            }
        };
        self.hold(claim);
        outcome
    }
}
