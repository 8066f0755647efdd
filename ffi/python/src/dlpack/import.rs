//! The consumer's side: tensors over the memory of any array.

use std::ffi::c_void;
use std::ptr::NonNull;

use packrt::dlpack_rs::ffi::{
    DLManagedTensor, DLManagedTensorVersioned, DLPACK_FLAG_BITMASK_IS_COPIED,
};
use packrt::{Device, DeviceKind, ManagedTensor, Tensor};
use pyo3::exceptions::{PyBufferError, PyNotImplementedError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};

use super::{LEGACY, VERSION, VERSIONED, exchange};
use crate::classes::PyTensor;
use crate::device::{self, DeviceLike};
use crate::error::{OrRaise, class_of};
use crate::lenders::Lenders;
use crate::stream;
use crate::{numpy, shutdown};

/// A tensor that shares the memory of `x`: a DLPack capsule, or any object with `__dlpack__`.
///
/// As in the array API, `copy=True` always copies, `copy=False` never does, and by default only
/// a change of `device` does.
#[pyfunction]
#[pyo3(signature = (x, /, *, device = None, copy = None))]
pub fn from_dlpack(
    x: &Bound<'_, PyAny>,
    device: Option<DeviceLike>,
    copy: Option<bool>,
) -> PyResult<PyTensor> {
    let (py, mut lenders) = (x.py(), Lenders::default());
    let wanted = device.map(|device| device.0);
    if wanted == Some(Device::CPU)
        && copy != Some(false)
        && let Some(tensor) = download(x)?
    {
        return Ok(PyTensor(tensor));
    }
    let (tensor, is_copy) = match by_shortcut(x, &mut lenders)? {
        Some(tensor) => (tensor, false),
        // A copy to another device is ours to make.
        None => by_protocol(x, copy.filter(|copy| !copy || wanted.is_none()), &mut lenders)?
            .ok_or_else(|| not_an_array("from_dlpack", x))?,
    };
    let (home, wanted) = (tensor.device(), wanted.unwrap_or(tensor.device()));
    match copy {
        None | Some(false) if home == wanted => Ok(PyTensor(tensor)),
        Some(true) if home == wanted && is_copy && !tensor.is_read_only() => Ok(PyTensor(tensor)),
        Some(false) => Err(PyValueError::new_err(format!(
            "from_dlpack: copy=False, but the array is on {home}, not {wanted}"
        ))),
        _ => {
            let copy = py.detach(|| tensor.copy_to(wanted)).or_raise(py)?;
            lenders.hand_back(py).map(|()| PyTensor(copy))
        }
    }
}

fn not_an_array(operation: &str, object: &Bound<'_, PyAny>) -> PyErr {
    let class = class_of(object);
    PyTypeError::new_err(format!("{operation}: expected an object with __dlpack__, got {class}"))
}

pub fn share(operation: &str, array: &Bound<'_, PyAny>, lenders: &mut Lenders) -> PyResult<Tensor> {
    try_share(array, lenders)?.ok_or_else(|| not_an_array(operation, array))
}

/// Gives `None` if the object is not an array.
pub fn try_share(object: &Bound<'_, PyAny>, lenders: &mut Lenders) -> PyResult<Option<Tensor>> {
    match by_shortcut(object, lenders)? {
        None => Ok(by_protocol(object, None, lenders)?.map(|(tensor, _)| tensor)),
        tensor => Ok(tensor),
    }
}

/// The ways that run no Python code.
fn by_shortcut(object: &Bound<'_, PyAny>, lenders: &mut Lenders) -> PyResult<Option<Tensor>> {
    if let Ok(ours) = object.cast_exact::<PyTensor>() {
        lenders.has_ours |= !ours.get().0.device().is_host();
        Ok(Some(ours.get().0.clone()))
    } else if let Ok(capsule) = object.cast_exact::<PyCapsule>() {
        lenders.has_ours = true;
        consume(capsule).map(Some)
    } else if let Some(tensor) = numpy::import(object)? {
        Ok(Some(tensor))
    } else {
        exchange::import(object, lenders)
    }
}

fn device_of(array: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
    let method = array.getattr_opt(intern!(array.py(), "__dlpack_device__"))?;
    method
        .map(|method| shutdown::call_with(&method, None)?.extract().map(device::from_pair))
        .transpose()
}

/// It also says whether the producer made a copy.
fn by_protocol(
    object: &Bound<'_, PyAny>,
    copy: Option<bool>,
    lenders: &mut Lenders,
) -> PyResult<Option<(Tensor, bool)>> {
    let py = object.py();
    let Some(method) = object.getattr_opt(intern!(py, "__dlpack__"))? else { return Ok(None) };
    let legacy = PyDict::new(py);
    let device = device_of(object)?.filter(|device| !device.is_host());
    if device.is_some_and(|device| device.kind() == DeviceKind::METAL) {
        exchange::wait_for_mps(object)?;
    }
    let (device, mut theirs) = (device.filter(|device| py.detach(|| device.exists())), None);
    if let Some(device) = device {
        // The array API defines stream numbers for these devices only. Elsewhere, no stream means
        // that the data must be ready on return.
        if stream::default_number(device).is_some() {
            legacy.set_item(intern!(py, "stream"), stream::current_number(py, device)?)?;
        }
        theirs = exchange::current_stream(object, device)?;
    }
    let options = legacy.copy()?;
    options.set_item(intern!(py, "max_version"), (VERSION.major, VERSION.minor))?;
    if let Some(copy) = copy {
        options.set_item(intern!(py, "copy"), copy)?;
    }
    let capsule = match shutdown::call_with(&method, Some(&options)) {
        // A producer from before DLPack 1.0 knows only `stream`.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            shutdown::call_with(&method, Some(&legacy))
        }
        // Many producers cannot copy, and then we do.
        Err(error)
            if copy == Some(true)
                && (error.is_instance_of::<PyBufferError>(py)
                    || error.is_instance_of::<PyNotImplementedError>(py)) =>
        {
            return by_protocol(object, None, lenders);
        }
        result => result,
    }?;
    let is_copy = is_marked_as_copy(&capsule);
    let tensor = consume_result(object, &capsule)?;
    if !is_copy && copy != Some(true) && is_immutable(object)? {
        tensor.make_read_only().or_raise(py)?;
    }
    if device.is_some() {
        lenders.add(&tensor, theirs);
    }
    Ok(Some((tensor, is_copy)))
}

/// Whether the array's library never lets one change, though it does not say so through DLPack.
fn is_immutable(array: &Bound<'_, PyAny>) -> PyResult<bool> {
    let module = array.get_type().module()?;
    Ok(matches!(module.to_cow()?.split('.').next(), Some("jax" | "jaxlib" | "tensorflow")))
}

fn is_marked_as_copy(capsule: &Bound<'_, PyAny>) -> bool {
    let managed =
        capsule.cast::<PyCapsule>().ok().and_then(|it| it.pointer_checked(Some(VERSIONED)).ok());
    // SAFETY: the name promises this structure, whose flags are only read in the version that we know.
    managed.is_some_and(|managed| unsafe {
        let managed = managed.cast::<DLManagedTensorVersioned>().as_ptr();
        (*managed).version.major == VERSION.major
            && (*managed).flags & DLPACK_FLAG_BITMASK_IS_COPIED != 0
    })
}

/// Has the producer copy an array to the CPU, if it is on a device that we cannot reach.
fn download(array: &Bound<'_, PyAny>) -> PyResult<Option<Tensor>> {
    let py = array.py();
    if device_of(array)?.is_none_or(|home| home.is_host() || py.detach(|| home.exists())) {
        return Ok(None);
    }
    let options = PyDict::new(py);
    options.set_item("max_version", (VERSION.major, VERSION.minor))?;
    options.set_item("dl_device", device::to_pair(Device::CPU))?;
    options.set_item("copy", true)?;
    let tensor = consume_result(
        array,
        &shutdown::call_with(&array.getattr("__dlpack__")?, Some(&options))?,
    )?;
    Ok(Some(tensor).filter(|tensor| tensor.device() == Device::CPU))
}

fn consume_result(producer: &Bound<'_, PyAny>, result: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    consume(result.cast::<PyCapsule>().map_err(|_| {
        let (producer, result) = (class_of(producer), class_of(result));
        PyTypeError::new_err(format!("expected a capsule from {producer}.__dlpack__, got {result}"))
    })?)
}

/// # Safety
/// As for [`Tensor::from_managed`].
unsafe fn take_over<M: ManagedTensor>(managed: NonNull<c_void>) -> packrt::Result<Tensor> {
    // SAFETY: it has this function's contract.
    unsafe { Tensor::from_managed::<M>(managed.cast()) }
}

/// Takes the tensor out of a capsule. After a failure, the capsule still owns it.
fn consume(capsule: &Bound<'_, PyCapsule>) -> PyResult<Tensor> {
    type Import = unsafe fn(NonNull<c_void>) -> packrt::Result<Tensor>;
    let (name, used, import): (_, _, Import) = if capsule.is_valid_checked(Some(VERSIONED)) {
        (VERSIONED, c"used_dltensor_versioned", take_over::<DLManagedTensorVersioned>)
    } else if capsule.is_valid_checked(Some(LEGACY)) {
        (LEGACY, c"used_dltensor", take_over::<DLManagedTensor>)
    } else {
        return Err(PyValueError::new_err(format!(
            "expected a DLPack capsule that has not been consumed, got {capsule}"
        )));
    };
    // SAFETY: the name promises this structure, and the GIL keeps a second consumer away until
    // the capsule has its new name, which is static.
    unsafe {
        let tensor = import(capsule.pointer_checked(Some(name))?)
            .map_err(|error| PyBufferError::new_err(error.message().to_owned()))?;
        ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr());
        Ok(tensor)
    }
}
