//! Turns the drivers' status codes into errors.

use std::ffi::{CStr, c_char, c_int};

use super::Library;
use crate::base::{Error, ErrorKind, Result};

/// A call that returned a status other than success.
pub(in crate::backend) struct Failure {
    pub(super) library: &'static Library,
    pub(super) call: &'static str,
    pub(super) status: c_int,
}

impl From<Failure> for Error {
    #[cold]
    fn from(Failure { library, call, status }: Failure) -> Self {
        let exhausted = library.interface.out_of_memory == Some(status);
        let kind = if exhausted { ErrorKind::OUT_OF_MEMORY } else { ErrorKind::RUNTIME };
        let message = match (library.interface.status_name)(library, status) {
            Some(name) => format!("{call} failed with {name} ({status})"),
            None => format!("{call} failed with the status {status}"),
        };
        Self::new(kind, message)
    }
}

/// For `Drop`. A fault that stops a release is sticky, so the next wait reports it anyway.
pub(in crate::backend) fn log_failed_release(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "a driver object was not released");
    }
}

/// # Safety
/// `text` is null or a C string.
pub(in crate::backend) unsafe fn text_at(text: *const c_char) -> Option<String> {
    // SAFETY: the closure only runs if `text` is not null, and then it is a C string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// # Safety
/// `function` takes a status, and gives null or a static string.
pub(in crate::backend) unsafe fn named_by(
    library: &Library,
    function: &'static str,
    status: c_int,
) -> Option<String> {
    type GetName = unsafe extern "C" fn(c_int) -> *const c_char;
    // SAFETY: the caller vouches for the type and the string.
    unsafe { text_at(library.find::<GetName>(&[function]).ok()?.1(status)) }
}

/// The text that a driver left in a buffer.
pub(in crate::backend) fn text_in(buffer: &[u8]) -> String {
    let text = buffer.split(|byte| *byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim().to_owned()
}
