//! Strings and byte strings: up to seven bytes inside the value, more in an object.

use std::ffi::CStr;
use std::slice;

use super::{Body, RawValue, Ref, Value, ValueRef, type_index as ty};

const SMALL_CAPACITY: usize = 7;

/// `TVMFFIByteArray` and `TVMByteArray`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ByteArray {
    pub(crate) data: *const u8,
    pub(crate) len: usize,
}

// SAFETY: the pointer is only followed by unsafe code, which answers for it.
unsafe impl Send for ByteArray {}
// SAFETY: a shared `ByteArray` offers only copies of its two fields, and the unsafe `as_slice`.
unsafe impl Sync for ByteArray {}

impl ByteArray {
    /// Empty, and terminated for readers that treat it as a C string.
    pub(crate) const EMPTY: Self = Self { data: c"".as_ptr().cast(), len: 0 };

    pub(crate) const fn new(bytes: &[u8]) -> Self {
        Self { data: bytes.as_ptr(), len: bytes.len() }
    }

    /// # Safety
    /// `data` is null, or points to `len` bytes that stay unchanged for `'a`.
    #[inline]
    pub(crate) unsafe fn as_slice<'a>(&self) -> &'a [u8] {
        if self.data.is_null() {
            &[]
        } else {
            // SAFETY: `data` is not null, so the caller vouches for `len` bytes there for `'a`.
            unsafe { slice::from_raw_parts(self.data, self.len) }
        }
    }
}

#[repr(C)]
struct Text<const TYPE_INDEX: i32> {
    cell: ByteArray,
    /// The content and a NUL.
    _terminated: Vec<u8>,
}

// SAFETY: strings and byte strings start with a byte array; no other body has their indices.
unsafe impl<const TYPE_INDEX: i32> Body for Text<TYPE_INDEX> {
    const TYPE_INDEX: i32 = TYPE_INDEX;
}

fn new_value<const OBJECT: i32>(small_index: i32, content: &[u8]) -> Value {
    if content.len() <= SMALL_CAPACITY {
        let mut payload = [0; 8];
        payload[..content.len()].copy_from_slice(content);
        let (small_len, payload) = (content.len() as u32, u64::from_ne_bytes(payload));
        // SAFETY: a small string points to nothing.
        return unsafe {
            Value::from_raw(RawValue { type_index: small_index, small_len, payload })
        };
    }
    let terminated = [content, &[0]].concat();
    let cell = ByteArray { data: terminated.as_ptr(), len: content.len() };
    Value::from_object(Ref::new(Text::<OBJECT> { cell, _terminated: terminated }).into_object())
}

impl Value {
    /// A string from bytes that native code supplied, which need not be UTF-8.
    pub(crate) fn from_text_bytes(text: &[u8]) -> Self {
        new_value::<{ ty::STRING }>(ty::SMALL_STRING, text)
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        new_value::<{ ty::BYTES }>(ty::SMALL_BYTES, bytes)
    }
}

impl ValueRef<'_> {
    /// A string's bytes, in any of its three forms.
    #[inline]
    pub(crate) fn text_bytes(&self) -> Option<&[u8]> {
        match self.raw.type_index {
            ty::SMALL_STRING => self.small(),
            ty::C_STRING if self.raw.payload != 0 => {
                // SAFETY: this index means a C string that outlives the borrow.
                Some(unsafe { CStr::from_ptr(self.raw.pointer()) }.to_bytes())
            }
            // SAFETY: a string object starts with a byte array that it owns.
            _ => unsafe { self.cell::<ByteArray>(ty::STRING).map(|cell| cell.as_slice()) },
        }
    }

    /// A byte string's content, in any of its three forms.
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: both indices lead to a byte array that outlives the borrow.
        unsafe {
            match self.raw.type_index {
                ty::SMALL_BYTES => self.small(),
                ty::BYTES_POINTER => Some(self.raw.pointer::<ByteArray>().as_ref()?.as_slice()),
                _ => self.cell::<ByteArray>(ty::BYTES).map(|cell| cell.as_slice()),
            }
        }
    }

    fn small(&self) -> Option<&[u8]> {
        bytemuck::bytes_of(&self.raw.payload).get(..self.raw.small_len as usize)
    }
}
