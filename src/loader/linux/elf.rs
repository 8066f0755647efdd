//! Checks an ELF library and reads its dynamic tables, as the system's loader will see them.

use std::ops::Range;

use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, Sym64};
use object::read::elf::{FileHeader, GnuHashTable};
use object::{LittleEndian as LE, ReadRef};

use crate::base::mistaken::START_BYTES;
use crate::base::{Error, Result, ensure, error, fail, limits};
use crate::loader::Symbols;
use crate::loader::identity::Format;
use crate::module::Generation;

const MACHINES: [(u16, &str); 8] = [
    (elf::EM_386.0, "x86"),
    (elf::EM_PPC64.0, "powerpc64"),
    (elf::EM_S390.0, "s390x"),
    (elf::EM_ARM.0, "arm"),
    (elf::EM_X86_64.0, "x86_64"),
    (elf::EM_AARCH64.0, "aarch64"),
    (elf::EM_RISCV.0, "riscv64"),
    (elf::EM_LOONGARCH.0, "loongarch64"),
];

/// This runtime takes the place of these libraries.
const REPLACED: [&str; 4] = ["libtvm_ffi.so", "libtvm_runtime.so", "libtvm.so", "libpackrt_c.so"];

/// The number by which ELF knows this machine.
pub(super) fn host_machine() -> u16 {
    MACHINES
        .iter()
        .find(|(_, name)| *name == std::env::consts::ARCH)
        .map_or(0, |(machine, _)| *machine)
}

#[derive(Default)]
pub(super) struct Image {
    pub(super) symbols: Symbols,
    pub(super) flags: u32,
    /// Dependencies, apart from TVM's own, and the patch that drops each.
    pub(super) needed: Vec<(String, Patch)>,
    /// The patch that drops the name by which other libraries would find this one.
    pub(super) forget_name: Option<Patch>,
    pub(super) defines_versions: bool,
    /// Whether any code of its own runs when it is mapped.
    pub(super) has_constructors: bool,
    pub(super) header: Option<FileHeader64<LE>>,
    pub(super) segments: Vec<ProgramHeader64<LE>>,
    pub(super) needs_tvm: bool,
    pub(super) run_path: Option<String>,
    /// The embedded module tree's place in the file.
    pub(super) blob: Option<Range<u64>>,
    /// How much of the file gets mapped.
    pub(super) mapped_len: u64,
    /// For a private copy.
    pub(super) patches: Vec<Patch>,
}

/// A position in the file, and the byte to put there.
pub(super) type Patch = (u64, u8);

fn damaged(what: &str) -> Error {
    error!(VALUE, "the library is truncated or damaged: its {what} is out of range")
}

fn check_identity<'a>(data: impl ReadRef<'a>, len: u64) -> Result<&'a FileHeader64<LE>> {
    let start = data.read_bytes_at(0, len.min(START_BYTES)).map_err(|()| damaged("header"))?;
    Format::Elf.expect(start)?;
    ensure!(
        len >= 64,
        VALUE,
        "the library is truncated: expected a header of 64 bytes, found {len}"
    );
    let machine = u16::from_le_bytes([start[18], start[19]]);
    let (host, is_64_bit_little_endian) = (std::env::consts::ARCH, start[4..6] == [2, 1]);
    if machine != host_machine() || !is_64_bit_little_endian {
        let named = MACHINES
            .iter()
            .find(|(number, _)| *number == machine)
            .filter(|_| machine != host_machine());
        let found = named.map_or_else(
            || format!("ELF machine {machine} (class {}, byte order {})", start[4], start[5]),
            |(_, name)| (*name).into(),
        );
        fail!(
            UNSUPPORTED,
            "wrong architecture: expected a library for {host}, got one for {found}"
        );
    }
    let header = FileHeader64::<LE>::parse(data)
        .map_err(|cause| error!(VALUE, "the library is damaged: {cause}"))?;
    ensure!(
        start[16..18] == [3, 0],
        VALUE,
        "expected a shared library, got an object file or a program; link it with `cc -shared`"
    );
    Ok(header)
}

struct Segments<'a>(&'a [ProgramHeader64<LE>]);

impl Segments<'_> {
    /// From a virtual address to the end of its segment, as positions in the file.
    fn in_file(&self, address: u64) -> Option<Range<u64>> {
        self.0.iter().filter(|segment| segment.p_type.get(LE) == elf::PT_LOAD).find_map(|segment| {
            let (start, size) = (segment.p_offset.get(LE), segment.p_filesz.get(LE));
            let within =
                address.checked_sub(segment.p_vaddr.get(LE)).filter(|within| *within < size)?;
            Some(start + within..start + size)
        })
    }
}

/// How much of a library to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Depth {
    Dependencies,
    Symbols,
}

pub(super) fn parse<'a>(data: impl ReadRef<'a>, depth: Depth) -> Result<Image> {
    let len = data.len().map_err(|()| damaged("length"))?;
    let header = check_identity(data, len)?;
    let segments =
        Segments(header.program_headers(LE, data).map_err(|_| damaged("program header"))?);
    // Mapping past the end of a file is a bus error. Section headers come last, so count them too.
    let end_of = |segment: &ProgramHeader64<LE>| {
        segment.p_offset.get(LE).saturating_add(segment.p_filesz.get(LE))
    };
    let mapped_len = segments.0.iter().map(end_of).max().unwrap_or(0);
    let sections_end =
        header.e_shoff.get(LE).saturating_add(u64::from(header.e_shnum.get(LE)) * 64);
    let expected = mapped_len.max(sections_end);
    ensure!(
        expected <= len,
        VALUE,
        "the library is truncated: expected at least {expected} bytes, found {len}"
    );

    let dynamic = segments
        .0
        .iter()
        .find(|segment| segment.p_type.get(LE) == elf::PT_DYNAMIC)
        .ok_or_else(|| damaged("dynamic table"))?;
    let (dynamic_start, entry_size) = (dynamic.p_offset.get(LE), size_of::<Dyn64<LE>>() as u64);
    let entries = data
        .read_slice_at::<Dyn64<LE>>(dynamic_start, (dynamic.p_filesz.get(LE) / entry_size) as usize)
        .map_err(|()| damaged("dynamic table"))?;
    let entries = || {
        entries
            .iter()
            .map(|entry| (entry.d_tag.get(LE), entry.d_val.get(LE)))
            .take_while(|(tag, _)| *tag != elf::DT_NULL)
    };
    let value = |wanted| entries().find(|(tag, _)| *tag == wanted).map(|(_, value)| value);
    let table = |tag| segments.in_file(value(tag)?);

    let strings = table(elf::DT_STRTAB)
        .zip(value(elf::DT_STRSZ))
        .and_then(|(range, size)| data.read_bytes_at(range.start, size).ok());
    let strings = strings.ok_or_else(|| damaged("string table"))?;
    // Names may share bytes, so a small table could otherwise expand without bound.
    let mut budget = strings.len() * 64;
    let mut string = |offset: u64| {
        let rest = strings.get(offset as usize..).ok_or_else(|| damaged("string table"))?;
        let len = rest
            .iter()
            .take(limits::NAME_BYTES.min(budget))
            .position(|byte| *byte == 0)
            .ok_or_else(|| damaged("string table"))?;
        budget -= len;
        Ok::<_, Error>(String::from_utf8_lossy(&rest[..len]).into_owned())
    };

    let mut image = Image {
        flags: header.e_flags.get(LE).0,
        mapped_len,
        header: Some(*header),
        segments: segments.0.to_vec(),
        defines_versions: value(elf::DT_VERDEF).is_some(),
        // The C compiler's start-up code has one entry.
        has_constructors: value(elf::DT_INIT_ARRAYSZ) > Some(8),
        ..Image::default()
    };
    for (position, (tag, value)) in (dynamic_start..).step_by(entry_size as usize).zip(entries()) {
        // The loader ignores this tag in a library.
        let dropped = (position, elf::DT_DEBUG.0 as u8);
        if tag == elf::DT_NEEDED {
            let name = string(value)?;
            if REPLACED.iter().any(|replaced| {
                name.rsplit('/').next().is_some_and(|file| file.starts_with(replaced))
            }) {
                image.patches.push(dropped);
                image.needs_tvm = true;
            } else {
                image.needed.push((name, dropped));
            }
        } else if tag == elf::DT_SONAME {
            image.forget_name = Some(dropped);
        } else if tag == elf::DT_RUNPATH || tag == elf::DT_RPATH {
            image.run_path = Some(string(value)?);
        }
    }

    if depth == Depth::Dependencies {
        return Ok(image);
    }
    let count = symbol_count(data, table(elf::DT_HASH), table(elf::DT_GNU_HASH))
        .ok_or_else(|| damaged("hash table"))?;
    let start = table(elf::DT_SYMTAB).ok_or_else(|| damaged("symbol table"))?.start;
    let symbols = data
        .read_slice_at::<Sym64<LE>>(start, count as usize)
        .map_err(|()| damaged("symbol table"))?;
    for (position, symbol) in (start..).step_by(size_of::<Sym64<LE>>()).zip(symbols).skip(1) {
        let name = string(symbol.st_name.get(LE).into())?;
        if symbol.st_shndx.get(LE) == elf::SHN_UNDEF {
            image.symbols.imports.push(name);
            continue;
        }
        if symbol.st_bind() == elf::STB_GNU_UNIQUE {
            // C++ statics would be shared with every other copy of the library, and with TVM's.
            image.patches.push((position + 4, elf::STB_WEAK.0 << 4 | symbol.st_type().0));
        }
        if [Generation::Classic, Generation::Ffi]
            .iter()
            .any(|generation| generation.blob_symbol() == name)
        {
            let range =
                segments.in_file(symbol.st_value.get(LE)).ok_or_else(|| damaged("module tree"))?;
            let size = match symbol.st_size.get(LE) {
                // An assembler need not give a size; the tree starts with its own.
                0 => data
                    .read_at::<object::U64<LE>>(range.start)
                    .map_or(u64::MAX, |len| len.get(LE).saturating_add(8)),
                stated => stated,
            };
            ensure!(
                size <= range.end - range.start,
                VALUE,
                "the library is damaged: its module tree of {size} bytes is out of range"
            );
            image.blob = Some(range.start..range.start + size);
        }
        image
            .symbols
            .exports
            .insert(name, [elf::STT_FUNC, elf::STT_GNU_IFUNC].contains(&symbol.st_type()));
    }
    Ok(image)
}

/// Whether the static symbols name the body of a generated kernel; `None` if they were stripped.
pub(super) fn names_a_kernel_body<'a>(data: impl ReadRef<'a>) -> Option<bool> {
    let sections = FileHeader64::<LE>::parse(data).ok()?.section_headers(LE, data).ok()?;
    let symbols = sections.iter().find(|section| section.sh_type.get(LE) == elf::SHT_SYMTAB)?;
    let names = sections.get(symbols.sh_link.get(LE) as usize)?;
    let names = data.read_bytes_at(names.sh_offset.get(LE), names.sh_size.get(LE)).ok()?;
    Some(names.split(|byte| *byte == 0).any(|name| name.ends_with(b"_compute_")))
}

/// The dynamic table does not state it, but either hash table implies it.
fn symbol_count<'a>(
    data: impl ReadRef<'a>,
    hash: Option<Range<u64>>,
    gnu_hash: Option<Range<u64>>,
) -> Option<u32> {
    const LARGEST_TABLE: u64 = 1 << 22;
    if let Some(hash) = hash {
        return Some(data.read_at::<elf::HashHeader<LE>>(hash.start).ok()?.chain_count.get(LE));
    }
    let range = gnu_hash?;
    let bytes = data.read_bytes_at(range.start, LARGEST_TABLE.min(range.end - range.start)).ok()?;
    let table = GnuHashTable::<FileHeader64<LE>>::parse(LE, bytes).ok()?;
    Some(table.symbol_table_length(LE).unwrap_or(table.symbol_base()))
}
