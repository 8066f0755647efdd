//! Calls into Python that may never return.
//!
//! Before 3.14, a daemon thread that wants the GIL during shutdown is ended with `pthread_exit`. That
//! unwinds its stack, and unwinding through Rust frames aborts the process. Such a thread is parked
//! instead, as later versions of Python do themselves.

use std::ffi::c_int;
use std::ptr;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

// PyO3 declares these as functions that never unwind.
unsafe extern "C-unwind" {
    fn PyObject_Call(
        callable: *mut PyObject,
        args: *mut PyObject,
        keywords: *mut PyObject,
    ) -> *mut PyObject;
    fn PyGILState_Ensure() -> c_int;
    fn PyGILState_Release(state: c_int);
    fn Py_DecRef(object: *mut PyObject);
}

/// Hides which function this is. The optimiser would otherwise go by PyO3's declaration of it.
#[inline(always)]
fn unwinding<F: Copy>(function: F) -> F {
    // SAFETY: it reads a local.
    unsafe { ptr::read_volatile(&function) }
}

/// Runs `python`, which must only make calls through pointers that are `C-unwind`.
#[inline]
pub fn or_park<T>(python: impl FnOnce() -> T) -> T {
    struct Park;

    impl Drop for Park {
        fn drop(&mut self) {
            loop {
                std::thread::sleep(std::time::Duration::MAX);
            }
        }
    }

    let park = Park;
    let result = python();
    std::mem::forget(park);
    result
}

/// Calls what may be written in Python.
pub fn call<'py>(
    callable: &Bound<'py, PyAny>,
    args: &Bound<'py, PyTuple>,
    keywords: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    let keywords = keywords.map_or(ptr::null_mut(), Bound::as_ptr);
    let call = unwinding::<unsafe extern "C-unwind" fn(_, _, _) -> _>(PyObject_Call);
    // SAFETY: the GIL is held, the arguments are a tuple and a dictionary, and the result is new.
    unsafe {
        let result = or_park(|| call(callable.as_ptr(), args.as_ptr(), keywords));
        Bound::from_owned_ptr_or_err(callable.py(), result)
    }
}

/// Like [`call`], with no positional argument.
pub fn call_with<'py>(
    callable: &Bound<'py, PyAny>,
    keywords: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    call(callable, &PyTuple::empty(callable.py()), keywords)
}

/// Gives up a reference on any thread, which may run a `__del__`.
///
/// # Safety
/// The interpreter is running, and the reference is the caller's and is not used again.
#[inline]
pub unsafe fn release(object: *mut PyObject) {
    // SAFETY: the GIL is held between the first call and the last.
    or_park(|| unsafe {
        let state = unwinding::<unsafe extern "C-unwind" fn() -> _>(PyGILState_Ensure)();
        unwinding::<unsafe extern "C-unwind" fn(_)>(Py_DecRef)(object);
        PyGILState_Release(state);
    });
}
