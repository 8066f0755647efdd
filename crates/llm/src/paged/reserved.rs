//! Addresses for a host tensor to grow into, so that it is never copied. Only what is used takes memory.
#![expect(unsafe_code, reason = "no library reserves addresses on all three systems")]

use std::ffi::c_void;
use std::io;
use std::sync::Arc;

use packrt::{DataType, Device, Result, Tensor};

use crate::checks::error;

pub(super) struct Reserved {
    start: *mut c_void,
    bytes: usize,
}

// SAFETY: it is only a range of addresses, which any thread may commit or release.
unsafe impl Send for Reserved {}
// SAFETY: as above.
unsafe impl Sync for Reserved {}

impl Reserved {
    pub(super) fn new(bytes: usize) -> Option<Arc<Self>> {
        system::reserve(bytes).map(|start| Arc::new(Self { start, bytes }))
    }

    /// A tensor at the start, if it fits. What earlier ones hold stays there.
    pub(super) fn tensor(
        self: &Arc<Self>,
        shape: &[usize],
        dtype: DataType,
    ) -> Option<Result<Tensor>> {
        let bytes = bytes_of(shape, dtype).filter(|bytes| *bytes <= self.bytes)?;
        // SAFETY: the range is inside the reservation.
        if !unsafe { system::commit(self.start, bytes) } {
            let cause = io::Error::last_os_error();
            return Some(Err(error!(OUT_OF_MEMORY, "cannot allocate {bytes} bytes: {cause}")));
        }
        // SAFETY: the elements have just been committed, and the tensor keeps the reservation.
        Some(unsafe {
            Tensor::from_raw_parts(self.start, 0, shape, None, dtype, Device::CPU, self.clone())
        })
    }
}

pub(super) fn bytes_of(shape: &[usize], dtype: DataType) -> Option<usize> {
    shape.iter().try_fold(dtype.item_size()?, |bytes, extent| bytes.checked_mul(*extent))
}

impl Drop for Reserved {
    fn drop(&mut self) {
        // SAFETY: this is the whole reservation, and its last tensor has gone.
        unsafe { system::release(self.start, self.bytes) }
    }
}

#[cfg(unix)]
mod system {
    use super::c_void;

    pub(super) fn reserve(bytes: usize) -> Option<*mut c_void> {
        let (mut limit, flags) =
            (libc::rlimit { rlim_cur: 0, rlim_max: 0 }, libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: the limit is written to a local, and the advice is for the new mapping.
        unsafe {
            // Under `ulimit -v`, addresses are as scarce as memory.
            libc::getrlimit(libc::RLIMIT_AS, &mut limit);
            (limit.rlim_cur == libc::RLIM_INFINITY).then_some(())?;
            let start = libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_NONE, flags, -1, 0);
            (start != libc::MAP_FAILED).then_some(())?;
            // All layers would otherwise take a huge page in the same step.
            #[cfg(target_os = "linux")]
            libc::madvise(start, bytes, libc::MADV_NOHUGEPAGE);
            Some(start)
        }
    }

    /// # Safety
    /// The range starts a reservation, and is inside it.
    pub(super) unsafe fn commit(start: *mut c_void, bytes: usize) -> bool {
        // SAFETY: the caller vouches for the range, whose content stays as it is.
        unsafe { libc::mprotect(start, bytes, libc::PROT_READ | libc::PROT_WRITE) == 0 }
    }

    /// # Safety
    /// The range is a whole reservation that nothing uses.
    pub(super) unsafe fn release(start: *mut c_void, bytes: usize) {
        // SAFETY: the caller vouches for the range.
        unsafe { libc::munmap(start, bytes) };
    }
}

#[cfg(windows)]
mod system {
    use windows_sys::Win32::System::Memory::{
        MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_NOACCESS, PAGE_READWRITE, VirtualAlloc,
        VirtualFree,
    };

    use super::c_void;

    pub(super) fn reserve(bytes: usize) -> Option<*mut c_void> {
        // SAFETY: the system picks a range that is free.
        let start = unsafe { VirtualAlloc(std::ptr::null(), bytes, MEM_RESERVE, PAGE_NOACCESS) };
        (!start.is_null()).then_some(start)
    }

    /// # Safety
    /// The range starts a reservation, and is inside it.
    pub(super) unsafe fn commit(start: *mut c_void, bytes: usize) -> bool {
        // SAFETY: the caller vouches for the range. Pages that are committed already stay as they are.
        unsafe { !VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE).is_null() }
    }

    /// # Safety
    /// The range is a whole reservation that nothing uses.
    pub(super) unsafe fn release(start: *mut c_void, _: usize) {
        // SAFETY: the caller vouches for the range.
        unsafe { VirtualFree(start, 0, MEM_RELEASE) };
    }
}
