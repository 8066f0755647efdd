//! Whether TVM generated a library's code or somebody wrote it, as far as its file shows.

use std::io::SeekFrom;
use std::ops::Range;

use super::hints::Hints;
use super::mapped::Lifetime;
use super::{FFI_FUNCTION_PREFIX, Source, Symbols};
use crate::base::Result;
use crate::module::Generation;

/// Generated code needs no other libraries than these: Linux's, Windows's and then macOS's.
const SYSTEM_LIBRARIES: &str = "libc. libm. libgcc_s libstdc++. libdl. libpthread. ld-linux \
    kernel32. ntdll. msvcrt. ucrtbase. vcruntime api-ms-win- /usr/lib/libsystem. /usr/lib/libc++.";

pub(super) fn is_the_systems(library: &str) -> bool {
    let name = library.to_ascii_lowercase();
    SYSTEM_LIBRARIES.split_whitespace().any(|start| name.starts_with(start))
}

impl Symbols {
    fn imports(&self, start: &str) -> bool {
        self.imports.iter().any(|name| name.starts_with(start))
    }

    /// Generated code calls the runtime through variables, where hand-written code imports functions.
    fn has_slots(&self) -> bool {
        self.exports.keys().any(|name| name.starts_with("__TVM"))
    }

    /// Whether the library hands the address of its blob to the runtime, as a system library does.
    #[cfg(not(target_os = "macos"))]
    pub(super) fn registers_blob(&self) -> bool {
        self.imports.iter().any(|name| name.ends_with("RegisterSystemLibSymbol"))
    }

    /// Reads the strings in these parts of the file. `names_a_kernel_body` says whether its static
    /// symbols name the body of a generated kernel, unless they were stripped.
    pub(super) fn read_hints(
        &mut self,
        source: &mut dyn Source,
        ranges: impl IntoIterator<Item = Range<u64>>,
        names_a_kernel_body: impl FnOnce(&mut dyn Source) -> Option<bool>,
    ) -> Result<()> {
        let (mut hints, is_compiled_relax) = (Hints::default(), self.imports("TVMBackendAnyList"));
        // Generated code reports its errors through one of these.
        let reporters = ["__TVMAPISetLastError", "__TVMFFIErrorSetRaisedFromCStr"];
        if self.imports("TVMFFIErrorSetRaisedFromCStrParts")
            || reporters.iter().any(|slot| self.exports.contains_key(*slot))
            || is_compiled_relax
        {
            for range in ranges {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                source.seek(SeekFrom::Start(range.start))?;
                source.read_exact(&mut bytes)?;
                hints.scan(&bytes, |name| {
                    self.exports.contains_key(&format!("{FFI_FUNCTION_PREFIX}{name}"))
                });
            }
        }
        hints.builtins.retain(|_| is_compiled_relax);
        // A kernel that was compiled without assertions has no strings, and may import nothing.
        hints.is_hand_written = hints.tensor_parameters.values().all(Vec::is_empty)
            && !self.has_slots()
            && !is_compiled_relax
            && names_a_kernel_body(source).map_or(self.imports("TVMFFI"), |named| !named);
        self.hints = hints;
        Ok(())
    }

    /// `is_inert` is whether mapping the library runs none of its code, nor another library's.
    pub(super) fn lifetime(&self, generation: Generation, is_inert: bool) -> Lifetime {
        match is_inert && !self.imports.iter().any(|name| name.contains("Register")) {
            true if self.is_all_generated(generation) => Lifetime::WithItsModule,
            true => Lifetime::ForGoodOnceUsed,
            false => Lifetime::ForGood,
        }
    }

    /// Whether every function is a generated one. Those make no objects, so none has a deleter in them.
    pub(super) fn is_all_generated(&self, generation: Generation) -> bool {
        let (exports, hints) = (&self.exports, &self.hints);
        if generation == Generation::Classic {
            return self.has_slots() && !self.imports("TVM");
        }
        let code = exports.iter().filter(|(_, is_code)| **is_code);
        let mut functions = code.filter_map(|(name, _)| name.strip_prefix(FFI_FUNCTION_PREFIX));
        let is_expected = |name: &String| {
            !name.starts_with("TVMFFI") || name.starts_with("TVMFFIErrorSetRaisedFromCStr")
        };
        // A library of one kernel also exports it as `main`.
        let is_alias = |name| name == "main" && hints.tensor_parameters.len() == 1;
        self.imports.iter().all(is_expected)
            && (exports.values().all(|is_code| !is_code) || !hints.is_hand_written)
            && functions.all(|name| {
                hints.tensor_parameters.contains_key(name)
                    || name.starts_with("__vmtir__")
                    || is_alias(name)
            })
    }
}
