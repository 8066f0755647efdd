//! A tensor's one element as a Python number.

use packrt::{Complex, DataType, Element, Tensor, bf16, f16};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyComplex;

use crate::error::OrRaise;

fn only<T: Element>(py: Python<'_>, tensor: &Tensor) -> PyResult<T> {
    Ok(py.detach(|| tensor.to_vec::<T>()).or_raise(py)?[0])
}

pub fn item<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    if tensor.len() != 1 {
        return Err(PyValueError::new_err(format!(
            "expected a tensor of one element, got the shape {:?}; use .numpy()",
            tensor.shape()
        )));
    }
    let complex = |re, im| Ok(PyComplex::from_doubles(py, re, im).into_any());
    macro_rules! convert {
        ($($element:ty)*) => {
            match tensor.dtype() {
                $(<$element>::DTYPE => only::<$element>(py, tensor)?.into_bound_py_any(py),)*
                DataType::F16 => only::<f16>(py, tensor)?.to_f64().into_bound_py_any(py),
                DataType::BF16 => only::<bf16>(py, tensor)?.to_f64().into_bound_py_any(py),
                DataType::COMPLEX64 => {
                    let Complex { re, im } = only::<Complex<f32>>(py, tensor)?;
                    complex(re.into(), im.into())
                }
                DataType::COMPLEX128 => {
                    let Complex { re, im } = only::<Complex<f64>>(py, tensor)?;
                    complex(re, im)
                }
                dtype => Err(PyTypeError::new_err(format!("Python has no number for {dtype}"))),
            }
        };
    }
    convert!(bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64)
}
