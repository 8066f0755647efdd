//! Finds the address of everything that a library imports.

use std::ffi::c_void;
use std::path::Path;

use libloading::os::windows::{LOAD_WITH_ALTERED_SEARCH_PATH, Library};
use object::read::pe::Import;
use object::{LittleEndian as LE, pe};

use super::File;
use crate::abi::symbols;
use crate::base::{Result, error};
use crate::loader::identity::Format;
use crate::loader::sections::{self, damaged};
use crate::loader::system_refusal;
use crate::module::Generation;

/// Whether this runtime takes the place of a library.
pub(super) fn is_replaced(library: &str) -> bool {
    let name = library.to_ascii_lowercase();
    let names = ["tvm_ffi.dll", "tvm_runtime.dll", "tvm.dll", "packrt_c.dll"];
    names.contains(&name.trim_start_matches("lib"))
}

#[derive(Default)]
pub(super) struct Bound {
    pub(super) libraries: Vec<Library>,
    /// The offset of each import's variable in the mapped library, and its value.
    pub(super) addresses: Vec<(u32, usize)>,
}

/// `path` is the library's own.
///
/// # Safety
/// The constructors of its dependencies are trusted.
pub(super) unsafe fn bind(
    file: &File<'_, '_>,
    path: &Path,
    generation: Generation,
) -> Result<Bound> {
    let (mut bound, ours) = (Bound::default(), symbols::for_imports(generation));
    let Some(table) = file.import_table().map_err(damaged)? else { return Ok(bound) };
    let mut descriptors = table.descriptors().map_err(damaged)?;
    while let Some(descriptor) = descriptors.next().map_err(damaged)? {
        let name = String::from_utf8_lossy(table.name(descriptor.name.get(LE)).map_err(damaged)?);
        // SAFETY: the caller trusts it.
        let library = (!is_replaced(&name)).then(|| unsafe { open(&name, path) }).transpose()?;
        let first = descriptor.first_thunk.get(LE);
        let names = Some(descriptor.original_first_thunk.get(LE)).filter(|at| *at != 0);
        let (mut thunks, mut offset) =
            (table.thunks(names.unwrap_or(first)).map_err(damaged)?, first);
        while let Some(thunk) = thunks.next::<pe::ImageNtHeaders64>().map_err(damaged)? {
            let import = table.import::<pe::ImageNtHeaders64>(thunk).map_err(damaged)?;
            let address = match (&library, import) {
                (Some(library), _) => find(library, import),
                (None, Import::Name(_, name)) => {
                    ours.iter().find(|(own, _)| own.as_bytes() == name).map(|(_, address)| *address)
                }
                (None, Import::Ordinal(_)) => None,
            };
            let missing = || match import {
                Import::Name(_, symbol) => String::from_utf8_lossy(symbol).into_owned(),
                Import::Ordinal(number) => format!("number {number}"),
            };
            let missing =
                || error!(RUNTIME, "it needs the undefined symbol {} of {name}", missing());
            bound.addresses.push((offset, address.ok_or_else(missing)?));
            offset = offset.wrapping_add(8);
        }
        bound.libraries.extend(library);
    }
    Ok(bound)
}

fn find(library: &Library, import: Import<'_>) -> Option<usize> {
    // SAFETY: the symbol is only taken as an address.
    let symbol = unsafe {
        match import {
            Import::Name(_, name) => library.get::<*mut c_void>(name),
            Import::Ordinal(number) => library.get_ordinal(number),
        }
    };
    Some(symbol.ok()?.expose_provenance())
}

/// A dependency from beside `dependent`, or else from where the system looks.
///
/// # Safety
/// Its constructors are trusted.
unsafe fn open(name: &str, dependent: &Path) -> Result<Library> {
    let beside = Some(dependent.with_file_name(name)).filter(|it| it.is_absolute() && it.is_file());
    // SAFETY: the caller trusts it.
    let opened = unsafe {
        match &beside {
            Some(path) => Library::load_with_flags(path, LOAD_WITH_ALTERED_SEARCH_PATH),
            None => Library::new(name),
        }
    };
    opened.map_err(|cause| {
        // The system does not say which library it missed.
        let missing = beside.and_then(|path| {
            let mut file = std::fs::File::open(&path).ok()?;
            let needed = sections::read(&mut file, Format::Pe, sections::HOST).ok()?.needed;
            let is_absent = |name: &String| {
                // SAFETY: the trusted library would have loaded this one.
                !path.with_file_name(name).is_file() && unsafe { Library::new(name) }.is_err()
            };
            needed.into_iter().find(is_absent)
        });
        let whose = missing.map(|missing| format!(", which needs {missing}")).unwrap_or_default();
        error!(RUNTIME, "cannot load its dependency {name}{whose}: {}", system_refusal(&cause))
    })
}
