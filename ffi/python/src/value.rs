//! Python objects as the runtime's values, and back.

use std::ffi::c_void;
use std::ptr;

use packrt::{DataType, Shape, Value, ValueKind, ValueRef, registry};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyOverflowError, PyRecursionError, PyTypeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple, PyType,
};

use crate::device::PyDevice;
use crate::dlpack::import;
use crate::error::{OrRaise, class_of};
use crate::function::{self, PyFunction};
use crate::module::Library;
use crate::stream::Lenders;
use crate::tensor::PyTensor;

/// Stops at a list that contains itself, well before the stack runs out.
const MAX_DEPTH: usize = 64;

/// A runtime object with no Python form, such as a closure. It can be kept and passed back.
#[pyclass(name = "Object", module = "packrt", frozen)]
pub struct Opaque(Value);

#[pymethods]
impl Opaque {
    fn __repr__(&self) -> String {
        format!("<packrt.Object {}>", self.0.as_ref().type_name())
    }
}

macro_rules! class {
    ($py:expr, $module:literal, $name:literal) => {{
        static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        CLASS.import($py, $module, $name)
    }};
}

pub fn dtype_to_python(py: Python<'_>, dtype: DataType) -> PyResult<Bound<'_, PyAny>> {
    class!(py, "packrt._values", "dtype")?.call1((dtype.to_string(),))
}

/// Reads a type's name, or a dtype of NumPy, JAX or PyTorch.
pub fn dtype_from_python(dtype: &Bound<'_, PyAny>) -> PyResult<DataType> {
    let name = match dtype.cast::<PyType>() {
        Ok(scalar_class) => scalar_class.name()?,
        Err(_) => dtype.str()?,
    };
    name.to_str()?.trim_start_matches("torch.").parse().or_raise(dtype.py())
}

fn descend(depth: usize) -> PyResult<usize> {
    if depth == MAX_DEPTH {
        let message = format!("expected containers nested at most {MAX_DEPTH} deep");
        return Err(PyRecursionError::new_err(message));
    }
    Ok(depth + 1)
}

#[inline]
pub fn from_python(object: &Bound<'_, PyAny>, lenders: &mut Lenders) -> PyResult<Value> {
    match crate::numpy::import_exact(object)? {
        Some(tensor) => Ok(tensor.into()),
        None => convert(object, lenders, 0),
    }
}

fn convert(object: &Bound<'_, PyAny>, lenders: &mut Lenders, depth: usize) -> PyResult<Value> {
    let py = object.py();
    let value = if object.is_none() {
        Ok(Value::NONE)
    } else if let Ok(flag) = object.cast_exact::<PyBool>() {
        Value::new(flag.is_true())
    } else if object.is_instance_of::<PyInt>() {
        Value::new(integer(object)?)
    } else if let Ok(number) = object.cast_exact::<PyFloat>() {
        Value::new(number.value())
    } else if let Ok(text) = object.cast_exact::<PyString>() {
        Value::new(text.to_str()?)
    } else if let Ok(bytes) = object.cast::<PyBytes>() {
        Value::new(bytes.as_bytes())
    } else if object.is_instance_of::<PyTuple>() || object.is_instance_of::<PyList>() {
        if object.get_type().is(class!(py, "packrt._values", "Shape")?) {
            return Value::new(Shape::new(crate::tensor::extents(object)?)).or_raise(py);
        }
        let depth = descend(depth)?;
        let items = object.try_iter()?.map(|item| convert(&item?, lenders, depth));
        Value::new(items.collect::<PyResult<Vec<_>>>()?)
    } else if let Ok(dict) = object.cast::<PyDict>() {
        return map(dict, lenders, descend(depth)?);
    } else if let Some(tensor) = import::try_share(object, lenders)? {
        Ok(tensor.into())
    } else {
        return convert_rare(object);
    };
    value.or_raise(py)
}

fn integer(object: &Bound<'_, PyAny>) -> PyResult<i64> {
    object.extract().map_err(|_| {
        PyOverflowError::new_err(format!("expected an integer that fits in int64, got {object}"))
    })
}

fn map(dict: &Bound<'_, PyDict>, lenders: &mut Lenders, depth: usize) -> PyResult<Value> {
    let mut flat = Vec::new();
    // A conversion can run Python code that changes the original.
    for (key, value) in dict.copy()? {
        flat.extend([convert(&key, lenders, depth)?, convert(&value, lenders, depth)?]);
    }
    let py = dict.py();
    py.detach(|| {
        registry::get("ffi.Map")?.call_packed(&flat.iter().map(Value::as_ref).collect::<Vec<_>>())
    })
    .or_raise(py)
}

fn convert_rare(object: &Bound<'_, PyAny>) -> PyResult<Value> {
    let py = object.py();
    let value = if let Ok(device) = object.cast::<PyDevice>() {
        Value::new(device.get().0)
    } else if let Ok(library) = object.cast::<Library>() {
        Value::new(&library.get().module)
    } else if let Ok(opaque) = object.cast::<Opaque>() {
        Ok(opaque.get().0.clone())
    } else if object.is_callable() {
        Value::new(function::from_callable(object))
    } else if object.is_instance(class!(py, "packrt._values", "dtype")?)? {
        Value::new(dtype_from_python(object)?)
    } else if let Ok(text) = object.cast::<PyString>() {
        Value::new(text.to_str()?)
    } else if let Ok(bytes) = object.cast::<PyByteArray>() {
        Value::new(bytes.to_vec().as_slice())
    } else if let Ok(numpy_flag) = object.extract::<bool>() {
        Value::new(numpy_flag)
    } else if object.is_instance(class!(py, "numbers", "Integral")?)? {
        Value::new(integer(object)?)
    } else if object.is_instance(class!(py, "numbers", "Real")?)? {
        Value::new(object.extract::<f64>()?)
    } else if object.is_instance(class!(py, "ctypes", "c_void_p")?)? {
        let address: Option<usize> = object.getattr("value")?.extract()?;
        // SAFETY: whoever passes a ctypes pointer to native code answers for it.
        Ok(unsafe { Value::from_pointer(ptr::with_exposed_provenance_mut(address.unwrap_or(0))) })
    } else {
        return Err(PyTypeError::new_err(format!(
            "expected an array, number, string, container or callable, got {}",
            class_of(object)
        )));
    };
    value.or_raise(py)
}

pub fn to_python<'py>(py: Python<'py>, value: ValueRef<'_>) -> PyResult<Bound<'py, PyAny>> {
    build(py, value, 0)
}

fn build<'py>(py: Python<'py>, value: ValueRef<'_>, depth: usize) -> PyResult<Bound<'py, PyAny>> {
    macro_rules! get {
        ($rust:ty) => {
            value.get::<$rust>().or_raise(py)?
        };
    }
    match value.kind() {
        ValueKind::None => Ok(py.None().into_bound(py)),
        ValueKind::Int => get!(i64).into_bound_py_any(py),
        ValueKind::Bool => get!(bool).into_bound_py_any(py),
        ValueKind::Float => get!(f64).into_bound_py_any(py),
        ValueKind::String => get!(&str).into_bound_py_any(py),
        ValueKind::Bytes => Ok(PyBytes::new(py, get!(&[u8])).into_any()),
        ValueKind::DataType => dtype_to_python(py, get!(_)),
        ValueKind::Device => PyDevice(get!(_)).into_bound_py_any(py),
        ValueKind::Tensor => PyTensor(get!(_)).into_bound_py_any(py),
        ValueKind::Function => PyFunction::new(get!(_), "<anonymous>").into_bound_py_any(py),
        ValueKind::Module => Library::without_file(get!(_)).into_bound_py_any(py),
        ValueKind::Shape => class!(py, "packrt._values", "Shape")?.call1((get!(Shape).to_vec(),)),
        ValueKind::Pointer => {
            class!(py, "ctypes", "c_void_p")?.call1((get!(*mut c_void).expose_provenance(),))
        }
        ValueKind::Tuple => {
            let depth = descend(depth)?;
            let items = get!(&[Value]).iter().map(|item| build(py, item.as_ref(), depth));
            Ok(PyTuple::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
        }
        ValueKind::Map => {
            let (dict, depth) = (PyDict::new(py), descend(depth)?);
            for (key, item) in value.entries().or_raise(py)? {
                dict.set_item(build(py, key.as_ref(), depth)?, build(py, item.as_ref(), depth)?)?;
            }
            Ok(dict.into_any())
        }
        _ => Opaque(get!(Value)).into_bound_py_any(py),
    }
}
