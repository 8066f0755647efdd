//! A reference to a Python object that the runtime may drop on any thread.

use std::mem::ManuallyDrop;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::shutdown;

/// Unlike `Py`, which would put the release off until the next call, this takes the GIL at once.
#[derive(Debug)]
pub struct Owner(ManuallyDrop<Py<PyAny>>);

impl Owner {
    #[inline]
    pub fn new(object: &Bound<'_, PyAny>) -> Self {
        Self(ManuallyDrop::new(object.clone().unbind()))
    }

    pub fn bind<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.0.bind(py)
    }
}

impl Drop for Owner {
    #[inline]
    fn drop(&mut self) {
        // PyO3's own record of who holds the GIL is no guide here: PyTorch, called from a callback,
        // lets go of the GIL behind PyO3's back and then runs our DLPack deleter.
        // SAFETY: the interpreter is running, and the reference is ours and is not used again.
        // Once shutdown has begun, the object is left to the operating system.
        unsafe {
            if ffi::Py_IsInitialized() != 0 {
                shutdown::release(self.0.as_ptr());
            }
        }
    }
}
