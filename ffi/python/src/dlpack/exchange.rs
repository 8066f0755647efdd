//! `__dlpack_c_exchange_api__`: a table of C functions on an array's class, used and offered.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::slice;

use packrt::dlpack_rs::ffi::{
    DLDevice, DLDeviceType, DLManagedTensorVersioned, DLPackExchangeAPI, DLPackExchangeAPIHeader,
    DLTensor,
};
use packrt::{DataType, Device, DeviceKind, Error, ErrorKind, Stream, Tensor};
use pyo3::exceptions::PyBufferError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::VERSION;
use super::export::refusal;
use crate::classes::PyTensor;
use crate::error::OrRaise;
use crate::lenders::Lenders;
use crate::shutdown;
use crate::stream;

const NAME: &CStr = c"dlpack_exchange_api";

type Managed = DLManagedTensorVersioned;
/// A Python object.
type Object = *mut c_void;
type SetError = Option<unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char)>;

fn table_of(array: &Bound<'_, PyAny>) -> PyResult<Option<&'static DLPackExchangeAPI>> {
    let attribute = intern!(array.py(), "__dlpack_c_exchange_api__");
    let capsule = array.get_type().getattr_opt(attribute)?;
    let mut next = capsule.and_then(|capsule| {
        capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(NAME)).ok().map(NonNull::cast)
    });
    // SAFETY: the capsule's name promises a chain of tables that last as long as the process.
    unsafe {
        while let Some(header) = next {
            let DLPackExchangeAPIHeader { version, prev_api } = header.as_ref();
            if version.major == VERSION.major {
                return Ok(Some(header.cast().as_ref()));
            }
            next = NonNull::new(*prev_api);
        }
    }
    Ok(None)
}

/// The stream that the array's library works on, if it says.
pub fn current_stream(array: &Bound<'_, PyAny>, device: Device) -> PyResult<Option<usize>> {
    stream::ask(array.py(), table_of(array)?.and_then(|table| table.current_work_stream), device)
}

/// Gives `None` if the array has no table, or needs the checks or the waiting of `__dlpack__`.
pub fn import(array: &Bound<'_, PyAny>, lenders: &mut Lenders) -> PyResult<Option<Tensor>> {
    let py = array.py();
    let Some(table) = table_of(array)? else { return Ok(None) };
    let Some(export) = table.managed_tensor_from_py_object_no_sync else { return Ok(None) };
    let mut managed = ptr::null_mut();
    // SAFETY: the table is that of the array's class, and a successful export is ours to release.
    let tensor = unsafe {
        // PyTorch lets go of the GIL in there.
        let export: unsafe extern "C-unwind" fn(Object, *mut *mut Managed) -> c_int =
            std::mem::transmute(export);
        let status = shutdown::or_park(|| export(array.as_ptr().cast(), &raw mut managed));
        let exported = NonNull::new(managed).filter(|_| status == 0);
        Tensor::from_managed(exported.ok_or_else(|| PyErr::fetch(py))?)
            .inspect_err(|_| super::release(managed))
            .map_err(refusal)?
    };
    expect_memory(array, &tensor)?;
    // PyTorch's table ignores a pending conjugation, which its `__dlpack__` refuses.
    if tensor.dtype().code() == DataType::COMPLEX64.code() {
        // SAFETY: no work has used it.
        unsafe { tensor.drop_in_stream_order() };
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
    if device.kind() == DeviceKind::METAL && wait_for_mps(array)? {
        lenders.add(&tensor, None);
    } else if !device.is_host() && py.detach(|| device.exists()) {
        match stream::ask(py, table.current_work_stream, device)? {
            Some(producer) if lenders.borrow(py, &tensor, producer)? => {}
            _ => return Ok(None),
        }
    }
    Ok(Some(tensor))
}

/// Waits for PyTorch's work on Metal, if the array is PyTorch's. It names no stream there, and holds
/// its commands back even in `__dlpack__`.
pub fn wait_for_mps(array: &Bound<'_, PyAny>) -> PyResult<bool> {
    let is_mps = array.getattr_opt("is_mps")?.map_or(Ok(false), |flag| flag.is_truthy())?;
    if is_mps {
        shutdown::call_with(&array.py().import("torch.mps")?.getattr("synchronize")?, None)?;
    }
    Ok(is_mps)
}

/// Refuses a view of PyTorch's whose storage is fake or has been freed. Its address is only its offset.
fn expect_memory(array: &Bound<'_, PyAny>, tensor: &Tensor) -> PyResult<()> {
    const LARGEST_OFFSET: usize = 1 << 40;
    let (address, item) = (tensor.as_ptr().addr(), tensor.dtype().item_size().unwrap_or(1));
    if (1..LARGEST_OFFSET).contains(&address)
        && !tensor.is_empty()
        && let Some(offset) = array.getattr_opt(intern!(array.py(), "storage_offset"))?
        && offset.call0()?.extract::<usize>()?.checked_mul(item) == Some(address)
    {
        return Err(PyBufferError::new_err("cannot share a tensor that has no memory behind it"));
    }
    Ok(())
}

/// The capsule that `Tensor` offers.
pub fn capsule(py: Python<'_>) -> PyResult<Bound<'_, PyCapsule>> {
    const TABLE: &DLPackExchangeAPI = &DLPackExchangeAPI {
        header: DLPackExchangeAPIHeader { version: VERSION, prev_api: ptr::null_mut() },
        managed_tensor_allocator: Some(allocate),
        managed_tensor_from_py_object_no_sync: Some(export),
        managed_tensor_to_py_object_no_sync: Some(adopt),
        dltensor_from_py_object_no_sync: Some(describe),
        current_work_stream: Some(our_stream),
    };
    // SAFETY: the table is a constant, and consumers only read it.
    unsafe { PyCapsule::new_with_pointer(py, NonNull::from(TABLE).cast(), NAME) }
}

/// Reports `body`'s outcome as the table's functions do: a status, and an exception.
///
/// # Safety
/// The interpreter is running, and `out` has room for the result.
unsafe fn answer<T>(out: *mut T, body: impl FnOnce(Python<'_>) -> PyResult<T>) -> c_int {
    // SAFETY: attaching needs only a running interpreter, and `out` has room for one `T`.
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

// The functions below are called as `dlpack.h` lays down.

/// # Safety
/// The GIL is held, `object` is a live Python object, and `out` has room for a pointer.
unsafe extern "C" fn export(object: Object, out: *mut *mut Managed) -> c_int {
    // SAFETY: the consumer lends a live object and a place for the result.
    unsafe {
        answer(out, |py| {
            let tensor = &Borrowed::from_ptr(py, object.cast()).cast::<PyTensor>()?.get().0;
            Ok(tensor.to_dlpack().map_err(refusal)?.as_ptr().cast())
        })
    }
}

/// # Safety
/// The GIL is held, `object` is live while the result is used, and `out` has room for a `DLTensor`.
unsafe extern "C" fn describe(object: Object, out: *mut DLTensor) -> c_int {
    // SAFETY: the consumer lends a live `object` and room at `out`. `managed` is read before its
    // release, and the result points only to what the object itself keeps alive.
    unsafe {
        answer(out, |py| {
            let tensor = &Borrowed::from_ptr(py, object.cast()).cast::<PyTensor>()?.get().0;
            let managed: *mut Managed = tensor.to_dlpack().map_err(refusal)?.as_ptr().cast();
            let (shape, strides) = (
                tensor.shape().as_ptr().cast_mut().cast(),
                tensor.strides().as_ptr().cast_mut().cast(),
            );
            let description = DLTensor { shape, strides, ..(*managed).dl_tensor };
            super::release(managed);
            Ok(description)
        })
    }
}

/// # Safety
/// The GIL is held, and `out` has room for a pointer. `managed` is null or a live structure, which
/// the caller gives up.
unsafe extern "C" fn adopt(managed: *mut Managed, out: *mut Object) -> c_int {
    // SAFETY: the consumer gives up a live structure, whether or not this succeeds.
    unsafe {
        answer(out, |py| {
            let null = || refusal(Error::new(ErrorKind::VALUE, "expected a tensor, got null"));
            let tensor = Tensor::from_managed(NonNull::new(managed).ok_or_else(null)?)
                .inspect_err(|_| super::release(managed))
                .map_err(refusal)?;
            Ok(Py::new(py, PyTensor(tensor))?.into_ptr().cast())
        })
    }
}

/// # Safety
/// The interpreter is running, and `out` has room for a pointer.
unsafe extern "C" fn our_stream(
    device_type: DLDeviceType::Type,
    device_id: i32,
    out: *mut *mut c_void,
) -> c_int {
    let device = Device::from(DLDevice { device_type, device_id });
    // SAFETY: the consumer lends a place for the result.
    unsafe {
        answer(out, |py| match device.is_host() {
            true => Ok(ptr::null_mut()),
            false => Ok(Stream::current(device).or_raise(py)?.native_handle()),
        })
    }
}

/// This one may be called without the GIL.
///
/// # Safety
/// `prototype` is readable, and its shape is null or has `ndim` extents. `out` has room for a
/// pointer. `set_error`, if given, may be called with `context`, and keeps neither string.
unsafe extern "C" fn allocate(
    prototype: *mut DLTensor,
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
        Tensor::empty(extents, raw.dtype.try_into()?, raw.device.into())?.to_dlpack()
    };
    let made = make();
    // SAFETY: the consumer lends a place for the result, and `set_error` copies its strings.
    unsafe {
        out.write(made.as_ref().map_or(ptr::null_mut(), |managed| managed.as_ptr().cast()));
        let Err(error) = made else { return 0 };
        let text = |text: &str| CString::new(text).unwrap_or_default();
        if let Some(set_error) = set_error {
            set_error(context, text(error.kind().name()).as_ptr(), text(error.message()).as_ptr());
        }
    }
    -1
}
