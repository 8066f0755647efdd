//! Reference counts and type keys.

use std::ffi::{c_char, c_void};

use super::boxed::{ClassicHandle, ClassicObject, KEYS};
use crate::abi::pointers::{Out, Text, need, produce};
use crate::base::{Result, ensure, error};

fn key_of(index: u32) -> Result<&'static str> {
    KEYS.get(index as usize).copied().ok_or_else(|| error!(KEY, "no type has the index {index}"))
}

pub extern "C" fn TVMObjectGetTypeIndex(object: ClassicHandle, out: Out<'_, u32>) -> i32 {
    produce("TVMObjectGetTypeIndex", out, || Ok(need(object.object(), "an object")?.type_index()))
}

pub extern "C" fn TVMObjectTypeKey2Index(key: Text, out: Out<'_, u32>) -> i32 {
    produce("TVMObjectTypeKey2Index", out, || {
        let key = key.need("a type key")?;
        let index = KEYS.iter().position(|known| *known == key).map(|index| index as u32);
        index.ok_or_else(|| error!(KEY, "no type has the key `{key}`"))
    })
}

/// The caller frees the key with `free`.
pub extern "C" fn TVMObjectTypeIndex2Key(index: u32, out: Out<'_, *mut c_char>) -> i32 {
    unsafe extern "C" {
        safe fn calloc(count: usize, size: usize) -> *mut c_void;
    }
    produce("TVMObjectTypeIndex2Key", out, || {
        let key = key_of(index)?;
        let copy = calloc(key.len() + 1, 1).cast::<u8>();
        ensure!(!copy.is_null(), OUT_OF_MEMORY, "cannot allocate {} bytes on cpu", key.len() + 1);
        // SAFETY: the new block has room for the key and a NUL.
        unsafe { copy.copy_from_nonoverlapping(key.as_ptr(), key.len()) };
        Ok(copy.cast())
    })
}

pub extern "C" fn TVMObjectRetain(object: ClassicHandle) -> i32 {
    std::mem::forget(object.object().cloned());
    0
}

pub extern "C" fn TVMObjectFree(object: Option<ClassicObject>) -> i32 {
    drop(object);
    0
}

/// Every type here derives from `runtime.Object` directly.
pub extern "C" fn TVMObjectDerivedFrom(child: u32, parent: u32, out: Out<'_, i32>) -> i32 {
    produce("TVMObjectDerivedFrom", out, || {
        key_of(child).and(key_of(parent)).map(|_| i32::from(child == parent || parent == 0))
    })
}
