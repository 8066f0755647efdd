//! Counts the memory that a model's calls hold, and holds them to its limit.
//!
//! A call draws on its account only when it needs more than it has so far, and settles when it ends.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Result, error};

/// What the calls of one model share. Sizes are in bytes.
#[derive(Default)]
pub(crate) struct Account {
    pub(crate) limit: Option<usize>,
    pub(crate) in_use: AtomicUsize,
    pub(crate) peak: AtomicUsize,
}

struct Meter<'a> {
    account: &'a Account,
    held: Cell<usize>,
    drawn: Cell<usize>,
    outer: *const (),
}

thread_local!(static CURRENT: Cell<*const ()> = const { Cell::new(ptr::null()) });

impl Account {
    /// Runs `body`, counting what it allocates on this thread until it returns.
    #[inline]
    pub(crate) fn charge_for<T>(&self, body: impl FnOnce() -> T) -> T {
        let meter = Meter { account: self, held: 0.into(), drawn: 0.into(), outer: CURRENT.get() };
        CURRENT.set(ptr::from_ref(&meter).cast());
        body()
    }

    fn draw(&self, bytes: usize) -> Result<()> {
        let limit = self.limit.unwrap_or(usize::MAX);
        let raised = |used: usize| used.checked_add(bytes).filter(|total| *total <= limit);
        let before = self.in_use.fetch_update(Relaxed, Relaxed, raised).map_err(|used| {
            error!(
                OUT_OF_MEMORY,
                "the model's memory limit is {limit} bytes; its calls hold {used}, and this one needs {bytes} more"
            )
        })?;
        if self.peak.load(Relaxed) < before + bytes {
            self.peak.fetch_max(before + bytes, Relaxed);
        }
        Ok(())
    }
}

impl Drop for Meter<'_> {
    #[inline]
    fn drop(&mut self) {
        CURRENT.set(self.outer);
        if self.drawn.get() > 0 {
            self.account.in_use.fetch_sub(self.drawn.get(), Relaxed);
        }
    }
}

#[inline(always)]
fn with_meter<T>(visit: impl FnOnce(Option<&Meter<'_>>) -> T) -> T {
    // SAFETY: `charge_for` keeps a meter in its frame for as long as it is this thread's.
    visit(unsafe { CURRENT.get().cast::<Meter<'_>>().as_ref() })
}

/// Lends the account of the call that this thread is in.
#[inline(always)]
pub(crate) fn with_account<T>(visit: impl FnOnce(Option<&Account>) -> T) -> T {
    with_meter(|meter| visit(meter.map(|meter| meter.account)))
}

/// To be called before allocating. It gives what to [`refund`] afterwards.
#[inline(always)]
pub(crate) fn charge(bytes: usize) -> Result<usize> {
    with_meter(|meter| {
        let Some(Meter { account, held, drawn, .. }) = meter else { return Ok(0) };
        let total = held.get().saturating_add(bytes);
        if total > drawn.get() {
            account.draw(total - drawn.get())?;
            drawn.set(total);
        }
        held.set(total);
        Ok(bytes)
    })
}

#[inline(always)]
pub(crate) fn refund(bytes: usize) {
    if bytes > 0 {
        with_meter(|meter| meter.map(|it| it.held.set(it.held.get().saturating_sub(bytes))));
    }
}
