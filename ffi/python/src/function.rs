//! Calls from Python into the runtime, and the table of global functions.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use packrt::{Function, Value, ValueKind, ValueRef, registry};
use pyo3::exceptions::{PyKeyError, PyOverflowError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::classes::{PyFunction, PyTensor, VECTORCALL};
use crate::error::{OrRaise, class_of};
use crate::from_python::{from_callable, from_python};
use crate::stream::Lenders;
use crate::to_python::to_python;
use crate::{signals, warnings};

/// Calls with no more arguments than this allocate nothing for them.
const ON_STACK: usize = 8;

/// Arguments on their way into [`Python::detach`], which asks for `Send`.
struct Lent<'a>(&'a [ValueRef<'a>]);

// SAFETY: `detach` stays on this thread, and the values do not depend on the GIL.
unsafe impl Send for Lent<'_> {}

impl PyFunction {
    #[inline]
    fn call<'py>(&self, py: Python<'py>, args: &[Bound<'py, PyAny>]) -> PyResult<Py<PyAny>> {
        static NONE: Value = Value::NONE;
        if args.len() <= ON_STACK {
            self.call_in(py, args, &mut [Value::NONE; ON_STACK], &mut [NONE.as_ref(); ON_STACK])
        } else {
            let count = args.len();
            self.call_in(py, args, &mut vec![Value::NONE; count], &mut vec![NONE.as_ref(); count])
        }
    }

    /// `converted` and `lent` have a place for each argument.
    #[inline]
    fn call_in<'a>(
        &self,
        py: Python<'_>,
        args: &'a [Bound<'_, PyAny>],
        converted: &'a mut [Value],
        lent: &mut [ValueRef<'a>],
    ) -> PyResult<Py<PyAny>> {
        let mut lenders = Lenders::default();
        for (position, (arg, place)) in args.iter().zip(converted).enumerate() {
            lent[position] = if let Ok(ours) = arg.cast_exact::<PyTensor>() {
                // Borrowing it saves two atomic operations.
                (&ours.get().0).into()
            } else {
                *place = from_python(arg, &mut lenders)
                    .map_err(|error| self.blame(py, position, error))?;
                Value::as_ref(place)
            };
        }
        let lent = Lent(&lent[..args.len()]);
        // Even the shortest kernel may wait for a worker thread that calls Python.
        let result = py.detach(|| signals::interruptible(|| self.function.call_packed({ lent }.0)));
        if !lenders.is_empty() {
            let ordered = lenders.hand_back(py);
            if result.is_ok() {
                ordered?;
            }
        }
        warnings::issue(py)?;
        let result = result.or_raise(py)?;
        match result.kind() {
            ValueKind::None => Ok(py.None()),
            _ => to_python(py, result.as_ref()).map(Bound::unbind),
        }
    }

    /// The last of `args` are those that `keywords` names.
    pub fn call_named<'py>(
        &self,
        py: Python<'py>,
        args: &[Bound<'py, PyAny>],
        keywords: &[String],
    ) -> PyResult<Py<PyAny>> {
        let Some(names) = &self.parameters else {
            return Err(PyTypeError::new_err(format!("{} takes no keyword arguments", self.name)));
        };
        let (unnamed, named) = args.split_at(args.len() - keywords.len());
        let left = names.get(unnamed.len()..).unwrap_or_default();
        let find = |name: &String| Some(&named[keywords.iter().position(|given| given == name)?]);
        let ordered: Vec<_> = unnamed.iter().chain(left.iter().filter_map(find)).cloned().collect();
        if ordered.len() != names.len() || args.len() != names.len() {
            let message =
                format!("{}: expected the inputs {left:?} by name, got {keywords:?}", self.name);
            return Err(packrt::Error::new(packrt::ErrorKind::INPUT, message)).or_raise(py);
        }
        self.call(py, &ordered)
    }

    /// Says which argument could not be converted. A producer's own exception is left alone.
    #[cold]
    fn blame(&self, py: Python<'_>, position: usize, error: PyErr) -> PyErr {
        let class = error.get_type(py);
        let is_plain =
            class.is(py.get_type::<PyTypeError>()) || class.is(py.get_type::<PyOverflowError>());
        if !is_plain || error.traceback(py).is_some() {
            return error;
        }
        PyErr::from_type(class, format!("{}: argument {position}: {}", self.name, error.value(py)))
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
        let Some(inputs) = inputs else { return self.call(args.py(), args.as_slice()) };
        let all: Vec<_> = args.iter().chain(inputs.values()).collect();
        self.call_named(args.py(), &all, &inputs.keys().extract::<Vec<String>>()?)
    }

    fn __repr__(&self) -> String {
        format!("<packrt.Function {}>", self.name)
    }
}

/// # Safety
/// `callable` is a `PyFunction`, and the rest follows CPython's vectorcall protocol.
unsafe extern "C" fn vectorcall(
    callable: *mut ffi::PyObject,
    args: *const *mut ffi::PyObject,
    count: usize,
    keywords: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    let body = |py: Python<'_>| {
        // SAFETY: the caller lends all of these for the call, and `Bound` is a transparent wrapper
        // of an object's address.
        let (this, args, keywords) = unsafe {
            let named = if keywords.is_null() { 0 } else { ffi::PyTuple_GET_SIZE(keywords) };
            let args: &[Bound<'_, PyAny>] = match ffi::PyVectorcall_NARGS(count) + named {
                0 => &[],
                count => slice::from_raw_parts(args.cast(), count as usize),
            };
            let this = Borrowed::from_ptr(py, callable).cast_unchecked::<PyFunction>().get();
            (this, args, (named > 0).then(|| Borrowed::from_ptr(py, keywords)))
        };
        let call = || match keywords {
            None => this.call(py, args),
            Some(keywords) => this.call_named(py, args, &keywords.extract::<Vec<String>>()?),
        };
        let result = catch_unwind(AssertUnwindSafe(call))
            .unwrap_or_else(|_| Err(PyRuntimeError::new_err("the call panicked")));
        result.map(Py::into_ptr).unwrap_or_else(|error| {
            error.restore(py);
            ptr::null_mut()
        })
    };
    // SAFETY: this thread holds the GIL. The checked form would refuse a `__del__` at shutdown.
    unsafe { Python::attach_unchecked(body) }
}

/// Tells CPython where the class keeps its `entry`, which PyO3 has no attribute for.
pub fn enable_vectorcall(py: Python<'_>) -> PyResult<()> {
    VECTORCALL.get_or_init(|| vectorcall);
    let sample = Bound::new(py, PyFunction::new(Function::new(|| ()), ""))?;
    let offset = (&raw const sample.get().entry).addr() - sample.as_ptr().addr();
    // SAFETY: the class is final and immutable, so each instance has the entry at this offset.
    unsafe {
        let class = sample.get_type().as_type_ptr();
        (*class).tp_vectorcall_offset = offset as ffi::Py_ssize_t;
        (*class).tp_flags |= ffi::Py_TPFLAGS_HAVE_VECTORCALL;
    }
    Ok(())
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
