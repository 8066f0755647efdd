//! The command's arguments and `.npy` files.
#![no_main]
#![allow(dead_code, reason = "only the command's readers are used")]

#[path = "../../cli/src/argument.rs"]
mod argument;
#[path = "../../cli/src/npy.rs"]
mod npy;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use packrt::{Error, ErrorKind, Result};

fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::new(ErrorKind::VALUE, message))
}

static FILE: LazyLock<tempfile::NamedTempFile> =
    LazyLock::new(|| tempfile::NamedTempFile::new().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = argument::Argument::parse(OsStr::from_bytes(bytes));
    std::fs::write(FILE.path(), bytes).unwrap();
    let _ = npy::read(FILE.path(), None).and_then(|tensor| tensor.to_bytes());
});
