//! Maps a library that has no entry point straight into memory, so that there is no file to delete.

use std::io;
use std::ops::Range;
use std::{ptr, slice};

use object::read::pe::ImageOptionalHeader;
use object::{LittleEndian as LE, ReadRef, pe};
use windows_sys::Win32::System::Diagnostics::Debug::{
    FlushInstructionCache, RtlAddFunctionTable, RtlDeleteFunctionTable,
};
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_EXECUTE_READ, PAGE_READONLY,
    PAGE_READWRITE, VirtualAlloc, VirtualFree, VirtualProtect,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use super::File;
use crate::base::{Result, ensure};
use crate::loader::sections::{damaged, outside};

const PAGE: u32 = 4096;

pub(super) struct Mapping {
    base: usize,
    /// The address of the table by which the system walks the code's stack frames.
    frames: Option<usize>,
}

impl Mapping {
    /// `addresses` are those of its imports. The `hole` in the file is not read.
    pub(super) fn of(
        file: &File<'_, '_>,
        hole: &Range<u64>,
        addresses: &[(u32, usize)],
    ) -> Result<Self> {
        let header = &file.nt_headers().optional_header;
        let len = header.size_of_image() as usize;
        ensure!(header.section_alignment() % PAGE == 0, UNSUPPORTED, "its sections share pages");
        // SAFETY: this asks for new memory.
        let base =
            unsafe { VirtualAlloc(ptr::null(), len, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE) };
        if base.is_null() {
            return Err(io::Error::last_os_error().into());
        }
        let mut mapping = Self { base: base.expose_provenance(), frames: None };
        // SAFETY: those are `len` zeros, which nothing else refers to.
        let image = unsafe { slice::from_raw_parts_mut(base.cast::<u8>(), len) };
        fill(image, file, hole)?;
        relocate(image, file, (mapping.base as u64).wrapping_sub(header.image_base()))?;
        for (offset, address) in addresses {
            part(image, *offset as usize, 8)?.copy_from_slice(&address.to_le_bytes());
        }
        if let Some(frames) = file.data_directory(pe::IMAGE_DIRECTORY_ENTRY_EXCEPTION) {
            let (offset, size) = frames.address_range();
            let table = part(image, offset as usize, size as usize)?.as_ptr();
            let count = size / if cfg!(target_arch = "aarch64") { 8 } else { 12 };
            // SAFETY: the table is inside the mapping, whose drop withdraws it.
            unsafe { RtlAddFunctionTable(table.cast(), count, mapping.base as _) };
            mapping.frames = Some(table.expose_provenance());
        }
        for section in file.section_table().iter() {
            let (offset, size) = section.pe_address_range();
            let pages = part(image, offset as usize, size as usize)?;
            let has = |flag| section.characteristics.get(LE).contains(flag);
            let access = match (has(pe::IMAGE_SCN_MEM_EXECUTE), has(pe::IMAGE_SCN_MEM_WRITE)) {
                (true, _) => PAGE_EXECUTE_READ,
                (false, true) => PAGE_READWRITE,
                (false, false) => PAGE_READONLY,
            };
            let start = u64::from(section.pe_file_range().0);
            // SAFETY: the pages are this section's, which is not touched through `image` again.
            let is_done = unsafe {
                match (start..start + u64::from(size)) == *hole {
                    _ if size == 0 => continue,
                    true => VirtualFree(pages.as_mut_ptr().cast(), pages.len(), MEM_DECOMMIT),
                    false => VirtualProtect(pages.as_ptr().cast(), pages.len(), access, &mut 0),
                }
            };
            if is_done == 0 {
                return Err(io::Error::last_os_error().into());
            }
        }
        // SAFETY: the range is the mapping.
        unsafe { FlushInstructionCache(GetCurrentProcess(), base, len) };
        Ok(mapping)
    }

    pub(super) fn base(&self) -> usize {
        self.base
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: both are this mapping's, whose code nothing runs any more.
        unsafe {
            self.frames.map(|table| RtlDeleteFunctionTable(ptr::with_exposed_provenance(table)));
            VirtualFree(ptr::with_exposed_provenance_mut(self.base), 0, MEM_RELEASE);
        }
    }
}

fn part(image: &mut [u8], offset: usize, len: usize) -> Result<&mut [u8]> {
    image.get_mut(offset..offset + len).ok_or_else(|| damaged("an address is out of range"))
}

fn fill(image: &mut [u8], file: &File<'_, '_>, hole: &Range<u64>) -> Result<()> {
    for section in file.section_table().iter() {
        let ((start, size), (offset, _)) = (section.pe_file_range(), section.pe_address_range());
        ensure!(offset % PAGE == 0, VALUE, "the library is damaged: a section is out of place");
        let start = u64::from(start);
        for range in outside(start..start + u64::from(size), hole) {
            let bytes = file.data().read_bytes_at(range.start, range.end - range.start);
            let bytes = bytes.map_err(|()| damaged("a section is out of range"))?;
            part(image, offset as usize + (range.start - start) as usize, bytes.len())?
                .copy_from_slice(bytes);
        }
    }
    Ok(())
}

fn relocate(image: &mut [u8], file: &File<'_, '_>, distance: u64) -> Result<()> {
    let blocks = file.data_directories().relocation_blocks(file.data(), &file.section_table());
    let Some(mut blocks) = blocks.map_err(damaged)? else { return Ok(()) };
    while let Some(block) = blocks.next().map_err(damaged)? {
        for relocation in block {
            let kind = relocation.typ;
            ensure!(
                kind == pe::IMAGE_REL_BASED_DIR64,
                UNSUPPORTED,
                "it has a relocation of kind {kind:?}"
            );
            let place = part(image, relocation.virtual_address as usize, 8)?;
            let address = bytemuck::pod_read_unaligned::<u64>(place).wrapping_add(distance);
            place.copy_from_slice(&address.to_le_bytes());
        }
    }
    Ok(())
}
