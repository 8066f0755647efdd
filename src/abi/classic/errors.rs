//! The last error, which is text with a `Kind: ` prefix, or a Python exception.

use std::cell::RefCell;
use std::error::Error as StdError;
use std::ffi::{CString, c_char, c_void};
use std::{fmt, ptr};

use super::python::PythonException;
use crate::abi::pointers::Text;
use crate::base::{Error, ErrorKind, error};
use crate::function::raised;

/// What classic clients call [`ErrorKind::RUNTIME`].
const DEFAULT_KIND: &str = "TVMError";

/// The text as a C caller set it, which it must read back unchanged.
#[derive(Debug)]
struct Verbatim(String);

impl fmt::Display for Verbatim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl StdError for Verbatim {}

fn source<T: StdError + 'static>(error: &Error) -> Option<&T> {
    error.source()?.downcast_ref()
}

/// The error behind a nonzero status from classic code, as it passes through the runtime.
#[cold]
pub(super) fn take_error(since: raised::Mark, status: i32) -> Error {
    let error = since.take(status);
    if source::<Verbatim>(&error).is_some() {
        Error::new(error.kind().clone(), error.message())
    } else {
        error
    }
}

pub extern "C" fn TVMAPISetLastError(message: Text) {
    let text = message.lossy();
    let is_kind = |word: &str| {
        word.ends_with("Error")
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "._".contains(letter))
    };
    let error = match text.split_once(": ").filter(|(word, _)| is_kind(word)) {
        Some((DEFAULT_KIND, rest)) => Error::new(ErrorKind::RUNTIME, rest),
        Some((kind, rest)) => Error::new(ErrorKind::new(kind), rest),
        None => Error::new(ErrorKind::RUNTIME, &*text),
    };
    raised::raise(error.with_source(Verbatim(text.into_owned())));
}

/// Never null. The text lasts until this is called again after another error.
pub extern "C" fn TVMGetLastError() -> *const c_char {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    let text = raised::peek().map_or_else(String::new, |error| match source::<Verbatim>(&error) {
        Some(Verbatim(text)) => text.clone(),
        None if *error.kind() == ErrorKind::RUNTIME => {
            format!("{DEFAULT_KIND}: {}", error.message())
        }
        None => error.to_string(),
    });
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    let kept = TEXT.try_with(|kept| {
        if *kept.borrow() != text {
            kept.replace(text.clone());
        }
        kept.borrow().as_ptr()
    });
    // A thread that is exiting has nowhere to keep it, and leaks it.
    kept.unwrap_or_else(|_| text.into_raw())
}

/// No backtraces are collected.
pub extern "C" fn TVMGetLastBacktrace() -> *const c_char {
    ptr::null()
}

/// # Safety
/// `exception` is null or a Python object.
pub unsafe extern "C" fn TVMAPISetLastPythonError(exception: *mut c_void) {
    // SAFETY: the C caller passes null or a live Python object, which `retain` counts at once.
    raised::raise(
        error!(RUNTIME, "a Python callback raised an exception")
            .with_source(unsafe { PythonException::retain(exception) }),
    );
}

pub extern "C" fn TVMGetLastPythonError() -> *mut c_void {
    raised::peek().and_then(|error| source(&error).map(PythonException::as_ptr)).unwrap_or_default()
}

pub extern "C" fn TVMDropLastPythonError() {
    if !TVMGetLastPythonError().is_null() {
        raised::replace(None);
    }
}
