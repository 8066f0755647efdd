//! The producer's side of `__dlpack__`.

use packrt::dlpack_rs::ffi::{
    DLManagedTensor, DLManagedTensorVersioned, DLPACK_FLAG_BITMASK_IS_COPIED,
};
use packrt::{Device, DeviceKind, Tensor};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;

use super::{LEGACY, VERSIONED};
use crate::error::OrRaise;
use crate::stream;

/// What a consumer asks for.
pub struct Request {
    pub stream: Option<isize>,
    pub versioned: bool,
    pub device: Device,
    pub copy: Option<bool>,
}

pub fn refusal(error: packrt::Error) -> PyErr {
    PyBufferError::new_err(error.message().to_owned())
}

pub fn to_capsule<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    request: Request,
) -> PyResult<Bound<'py, PyAny>> {
    let Request { stream, versioned, device, copy } = request;
    check_stream(device, stream)?;
    let (home, moves) = (tensor.device(), device != tensor.device());
    if moves && copy == Some(false) {
        let message = format!("__dlpack__: copy=False, but the tensor is on {home}, not {device}");
        return Err(PyBufferError::new_err(message));
    } else if moves && !py.detach(|| device.exists()) {
        return Err(PyBufferError::new_err(format!("__dlpack__: there is no device {device}")));
    }
    // PyTorch writes to a tensor even if that is marked read-only, which would change a model.
    let copied = moves || copy.unwrap_or(tensor.is_frozen());
    let tensor =
        if copied { py.detach(|| tensor.copy_to(device)).or_raise(py)? } else { tensor.clone() };
    if !device.is_host() && stream != Some(-1) && py.detach(|| device.exists()) {
        let consumer = stream.map(|number| number as usize).or(stream::default_number(device));
        stream::hand_over(py, device, consumer)?;
    }
    let (managed, name) = match versioned {
        true => (tensor.to_dlpack().map_err(refusal)?, VERSIONED),
        false => {
            let remedy = "__dlpack__ without max_version=(1, 0) or copy=True";
            let legacy = tensor.to_managed::<packrt::dlpack_rs::ffi::DLManagedTensor>();
            (legacy.map_err(|error| refusal(error.context(remedy)))?.cast(), LEGACY)
        }
    };
    // SAFETY: the structure is new, and the capsule's name says which of the two it is.
    unsafe {
        if versioned && copied {
            managed.cast::<DLManagedTensorVersioned>().as_mut().flags |=
                DLPACK_FLAG_BITMASK_IS_COPIED;
        }
        let capsule = ffi::PyCapsule_New(managed.as_ptr(), name.as_ptr(), Some(discard));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

fn check_stream(device: Device, stream: Option<isize>) -> PyResult<()> {
    let expected = match (device.kind(), stream) {
        (_, None | Some(-1)) => return Ok(()),
        _ if device.is_host() => "None",
        (DeviceKind::CUDA, Some(..=0)) => "None, -1, 1, 2 or a handle",
        (DeviceKind::ROCM, Some(..=-1 | 1 | 2)) => "None, -1, 0 or a handle",
        (_, Some(..=-1)) => "None, -1 or a handle",
        _ => return Ok(()),
    };
    Err(PyValueError::new_err(format!(
        "__dlpack__: expected {expected} as the stream for {device}, got {}",
        stream.unwrap_or_default()
    )))
}

/// Releases the tensor in a capsule that no consumer has renamed.
///
/// # Safety
/// `capsule` came from [`to_capsule`], and is being destroyed under the GIL.
unsafe extern "C" fn discard(capsule: *mut ffi::PyObject) {
    // SAFETY: the name says which structure the capsule still owns. Neither query can raise.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) != 0 {
            super::release(ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast());
        } else if ffi::PyCapsule_IsValid(capsule, LEGACY.as_ptr()) != 0 {
            let managed: *mut DLManagedTensor =
                ffi::PyCapsule_GetPointer(capsule, LEGACY.as_ptr()).cast();
            if let Some(deleter) = (*managed).deleter {
                deleter(managed);
            }
        }
    }
}
