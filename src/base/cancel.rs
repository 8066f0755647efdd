//! Ending a call early.

use std::cell::{Cell, OnceCell};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use super::{Error, Result, ensure};

/// A way to stop calls from another thread, or at a deadline. Clones share one state.
///
/// A call stops before its next kernel, between the tasks of a large kernel's loop, or when a kernel
/// polls `TVMFFIEnvCheckSignals`. Work that is
/// already queued on a GPU still runs. The model can be called again afterwards.
///
/// ```
/// # use packrt::{Cancellation, ErrorKind};
/// let cancellation = Cancellation::new();
/// cancellation.clone().cancel();
/// let outcome = cancellation.run(|| Ok("a model's call goes here"));
/// assert_eq!(outcome.unwrap_err().kind(), ErrorKind::CANCELLED);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Cancellation {
    is_cancelled: Arc<AtomicBool>,
    deadline: Option<Instant>,
}

impl Cancellation {
    /// One that only [`cancel`](Self::cancel) sets off.
    pub fn new() -> Self {
        Self::default()
    }

    /// One that also goes off at `deadline`.
    pub fn at(deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..Self::default() }
    }

    /// Stops every call that runs under it, now or later.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Runs `calls`, stopping what it calls on this thread.
    ///
    /// # Errors
    /// [`CANCELLED`](crate::ErrorKind::CANCELLED), [`TIMEOUT`](crate::ErrorKind::TIMEOUT), or those of `calls`.
    pub fn run<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let check = || {
            ensure!(!self.is_cancelled.load(Relaxed), CANCELLED, "the call was cancelled");
            let is_in_time = self.deadline.is_none_or(|deadline| Instant::now() < deadline);
            ensure!(is_in_time, TIMEOUT, "the call passed its deadline");
            Ok(())
        };
        check().and_then(|()| Self::polling(&check, calls))
    }

    /// For code that waits, or works for long between kernels.
    ///
    /// # Errors
    /// If the calls that this thread is making are to stop.
    pub fn check() -> Result<()> {
        check()
    }

    /// Like [`run`](Self::run), with your own reason to stop: the first error from `check`.
    ///
    /// # Errors
    /// That error, or those of `calls`.
    #[inline]
    pub fn polling<T>(
        check: &dyn Fn() -> Result<()>,
        calls: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        struct Leave<'a>(&'a Cell<*const ()>, *const ());

        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.set(self.1);
            }
        }

        INNERMOST.with(|innermost| {
            let scope = Scope { check, stopped_by: OnceCell::new(), outer: innermost.get() };
            let leave = Leave(innermost, innermost.replace(ptr::from_ref(&scope).cast()));
            let result = calls();
            drop(leave);
            // A kernel that polled reports a failure in its own words, or none at all.
            scope.stopped_by.into_inner().map_or(result, Err)
        })
    }
}

struct Scope<'a> {
    check: &'a dyn Fn() -> Result<()>,
    stopped_by: OnceCell<Error>,
    outer: *const (),
}

thread_local!(static INNERMOST: Cell<*const ()> = const { Cell::new(ptr::null()) });

/// Whether the calling thread's work can be told to stop.
#[inline]
pub(crate) fn is_possible() -> bool {
    !INNERMOST.get().is_null()
}

/// Fails if the calling thread's work is to stop.
#[inline]
pub(crate) fn check() -> Result<()> {
    let mut next = INNERMOST.get();
    // SAFETY: `polling` keeps each scope in its frame for as long as this thread's list has it.
    while let Some(scope) = unsafe { next.cast::<Scope<'_>>().as_ref() } {
        if let Some(error) = scope.stopped_by.get() {
            return Err(error.clone());
        }
        (scope.check)().map_err(|error| scope.stopped_by.get_or_init(|| error).clone())?;
        next = scope.outer;
    }
    Ok(())
}
