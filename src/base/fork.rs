//! Keeps process-wide state usable in the child of a `fork`.

use std::sync::atomic::{AtomicU32, Ordering};

use super::lock::{Flag, Lock};

static FLAGS: Lock<Vec<&'static Flag>> = Lock::new(Vec::new());
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Differs between a parent and its child, once any [`Lock`] has been used.
#[inline]
pub(crate) fn generation() -> u32 {
    GENERATION.load(Ordering::Relaxed)
}

pub(super) fn watch() {
    #[cfg(unix)]
    handlers::install();
}

/// Makes every later `fork` wait for `flag`, so that the child finds it free.
#[cold]
pub(super) fn enrol(flag: &'static Flag) {
    watch();
    let mut flags = FLAGS.lock_unenrolled();
    if !flag.enrolled.load(Ordering::Relaxed) {
        flags.push(flag);
        flag.enrolled.store(true, Ordering::Release);
    }
}

#[cfg(unix)]
mod handlers {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::{FLAGS, GENERATION};

    pub(super) fn install() {
        // Not a `Once`: a child forked in the middle of one would wait for ever.
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        if !INSTALLED.swap(true, Ordering::AcqRel) {
            // SAFETY: the handlers only touch atomics and the list that they lock.
            unsafe { libc::pthread_atfork(Some(before), Some(after), Some(in_child)) };
        }
    }

    extern "C" fn before() {
        let flags = FLAGS.lock_unenrolled();
        flags.iter().for_each(|flag| flag.acquire());
        std::mem::forget(flags);
    }

    extern "C" fn after() {
        // SAFETY: `before` ran on this thread and forgot its guard.
        let flags = unsafe { FLAGS.resume() };
        flags.iter().for_each(|flag| flag.release());
    }

    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Ordering::Relaxed);
        after();
    }
}
