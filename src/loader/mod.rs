//! Shared libraries and statically linked system libraries.

mod any_format;
mod hints;
mod identity;
mod library;
mod load;
mod mapped;
mod origin;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(target_vendor = "apple", path = "macos.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod platform;
#[cfg(any(test, not(target_os = "linux")))]
mod sections;
mod system;

pub use load::LoadOptions;

pub(crate) use any_format::load_any;
#[cfg(feature = "cuda")]
pub(crate) use library::are_kernels_traced;
pub(crate) use library::is_compiled;
#[cfg(all(fuzzing, target_os = "linux"))]
pub(crate) use platform::parse_only;
pub(crate) use system::system_generation;

use mapped::{Mapped, Symbols};

use crate::base::Source;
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

/// The system's own words.
fn system_refusal(cause: &libloading::Error) -> String {
    std::error::Error::source(cause).map_or_else(|| cause.to_string(), ToString::to_string)
}
