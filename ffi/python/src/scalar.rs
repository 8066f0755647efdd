//! A tensor's elements as Python numbers.

use std::vec::IntoIter;

use packrt::{Complex, DataType, Element, Tensor, bf16, f16};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyComplex, PyList};

use crate::error::OrRaise;

pub fn item<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    if tensor.len() != 1 {
        return Err(PyValueError::new_err(format!(
            "expected a tensor of one element, got the shape {:?}; use .numpy()",
            tensor.shape()
        )));
    }
    Ok(numbers(py, tensor)?.remove(0))
}

pub fn nested<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    fn take<'py>(
        py: Python<'py>,
        numbers: &mut IntoIter<Bound<'py, PyAny>>,
        shape: &[usize],
    ) -> PyResult<Bound<'py, PyAny>> {
        let Some((length, inner)) = shape.split_first() else {
            return Ok(numbers.next().expect("one for each element"));
        };
        let list = PyList::empty(py);
        (0..*length).try_for_each(|_| list.append(take(py, numbers, inner)?))?;
        Ok(list.into_any())
    }
    take(py, &mut numbers(py, tensor)?.into_iter(), tensor.shape())
}

fn numbers<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Vec<Bound<'py, PyAny>>> {
    macro_rules! each {
        ($element:ty, $convert:expr) => {
            py.detach(|| tensor.to_vec::<$element>())
                .or_raise(py)?
                .into_iter()
                .map($convert)
                .map(|x| x.into_bound_py_any(py))
                .collect()
        };
    }
    macro_rules! convert {
        ($($element:ty)*) => {
            match tensor.dtype() {
                $(<$element>::DTYPE => each!($element, std::convert::identity),)*
                DataType::F16 => each!(f16, f16::to_f64),
                DataType::BF16 => each!(bf16, bf16::to_f64),
                DataType::COMPLEX64 => each!(Complex<f32>, |z| PyComplex::from_doubles(py, z.re.into(), z.im.into())),
                DataType::COMPLEX128 => each!(Complex<f64>, |z| PyComplex::from_doubles(py, z.re, z.im)),
                dtype => Err(PyTypeError::new_err(format!("Python has no number for {dtype}"))),
            }
        };
    }
    convert!(bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64)
}
