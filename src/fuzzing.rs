//! Lets the fuzzers reach parsers that otherwise only run while native code is being loaded.

use crate::base::Reader;
use crate::module::blob::{self, Generation};
use crate::{Module, Result};

/// Reads a library's tables and strings, without mapping it.
#[cfg(target_os = "linux")]
pub fn parse_library(bytes: &[u8]) -> Result<()> {
    crate::loader::parse_only(bytes)
}

/// Decodes an embedded module tree, from its length on, around a library with no functions.
pub fn decode_blob(bytes: &[u8], classic: bool) -> Result<Module> {
    let generation = if classic { Generation::Classic } else { Generation::Ffi };
    Reader::decode(bytes, |reader| blob::read(generation, reader, &Module::inert("library")))
}
