//! Reference counts, strings and data types.

use std::ffi::c_void;

use crate::abi::pointers::{Bytes, Handle, Out, need, produce};
use crate::base::{DataType, ensure};
use crate::object::{Body, ByteArray, Object, Ref, Value, ValueRef, type_index as ty};

pub extern "C" fn TVMFFIGetVersion(out: Out<'_, [u32; 3]>) {
    out.map(|out| out.write([0, 1, 16]));
}

#[inline]
pub extern "C" fn TVMFFIObjectIncRef(object: Handle) -> i32 {
    std::mem::forget(object.object().cloned());
    0
}

#[inline]
pub extern "C" fn TVMFFIObjectDecRef(object: Option<Object>) -> i32 {
    drop(object);
    0
}

pub type Finalizer = Option<extern "C" fn(*mut c_void)>;

/// A C caller's pointer, and the function that releases it.
#[repr(C)]
pub(crate) struct Resource {
    pub(crate) pointer: *mut c_void,
    pub(crate) finalizer: Finalizer,
}

// SAFETY: TVM lets any thread use and release what a C caller hands it.
unsafe impl Send for Resource {}
// SAFETY: shared use only passes the pointer to the client's code, which any thread may call.
unsafe impl Sync for Resource {}

// SAFETY: an opaque object starts with its pointer.
unsafe impl Body for Resource {
    const TYPE_INDEX: i32 = ty::OPAQUE;
}

impl Drop for Resource {
    fn drop(&mut self) {
        if let Some(finalize) = self.finalizer {
            finalize(self.pointer);
        }
    }
}

pub extern "C" fn TVMFFIObjectCreateOpaque(
    pointer: *mut c_void,
    type_index: i32,
    finalizer: Finalizer,
    out: Out<'_, Object>,
) -> i32 {
    produce("TVMFFIObjectCreateOpaque", out, || {
        ensure!(
            type_index == ty::OPAQUE,
            VALUE,
            "expected the type index {}, got {type_index}",
            ty::OPAQUE
        );
        Ok(Ref::new(Resource { pointer, finalizer }).into_object())
    })
}

pub extern "C" fn TVMFFIAnyViewToOwnedAny(view: Option<&ValueRef<'_>>, out: Out<'_, Value>) -> i32 {
    produce("TVMFFIAnyViewToOwnedAny", out, || match need(view, "a value")? {
        view if view.raw.type_index == ty::TENSOR_POINTER => {
            // SAFETY: as in TVM, the C caller answers for how long the pointer is used.
            Ok(unsafe { Value::from_raw(view.raw) })
        }
        view => view.keep(),
    })
}

pub extern "C" fn TVMFFIStringFromByteArray(text: Bytes, out: Out<'_, Value>) -> i32 {
    produce("TVMFFIStringFromByteArray", out, || text.need("text").map(Value::from_text_bytes))
}

pub extern "C" fn TVMFFIBytesFromByteArray(bytes: Bytes, out: Out<'_, Value>) -> i32 {
    produce("TVMFFIBytesFromByteArray", out, || bytes.need("bytes").map(Value::from_bytes))
}

pub extern "C" fn TVMFFIBigIntFromByteArray(words: Bytes, out: Out<'_, Value>) -> i32 {
    produce("TVMFFIBigIntFromByteArray", out, || Value::from_words(words.need("words")?))
}

/// Empty for anything but an integer.
pub extern "C" fn TVMFFIBigIntGetContentByteArray(integer: Option<&ValueRef<'_>>) -> ByteArray {
    integer.and_then(ValueRef::words).map_or(ByteArray::EMPTY, ByteArray::new)
}

pub extern "C" fn TVMFFIDataTypeFromString(name: Bytes, out: Out<'_, DataType>) -> i32 {
    produce("TVMFFIDataTypeFromString", out, || match name.need_text("a name")? {
        "" | "void" => Ok(DataType::VOID),
        name => name.parse(),
    })
}

pub extern "C" fn TVMFFIDataTypeToString(dtype: Option<&DataType>, out: Out<'_, Value>) -> i32 {
    produce("TVMFFIDataTypeToString", out, || match *need(dtype, "a data type")? {
        DataType::VOID => Value::new(""),
        dtype => Value::new(dtype.checked()?.to_string()),
    })
}
