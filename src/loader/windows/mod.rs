//! Maps a library on Windows. packrt binds its imports, so TVM's own libraries are never needed.

mod copy;
mod imports;
mod memory;

use std::ffi::c_void;
use std::path::Path;

use libloading::os::windows::Library;
use object::ReadCache;
use object::pe::IMAGE_DIRECTORY_ENTRY_TLS;
use object::read::pe::PeFile64;

use super::identity::Format;
use super::mapped::Code;
use super::origin::is_the_systems;
use super::sections::{self, damaged};
use super::{Mapped, Source};
use crate::base::{FastMap, Result, ensure};

type File<'a, 's> = PeFile64<'a, &'a ReadCache<&'s mut dyn Source>>;

/// The fields are dropped in this order.
pub(super) struct Handles {
    _code: Box<dyn Send + Sync>,
    _dependencies: Vec<Library>,
    base: usize,
    offsets: FastMap<String, u64>,
}

impl Handles {
    pub(super) fn address(&self, name: &str) -> Option<*mut c_void> {
        Some(std::ptr::with_exposed_provenance_mut(self.base + *self.offsets.get(name)? as usize))
    }
}

/// `unchanged` is asked, before any of its code runs, whether the file stayed the same.
///
/// # Safety
/// The constructors of the library and of its dependencies are trusted.
pub(super) unsafe fn map(
    source: &mut dyn Source,
    path: &Path,
    in_place: bool,
    unchanged: &dyn Fn() -> Result<()>,
) -> Result<Mapped> {
    let image = sections::read(source, Format::Pe, sections::HOST)?;
    let generation = image.symbols.generation()?;
    ensure!(
        !(in_place && image.needed.iter().any(|name| imports::is_replaced(name))),
        UNSUPPORTED,
        "it links to TVM's runtime library, so it cannot be loaded in place"
    );
    let hole = image.blob.clone().filter(|_| !image.symbols.registers_blob()).unwrap_or(0..0);
    let cache = ReadCache::new(&mut *source as &mut dyn Source);
    let file = File::parse(&cache).map_err(damaged)?;
    // SAFETY: the caller trusts the dependencies.
    let bound = unsafe { imports::bind(&file, path, generation) }?;
    let needs_the_system =
        image.has_constructors || file.data_directory(IMAGE_DIRECTORY_ENTRY_TLS).is_some();
    let (base, code): (_, Box<dyn Send + Sync>) = if in_place {
        // SAFETY: the caller trusts the library.
        let (base, library) = unsafe { copy::open(path) }?;
        (base, Box::new(library))
    } else if needs_the_system {
        let copy = copy::write(&file, &hole, &bound.addresses)?;
        unchanged()?;
        // SAFETY: the copy has the code that the caller trusts.
        let (base, library) = unsafe { copy::open(copy.path()) }?;
        (base, Box::new((library, copy)))
    } else {
        let mapping = memory::Mapping::of(&file, &hole, &bound.addresses)?;
        (mapping.base(), Box::new(mapping))
    };
    // A C compiler gives every library an entry point, which does nothing in a generated one.
    let is_inert = (!needs_the_system || image.symbols.is_all_generated(generation))
        && image.needed.iter().all(|name| is_the_systems(name) || imports::is_replaced(name));
    let lifetime = image.symbols.lifetime(generation, is_inert && !in_place);
    let handles =
        Handles { _code: code, _dependencies: bound.libraries, base, offsets: image.offsets };
    Ok(Mapped { code: Code::new(handles, lifetime), symbols: image.symbols, blob: image.blob })
}
