//! Cuts a kernel's loops to suit its size: not at all if it is tiny, and finely if it must be able to stop.
//!
//! A launch does not say how much work it has, so the size of the kernel's tensors stands for that.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::job::TASKS_PER_THREAD;
use super::{Body, Crew, Split, Task, on_crew};
use crate::base::{Result, cancel};

/// With this many bytes, a task takes from a few microseconds to a few milliseconds.
const BYTES_PER_TASK: usize = 32 << 10;
const MOST_TASKS: usize = 1 << 13;

/// With fewer bytes, the work takes less time than offering it to another thread.
const FEWEST_SHARED: usize = 4 << 10;

// Zero unless it is known.
thread_local!(static KERNEL_BYTES: Cell<usize> = const { Cell::new(0) });

/// Runs a kernel. `is_bounded` says that its work cannot be large unless its tensors are.
#[inline]
pub(crate) fn with_kernel_of<T>(bytes: usize, is_bounded: bool, kernel: impl FnOnce() -> T) -> T {
    // In a shared library, each use of the variable is a call.
    let matters = is_bounded || bytes > BYTES_PER_TASK * TASKS_PER_THREAD;
    let outer = matters.then(|| KERNEL_BYTES.replace(bytes.max(1)));
    let outcome = kernel();
    outer.inspect(|outer| KERNEL_BYTES.set(*outer));
    outcome
}

/// Runs a loop that has no barrier, and leaves its number of tasks to the runtime.
#[inline]
pub(super) fn run(body: Body<'_>) -> Result<()> {
    let (bytes, team) = (KERNEL_BYTES.get(), Crew::current().team());
    let count = (bytes / BYTES_PER_TASK).min(MOST_TASKS);
    if (1..FEWEST_SHARED).contains(&bytes) {
        team.launch(Split::Exactly(1), body)
    } else if count > team.threads() * TASKS_PER_THREAD && cancel::is_possible() {
        run_stoppably(count, body)
    } else {
        on_crew(Split::Fine, body)
    }
}

/// Only the calling thread knows whether to stop, and it has tasks until the loop is nearly done.
fn run_stoppably(count: usize, body: Body<'_>) -> Result<()> {
    let has_stopped = AtomicBool::new(false);
    let unless_stopped = |task: &Task<'_>| match has_stopped.load(Relaxed) {
        true => Ok(()),
        false => cancel::check()
            .inspect_err(|_| has_stopped.store(true, Relaxed))
            .and_then(|()| body(task)),
    };
    on_crew(Split::Exactly(count), &unless_stopped)
}
