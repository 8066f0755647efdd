//! A file's content in memory, read as the file would be.

use std::io::{self, Cursor, Read, Seek, SeekFrom};

/// A file, or its bytes in memory.
pub(crate) trait Source: Read + Seek {}
impl<T: Read + Seek> Source for T {}

/// What it has read of a mapped file, such as a program's own `include_bytes!`, leaves the process's
/// memory again. So a model that is copied from there is held once.
pub(crate) struct MemoryFile<'a>(Cursor<&'a [u8]>, usize);

const STRETCH: usize = 4 << 20;

impl<'a> MemoryFile<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(Cursor::new(bytes), 0)
    }
}

impl Read for MemoryFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1 += count;
        if self.1 >= STRETCH {
            let (bytes, end) = (self.0.get_ref(), self.0.position() as usize);
            let start = end.saturating_sub(std::mem::take(&mut self.1));
            bytes.get(start..end).map(unmap_file_pages);
        }
        Ok(count)
    }
}

impl Seek for MemoryFile<'_> {
    fn seek(&mut self, place: SeekFrom) -> io::Result<u64> {
        self.0.seek(place)
    }
}

impl Drop for MemoryFile<'_> {
    fn drop(&mut self) {
        // The system maps the neighbours of a page along with it.
        if self.0.get_ref().len() >= STRETCH {
            unmap_file_pages(self.0.get_ref());
        }
    }
}

#[cfg(target_os = "linux")]
fn unmap_file_pages(bytes: &[u8]) -> Option<()> {
    use std::os::unix::fs::FileExt;

    const OF_A_FILE: u64 = 1 << 61;
    const PRESENT_OR_SWAPPED: u64 = 3 << 62;
    // SAFETY: it only gives a number.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let whole = bytes.get(bytes.as_ptr().align_offset(page)..)?;
    let mut states = vec![0u64; whole.len() / page];
    let (map, first) =
        (std::fs::File::open("/proc/self/pagemap").ok()?, whole.as_ptr().addr() / page);
    map.read_exact_at(bytemuck::cast_slice_mut(&mut states), 8 * first as u64).ok()?;
    let can_return = |state: &u64| state & OF_A_FILE != 0 || state & PRESENT_OR_SWAPPED == 0;
    // An emulator may say that no page at all is present.
    let is_mapped = states.iter().any(|state| state & OF_A_FILE != 0);
    (is_mapped && states.iter().all(can_return)).then(|| {
        // SAFETY: no page holds anything but what its file does, and the borrow keeps it so. A later
        // read therefore finds the same bytes.
        unsafe {
            libc::madvise(
                whole.as_ptr().cast_mut().cast(),
                states.len() * page,
                libc::MADV_DONTNEED,
            )
        };
    })
}

#[cfg(not(target_os = "linux"))]
fn unmap_file_pages(_: &[u8]) -> Option<()> {
    None
}
