//! Lets a large kernel's loop stop between its tasks.
//!
//! A launch does not say how much work it has, so the size of the kernel's tensors stands for that.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::job::TASKS_PER_THREAD;
use super::{Body, Split, Task, on_crew};
use crate::base::{Result, cancel};

/// With this many bytes, a task takes from a few microseconds to a few milliseconds.
const BYTES_PER_TASK: usize = 32 << 10;
const MOST_TASKS: usize = 1 << 13;

thread_local!(static KERNEL_BYTES: Cell<usize> = const { Cell::new(0) });

/// To be called before each kernel of a call that can be cancelled.
#[inline]
pub(crate) fn expect_kernel_of(bytes: usize) {
    KERNEL_BYTES.set(bytes);
}

/// How many tasks the running kernel's loops should have, if that is more than usual.
#[inline]
pub(super) fn task_count(threads: usize) -> Option<usize> {
    let count = (KERNEL_BYTES.get() / BYTES_PER_TASK).min(MOST_TASKS);
    (count > threads * TASKS_PER_THREAD && cancel::is_possible()).then_some(count)
}

/// Only the calling thread knows whether to stop, and it has tasks until the loop is nearly done.
pub(super) fn run(count: usize, body: Body<'_>) -> Result<()> {
    let has_stopped = AtomicBool::new(false);
    let unless_stopped = |task: &Task<'_>| match has_stopped.load(Relaxed) {
        true => Ok(()),
        false => cancel::check()
            .inspect_err(|_| has_stopped.store(true, Relaxed))
            .and_then(|()| body(task)),
    };
    on_crew(Split::Exactly(count), &unless_stopped)
}
