//! Maps a library on macOS, where the system alone binds its symbols.
//!
//! A library's signature covers all its bytes, so the private copy is whole and unpatched.

use std::ffi::{CString, c_void};
use std::io;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::identity::Format;
use super::mapped::Code;
use super::origin::is_the_systems;
use super::{Mapped, Source, Symbols, sections, system_refusal};
use crate::base::{Result, ensure, error, file};

pub(super) struct Handles(Library);

impl Handles {
    pub(super) fn address(&self, name: &str) -> Option<*mut c_void> {
        // SAFETY: the symbol is only taken as an address.
        unsafe { self.0.get::<*mut c_void>(name) }.ok().map(|symbol| *symbol)
    }
}

/// `unchanged` is asked, before any code runs, whether the file stayed the same while it was read.
///
/// # Safety
/// The library's constructors are trusted.
pub(super) unsafe fn map(
    source: &mut dyn Source,
    path: &Path,
    in_place: bool,
    unchanged: &dyn Fn() -> Result<()>,
) -> Result<Mapped> {
    let image = sections::read(source, Format::MachO, sections::HOST)?;
    let generation = image.symbols.generation()?;
    offer_own_symbols(&image.symbols)?;
    let mut copy = || -> io::Result<_> {
        file::expect_size_allowed(source.seek(io::SeekFrom::End(0))?)?;
        let mut copy = tempfile::Builder::new().prefix("packrt-").rand_bytes(16).tempfile()?;
        source.rewind()?;
        io::copy(source, &mut copy)?;
        Ok(copy.into_temp_path())
    };
    let copy = (!in_place).then(&mut copy).transpose()?;
    unchanged()?;
    // SAFETY: the caller trusts the file's constructors, and the copy has the same bytes.
    let library =
        unsafe { Library::open(Some(copy.as_deref().unwrap_or(path)), RTLD_NOW | RTLD_LOCAL) }
            .map_err(|cause| {
                error!(RUNTIME, "the system's loader refused it: {}", system_refusal(&cause))
            })?;
    let is_inert = !image.has_constructors && image.needed.iter().all(|name| is_the_systems(name));
    let lifetime = image.symbols.lifetime(generation, is_inert && !in_place);
    Ok(Mapped {
        code: Code::new(Handles(library), lifetime),
        symbols: image.symbols,
        blob: image.blob,
    })
}

/// A library finds its TVM symbols among the global ones, which a Python extension's are not.
fn offer_own_symbols(symbols: &Symbols) -> Result<()> {
    let wanted = symbols.imports.iter().find(|name| name.starts_with("TVM"));
    let Some(name) = wanted.and_then(|name| CString::new(name.as_str()).ok()) else {
        return Ok(());
    };
    let image_of = |address: *const c_void| {
        // SAFETY: the structure is plain pointers, and `dladdr` only fills it in.
        unsafe {
            let mut image = std::mem::zeroed::<libc::Dl_info>();
            (libc::dladdr(address, &mut image) != 0).then_some(image)
        }
    };
    let Some(own) = image_of(offer_own_symbols as *const c_void) else { return Ok(()) };
    // SAFETY: both names end in NUL. With `RTLD_NOLOAD` no code runs: the image is loaded already.
    let found = unsafe {
        libc::dlopen(own.dli_fname, libc::RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_GLOBAL);
        libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())
    };
    let first = image_of(found).ok_or_else(|| {
        error!(
            UNSUPPORTED,
            "it takes {name:?} from the program, which on macOS must export that. Add \
             `packrt::export_c_symbols!();` to main.rs, and \
             `println!(\"cargo::rustc-link-arg=-Wl,-export_dynamic\");` to `main` in build.rs"
        )
    })?;
    ensure!(
        first.dli_fbase == own.dli_fbase,
        UNSUPPORTED,
        "it would take {name:?} from another TVM runtime that this process loaded first"
    );
    Ok(())
}
