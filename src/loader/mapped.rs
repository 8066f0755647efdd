//! A mapped library's symbols, and what their names say about it.

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use super::FFI_FUNCTION_PREFIX;
use super::hints::Hints;
use super::library::{self, SymbolSource};
use super::platform::Handles;
use crate::base::{FastMap, Result, ensure};
use crate::module::Generation;

/// The names in a library's file.
#[derive(Default)]
pub(super) struct Symbols {
    /// Whether each is code.
    pub(super) exports: FastMap<String, bool>,
    pub(super) imports: Vec<String>,
    pub(super) hints: Hints,
}

/// How long a library stays mapped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lifetime {
    /// It is all generated code, so nothing but its module can refer to it.
    WithItsModule,
    /// Its functions may make objects whose deleters are inside it, but it has no constructors.
    ForGoodOnceUsed,
    ForGood,
}

/// Unmaps a library when it is dropped, if its lifetime allows.
pub(super) struct Code {
    handles: Option<Handles>,
    lifetime: Lifetime,
    is_used: AtomicBool,
}

impl Code {
    pub(super) fn new(handles: Handles, lifetime: Lifetime) -> Self {
        Self { handles: Some(handles), lifetime, is_used: false.into() }
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        if self.lifetime == Lifetime::ForGood || *self.is_used.get_mut() {
            std::mem::forget(self.handles.take());
        }
    }
}

/// A library in the address space.
pub(super) struct Mapped {
    pub(super) code: Code,
    pub(super) symbols: Symbols,
    /// Where the blob is in the file, if it can be read from there.
    pub(super) blob: Option<Range<u64>>,
}

impl Mapped {
    /// Only the library's own symbols: the system would also search its dependencies.
    pub(super) fn address(&self, name: &str) -> Option<*mut c_void> {
        self.symbols.exports.get(name)?;
        self.code.handles.as_ref()?.address(name)
    }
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
    pub(super) fn may_use_barrier(&self) -> bool {
        self.exports.contains_key("__TVMBackendParallelBarrier")
            || self.imports.iter().any(|name| name == "TVMBackendParallelBarrier")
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

    fn settle(&self) {
        self.code.is_used.store(self.code.lifetime != Lifetime::WithItsModule, Ordering::Relaxed);
    }

    fn is_hand_written(&self) -> bool {
        self.symbols.hints.is_hand_written
    }

    fn is_later_classic(&self) -> bool {
        self.symbols.hints.has_later_wording
    }

    fn callees(&self) -> Vec<String> {
        self.symbols.hints.builtins.clone()
    }
}

/// Whether a classic library's export belongs to the toolchain, and is not a packed function.
fn is_reserved(name: &str) -> bool {
    matches!(name, "_init" | "_fini")
        || name.starts_with("_Z")
        || name.starts_with("__") && !name.starts_with("__init_") && !name.starts_with("__vmtir__")
}
