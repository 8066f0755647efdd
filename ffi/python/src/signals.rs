//! Lets Ctrl-C stop a call that has released the GIL.

use std::cell::Cell;
use std::ffi::c_ulong;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use packrt::{Cancellation, Result};
use pyo3::prelude::*;

use crate::error::from_exception;

/// Taking the GIL can mean a wait for other threads, so it is rare.
const INTERVAL: Duration = Duration::from_millis(50);

/// Only this thread runs Python's signal handlers.
static MAIN_THREAD: AtomicU64 = AtomicU64::new(0);

unsafe extern "C" {
    safe fn PyThread_get_thread_ident() -> c_ulong;
}

pub fn remember_main_thread(py: Python<'_>) -> PyResult<()> {
    let thread = py.import("threading")?.call_method0("main_thread")?;
    MAIN_THREAD.store(thread.getattr("ident")?.extract()?, Relaxed);
    Ok(())
}

/// Runs `call`, without the GIL, until it ends or a signal handler raises an exception.
#[inline]
pub fn interruptible<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    let (is_first, due) = (Cell::new(true), Cell::new(None));
    let check = || {
        // A call of one kernel does not even read the clock.
        if is_first.replace(false) {
            return Ok(());
        }
        let now = Instant::now();
        let is_due = due.get().map(|due| now >= due);
        if is_due != Some(false) {
            due.set(Some(now + INTERVAL));
        }
        if is_due != Some(true)
            || PyThread_get_thread_ident() != MAIN_THREAD.load(Relaxed) as c_ulong
        {
            return Ok(());
        }
        Python::attach(|py| py.check_signals().map_err(|raised| from_exception(py, raised)))
    };
    Cancellation::polling(&check, call)
}
