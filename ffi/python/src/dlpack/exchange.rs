//! `__dlpack_c_exchange_api__`: a table of C functions on an array's class, used and offered.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::slice;

use packrt::{DataType, Device, Error, ErrorKind, Stream, Tensor};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use pyo3::{ffi, intern};

use super::export::refusal;
use super::{Managed, RawTensor, VERSION, Version};
use crate::device;
use crate::error::OrRaise;
use crate::stream::{self, Lenders};
use crate::tensor::PyTensor;

const NAME: &CStr = c"dlpack_exchange_api";

type Object = *mut ffi::PyObject;
type SetError = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char);
type Allocate =
    unsafe extern "C" fn(*const RawTensor, *mut *mut Managed, *mut c_void, SetError) -> c_int;

/// `DLPackExchangeAPIHeader`, which every version shares.
#[repr(C)]
struct Header {
    version: Version,
    older: Option<&'static Header>,
}

/// `DLPackExchangeAPI`.
#[repr(C)]
struct Table {
    header: Header,
    allocate: Option<Allocate>,
    export: Option<unsafe extern "C" fn(Object, *mut *mut Managed) -> c_int>,
    adopt: Option<unsafe extern "C" fn(*mut Managed, *mut Object) -> c_int>,
    describe: Option<unsafe extern "C" fn(Object, *mut RawTensor) -> c_int>,
    current_stream: Option<unsafe extern "C" fn(i32, u32, *mut *mut c_void) -> c_int>,
}

fn table_of(array: &Bound<'_, PyAny>) -> PyResult<Option<&'static Table>> {
    let attribute = intern!(array.py(), "__dlpack_c_exchange_api__");
    let capsule = array.get_type().getattr_opt(attribute)?;
    let mut next = capsule.and_then(|capsule| {
        capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(NAME)).ok().map(NonNull::cast)
    });
    // SAFETY: the capsule's name promises a chain of tables that last as long as the process.
    unsafe {
        while let Some(header) = next {
            let Header { version, older } = header.as_ref();
            if version.major == VERSION.major {
                return Ok(Some(header.cast().as_ref()));
            }
            next = older.map(NonNull::from);
        }
    }
    Ok(None)
}

/// The stream that the array's library works on, if it says.
pub fn current_stream(array: &Bound<'_, PyAny>, device: Device) -> PyResult<Option<usize>> {
    let Some(query) = table_of(array)?.and_then(|table| table.current_stream) else {
        return Ok(None);
    };
    let ((kind, index), mut handle) = (device::to_pair(device), ptr::null_mut());
    // SAFETY: the GIL is held, and the result has a place.
    match unsafe { query(kind, index, &raw mut handle) } {
        0 => Ok(Some(stream::number_for(device, handle.expose_provenance()))),
        _ => Err(PyErr::fetch(array.py())),
    }
}

/// Gives `None` if the array has no table, or needs the checks or the waiting of `__dlpack__`.
pub fn import(array: &Bound<'_, PyAny>, lenders: &mut Lenders) -> PyResult<Option<Tensor>> {
    let py = array.py();
    let Some(export) = table_of(array)?.and_then(|table| table.export) else { return Ok(None) };
    let mut managed = ptr::null_mut();
    // SAFETY: the table is that of the array's class, and a successful export is ours to release.
    let tensor = unsafe {
        let status = export(array.as_ptr(), &raw mut managed);
        let exported = NonNull::new(managed).filter(|_| status == 0);
        Tensor::from_dlpack(exported.ok_or_else(|| PyErr::fetch(py))?.cast())
            .inspect_err(|_| super::release(managed))
            .map_err(refusal)?
    };
    // PyTorch's table ignores a pending conjugation, which its `__dlpack__` refuses.
    if tensor.dtype().code() == DataType::COMPLEX64.code() {
        return Ok(None);
    }
    // It ignores a pending negation in both, as in `z.conj().imag`. Such a view has gaps.
    if (tensor.len() == 1 || !tensor.is_contiguous())
        && let Some(is_negated) = array.getattr_opt(intern!(py, "is_neg"))?
        && is_negated.call0()?.is_truthy()?
    {
        return Err(PyBufferError::new_err(
            "cannot share a negated view; call resolve_neg() first",
        ));
    }
    let device = tensor.device();
    if !device.is_host() && py.detach(|| device.exists()) {
        match current_stream(array, device)? {
            Some(producer) if stream::take_over(py, device, producer)? => {
                lenders.add(device, Some(producer));
            }
            _ => return Ok(None),
        }
    }
    Ok(Some(tensor))
}

/// The capsule that `Tensor` offers.
pub fn capsule(py: Python<'_>) -> PyResult<Bound<'_, PyCapsule>> {
    static TABLE: Table = Table {
        header: Header { version: VERSION, older: None },
        allocate: Some(allocate),
        export: Some(export),
        adopt: Some(adopt),
        describe: Some(describe),
        current_stream: Some(our_stream),
    };
    // SAFETY: the table is static, and consumers only read it.
    unsafe { PyCapsule::new_with_pointer(py, NonNull::from(&TABLE).cast(), NAME) }
}

/// Reports `body`'s outcome as the table's functions do: a status, and an exception.
///
/// # Safety
/// The interpreter is running, and `out` has room for the result.
unsafe fn answer<T>(out: *mut T, body: impl FnOnce(Python<'_>) -> PyResult<T>) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        Python::attach_unchecked(|py| match body(py) {
            Ok(result) => {
                out.write(result);
                0
            }
            Err(error) => {
                error.restore(py);
                -1
            }
        })
    }
}

// The functions below are called as `dlpack.h` lays down, which is their safety contract.

unsafe extern "C" fn export(object: Object, out: *mut *mut Managed) -> c_int {
    // SAFETY: the consumer lends a live object and a place for the result.
    unsafe {
        answer(out, |py| {
            let tensor = &Borrowed::from_ptr(py, object).cast::<PyTensor>()?.get().0;
            Ok(tensor.to_dlpack().map_err(refusal)?.as_ptr().cast())
        })
    }
}

unsafe extern "C" fn describe(object: Object, out: *mut RawTensor) -> c_int {
    // SAFETY: as for `export`. The result points only to what the object itself keeps alive.
    unsafe {
        answer(out, |py| {
            let tensor = &Borrowed::from_ptr(py, object).cast::<PyTensor>()?.get().0;
            let managed: *mut Managed = tensor.to_dlpack().map_err(refusal)?.as_ptr().cast();
            let (shape, strides) =
                (tensor.shape().as_ptr().cast(), tensor.strides().as_ptr().cast());
            let description = RawTensor { shape, strides, ..(*managed).tensor };
            super::release(managed);
            Ok(description)
        })
    }
}

unsafe extern "C" fn adopt(managed: *mut Managed, out: *mut Object) -> c_int {
    // SAFETY: the consumer gives up a live structure, whether or not this succeeds.
    unsafe {
        answer(out, |py| {
            let null = || refusal(Error::new(ErrorKind::VALUE, "expected a tensor, got null"));
            let tensor = Tensor::from_dlpack(NonNull::new(managed).ok_or_else(null)?.cast())
                .inspect_err(|_| super::release(managed))
                .map_err(refusal)?;
            Ok(Py::new(py, PyTensor(tensor))?.into_ptr())
        })
    }
}

unsafe extern "C" fn our_stream(kind: i32, index: u32, out: *mut *mut c_void) -> c_int {
    let device = device::from_pair((kind, index));
    // SAFETY: the consumer lends a place for the result.
    unsafe {
        answer(out, |py| match device.is_host() {
            true => Ok(ptr::null_mut()),
            false => Ok(Stream::current(device).or_raise(py)?.native_handle()),
        })
    }
}

/// This one may be called without the GIL.
unsafe extern "C" fn allocate(
    prototype: *const RawTensor,
    out: *mut *mut Managed,
    context: *mut c_void,
    set_error: SetError,
) -> c_int {
    // SAFETY: the consumer lends a prototype with `ndim` extents.
    let (raw, shape) = unsafe {
        let raw = *prototype;
        let has_axes = raw.ndim > 0 && !raw.shape.is_null();
        (raw, if has_axes { slice::from_raw_parts(raw.shape, raw.ndim as usize) } else { &[] })
    };
    let make = || {
        let extents: Vec<_> = shape.iter().flat_map(|extent| usize::try_from(*extent)).collect();
        if usize::try_from(raw.ndim) != Ok(extents.len()) {
            let message = format!("expected {} extents of 0 or more, got {shape:?}", raw.ndim);
            return Err(Error::new(ErrorKind::VALUE, message));
        }
        let device = device::from_pair((raw.device_type, raw.device_id));
        Tensor::empty(extents, DataType::new(raw.code, raw.bits, raw.lanes)?, device)?.to_dlpack()
    };
    let made = make();
    // SAFETY: the consumer lends a place for the result, and `set_error` copies its strings.
    unsafe {
        out.write(made.as_ref().map_or(ptr::null_mut(), |managed| managed.as_ptr().cast()));
        let Err(error) = made else { return 0 };
        let text = |text: &str| CString::new(text).unwrap_or_default();
        set_error(context, text(error.kind().name()).as_ptr(), text(error.message()).as_ptr());
    }
    -1
}
