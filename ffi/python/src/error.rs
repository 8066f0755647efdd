//! The runtime's errors as Python exceptions, and back.

use std::error::Error as StdError;
use std::{fmt, io, iter};

use packrt::{Error, ErrorKind};
use pyo3::exceptions::{PyException, PyOSError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::owner::Owner;

/// An exception on its way through native frames, as the source of an [`Error`].
#[derive(Debug)]
struct Raised(Owner);

impl fmt::Display for Raised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Python exception")
    }
}

impl StdError for Raised {}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for packrt::Result<T> {
    #[inline]
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| to_exception(py, &error))
    }
}

fn cause<T: StdError + 'static>(error: &Error) -> Option<&T> {
    iter::successors(error.source(), |&cause| cause.source()).find_map(|cause| cause.downcast_ref())
}

#[cold]
fn to_exception(py: Python<'_>, error: &Error) -> PyErr {
    if let Some(Raised(exception)) = cause(error) {
        return PyErr::from_value(exception.bind(py).clone());
    }
    if [ErrorKind::INPUT, ErrorKind::CANCELLED].contains(error.kind()) {
        let raised = py
            .import("packrt._values")
            .and_then(|values| values.call_method1(error.kind().name(), (error.message(),)));
        return raised.map_or_else(|failure| failure, PyErr::from_value);
    }
    // From the number, Python picks a subclass such as `FileNotFoundError`.
    if let Some(number) = cause(error).and_then(io::Error::raw_os_error) {
        let message = error.message().trim_end_matches(&format!(" (os error {number})"));
        return PyOSError::new_err((number, message.to_owned()));
    }
    builtin(py, error).unwrap_or_else(|| PyRuntimeError::new_err(error.to_string()))
}

/// A kernel may raise any name, so only those of ordinary exceptions count.
fn builtin(py: Python<'_>, error: &Error) -> Option<PyErr> {
    let class = py.import("builtins").ok()?.getattr(error.kind().name()).ok()?;
    class.cast::<PyType>().ok()?.is_subclass_of::<PyException>().ok()?.then_some(())?;
    class.call1((error.message(),)).ok().map(PyErr::from_value)
}

/// An error that turns back into this very exception, and that native callers can read.
pub fn from_exception(py: Python<'_>, exception: PyErr) -> Error {
    let exception = exception.into_value(py).into_bound(py).into_any();
    let kind = exception.get_type().name().map(|name| ErrorKind::new(name.to_string()));
    let message = exception.str().map(|text| text.to_string()).unwrap_or_default();
    Error::new(kind.unwrap_or(ErrorKind::RUNTIME), message)
        .with_source(Raised(Owner::new(&exception)))
}

/// The name of an object's class, for messages.
pub fn class_of(object: &Bound<'_, PyAny>) -> String {
    let name = object.get_type().fully_qualified_name();
    name.map_or_else(|_| "an unnamed class".into(), |name| name.to_string())
}
