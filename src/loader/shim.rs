//! Builds the parent shim: an ELF library with no code, which defines this runtime's C functions as
//! absolute symbols and depends on the real library.
//!
//! The real library then finds those symbols in its local scope, and nothing else in the process
//! does. So a Rust program needs no link flag, and TVM's own runtime can be loaded beside it.

use super::elf::host_machine;

const HEADER_SIZE: u64 = 64;
const SEGMENT_SIZE: u64 = 56;
const SEGMENTS: u64 = 3;
const SYMBOL_SIZE: u64 = 24;

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PT_GNU_STACK: u32 = 0x6474_e551;
const READ_WRITE: u32 = 6;

const DT_NEEDED: u64 = 1;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_STRSZ: u64 = 10;
const DT_SYMENT: u64 = 11;
const DT_RUNPATH: u64 = 29;

const GLOBAL_FUNCTION: u8 = 0x12;
const SHN_ABS: u16 = 0xfff1;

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
        put!(table; intern(name.as_bytes()) as u32, GLOBAL_FUNCTION, 0u8, SHN_ABS, *address as u64, 0u64);
    }
    // One bucket, whose chain runs from the last symbol down to the null one.
    let (mut hash, count) = (Vec::new(), symbols.len() as u32);
    put!(hash; 1u32, count + 1, count, 0u32);
    (0..count).for_each(|previous| put!(hash; previous));

    let mut entries: Vec<_> = needed.iter().map(|name| (DT_NEEDED, intern(name))).collect();
    entries.extend(run_path.map(|path| (DT_RUNPATH, intern(path))));
    let (dynamic_at, dynamic_size) =
        (HEADER_SIZE + SEGMENTS * SEGMENT_SIZE, (entries.len() as u64 + 6) * 16);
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
        (0, 0),
    ]);

    // 64-bit, little-endian, version 1; a shared object with no entry point and no sections.
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    put!(file; 3u16, host_machine(), 1u32, 0u64, HEADER_SIZE, 0u64, flags);
    put!(file; HEADER_SIZE as u16, SEGMENT_SIZE as u16, SEGMENTS as u16, 0u16, 0u16, 0u16);
    for (kind, at, size, alignment) in [
        (PT_LOAD, 0, size, 0x1_0000u64),
        (PT_DYNAMIC, dynamic_at, dynamic_size, 8),
        (PT_GNU_STACK, 0, 0, 16),
    ] {
        put!(file; kind, READ_WRITE, at, at, at, size, size, alignment);
    }
    entries.into_iter().for_each(|(tag, value)| put!(file; tag, value));
    [file, table, hash, strings].concat()
}
