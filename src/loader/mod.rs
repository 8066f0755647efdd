//! Shared libraries and statically linked system libraries.

#[cfg(target_os = "linux")]
mod code_file;
#[cfg(target_os = "linux")]
mod elf;
mod hints;
mod library;
#[cfg(target_os = "linux")]
mod linux;
mod load;
mod mapped;
#[cfg(not(target_os = "linux"))]
mod portable;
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

use mapped::{Mapped, Symbols};

use crate::module::Generation;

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

#[cfg(all(fuzzing, target_os = "linux"))]
pub(crate) fn parse_only(bytes: &[u8]) -> crate::Result<()> {
    hints::Hints::default().scan(bytes);
    elf::parse(bytes)?.symbols.generation().map(drop)
}
