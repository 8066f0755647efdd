//! Parallel loops, on the same threads that compiled kernels use.
//!
//! One private rayon pool serves the process, unless a model has its own. The calling thread works too, and a nested or
//! concurrent launch takes whichever threads are free, down to the caller alone.
//!
//! ```
//! use std::sync::atomic::{AtomicUsize, Ordering};
//!
//! let sum = AtomicUsize::new(0);
//! packrt::parallel::launch(None, |task| {
//!     sum.fetch_add(task.share_of(100).sum(), Ordering::Relaxed);
//!     task.barrier()?;
//!     assert_eq!(sum.load(Ordering::Relaxed), 4950);
//!     Ok(())
//! })?;
//! # Ok::<(), packrt::Error>(())
//! ```

mod barrier;
mod float_mode;
mod grain;
mod job;
mod signal;
mod team;
mod threads;
mod workers;

/// The primitives under the launch protocol, which the model checker swaps for its own.
mod sync {
    pub(super) use std::hint::spin_loop;
    pub(super) use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
    pub(super) use std::sync::{Condvar, Mutex};
    pub(super) use std::thread::yield_now;

    /// How long a waiting thread spins before it sleeps.
    pub(super) const PATIENCE: std::time::Duration = std::time::Duration::from_micros(200);
    /// How long an idle worker watches for the next launch before it returns to the pool.
    pub(super) const LINGER: std::time::Duration = std::time::Duration::from_micros(400);
}

pub(crate) use grain::with_kernel_of;
pub(crate) use job::Split;
pub use job::Task;
pub(crate) use threads::{Crew, OwnCrew, default_thread_count};
pub use threads::{set_thread_count, thread_count};

use crate::base::{Result, ensure, limits, meter};

type Body<'a> = &'a (dyn Fn(&Task<'_>) -> Result<()> + Sync);

/// Runs `task` once for each of `count` tasks, and returns when all have ended.
///
/// With `None`, there is one task for each thread that is free, so [`Task::barrier`] always works.
///
/// # Errors
/// The error or panic of the failing task with the lowest index. The other tasks still run.
pub fn launch(count: Option<usize>, task: impl Fn(&Task<'_>) -> Result<()> + Sync) -> Result<()> {
    run(count.map_or(Split::PerThread, Split::Exactly), &task)
}

#[inline]
pub(crate) fn run(split: Split, task: Body<'_>) -> Result<()> {
    if let Split::Exactly(count) = split {
        let limit = limits::TASKS;
        ensure!(
            count <= limit,
            VALUE,
            "parallel launch: expected at most {limit} tasks, got {count}"
        );
    }
    if let Split::Fine = split { grain::run(task) } else { on_crew(split, task) }
}

/// In a model's call, the workers keep to that model's threads and memory too.
#[inline]
fn on_crew(split: Split, body: Body<'_>) -> Result<()> {
    let crew = Crew::current();
    meter::with_account(|account| match account {
        Some(account) => {
            crew.team().launch(split, &|task| account.charge_for(|| crew.serving(|| body(task))))
        }
        None => crew.team().launch(split, body),
    })
}
