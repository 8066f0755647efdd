//! Checks a PE or Mach-O library and reads its tables. Every system's tests run this.

use std::io::{Read, SeekFrom};
use std::ops::Range;

use object::{
    Architecture, ExportTarget, NameOrOrdinal, Object, ObjectSection, ObjectSymbol, ReadCache,
    SectionKind,
};

use super::identity::Format;
use super::{Source, Symbols};
use crate::base::mistaken::START_BYTES;
use crate::base::{Error, FastMap, Result, ensure, error};
use crate::module::Generation;

#[cfg(not(target_os = "linux"))]
pub(super) const HOST: Architecture =
    if cfg!(target_arch = "aarch64") { Architecture::Aarch64 } else { Architecture::X86_64 };

#[derive(Default)]
pub(super) struct Image {
    pub(super) symbols: Symbols,
    /// Where each export is, from the start of the mapped library.
    #[cfg_attr(target_vendor = "apple", allow(dead_code, reason = "its loader finds them"))]
    pub(super) offsets: FastMap<String, u64>,
    pub(super) needed: Vec<String>,
    /// The embedded module tree's place in the file.
    pub(super) blob: Option<Range<u64>>,
    /// Whether any code of its own runs when it is mapped.
    pub(super) has_constructors: bool,
}

pub(super) fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(VALUE, "the library is truncated or damaged: {cause}")
}

pub(super) fn read(source: &mut dyn Source, format: Format, host: Architecture) -> Result<Image> {
    let (len, mut start) = (source.seek(SeekFrom::End(0))?, Vec::new());
    source.rewind()?;
    source.take(START_BYTES).read_to_end(&mut start)?;
    format.expect(&start)?;
    let cache = ReadCache::new(&mut *source);
    let file = object::File::parse(&cache).map_err(damaged)?;
    ensure!(
        file.architecture() == host,
        UNSUPPORTED,
        "wrong architecture: expected a library for {host:?}, got one for {:?}",
        file.architecture()
    );
    ensure!(
        file.kind() == object::ObjectKind::Dynamic,
        VALUE,
        "expected a shared library, got an object file or a program"
    );
    let mut image = Image::default();
    let mut sections = Vec::new();
    for section in file.sections() {
        let (offset, size) = section.file_range().unwrap_or_default();
        let end = offset.saturating_add(size);
        ensure!(
            end <= len,
            VALUE,
            "the library is truncated: expected at least {end} bytes, found {len}"
        );
        let addresses = section.address()..section.address().saturating_add(section.size());
        sections.push((addresses, offset..end, section.kind()));
        image.has_constructors |=
            matches!(section.name(), Ok("__mod_init_func" | "__init_offsets"));
    }
    image.has_constructors |= format == Format::Pe && file.entry() > file.relative_address_base();

    // Mach-O puts an underscore before every C name.
    let plain = |name: &[u8]| {
        let name = name.strip_prefix(b"_").filter(|_| format == Format::MachO).unwrap_or(name);
        String::from_utf8_lossy(name).into_owned()
    };
    let mut blob = None;
    for export in file.exports().map_err(damaged)? {
        let export = export.map_err(damaged)?;
        let (NameOrOrdinal::Name(name), ExportTarget::Address { address }) =
            (export.name(), export.target())
        else {
            continue;
        };
        let name = plain(name);
        let Some((addresses, in_file, kind)) =
            sections.iter().find(|(at, ..)| at.contains(&address))
        else {
            continue;
        };
        if [Generation::Classic, Generation::Ffi].iter().any(|it| it.blob_symbol() == name) {
            blob = Some(in_file.start.saturating_add(address - addresses.start)..in_file.end);
        }
        image.offsets.insert(name.clone(), address.wrapping_sub(file.relative_address_base()));
        image.symbols.exports.insert(name, *kind == SectionKind::Text);
    }
    for import in file.imports().map_err(damaged)? {
        if let NameOrOrdinal::Name(name) = import.map_err(damaged)?.name() {
            image.symbols.imports.push(plain(name));
        }
    }
    for library in file.import_libraries().map_err(damaged)? {
        image.needed.push(String::from_utf8_lossy(library.map_err(damaged)?.name()).into_owned());
    }
    let mut statics = file.symbols().filter(ObjectSymbol::is_local).peekable();
    let names_a_kernel_body = (statics.peek().is_some())
        .then(|| statics.any(|it| it.name_bytes().is_ok_and(|name| name.ends_with(b"_compute_"))));
    drop(file);

    image.blob = blob.map(|room| measure_blob(source, room)).transpose()?;
    let hole = image.blob.clone().unwrap_or(0..0);
    let data = sections.into_iter().filter(|(.., kind)| *kind != SectionKind::Debug);
    let strings = data.flat_map(|(_, in_file, _)| outside(in_file, &hole));
    image.symbols.read_hints(source, strings, |_| names_a_kernel_body)?;
    Ok(image)
}

/// These formats give a symbol no size, but the tree starts with its own.
fn measure_blob(source: &mut dyn Source, room: Range<u64>) -> Result<Range<u64>> {
    let mut length = [0; 8];
    source.seek(SeekFrom::Start(room.start))?;
    source.read_exact(&mut length).map_err(damaged)?;
    let size = u64::from_le_bytes(length).saturating_add(8);
    ensure!(
        size <= room.end.saturating_sub(room.start),
        VALUE,
        "the library is damaged: its module tree of {size} bytes is out of range"
    );
    Ok(room.start..room.start + size)
}

/// The parts of `range` before and after `hole`.
pub(super) fn outside(range: Range<u64>, hole: &Range<u64>) -> [Range<u64>; 2] {
    let within = |position: u64| position.clamp(range.start, range.end);
    [range.start..within(hole.start), within(hole.end)..range.end]
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::super::mapped::Lifetime;
    use super::super::origin::is_the_systems;
    use super::*;

    const LIBRARIES: [(&[u8], Format, Architecture); 2] = [
        (include_bytes!("../../examples/assets/digits.dll"), Format::Pe, Architecture::X86_64),
        (
            include_bytes!("../../examples/assets/digits.dylib"),
            Format::MachO,
            Architecture::Aarch64,
        ),
    ];

    #[test]
    fn both_formats_show_their_kernels_types_and_their_modules() {
        for (bytes, format, host) in LIBRARIES {
            let image = read(&mut Cursor::new(bytes), format, host).unwrap();
            let symbols = &image.symbols;
            assert!(symbols.generation().unwrap() == Generation::Ffi);
            assert_eq!(symbols.hints.tensor_parameters["softmax"], [0, 1]);
            assert!(!symbols.hints.is_hand_written && !image.has_constructors);
            assert!(symbols.lifetime(Generation::Ffi, true) == Lifetime::WithItsModule);
            assert!(symbols.imports.iter().any(|name| name == "expf"));
            assert!(!symbols.imports.iter().any(|name| name.starts_with("TVM")));
            assert!(!image.needed.is_empty() && image.needed.iter().all(|it| is_the_systems(it)));
            assert!(image.offsets["__tvm_ffi_softmax"] < bytes.len() as u64);
            let blob = image.blob.unwrap();
            let tree = &bytes[blob.start as usize..blob.end as usize];
            assert!(tree.windows(18).any(|part| part == b"relax.VMExecutable"));
        }
    }

    #[test]
    fn damage_is_an_error_and_never_a_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for (bytes, format, host) in LIBRARIES {
            for len in (0..bytes.len() / 2).step_by(509) {
                assert!(read(&mut Cursor::new(&bytes[..len]), format, host).is_err(), "{len}");
            }
            for _ in 0..300 {
                let mut changed = bytes.to_vec();
                changed[random.usize(..1500)] = random.u8(..);
                let _ = read(&mut Cursor::new(changed), format, host);
            }
            let other = read(&mut Cursor::new(bytes), format, Architecture::Riscv64).err().unwrap();
            assert!(other.message().contains("wrong architecture"), "{other}");
        }
    }
}
