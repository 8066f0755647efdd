use std::io::{BufReader, SeekFrom};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::library::{self, Library, Linked};
use super::{Mapped, Source, platform};
use crate::abi::symbols;
use crate::base::{Context, MemoryFile, Reader, Result, Table, ensure, file};
use crate::function::adapt::Copies;
use crate::function::registry;
use crate::module::Module;
use crate::module::blob;
use crate::module::device::formats;

/// The endings of files that hold only a GPU's code.
const DEVICE_CODE: [&str; 4] = ["ptx", "cubin", "fatbin", "hsaco"];

/// Libraries loaded in place, by a symbol's address, and whether they forbid staging.
static IN_PLACE: Table<usize, (Module, bool)> = Table::new();

/// How [`Module::load_with`] maps a library and calls its functions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Maps the file itself, so that profilers and debuggers find it, instead of a private copy.
    ///
    /// The file must then never change. Its first module stays loaded, and later loads return it.
    pub in_place: bool,
    /// Makes a misaligned, strided or read-only argument of the library's functions and models an error,
    /// instead of copying it for the call. Host tensors are still copied to a model's device.
    pub forbid_staging: bool,
}

impl Module {
    /// Loads a library that TVM exported, of either generation.
    ///
    /// The library is a private copy: the file may be replaced at once, and loading it again gives
    /// a separate module. Dropping the module frees all but any hand-written machine code.
    ///
    /// A `.ptx`, `.cubin`, `.fatbin` or `.hsaco` file gives a module of its kernels. Their signatures
    /// come from the `.tvm_meta.json` beside it.
    ///
    /// ```
    /// # use packrt::Module;
    /// # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
    /// // SAFETY: a compiled library is native code, and we trust this one.
    /// let module = unsafe { Module::load("tests/fixtures/modern/kernels.so")? };
    /// assert!(module.function_names().contains(&"add_f32".to_owned()));
    /// # }
    /// # Ok::<(), packrt::Error>(())
    /// ```
    ///
    /// # Safety
    /// A library is native code. The caller vouches for its constructors and for every later call
    /// into it: kernels check shapes and types, but only those from `packrt-compile` check indices.
    /// That includes sharing its objects between threads only as far as the library allows, and
    /// giving it only a graph or bytecode that was compiled with it.
    ///
    /// # Errors
    /// If the file is missing, damaged, built for another machine, needs an unknown symbol, or
    /// embeds a module that is not supported.
    pub unsafe fn load(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller trusts the library's code, which is all that `load_with` asks.
        unsafe { Self::load_with(path, &LoadOptions::default()) }
    }

    /// Like [`load`](Self::load), with options.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    ///
    /// # Errors
    /// As for [`load`](Self::load).
    pub unsafe fn load_with(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let path = path.as_ref();
        let _span = tracing::info_span!("load", path = %path.display()).entered();
        let load = || {
            let ending = path.extension().unwrap_or_default();
            if let Some(format) =
                DEVICE_CODE.iter().find(|known| ending.eq_ignore_ascii_case(known))
            {
                return formats::read_file(path, format);
            }
            let (file, _) = file::open(path)?;
            let (watch, path) = (file::Watch::start(&file)?, std::fs::canonicalize(path)?);
            // SAFETY: the caller vouches for the library at this path.
            unsafe { load_from(&mut &file, &path, options, &|| watch.expect_unchanged(&file)) }
        };
        load().context(|| format!("loading {}", path.display()))
    }

    /// Like [`load`](Self::load), from the content of a library's file.
    ///
    /// The weights are copied. On Linux, bytes from `include_bytes!` or another mapped file then leave
    /// the process's memory again.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    ///
    /// # Errors
    /// As for [`load`](Self::load).
    pub unsafe fn from_bytes(library: &[u8]) -> Result<Self> {
        // SAFETY: the caller vouches for these bytes.
        unsafe { Self::from_bytes_with(library, &LoadOptions::default()) }
    }

    /// Like [`from_bytes`](Self::from_bytes), with options.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    ///
    /// # Errors
    /// As for [`load`](Self::load), and if it is to be loaded in place.
    pub unsafe fn from_bytes_with(library: &[u8], options: &LoadOptions) -> Result<Self> {
        let _span = tracing::info_span!("load", bytes = library.len()).entered();
        ensure!(!options.in_place, VALUE, "loading in place: expected a path, got bytes");
        let source = &mut MemoryFile::new(library);
        // SAFETY: the caller vouches for these bytes.
        unsafe { load_from(source, Path::new("library"), options, &|| Ok(())) }
            .context(|| "loading a library from memory")
    }
}

/// `unchanged` fails if the source has been written to since it was opened.
///
/// # Safety
/// As for [`Module::load`].
unsafe fn load_from(
    source: &mut dyn Source,
    path: &Path,
    options: &LoadOptions,
    unchanged: &dyn Fn() -> Result<()>,
) -> Result<Module> {
    // SAFETY: the caller vouches for the constructors, which are all that mapping runs.
    let mapped = registry::while_loading(|| unsafe {
        platform::map(source, path, options.in_place, unchanged)
    })?;
    // A library that is mapped in place has one set of slots, and so gets one module.
    let first_symbol = mapped.symbols.exports.keys().min().filter(|_| options.in_place);
    let identity = first_symbol.and_then(|name| mapped.address(name)).map(|at| at.addr());
    let (module, forbids) = match identity.and_then(|identity| IN_PLACE.get(&identity)) {
        Some(earlier) => earlier,
        None => {
            // SAFETY: the caller vouches for the library, whose file `mapped` came from.
            let linked = unsafe { link(mapped, source, options) }?;
            unchanged()?;
            linked.settle();
            let adopt = || (linked.adopt(), options.forbid_staging);
            // No lock was held so far, since constructors and registered loaders may load too.
            identity.map_or_else(adopt, |identity| {
                IN_PLACE.update(identity, |entry| entry.or_insert_with(adopt).clone())
            })
        }
    };
    ensure!(
        forbids == options.forbid_staging,
        VALUE,
        "it is already loaded in place, with forbid_staging set to {forbids}"
    );
    Ok(module)
}

/// Fills the library's slots, and decodes its module tree.
///
/// # Safety
/// As for [`Module::load`].
unsafe fn link(mapped: Mapped, file: &mut dyn Source, options: &LoadOptions) -> Result<Linked> {
    let generation = mapped.symbols.generation()?;
    for (name, address) in symbols::for_slots(mapped.symbols.may_use_barrier()) {
        if let Some(slot) = mapped.address(&name) {
            // SAFETY: a symbol of this name is a pointer variable for that function. Another thread
            // that loads the same file in place stores the same address.
            unsafe { AtomicUsize::from_ptr(slot.cast()) }.store(address, Ordering::Relaxed);
        }
    }
    let (context, blob) =
        (mapped.address(generation.context_symbol()), mapped.address(generation.blob_symbol()));
    let blob_in_file = mapped.blob.clone();
    let copies = if options.forbid_staging { Copies::Forbidden } else { Copies::Allowed };
    let library = Library::create(generation, mapped, copies);
    let root = match blob_in_file {
        Some(range) => {
            file.seek(SeekFrom::Start(range.start))?;
            let len = range.end - range.start;
            blob::read(generation, &mut Reader::new(&mut BufReader::new(file), len), &library)
        }
        // SAFETY: in a library that TVM exported, this symbol is a length and that many bytes.
        None => unsafe { library::read_mapped_blob(blob, generation, &library) },
    };
    // SAFETY: the symbol is the library's context variable, and its code is never unmapped.
    Ok(unsafe { Linked::new(root?, library, generation, context) })
}
