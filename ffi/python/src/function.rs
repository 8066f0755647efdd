//! Calls from Python into the runtime, and the table of global functions.

use packrt::{Key, Tensor, Value, ValueKind, ValueRef, registry};
use pyo3::exceptions::{PyKeyError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use smallvec::SmallVec;

use crate::classes::{PyFunction, PyTensor};
use crate::error::{OrRaise, class_of};
use crate::from_python::{from_callable, from_python};
use crate::lenders::Lenders;
use crate::to_python::to_python;
use crate::{cycles, numpy, signals, warnings};

/// Calls with no more arguments than this allocate nothing for them.
const ON_STACK: usize = 8;

/// Arguments on their way into [`Python::detach`], which asks for `Send`.
struct Lent<'a>(&'a [ValueRef<'a>]);

// SAFETY: `detach` stays on this thread, and the values do not depend on the GIL.
unsafe impl Send for Lent<'_> {}

/// An argument that a call owns. An array stays a pointer, as moving a fresh `Value` stalls the CPU.
enum Converted {
    Array(Tensor),
    Other(Value),
}

/// Makes a call without the GIL, on `args` as values. `name` is for errors.
#[inline(always)]
pub fn call_with<R: Send>(
    py: Python<'_>,
    name: &str,
    args: &[Bound<'_, PyAny>],
    call: impl FnOnce(&[ValueRef<'_>]) -> packrt::Result<Option<R>> + Send,
) -> PyResult<Option<R>> {
    let mut lenders = Lenders::following();
    let result = convert_and_call(py, name, args, &mut lenders, call)?;
    cycles::outdate();
    if !lenders.is_empty() {
        // The result may be read on our own stream.
        lenders.has_ours |= matches!(result, Ok(Some(_)));
        let ordered = lenders.hand_back(py);
        if result.is_ok() {
            ordered?;
        }
    }
    warnings::issue(py)?;
    result.or_raise(py)
}

/// The outer error is from converting the arguments.
#[inline(always)]
fn convert_and_call<R: Send>(
    py: Python<'_>,
    name: &str,
    args: &[Bound<'_, PyAny>],
    lenders: &mut Lenders,
    call: impl FnOnce(&[ValueRef<'_>]) -> packrt::Result<Option<R>> + Send,
) -> PyResult<packrt::Result<Option<R>>> {
    static NONE: Value = Value::NONE;
    let mut converted = SmallVec::<[(usize, Converted); ON_STACK]>::new();
    let (mut few, mut many) = ([NONE.as_ref(); ON_STACK], Vec::new());
    let lent = few.get_mut(..args.len()).unwrap_or_else(|| {
        many.resize(args.len(), NONE.as_ref());
        &mut many
    });
    for (position, arg) in args.iter().enumerate() {
        let blame = |error| blame(py, name, position, error);
        if let Ok(ours) = arg.cast_exact::<PyTensor>() {
            lenders.has_ours |= !ours.get().0.device().is_host();
            // Borrowing it saves two atomic operations.
            lent[position] = (&ours.get().0).into();
        } else if let Some(array) = numpy::import_exact(arg).map_err(blame)? {
            converted.push((position, Converted::Array(array)));
        } else {
            let value = from_python(arg, lenders).map_err(blame)?;
            converted.push((position, Converted::Other(value)));
        }
    }
    for (position, owned) in &converted {
        lent[*position] = match owned {
            Converted::Array(tensor) => tensor.into(),
            Converted::Other(value) => value.as_ref(),
        };
    }
    if !lenders.is_empty() {
        lenders.start().or_raise(py)?;
    }
    let lent = Lent(lent);
    // Even the shortest kernel may wait for a worker thread that calls Python.
    Ok(py.detach(|| signals::interruptible(|| call({ lent }.0))))
}

/// Says which argument could not be converted. A producer's own exception is left alone.
#[cold]
fn blame(py: Python<'_>, name: &str, position: usize, error: PyErr) -> PyErr {
    let class = error.get_type(py);
    let is_plain =
        class.is(py.get_type::<PyTypeError>()) || class.is(py.get_type::<PyOverflowError>());
    if !is_plain || error.traceback(py).is_some() {
        return error;
    }
    PyErr::from_type(class, format!("{name}: argument {position}: {}", error.value(py)))
}

impl PyFunction {
    #[inline]
    pub fn call<'py>(&self, py: Python<'py>, args: &[Bound<'py, PyAny>]) -> PyResult<Py<PyAny>> {
        let result = call_with(py, &self.name, args, |args| {
            let result = self.function.call_packed(args)?;
            Ok((result.kind() != ValueKind::None).then_some(result))
        })?;
        result.map_or(Ok(py.None()), |value| to_python(py, value.as_ref()).map(Bound::unbind))
    }

    /// The last of `args` are those that `keywords` names.
    pub fn call_named<'py>(
        &self,
        py: Python<'py>,
        args: &[Bound<'py, PyAny>],
        keywords: &[String],
    ) -> PyResult<Py<PyAny>> {
        if keywords.is_empty() {
            return self.call(py, args);
        }
        let Some(signature) = &self.signature else {
            return Err(PyTypeError::new_err(format!("{} takes no keyword arguments", self.name)));
        };
        let positions = (0..args.len() - keywords.len()).map(Key::Position);
        let keys = positions.chain(keywords.iter().map(|name| Key::Name(name)));
        let inputs = Vec::from_iter(keys.zip(args));
        let ordered = signature.in_order(&inputs).map_err(|error| error.context(&self.name));
        self.call(py, &Vec::from_iter(ordered.or_raise(py)?.map(|arg| (*arg).clone())))
    }
}

#[pymethods]
impl PyFunction {
    #[pyo3(signature = (*args, **inputs))]
    pub fn __call__(
        &self,
        args: &Bound<'_, PyTuple>,
        inputs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Py<PyAny>> {
        let mut all: SmallVec<[_; ON_STACK]> = args.iter().collect();
        let Some(inputs) = inputs else { return self.call(args.py(), &all) };
        all.extend(inputs.values());
        self.call_named(args.py(), &all, &inputs.keys().extract::<Vec<String>>()?)
    }

    /// This function, given the read-only arrays at `positions` as they are, instead of copies.
    ///
    /// You vouch that it never writes to those arguments.
    #[pyo3(signature = (*positions))]
    fn only_reading(&self, positions: Vec<usize>) -> Self {
        // SAFETY: the docstring has the user vouch for the function.
        let function = unsafe { self.function.only_reading(&positions) };
        Self { signature: self.signature.clone(), ..Self::new(function, &self.name) }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.counted.traverse(&visit)
    }

    fn __repr__(&self) -> String {
        format!("<packrt.Function {}>", self.name)
    }
}

#[pyfunction]
pub fn _register(name: &str, function: &Bound<'_, PyAny>, replace: bool) -> PyResult<()> {
    if !function.is_callable() {
        let class = class_of(function);
        let message = format!("registering `{name}`: expected a callable, got {class}");
        return Err(PyTypeError::new_err(message));
    }
    if replace {
        registry::replace(name, from_callable(function));
        return Ok(());
    }
    registry::register(name, from_callable(function)).or_raise(function.py())
}

/// The global function called `name`.
///
/// If there is none, raise `ValueError`, or with `allow_missing` return `None`.
#[pyfunction]
#[pyo3(signature = (name, allow_missing = false))]
pub fn get_global_func(name: &str, allow_missing: bool) -> PyResult<Option<PyFunction>> {
    // SAFETY: a Python program answers for the native code it loads, as with `load_module`.
    match unsafe { registry::get_unchecked(name) } {
        Ok(function) => Ok(Some(PyFunction::new(function, name))),
        Err(_) if allow_missing => Ok(None),
        // Code that was written for `tvm_ffi` catches this class.
        Err(error) => Err(PyValueError::new_err(error.message().to_owned())),
    }
}

/// Remove a global function. Handles to it stay valid.
#[pyfunction]
pub fn remove_global_func(name: &str) -> PyResult<()> {
    let missing = || PyKeyError::new_err(format!("no global function is called `{name}`"));
    registry::remove(name).then_some(()).ok_or_else(missing)
}

/// The names of all global functions, in order.
#[pyfunction]
pub fn list_global_func_names() -> Vec<String> {
    registry::names()
}
