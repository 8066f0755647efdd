//! Data types, as packrt's own class and as other libraries'.

use packrt::DataType;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::classes::class;
use crate::error::OrRaise;

pub fn to_python(py: Python<'_>, dtype: DataType) -> PyResult<Bound<'_, PyAny>> {
    class!(py, "packrt._values", "dtype")?.call1((dtype.to_string(),))
}

/// Reads a type's name, or a dtype of NumPy, JAX or PyTorch.
pub fn from_python(dtype: &Bound<'_, PyAny>) -> PyResult<DataType> {
    let name = match dtype.cast::<PyType>() {
        Ok(scalar_class) => scalar_class.name()?,
        Err(_) => dtype.str()?,
    };
    name.to_str()?.trim_start_matches("torch.").parse().or_raise(dtype.py())
}

/// Whether the object is a dtype of packrt, PyTorch or NumPy, which JAX uses too.
pub fn is_one(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let is_theirs = |class: Bound<'_, PyAny>| {
        let name = class.cast::<PyType>().ok().and_then(|class| class.fully_qualified_name().ok());
        name.is_some_and(|name| name == "torch.dtype" || name == "numpy.dtype")
    };
    Ok(object.is_instance(class!(object.py(), "packrt._values", "dtype")?)?
        || object.get_type().mro().into_iter().any(is_theirs))
}
