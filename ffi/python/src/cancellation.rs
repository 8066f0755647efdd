//! Stopping calls from another thread, or at a deadline.

use std::time::{Duration, Instant};

use packrt::Cancellation;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::error::{OrRaise, from_exception};

/// Stops the calls that run under it, once `cancel` is called or `timeout` seconds have passed.
///
/// They then raise `packrt.CancelledError` or `TimeoutError`.
#[pyclass(name = "Cancellation", module = "packrt", frozen)]
pub struct PyCancellation(pub Cancellation);

pub fn after(seconds: f64) -> PyResult<Cancellation> {
    if seconds.is_nan() {
        return Err(PyValueError::new_err("expected a timeout in seconds, got nan"));
    }
    let wait = Duration::try_from_secs_f64(seconds.max(0.0)).ok();
    let deadline = wait.and_then(|wait| Instant::now().checked_add(wait));
    Ok(deadline.map_or_else(Cancellation::new, Cancellation::at))
}

#[pymethods]
impl PyCancellation {
    #[new]
    #[pyo3(signature = (timeout = None))]
    fn new(timeout: Option<f64>) -> PyResult<Self> {
        after(timeout.unwrap_or(f64::INFINITY)).map(Self)
    }

    /// Stop every call that runs under it, now or later. Any thread may call this.
    fn cancel(&self) {
        self.0.cancel();
    }

    /// Call `function` with these arguments, stopping any of packrt's calls that it makes.
    #[pyo3(signature = (function, /, *args, **keywords))]
    fn run<'py>(
        &self,
        function: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = function.py();
        let call = || function.call(args, keywords).map_err(|raised| from_exception(py, raised));
        self.0.run(call).or_raise(py)
    }
}
