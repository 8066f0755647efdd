//! Lets the fuzzers reach parsers that otherwise need native code or a driver.

use crate::base::Reader;
use crate::module::{Generation, blob};
use crate::{Module, Result};

/// Reads a library's tables and strings, without mapping it.
#[cfg(target_os = "linux")]
pub fn parse_library(bytes: &[u8]) -> Result<()> {
    crate::loader::parse_only(bytes)
}

/// Reads a shader's demands, and compares them with a small device's limits.
#[cfg(feature = "vulkan")]
pub fn check_shader(bytes: &[u8]) -> Result<()> {
    crate::backend::vulkan::check_only(bytes)
}

/// Decodes an embedded module tree, from its length on, around a library with no functions.
pub fn decode_blob(bytes: &[u8], classic: bool) -> Result<Module> {
    let generation = if classic { Generation::Classic } else { Generation::Ffi };
    Reader::decode(bytes, |reader| blob::read(generation, reader, &Module::inert("library")))
}
