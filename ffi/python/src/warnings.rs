//! The runtime's warnings as Python's.
//!
//! They arise without the GIL, and perhaps under a lock, so each thread's wait until its call returns.

use std::cell::RefCell;
use std::ffi::CString;
use std::fmt::{Debug, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::error::OrRaise;

thread_local!(static PENDING: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) });

/// Over all threads, so that a call with none does not reach for its thread's.
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// The subscriber of this extension's own copy of `tracing`.
struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::WARN)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::from("packrt");
        event.record(&mut |_: &Field, value: &dyn Debug| _ = write!(text, ": {value:?}"));
        if PENDING.try_with(|pending| pending.borrow_mut().push(text)).is_ok() {
            WAITING.fetch_add(1, Relaxed);
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

pub fn collect() {
    // It is set already if the module is initialised again.
    let _ = tracing::subscriber::set_global_default(Collector);
}

/// Issues this thread's warnings. It fails if a filter makes one an error.
#[inline]
pub fn issue(py: Python<'_>) -> PyResult<()> {
    #[cold]
    fn issue_all(py: Python<'_>) -> PyResult<()> {
        let pending = PENDING.try_with(RefCell::take).unwrap_or_default();
        WAITING.fetch_sub(pending.len(), Relaxed);
        let class = py.get_type::<PyUserWarning>();
        pending
            .into_iter()
            .flat_map(CString::new)
            .try_for_each(|text| PyErr::warn(py, &class, &text, 1))
    }
    if WAITING.load(Relaxed) == 0 { Ok(()) } else { issue_all(py) }
}

/// Runs `work` without the GIL, and then issues what it warned of.
pub fn detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> packrt::Result<T> + Send,
) -> PyResult<T> {
    let outcome = py.detach(work);
    issue(py)?;
    outcome.or_raise(py)
}
