//! Zeroed host memory. Large blocks are mapped, so that freeing one really returns it.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::ptr::NonNull;

use crate::device::ALLOCATION_ALIGNMENT;

pub(super) fn allocate(bytes: usize) -> Option<NonNull<c_void>> {
    #[cfg(unix)]
    if mapping::suits(bytes) {
        return mapping::map(bytes);
    }
    let layout = Layout::from_size_align(bytes.max(1), ALLOCATION_ALIGNMENT).ok()?;
    // SAFETY: the size is not zero.
    NonNull::new(unsafe { alloc::alloc_zeroed(layout) }.cast())
}

/// # Safety
/// `block` came from `allocate(bytes)`, and is not used again.
pub(super) unsafe fn free(block: NonNull<c_void>, bytes: usize) {
    #[cfg(unix)]
    if mapping::suits(bytes) {
        // SAFETY: a block of this size is a mapping of its own.
        unsafe { libc::munmap(block.as_ptr(), bytes) };
        return;
    }
    // SAFETY: `allocate` checked and used this layout.
    unsafe {
        let layout = Layout::from_size_align_unchecked(bytes.max(1), ALLOCATION_ALIGNMENT);
        alloc::dealloc(block.as_ptr().cast(), layout);
    }
}

pub(super) fn physical_size() -> Option<u64> {
    #[cfg(unix)]
    // SAFETY: `sysconf` has no preconditions.
    return u64::try_from(unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) })
        .ok()
        .map(|pages| pages * mapping::page_size() as u64);
    #[cfg(not(unix))]
    None
}

#[cfg(unix)]
mod mapping {
    use super::{NonNull, c_void};

    const SMALLEST: usize = 256 << 10;
    const HUGE_PAGE: usize = 2 << 20;

    pub(super) fn suits(bytes: usize) -> bool {
        bytes >= SMALLEST
    }

    pub(super) fn page_size() -> usize {
        // SAFETY: `sysconf` has no preconditions.
        unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
    }

    pub(super) fn map(bytes: usize) -> Option<NonNull<c_void>> {
        let bytes = bytes.checked_next_multiple_of(page_size())?;
        // Only an aligned range gets huge pages, so map more and cut the ends off.
        let slack = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: the mapping is new, and the later calls stay inside it at page boundaries.
        unsafe {
            let start =
                libc::mmap(std::ptr::null_mut(), bytes.checked_add(slack)?, access, flags, -1, 0);
            if start == libc::MAP_FAILED {
                return None;
            }
            if slack == 0 {
                return NonNull::new(start);
            }
            let lead = start.addr().next_multiple_of(HUGE_PAGE) - start.addr();
            let block = start.byte_add(lead);
            if lead > 0 {
                libc::munmap(start, lead);
            }
            libc::munmap(block.byte_add(bytes), slack - lead);
            #[cfg(target_os = "linux")]
            libc::madvise(block, bytes, libc::MADV_HUGEPAGE);
            NonNull::new(block)
        }
    }
}
