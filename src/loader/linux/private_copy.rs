//! A patched copy of a library, less its embedded module tree, which is read from the file instead.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use object::elf::{PT_LOAD, PT_PHDR, ProgramHeader64};
use object::{LittleEndian as LE, U16, U64, bytes_of, bytes_of_slice};

use super::code_file::CodeFile;
use super::elf::Image;
use crate::base::Result;
use crate::loader::Source;

/// The parts of the file that its code can refer to.
pub(super) fn ranges_in_use(image: &Image) -> [Range<u64>; 2] {
    let hole = image.blob.clone().filter(|_| !image.symbols.registers_blob()).unwrap_or(0..0);
    [0..hole.start, hole.end..image.mapped_len]
}

/// The copy's segments, of which the one with the blob is split in two round the blob's pages.
pub(super) struct Layout {
    /// The bytes of the original that the copy has no room for.
    cut: Range<u64>,
    segments: Vec<ProgramHeader64<LE>>,
}

impl Layout {
    pub(super) fn of(image: &Image) -> Self {
        let [before, after] = ranges_in_use(image);
        // SAFETY: `sysconf` has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        // What follows the cut must keep its alignment in the file.
        let step =
            image.segments.iter().fold(page, |step, segment| step.max(segment.p_align.get(LE)));
        let start = (before.end + 1).next_multiple_of(page);
        let cut = start..start + after.start.saturating_sub(start + 1) / step * step;
        let (mut segments, removed) = (Vec::new(), cut.end - cut.start);
        if removed == 0 {
            return Self { cut, segments: image.segments.clone() };
        }
        // The new table of segments is not mapped, so the entry for the old one would mislead.
        for mut segment in
            image.segments.iter().copied().filter(|segment| segment.p_type.get(LE) != PT_PHDR)
        {
            let (offset, size) = (segment.p_offset.get(LE), segment.p_filesz.get(LE));
            let lower = |field: U64<LE>, by: u64| U64::new(LE, field.get(LE).wrapping_sub(by));
            if offset >= cut.end {
                segment.p_offset = lower(segment.p_offset, removed);
            } else if segment.p_type.get(LE) == PT_LOAD
                && offset < cut.start
                && offset + size > cut.end
            {
                let (first, skipped) = (U64::new(LE, cut.start - offset), cut.end - offset);
                segments.push(ProgramHeader64 { p_filesz: first, p_memsz: first, ..segment });
                segment.p_offset = U64::new(LE, cut.start);
                segment.p_vaddr = U64::new(LE, segment.p_vaddr.get(LE).wrapping_add(skipped));
                (segment.p_filesz, segment.p_memsz) =
                    (lower(segment.p_filesz, skipped), lower(segment.p_memsz, skipped));
            }
            segments.push(segment);
        }
        Self { cut, segments }
    }

    fn position_in_copy(&self, original: u64) -> u64 {
        if original >= self.cut.end { original - (self.cut.end - self.cut.start) } else { original }
    }

    /// `path` is the original's.
    pub(super) fn write(
        &self,
        source: &mut dyn Source,
        path: &Path,
        image: &Image,
    ) -> Result<CodeFile> {
        let (table, table_at) = (
            bytes_of_slice(&self.segments),
            self.position_in_copy(image.mapped_len).next_multiple_of(8),
        );
        let mut copy = CodeFile::new(path, table_at + table.len() as u64)?;
        for range in ranges_in_use(image) {
            source.seek(SeekFrom::Start(range.start))?;
            copy.file.seek(SeekFrom::Start(self.position_in_copy(range.start)))?;
            io::copy(&mut source.take(range.end - range.start), &mut copy.file)?;
        }
        for (position, byte) in &image.patches {
            copy.file.write_all_at(&[*byte], self.position_in_copy(*position))?;
        }
        if let Some(mut header) = image.header.filter(|_| !self.cut.is_empty()) {
            (header.e_phoff, header.e_phnum) =
                (U64::new(LE, table_at), U16::new(LE, self.segments.len() as u16));
            copy.file.write_all_at(table, table_at)?;
            copy.file.write_all_at(bytes_of(&header), 0)?;
        }
        Ok(copy)
    }
}
