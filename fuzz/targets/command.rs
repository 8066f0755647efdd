//! The command's arguments and `.npy` files.
#![no_main]
#![allow(dead_code, reason = "only the command's readers are used")]

#[path = "../../cli/src/argument.rs"]
mod argument;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use packrt::{Error, ErrorKind, Result};

fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::new(ErrorKind::VALUE, message))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = argument::Argument::parse(OsStr::from_bytes(bytes));
    let _ = packrt::npy::read(&mut &*bytes, None).and_then(|tensor| tensor.to_bytes());
});
