use super::{Result, error};

/// A vector whose length comes from input, so that a lack of memory is an error.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(count: usize) -> Result<Vec<T>> {
    let bytes = count.saturating_mul(size_of::<T>());
    bytemuck::try_zeroed_vec(count)
        .map_err(|()| error!(OUT_OF_MEMORY, "cannot allocate {bytes} bytes on cpu"))
}
