//! Calls that build no tuple of arguments. The stable ABI has no way to switch them on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use packrt::Function;
use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::classes::{PyFunction, VECTORCALL};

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
pub fn enable(py: Python<'_>) -> PyResult<()> {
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
