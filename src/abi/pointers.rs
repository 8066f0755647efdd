//! Parameter types that only a C caller can make, and that are therefore safe to read.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use crate::base::{Context, Result, error};
use crate::function::raised;
use crate::object::{ByteArray, Header, Object, RawValue, ValueRef};

/// Where a result goes.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Runs a C function's body, and names the function in its errors.
#[inline]
pub(super) fn entry(function: &'static str, body: impl FnOnce() -> Result<()>) -> i32 {
    raised::status(|| body().context(|| function))
}

#[inline]
pub(super) fn need<T>(pointer: Option<T>, what: &str) -> Result<T> {
    pointer.ok_or_else(|| error!(VALUE, "expected {what}, got null"))
}

/// Computes a result and stores it. Nothing is computed, and so leaked, if `out` is null.
#[inline]
pub(super) fn produce<T>(
    function: &'static str,
    out: Out<'_, T>,
    body: impl FnOnce() -> Result<T>,
) -> i32 {
    entry(function, || {
        need(out, "a place for the result")?.write(body()?);
        Ok(())
    })
}

fn utf8<'a>(bytes: &'a [u8], what: &str) -> Result<&'a str> {
    str::from_utf8(bytes)
        .map_err(|_| error!(VALUE, "expected {what} in UTF-8, got \"{}\"", bytes.escape_ascii()))
}

/// Null or a C string.
#[derive(Debug)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    #[inline]
    pub(super) fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: a `Text` comes only from a C caller, whose string is terminated and lasts for the
        // call. It is not null here.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub(super) fn lossy(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(self.bytes().unwrap_or_default())
    }

    pub(super) fn need(&self, what: &str) -> Result<&str> {
        utf8(need(self.bytes(), what)?, what)
    }
}

/// Null or the address of a valid byte array.
#[derive(Debug)]
#[repr(transparent)]
pub struct Bytes(*const ByteArray);

impl Bytes {
    #[inline]
    pub(super) fn need(&self, what: &str) -> Result<&[u8]> {
        // SAFETY: a `Bytes` comes only from a C caller, whose array and its `len` bytes last for
        // the call. Null is refused before either is read.
        unsafe {
            let array = self.0.as_ref().filter(|array| array.len == 0 || !array.data.is_null());
            Ok(need(array, what)?.as_slice())
        }
    }

    pub(super) fn need_text(&self, what: &str) -> Result<&str> {
        utf8(self.need(what)?, what)
    }
}

/// Null or a borrowed tvm-ffi object.
#[derive(Debug)]
#[repr(transparent)]
pub struct Handle(*mut Header);

impl Handle {
    #[inline]
    pub(super) fn object(&self) -> Option<&Object> {
        // SAFETY: `Option<Object>` is laid out as this pointer, and the C caller keeps the object
        // alive for the call. It is only borrowed, so no count is released.
        unsafe { (*(&raw const self.0).cast::<Option<Object>>()).as_ref() }
    }

    #[inline]
    pub(super) fn value(&self) -> ValueRef<'_> {
        // SAFETY: `RawValue::NONE` holds no pointer, so it is valid for any lifetime.
        self.object().map_or(unsafe { ValueRef::from_raw(RawValue::NONE) }, ValueRef::of_object)
    }
}
