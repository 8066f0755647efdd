//! Writing back only what has changed, so that others' writes to the rest are not undone.

use super::{Tensor, TensorRef};
use crate::base::Result;

impl Tensor {
    /// # Safety
    /// The tensor is contiguous and on the host, and nothing writes to it while the slice is used.
    pub(crate) unsafe fn host_bytes(&self) -> &[u8] {
        if self.is_empty() {
            return &[];
        }
        // SAFETY: a contiguous tensor that is not empty has this many initialised bytes there.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.byte_len()) }
    }
}

impl TensorRef<'_> {
    /// Stores the elements in which `after` differs from `before`.
    ///
    /// # Safety
    /// Both have the tensor's packed size, and are not its memory. No slice of the tensor exists.
    pub(crate) unsafe fn apply_changes(self, before: &[u8], after: &[u8]) -> Result<()> {
        let store = match self.dtype().item_size().map_or(0, usize::trailing_zeros) {
            0 => store_changes::<1>,
            1 => store_changes::<2>,
            2 => store_changes::<4>,
            _ => store_changes::<8>,
        };
        if self.device().is_host() && self.is_contiguous() {
            // SAFETY: the elements lie packed at that address, and no slice refers to them.
            unsafe { store(before, after, self.address().pointer()) };
            return Ok(());
        }
        let mut merged = self.packed()?;
        // SAFETY: the vector is new and has the packed size, and no slice refers to the tensor.
        unsafe {
            store(before, after, merged.as_mut_ptr());
            self.unpack(merged.as_ptr())
        }
    }
}

/// # Safety
/// `to` may be written for the length of the slices, which is a multiple of `N`.
unsafe fn store_changes<const N: usize>(before: &[u8], after: &[u8], to: *mut u8) {
    const RUN: usize = 64;
    let (before, after, mut unwanted) = (before.as_chunks::<N>().0, after.as_chunks().0, [0; N]);
    for (run, (before, after)) in before.chunks(RUN).zip(after.chunks(RUN)).enumerate() {
        let to = to.cast::<[u8; N]>().wrapping_add(run * RUN);
        match before.iter().zip(after).filter(|(old, new)| old != new).count() {
            0 => {}
            // SAFETY: the run lies within `to`, at the same place as in the slices.
            all if all == after.len() => unsafe {
                to.copy_from_nonoverlapping(after.as_ptr(), all)
            },
            // A branch would be mispredicted half the time after, say, a ReLU into zeros.
            _ => {
                for (index, (old, new)) in before.iter().zip(after).enumerate() {
                    let (wanted, sink) = (to.wrapping_add(index), &raw mut unwanted);
                    // SAFETY: one place is in the run, and the other is a local variable.
                    unsafe {
                        std::hint::select_unpredictable(old != new, wanted, sink).write(*new)
                    };
                }
            }
        }
    }
}
