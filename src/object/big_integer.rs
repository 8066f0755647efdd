//! Integers beyond 64 bits. Native code computes with them; here they are only made and passed on.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::slice;

use super::{Header, Object, Value, ValueRef, type_index as ty};
use crate::base::{Result, ensure, error};

/// The header and the count of words, which follow in two's complement, lowest first.
const PREFIX: usize = size_of::<Header>() + size_of::<usize>();

fn layout(words: usize) -> Layout {
    Layout::array::<u64>(PREFIX / 8 + words).expect("the words were in memory before")
}

/// # Safety
/// `header` starts an object from [`Value::from_words`], and `flags` follows tvm-ffi's deleters.
unsafe extern "C" fn delete(header: *mut Header, flags: i32) {
    if flags & super::header::FREE != 0 {
        // SAFETY: the count after the header has not changed since it gave the layout.
        unsafe { alloc::dealloc(header.cast(), layout(header.add(1).cast::<usize>().read())) }
    }
}

impl Value {
    /// The shortest form of the integer whose 64-bit words are `bytes`.
    pub(crate) fn from_words(bytes: &[u8]) -> Result<Self> {
        let (mut words, rest) = bytes.as_chunks::<8>();
        ensure!(rest.is_empty(), VALUE, "expected whole 64-bit words, got {} bytes", bytes.len());
        let number = |word: &[u8; 8]| i64::from_ne_bytes(*word);
        while let [.., lower, top] = words
            && number(top) == number(lower) >> 63
        {
            words = &words[..words.len() - 1];
        }
        if words.len() <= 1 {
            return Ok(Self::int(words.first().map_or(0, number)));
        }
        // SAFETY: the layout is not empty, and has room for the header, the count and the words.
        unsafe {
            let header = NonNull::new(alloc::alloc(layout(words.len())).cast::<Header>())
                .ok_or_else(|| error!(OUT_OF_MEMORY, "no room for {} bytes", bytes.len()))?;
            header.write(Header::foreign(ty::BIG_INTEGER, delete));
            header.add(1).cast::<usize>().write(words.len());
            header
                .byte_add(PREFIX)
                .cast::<[u8; 8]>()
                .as_ptr()
                .copy_from(words.as_ptr(), words.len());
            Ok(Self::from_object(Object::from_raw(header)))
        }
    }
}

impl ValueRef<'_> {
    /// The bytes of an integer's words, whatever its size.
    pub(crate) fn words(&self) -> Option<&[u8]> {
        if self.raw.type_index == ty::INT {
            return Some(bytemuck::bytes_of(&self.raw.payload));
        }
        let object = self.object().filter(|object| object.type_index() == ty::BIG_INTEGER)?;
        let count = object.cell::<usize>();
        // SAFETY: that many words follow the count, and they do not change.
        Some(unsafe { slice::from_raw_parts(count.add(1).cast(), 8 * *count) })
    }
}
