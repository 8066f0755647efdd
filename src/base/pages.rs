//! Writing to large blocks that the system has not yet given memory to.

use super::Result;

/// Has `fill` write all of `block`, one piece after another.
///
/// Each piece gets its pages in one system call, and is still in the cache when it is written. They
/// are small pages, which the system may merge later: a virtual machine hands its free huge pages
/// back to its host, and taking one again costs five times as much as small ones do.
#[cfg(target_os = "linux")]
pub(crate) fn fill_fresh(
    block: &mut [u8],
    mut fill: impl FnMut(&mut [u8]) -> Result<()>,
) -> Result<()> {
    const PIECE: usize = 256 << 10;
    if block.len() < PIECE {
        return fill(block);
    }
    let advise = |range: &mut [u8], advice| {
        // SAFETY: none of this advice changes the content, and advice that is refused does no harm.
        unsafe { libc::madvise(range.as_mut_ptr().cast(), range.len(), advice) };
    };
    advise(block, libc::MADV_NOHUGEPAGE);
    for piece in block.chunks_mut(PIECE) {
        advise(piece, libc::MADV_POPULATE_WRITE);
        fill(piece)?;
    }
    advise(block, libc::MADV_HUGEPAGE);
    Ok(())
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn fill_fresh(
    block: &mut [u8],
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<()> {
    fill(block)
}
