//! Builds the parent shim: an ELF library with no code, which defines this runtime's C functions as
//! absolute symbols and depends on the real library.
//!
//! The real library then finds those symbols in its local scope, and nothing else in the process
//! does. So a Rust program needs no link flag, and TVM's own runtime can be loaded beside it.

use object::LittleEndian;
use object::elf::{
    DT_HASH, DT_NEEDED, DT_NULL, DT_RUNPATH, DT_STRSZ, DT_STRTAB, DT_SYMENT, DT_SYMTAB, Dyn64,
    ET_DYN, FileHeader64, PF_R, PF_W, PT_DYNAMIC, PT_GNU_STACK, PT_LOAD, ProgramHeader64, SHN_ABS,
    STB_GLOBAL, STT_FUNC, Sym64,
};

use super::elf::host_machine;

const HEADER_SIZE: u64 = size_of::<FileHeader64<LittleEndian>>() as u64;
const SEGMENT_SIZE: u64 = size_of::<ProgramHeader64<LittleEndian>>() as u64;
const SYMBOL_SIZE: u64 = size_of::<Sym64<LittleEndian>>() as u64;
const DYNAMIC_SIZE: u64 = size_of::<Dyn64<LittleEndian>>() as u64;
const SEGMENTS: u64 = 3;
const GLOBAL_FUNCTION: u8 = STB_GLOBAL.0 << 4 | STT_FUNC.0;

/// Appends the little-endian bytes of each number.
macro_rules! put {
    ($out:expr; $($number:expr),+) => {{ $($out.extend($number.to_le_bytes());)+ }};
}

/// `flags` are the real library's, since some machines' loaders compare them.
pub(super) fn build(
    symbols: &[(&str, usize)],
    needed: &[&[u8]],
    run_path: Option<&[u8]>,
    flags: u32,
) -> Vec<u8> {
    let mut strings = vec![0];
    let mut intern = |text: &[u8]| {
        strings.extend(text.iter().chain(&[0]));
        (strings.len() - text.len() - 1) as u64
    };

    let mut table = vec![0; SYMBOL_SIZE as usize];
    for (name, address) in symbols {
        put!(table; intern(name.as_bytes()) as u32, GLOBAL_FUNCTION, 0u8, SHN_ABS.0, *address as u64, 0u64);
    }
    // One bucket, whose chain runs from the last symbol down to the null one.
    let (mut hash, count) = (Vec::new(), symbols.len() as u32);
    put!(hash; 1u32, count + 1, count, 0u32);
    (0..count).for_each(|previous| put!(hash; previous));

    let mut entries: Vec<_> = needed.iter().map(|name| (DT_NEEDED, intern(name))).collect();
    entries.extend(run_path.map(|path| (DT_RUNPATH, intern(path))));
    let (dynamic_at, dynamic_size) =
        (HEADER_SIZE + SEGMENTS * SEGMENT_SIZE, (entries.len() as u64 + 6) * DYNAMIC_SIZE);
    let table_at = dynamic_at + dynamic_size;
    let hash_at = table_at + table.len() as u64;
    let strings_at = hash_at + hash.len() as u64;
    let size = strings_at + strings.len() as u64;
    entries.extend([
        (DT_HASH, hash_at),
        (DT_STRTAB, strings_at),
        (DT_SYMTAB, table_at),
        (DT_STRSZ, strings.len() as u64),
        (DT_SYMENT, SYMBOL_SIZE),
        (DT_NULL, 0),
    ]);

    // 64-bit, little-endian, version 1; a shared object with no entry point and no sections.
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    put!(file; ET_DYN.0, host_machine(), 1u32, 0u64, HEADER_SIZE, 0u64, flags);
    put!(file; HEADER_SIZE as u16, SEGMENT_SIZE as u16, SEGMENTS as u16, 0u16, 0u16, 0u16);
    for (kind, at, size, alignment) in [
        (PT_LOAD, 0, size, 0x1_0000u64),
        (PT_DYNAMIC, dynamic_at, dynamic_size, 8),
        (PT_GNU_STACK, 0, 0, 16),
    ] {
        put!(file; kind.0, PF_R.0 | PF_W.0, at, at, at, size, size, alignment);
    }
    entries.into_iter().for_each(|(tag, value)| put!(file; tag.0, value));
    [file, table, hash, strings].concat()
}
