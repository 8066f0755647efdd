//! Weight files, as dictionaries of tensors.

use std::path::PathBuf;

use packrt::Weights;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyMapping, PySequence};

use crate::classes::{PyTensor, class};
use crate::device::DeviceLike;
use crate::dlpack::import;
use crate::error::{OrRaise, class_of};
use crate::lenders::Lenders;
use crate::warnings;

pub fn from_python(operation: &str, weights: &Bound<'_, PyMapping>) -> PyResult<Weights> {
    let entries = weights.items()?.into_iter().map(|entry| {
        let (name, array): (String, Bound<'_, PyAny>) = entry.extract()?;
        let subject = format!("{operation}: the weight `{name}`");
        Ok((name, import::share(&subject, &array, &mut Lenders::default())?))
    });
    let mut converted: Weights = entries.collect::<PyResult<_>>()?;
    if weights.is_instance(class!(weights.py(), "packrt._values", "Weights")?)? {
        *converted.metadata_mut() = weights.getattr("metadata")?.extract()?;
    }
    Ok(converted)
}

/// Arrays by name, or else a list or a tuple of them in a model's order.
pub fn named_or_ordered(operation: &str, weights: &Bound<'_, PyAny>) -> PyResult<Weights> {
    if let Ok(named) = weights.cast::<PyMapping>() {
        return from_python(operation, named);
    }
    let ordered = weights.cast::<PySequence>().map_err(|_| {
        let class = class_of(weights);
        PyTypeError::new_err(format!(
            "{operation}: expected a mapping or a sequence of weights, got {class}"
        ))
    })?;
    let tensors = ordered.try_iter()?.enumerate().map(|(position, array)| {
        import::share(&format!("{operation}: weight {position}"), &array?, &mut Lenders::default())
    });
    tensors.collect::<PyResult<Vec<_>>>().map(Weights::numbered)
}

pub fn to_python<'py>(py: Python<'py>, weights: &Weights) -> PyResult<Bound<'py, PyDict>> {
    weights.iter().map(|(name, tensor)| (name, PyTensor(tensor.clone()))).into_py_dict(py)
}

/// Read a `.params`, safetensors or `.npz` file, an index of shards, or a folder onto `device`.
///
/// Names are in natural order, `p_2` before `p_10`. `Model(module, weights=...)` binds them.
#[pyfunction]
#[pyo3(signature = (path, device = DeviceLike::CPU), text_signature = "(path, device='cpu')")]
pub fn load_weights(
    py: Python<'_>,
    path: PathBuf,
    device: DeviceLike,
) -> PyResult<Bound<'_, PyAny>> {
    let weights = warnings::detached(py, || Weights::load(path)?.to_device(device.0))?;
    class!(py, "packrt._values", "Weights")?.call1((to_python(py, &weights)?, weights.metadata()))
}

/// Write named arrays in the format that `path` ends in: `.params` or `.safetensors`.
///
/// The second keeps the `metadata` of what `load_weights` returned.
#[pyfunction]
pub fn save_weights(path: PathBuf, weights: &Bound<'_, PyMapping>) -> PyResult<()> {
    let (py, weights) = (weights.py(), from_python("save_weights", weights)?);
    py.detach(|| weights.save(path)).or_raise(py)
}
