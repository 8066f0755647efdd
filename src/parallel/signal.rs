use std::sync::PoisonError;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::sync::{AtomicUsize, Condvar, Mutex, PATIENCE, spin_loop, yield_now};

/// Polls `ready` for about `limit`, and tells whether it came true.
#[inline]
pub(super) fn spin_until(limit: Duration, mut ready: impl FnMut() -> bool) -> bool {
    const POLLS_BETWEEN_YIELDS: usize = 256;
    let mut start = None;
    while !limit.is_zero() {
        for _ in 0..POLLS_BETWEEN_YIELDS {
            if ready() {
                return true;
            }
            spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > limit {
            break;
        }
        // The thread that we wait for may be waiting for this core.
        yield_now();
    }
    ready()
}

/// Lets threads sleep until some condition on sequentially consistent atomics holds.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Signal {
    sleepers: AtomicUsize,
    mutex: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    #[inline]
    pub(super) fn wait_until(&self, ready: impl Fn() -> bool) {
        if spin_until(PATIENCE, &ready) {
            return;
        }
        self.sleepers.fetch_add(1, SeqCst);
        let mut guard = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        while !ready() {
            guard = self.changed.wait(guard).unwrap_or_else(PoisonError::into_inner);
        }
        drop(guard);
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// To be called after each change that a waiter's condition reads.
    #[inline]
    pub(super) fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.mutex.lock());
            self.changed.notify_all();
        }
    }
}
