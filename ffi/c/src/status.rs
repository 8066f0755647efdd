//! How the functions of `packrt.h` read their arguments, and report failure.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use packrt::{Cancellation, Error, ErrorKind, Result};

/// After a failure, `packrt_last_error` says why.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum PackrtStatus {
    /// It worked.
    Ok = 0,
    /// Any failure that has no status of its own.
    Failed = 1,
    /// The request is at fault: its names, types, shapes or values.
    BadInput = 2,
    /// The timeout passed.
    Timeout = 3,
    /// The model's limit, or the device's memory, was reached.
    OutOfMemory = 4,
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// This thread's latest failure. The text lasts until its next one.
#[unsafe(no_mangle)]
pub extern "C" fn packrt_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[inline]
pub(crate) fn report(function: &str, body: impl FnOnce() -> Result<()>) -> PackrtStatus {
    let panicked = |_| Err(Error::new(ErrorKind::RUNTIME, "it panicked"));
    let Err(error) = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked) else {
        return PackrtStatus::Ok;
    };
    let _ = LAST_ERROR
        .try_with(|text| text.replace(c_text(&format!("{function}: {}", error.message()))));
    let statuses = [
        (ErrorKind::INPUT, PackrtStatus::BadInput),
        (ErrorKind::TIMEOUT, PackrtStatus::Timeout),
        (ErrorKind::OUT_OF_MEMORY, PackrtStatus::OutOfMemory),
    ];
    statuses.iter().find(|(kind, _)| kind == error.kind()).map_or(PackrtStatus::Failed, |it| it.1)
}

pub(crate) fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

pub(crate) fn bad_input(message: String) -> Error {
    Error::new(ErrorKind::INPUT, message)
}

#[inline]
pub(crate) fn need<T>(given: Option<T>, what: &str) -> Result<T> {
    given.ok_or_else(|| bad_input(format!("expected {what}, got NULL")))
}

/// # Safety
/// The pointer is null, or a C string that lasts for `'a`.
#[inline]
pub(crate) unsafe fn text<'a>(pointer: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller vouches for it.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    let checked =
        |it: &'a CStr| it.to_str().map_err(|_| bad_input(format!("expected UTF-8, got {it:?}")));
    text.map(checked).transpose()
}

/// # Safety
/// The pointer is null, or has `count` items that last for `'a`.
#[inline]
pub(crate) unsafe fn items<'a, T>(first: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        // SAFETY: the caller vouches for them.
        _ => need(
            (!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, count) }),
            what,
        ),
    }
}

/// With a timeout of zero there is none.
#[inline]
pub(crate) fn within<T>(seconds: f64, call: impl FnOnce() -> Result<T>) -> Result<T> {
    if seconds == 0.0 {
        return call();
    } else if seconds.is_nan() {
        return Err(bad_input("expected a timeout in seconds, got NaN".into()));
    }
    let wait = Duration::try_from_secs_f64(seconds.max(0.0)).ok();
    wait.and_then(|wait| Instant::now().checked_add(wait))
        .map_or_else(Cancellation::new, Cancellation::at)
        .run(call)
}
