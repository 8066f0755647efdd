//! Shared libraries and statically linked system libraries.

#[cfg(target_os = "linux")]
mod elf;
mod hints;
mod library;
#[cfg(target_os = "linux")]
mod linux;
mod load;
#[cfg(not(target_os = "linux"))]
mod portable;
#[cfg(target_os = "linux")]
mod scratch;
#[cfg(target_os = "linux")]
mod shim;
mod system;

#[cfg(target_os = "linux")]
use linux as platform;
pub use load::LoadOptions;
#[cfg(not(target_os = "linux"))]
use portable as platform;

pub(crate) use library::is_compiled;
pub(crate) use system::system_generation;

use std::ffi::c_void;

use crate::base::FastMap;
use crate::module::blob::Generation;

const FFI_FUNCTION_PREFIX: &str = "__tvm_ffi_";

impl Generation {
    /// The symbol that holds the embedded module tree.
    fn blob_symbol(self) -> &'static str {
        match self {
            Self::Classic => "__tvm_dev_mblob",
            Self::Ffi => "__tvm_ffi__library_bin",
        }
    }

    /// The variable whose value the library hands back when it looks a function up.
    fn context_symbol(self) -> &'static str {
        match self {
            Self::Classic => "__tvm_module_ctx",
            Self::Ffi => "__tvm_ffi__library_ctx",
        }
    }
}

/// The names in a library's file.
#[derive(Default)]
struct Symbols {
    /// Whether each is code.
    exports: FastMap<String, bool>,
    imports: Vec<String>,
    hints: hints::Hints,
}

/// A library in the address space, where it stays for good.
struct Mapped {
    handle: &'static libloading::Library,
    symbols: Symbols,
    /// Where the blob is in the file, if it can be read from there.
    blob: Option<std::ops::Range<u64>>,
    /// Built-ins that compiled-mode Relax code calls by name.
    callees: Vec<String>,
}

impl Mapped {
    /// Only the library's own symbols: the system would also search its dependencies.
    fn address(&self, name: &str) -> Option<*mut c_void> {
        self.symbols.exports.get(name)?;
        // SAFETY: the symbol is only taken as an address.
        unsafe { self.handle.get::<*mut c_void>(name) }.ok().map(|symbol| *symbol)
    }
}

#[cfg(all(fuzzing, target_os = "linux"))]
pub(crate) fn parse_only(bytes: &[u8]) -> crate::Result<()> {
    hints::Hints::default().scan(bytes);
    elf::parse(bytes)?.symbols.generation().map(drop)
}
