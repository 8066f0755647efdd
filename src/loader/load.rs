use std::fs::File;
use std::io::{BufReader, Seek, SeekFrom, Write};
use std::path::Path;

use super::library::{self, Library};
use super::{Mapped, platform};
use crate::abi::symbols;
use crate::base::{Context, Lock, Reader, Result, SlowLock, ensure, file};
use crate::function::registry;
use crate::module::Module;
use crate::module::blob;

/// How [`Module::load_with`] maps a library and calls its functions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Maps the file itself, so that profilers and debuggers find it, instead of a private copy.
    ///
    /// The file must then never change. Its first module stays loaded, and later loads return it.
    pub in_place: bool,
    /// Makes a misaligned or strided argument of the library's functions and models an error,
    /// instead of copying it for the call. Host tensors are still copied to a model's device.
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
    static IN_PLACE: Lock<Vec<(usize, Module, bool)>> = Lock::new(Vec::new());
    static LINKING_IN_PLACE: SlowLock = SlowLock::new();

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
    let _turn = identity.map(|_| LINKING_IN_PLACE.take());
    let identity = identity.map(|identity| identity.addr());
    let earlier = IN_PLACE.lock().iter().find(|(other, ..)| Some(*other) == identity).cloned();
    if let Some((_, module, forbids)) = earlier {
        ensure!(
            forbids == options.forbid_staging,
            VALUE,
            "it is already loaded in place, with forbid_staging set to {forbids}"
        );
        return Ok(module);
    }
    // SAFETY: the caller's contract, and no other module uses this mapping.
    let root = unsafe { link(mapped, file, options) }?;
    unchanged()?;
    IN_PLACE
        .lock()
        .extend(identity.map(|identity| (identity, root.clone(), options.forbid_staging)));
    Ok(root)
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
