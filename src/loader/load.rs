use std::ffi::CStr;
use std::fs::File;
use std::io::{BufReader, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Mutex;

use super::library::{self, Library, SymbolSource};
use super::{FFI_FUNCTION_PREFIX, Mapped, Symbols, platform};
use crate::abi::symbols;
use crate::base::{Context, Reader, Result, ensure, file, locked};
use crate::function::registry;
use crate::module::Module;
use crate::module::blob::{self, Generation};

/// How [`Module::load_with`] maps a library and calls its functions.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Maps the file itself, so that profilers and debuggers find it, instead of a private copy.
    ///
    /// The file must then never change. Its first module stays loaded, and later loads return it.
    pub in_place: bool,
    /// Makes a misaligned or strided argument an error, instead of copying it for the call.
    pub forbid_staging: bool,
}

impl Module {
    /// Loads a library that TVM exported, of either generation.
    ///
    /// The library is a private copy: the file may be replaced at once, and loading it again gives
    /// a separate module. Dropping the module frees all but the machine code.
    ///
    /// # Safety
    /// A library is native code. The caller vouches for its constructors and for every later call
    /// into it: kernels check shapes and types, but not values such as indices.
    ///
    /// # Errors
    /// If the file is missing, damaged, built for another machine, needs an unknown symbol, or
    /// embeds a module that is not supported.
    pub unsafe fn load(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller's contract.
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
        // SAFETY: the caller's contract.
        let load =
            || unsafe { load_file(&file::open(path)?.0, &std::fs::canonicalize(path)?, options) };
        load().context(|| format!("loading {}", path.display()))
    }

    /// Like [`load`](Self::load), from the content of a library's file.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    ///
    /// # Errors
    /// As for [`load`](Self::load).
    pub unsafe fn from_bytes(library: &[u8]) -> Result<Self> {
        let _span = tracing::info_span!("load", bytes = library.len()).entered();
        let load = || {
            let mut file = platform::anonymous_file()?;
            file.write_all(library)?;
            // SAFETY: the caller's contract.
            unsafe { load_file(&file, Path::new("library"), &LoadOptions::default()) }
        };
        load().context(|| "loading a library from memory")
    }
}

/// # Safety
/// As for [`Module::load`].
unsafe fn load_file(file: &File, path: &Path, options: &LoadOptions) -> Result<Module> {
    /// Libraries loaded in place, by the address of a symbol. Each has only one set of slots.
    static IN_PLACE: Mutex<Vec<(usize, Module)>> = Mutex::new(Vec::new());

    let stamp = || file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()));
    let before = stamp()?;
    let unchanged = || {
        ensure!(stamp()? == before, IO, "the file changed while it was being read");
        Ok(())
    };
    // SAFETY: the caller's contract.
    let mapped = registry::while_loading(|| unsafe {
        platform::map(file, path, options.in_place, &unchanged)
    })?;
    let identity = mapped
        .symbols
        .exports
        .keys()
        .min()
        .and_then(|name| mapped.address(name))
        .filter(|_| options.in_place);
    let mut in_place = identity.map(|identity| (identity.addr(), locked(&IN_PLACE)));
    if let Some((identity, loaded)) = &in_place
        && let Some((_, module)) = loaded.iter().find(|(other, _)| other == identity)
    {
        return Ok(module.clone());
    }
    // SAFETY: the caller's contract, and no other module uses this mapping.
    let root = unsafe { link(mapped, file, options) }?;
    unchanged()?;
    if let Some((identity, loaded)) = &mut in_place {
        loaded.push((*identity, root.clone()));
    }
    Ok(root)
}

impl Symbols {
    pub(super) fn generation(&self) -> Result<Generation> {
        let exports = |prefix: &str| self.exports.keys().any(|name| name.starts_with(prefix));
        let has_ffi_functions = self
            .exports
            .iter()
            .any(|(name, is_code)| *is_code && name.starts_with(FFI_FUNCTION_PREFIX));
        let is_early = self.exports.contains_key("__tvm_ffi_library_bin")
            || exports("__TVMFFI") && !has_ffi_functions;
        ensure!(
            !is_early,
            UNSUPPORTED,
            "it has the short-lived ABI of TVM 0.21; compile with 0.25 or later, or 0.20 or earlier"
        );
        let is_ffi = exports(FFI_FUNCTION_PREFIX)
            || self.imports.iter().any(|name| name.starts_with("TVMFFI"));
        Ok(if is_ffi { Generation::Ffi } else { Generation::Classic })
    }

    /// A launch does not say whether it will use the barrier, but a library that never names it cannot.
    fn may_use_barrier(&self) -> bool {
        self.exports.contains_key("__TVMBackendParallelBarrier")
            || self.imports.iter().any(|name| name == "TVMBackendParallelBarrier")
    }
}

/// Fills the library's slots, and decodes its module tree.
///
/// # Safety
/// As for [`Module::load`]. None of the library's code is running.
unsafe fn link(mapped: Mapped, mut file: &File, options: &LoadOptions) -> Result<Module> {
    let generation = mapped.symbols.generation()?;
    for (name, address) in symbols::for_slots(mapped.symbols.may_use_barrier()) {
        if let Some(slot) = mapped.address(&name) {
            // SAFETY: a symbol of this name is a pointer variable for that function.
            unsafe { slot.cast::<usize>().write(address) };
        }
    }
    let (context, blob) =
        (mapped.address(generation.context_symbol()), mapped.address(generation.blob_symbol()));
    let blob_in_file = mapped.blob.clone();
    let library = Library::create(generation, mapped, !options.forbid_staging);
    // SAFETY: the caller's contract covers what the two symbols hold.
    unsafe {
        library::set_context(context, generation, &library);
        match (blob_in_file, blob) {
            (Some(range), _) => {
                file.seek(SeekFrom::Start(range.start))?;
                blob::read(
                    generation,
                    &mut Reader::new(&mut BufReader::new(file), range.end - range.start),
                    &library,
                )
            }
            (None, blob) => library::read_mapped_blob(blob, generation, &library),
        }
    }
}

impl SymbolSource for Mapped {
    fn code(&self, generation: Generation, name: &str) -> Option<usize> {
        let symbol = match generation {
            Generation::Ffi => format!("{FFI_FUNCTION_PREFIX}{name}"),
            Generation::Classic if name == library::CLASSIC_ENTRY => {
                // SAFETY: this symbol is a C string that names the entry function.
                unsafe { CStr::from_ptr(self.address(name)?.cast()) }.to_str().ok()?.to_owned()
            }
            Generation::Classic if is_reserved(name) => return None,
            Generation::Classic => name.to_owned(),
        };
        self.symbols.exports.get(&symbol).filter(|is_code| **is_code)?;
        self.address(&symbol).map(|address| address.expose_provenance())
    }

    fn names(&self, generation: Generation) -> Vec<String> {
        let code = self
            .symbols
            .exports
            .iter()
            .filter(|(_, is_code)| **is_code)
            .map(|(name, _)| name.as_str());
        let names = code.filter_map(|name| match generation {
            Generation::Ffi => name.strip_prefix(FFI_FUNCTION_PREFIX),
            Generation::Classic => Some(name).filter(|name| !is_reserved(name)),
        });
        names.map(str::to_owned).collect()
    }

    fn tensor_parameters(&self, name: &str) -> &[usize] {
        self.symbols.hints.tensor_parameters.get(name).map_or(&[], Vec::as_slice)
    }

    fn callees(&self) -> Vec<String> {
        self.callees.clone()
    }
}

/// Whether a classic library's export belongs to the toolchain, and is not a packed function.
fn is_reserved(name: &str) -> bool {
    matches!(name, "_init" | "_fini")
        || name.starts_with("_Z")
        || name.starts_with("__") && !name.starts_with("__init_")
}
