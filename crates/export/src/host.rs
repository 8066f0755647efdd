//! tvm-ffi's values, and the C functions that the library finds in the program that loads it.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::ManuallyDrop;
use std::{ptr, slice};

use packrt::dlpack_rs::ffi::{DLManagedTensorVersioned, DLTensor};
use packrt::{Device, Error, ErrorKind, Result};

/// The numbers that tag values.
pub(crate) mod tag {
    pub(crate) const NONE: i32 = 0;
    pub(crate) const INT: i32 = 1;
    pub(crate) const BOOL: i32 = 2;
    pub(crate) const FLOAT: i32 = 3;
    pub(crate) const DATA_TYPE: i32 = 5;
    pub(crate) const DEVICE: i32 = 6;
    pub(crate) const TENSOR_POINTER: i32 = 7;
    pub(crate) const C_STRING: i32 = 8;
    pub(crate) const BYTES_POINTER: i32 = 9;
    pub(crate) const SMALL_STRING: i32 = 11;
    pub(crate) const SMALL_BYTES: i32 = 12;
    pub(crate) const FIRST_OBJECT: i32 = 64;
    pub(crate) const STRING: i32 = 65;
    pub(crate) const BYTES: i32 = 66;
    pub(crate) const ERROR: i32 = 67;
    pub(crate) const FUNCTION: i32 = 68;
    pub(crate) const SHAPE: i32 = 69;
    pub(crate) const TENSOR: i32 = 70;
    pub(crate) const ARRAY: i32 = 71;
}

const OBJECT_HEADER_BYTES: usize = 24;

/// A pointer and a length: text, and the start of an array or a shape.
#[repr(C)]
pub(crate) struct Span<T>(*const T, usize);

impl<T> Span<T> {
    pub(crate) fn of(items: &[T]) -> Self {
        Self(items.as_ptr(), items.len())
    }

    /// # Safety
    /// The items are valid for `'a`.
    unsafe fn items<'a>(&self) -> &'a [T] {
        // SAFETY: only an empty span may have a null pointer.
        if self.1 == 0 { &[] } else { unsafe { slice::from_raw_parts(self.0, self.1) } }
    }
}

/// The start of `TVMFFITypeInfo`.
#[repr(C)]
struct TypeInfo {
    index_and_depth: [i32; 2],
    key: Span<u8>,
}

pub(crate) type Handle = *mut c_void;

unsafe extern "C" {
    safe fn TVMFFIEnvGetStream(device_type: i32, device_id: i32) -> *mut c_void;
    safe fn TVMFFIErrorMoveFromRaised(out: &mut Handle);
    fn TVMFFIErrorSetRaisedFromCStr(kind: *const c_char, message: *const c_char);
    fn TVMFFIGetTypeInfo(index: i32) -> Option<&'static TypeInfo>;
    fn TVMFFIObjectIncRef(object: Handle) -> i32;
    fn TVMFFIObjectDecRef(object: Handle) -> i32;
    fn TVMFFIStringFromByteArray(text: &Span<u8>, out: &mut Any) -> i32;
    fn TVMFFIFunctionGetGlobal(name: &Span<u8>, out: &mut Handle) -> i32;
    fn TVMFFIFunctionCall(function: Handle, args: *const Any, count: i32, result: &mut Any) -> i32;
    pub(crate) fn TVMFFIEnvTensorAlloc(prototype: &mut DLTensor, out: &mut Handle) -> i32;
    pub(crate) fn TVMFFITensorFromDLPackVersioned(
        managed: *mut DLManagedTensorVersioned,
        alignment: i32,
        contiguous: i32,
        out: &mut Handle,
    ) -> i32;
}

/// The stream on which the host wants work for `device` to be queued. Null is the default stream.
///
/// When a CUDA tensor comes from PyTorch, this is PyTorch's current stream.
pub fn current_stream(device: Device) -> *mut c_void {
    TVMFFIEnvGetStream(device.kind().code(), device.index() as i32)
}

/// `TVMFFIAny`. What a reference to one points to is valid for as long as the reference.
#[derive(Debug)]
#[repr(C)]
pub struct Any {
    pub(crate) tag: i32,
    small_len: u32,
    pub(crate) payload: u64,
}

impl Any {
    #[inline]
    pub(crate) fn pointer<T>(&self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.payload as usize)
    }

    /// The address of an object's fields.
    #[inline]
    pub(crate) fn fields<T>(&self) -> *mut T {
        self.pointer::<T>().wrapping_byte_add(OBJECT_HEADER_BYTES)
    }

    /// The content of a string or a byte string.
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: each tag says what the payload points to, which lives as long as `self` is lent.
        Some(unsafe {
            match self.tag {
                tag::SMALL_STRING | tag::SMALL_BYTES => {
                    bytemuck::bytes_of(&self.payload).get(..self.small_len as usize)?
                }
                tag::C_STRING => CStr::from_ptr(self.pointer()).to_bytes(),
                tag::BYTES_POINTER => (*self.pointer::<Span<u8>>()).items(),
                tag::STRING | tag::BYTES => (*self.fields::<Span<u8>>()).items(),
                _ => return None,
            }
        })
    }

    pub(crate) fn items(&self) -> Option<&[Self]> {
        // SAFETY: an array starts with its items, and does not change while it is shared.
        (self.tag == tag::ARRAY).then(|| unsafe { (*self.fields::<Span<Self>>()).items() })
    }

    pub(crate) fn extents(&self) -> Option<&[i64]> {
        // SAFETY: a shape starts with its extents, and never changes.
        (self.tag == tag::SHAPE).then(|| unsafe { (*self.fields::<Span<i64>>()).items() })
    }

    #[cold]
    pub(crate) fn mismatch(&self, expected: &str) -> Error {
        let found = match self.tag {
            tag::C_STRING | tag::SMALL_STRING | tag::STRING => "str".into(),
            // SAFETY: the host made the value, so it knows its type, and keeps the key for good.
            _ => String::from_utf8_lossy(unsafe {
                TVMFFIGetTypeInfo(self.tag).map_or(&[], |info| info.key.items())
            }),
        };
        Error::new(ErrorKind::TYPE, format!("expected {expected}, got {found}"))
    }
}

/// A value that holds its own reference to any object.
#[derive(Debug)]
#[repr(transparent)]
pub struct Owned(Any);

impl Owned {
    /// A value that lies wholly in its payload.
    #[inline]
    pub(crate) fn plain(tag: i32, payload: u64) -> Self {
        assert!(tag <= tag::DEVICE);
        Self(Any { tag, small_len: 0, payload })
    }

    /// # Safety
    /// `object` has the type `tag`, and the caller gives up a reference to it.
    pub(crate) unsafe fn object(tag: i32, object: Handle) -> Self {
        Self(Any { tag, small_len: 0, payload: object.expose_provenance() as u64 })
    }

    /// Another reference to the function in `value`, if it holds one.
    pub(crate) fn function(value: &Any) -> Option<Self> {
        // SAFETY: `value` keeps the function alive while the new reference is counted.
        (value.tag == tag::FUNCTION).then(|| unsafe {
            TVMFFIObjectIncRef(value.pointer());
            Self::object(tag::FUNCTION, value.pointer())
        })
    }

    pub(crate) fn text(text: &str) -> Result<Self> {
        let mut made = Self::plain(tag::NONE, 0);
        // SAFETY: the host copies the text, and leaves a value that is ours.
        check(unsafe { TVMFFIStringFromByteArray(&Span::of(text.as_bytes()), &mut made.0) })?;
        Ok(made)
    }

    pub(crate) fn global(name: &str) -> Result<Self> {
        let mut function = ptr::null_mut();
        // SAFETY: the host only reads the name, and leaves null or a reference that is ours.
        unsafe {
            check(TVMFFIFunctionGetGlobal(&Span::of(name.as_bytes()), &mut function))?;
            if function.is_null() {
                return Err(Error::new(
                    ErrorKind::KEY,
                    format!("no global function is called `{name}`"),
                ));
            }
            Ok(Self::object(tag::FUNCTION, function))
        }
    }

    pub(crate) fn call(&self, args: &[Self]) -> Result<Self> {
        assert_eq!(self.0.tag, tag::FUNCTION);
        let too_many = |_| Error::new(ErrorKind::VALUE, "expected fewer than 2^31 values");
        let (count, mut result) =
            (args.len().try_into().map_err(too_many)?, Self::plain(tag::NONE, 0));
        // SAFETY: this is a function, the arguments outlive the call, and the result is ours.
        check(unsafe {
            TVMFFIFunctionCall(self.0.pointer(), args.as_ptr().cast(), count, &mut result.0)
        })?;
        Ok(result)
    }

    #[inline]
    pub(crate) fn as_any(&self) -> &Any {
        &self.0
    }

    #[inline]
    pub(crate) fn into_any(self) -> Any {
        let Any { tag, small_len, payload } = ManuallyDrop::new(self).0;
        Any { tag, small_len, payload }
    }
}

impl Drop for Owned {
    #[inline]
    fn drop(&mut self) {
        if self.0.tag >= tag::FIRST_OBJECT {
            // SAFETY: the value holds this reference, and is not used again.
            unsafe { TVMFFIObjectDecRef(self.0.pointer()) };
        }
    }
}

/// Turns the status of a call into the host into the error that it raised.
pub(crate) fn check(status: i32) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let mut raised = ptr::null_mut();
    TVMFFIErrorMoveFromRaised(&mut raised);
    if raised.is_null() {
        return Err(Error::new(
            ErrorKind::RUNTIME,
            format!("the host failed with the status {status}"),
        ));
    }
    // SAFETY: the reference is now ours, and an error starts with its kind and its message.
    unsafe {
        let error = Owned::object(tag::ERROR, raised);
        let [kind, message] = (*error.0.fields::<[Span<u8>; 2]>())
            .each_ref()
            .map(|text| String::from_utf8_lossy(text.items()));
        Err(Error::new(ErrorKind::new(kind), message))
    }
}

#[cold]
pub(crate) fn raise(error: &Error) {
    let [kind, message] = [error.kind().name(), error.message()]
        .map(|text| CString::new(text.replace('\0', "\\0")).unwrap_or_default());
    // SAFETY: both are C strings, which the host copies.
    unsafe { TVMFFIErrorSetRaisedFromCStr(kind.as_ptr(), message.as_ptr()) }
}
