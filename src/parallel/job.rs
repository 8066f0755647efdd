//! One launch: its tasks, who has claimed them, and how they ended.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::{fmt, ptr};

use super::barrier::Barrier;
use super::float_mode::FloatMode;
use super::sync::{AtomicU32, AtomicU64, Mutex};
use super::team::Team;
use crate::base::{Error, Result, catch_panic, error};

/// Runs of neighbouring tasks. Each thread empties its own before it takes from others, which
/// gives it the same part of the data in successive launches.
pub(super) const LANES: usize = 16;
pub(super) const TASKS_PER_THREAD: usize = 8;

/// How many tasks a launch has.
#[derive(Clone, Copy)]
pub(crate) enum Split {
    /// One for each thread that takes part, so that all can meet at a barrier.
    PerThread,
    /// Several for each thread, so that a slow one delays nobody. Barriers fail.
    Fine,
    Exactly(usize),
}

#[derive(Default)]
#[repr(align(64))]
struct Lane {
    claimed: AtomicU32,
}

#[repr(C, align(128))]
pub(super) struct Job<'a> {
    /// Threads in the high half and tasks in the low half; zero until the caller knows them.
    plan: AtomicU64,
    body: &'a (dyn Fn(&Task<'_>) -> Result<()> + Sync),
    team: &'a Team,
    pub(super) float_mode: FloatMode,
    failure: Mutex<Option<(usize, Error)>>,
    barrier: Barrier,
    lanes: [Lane; LANES],
}

impl<'a> Job<'a> {
    #[inline]
    pub(super) fn new(team: &'a Team, body: &'a (dyn Fn(&Task<'_>) -> Result<()> + Sync)) -> Self {
        Self {
            plan: AtomicU64::new(0),
            body,
            team,
            float_mode: FloatMode::current(),
            failure: Mutex::new(None),
            barrier: Barrier::default(),
            lanes: Default::default(),
        }
    }

    /// Fixes the number of tasks, once `threads` are sure to take part if they are needed.
    #[inline]
    pub(super) fn start(&self, split: Split, threads: usize) {
        let tasks = match split {
            Split::Exactly(tasks) => tasks,
            Split::Fine if threads > 1 => threads * TASKS_PER_THREAD,
            Split::Fine | Split::PerThread => threads,
        };
        self.plan.store((threads as u64) << 32 | tasks as u64, SeqCst);
        self.team.signal.notify();
    }

    /// Runs tasks until none is unclaimed.
    pub(super) fn work(&self, own_lane: usize) {
        self.team.signal.wait_until(|| self.plan.load(SeqCst) != 0);
        let plan = self.plan.load(Acquire);
        let (threads, count) = ((plan >> 32) as usize, plan as u32 as usize);
        let lanes = threads.min(LANES);
        for lane in (own_lane..lanes).chain(0..own_lane) {
            let (tasks, claimed) = (share(lane, lanes, count), &self.lanes[lane].claimed);
            while (claimed.load(Relaxed) as usize) < tasks.len() {
                let index = tasks.start + claimed.fetch_add(1, Relaxed) as usize;
                if index < tasks.end {
                    self.run(Task { job: self, index, count, threads, one_thread: PhantomData });
                }
            }
        }
    }

    fn run(&self, task: Task<'_>) {
        if let Err(error) = catch_panic(|| (self.body)(&task)) {
            self.fail(task.index, error);
        }
        if (2..=task.threads).contains(&task.count) {
            self.barrier.leave(task.count, &self.team.signal);
        }
    }

    #[cold]
    pub(super) fn fail(&self, index: usize, error: Error) {
        let mut failure = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        let is_first = failure.as_ref().is_none_or(|(first, _)| index < *first);
        let loser = if is_first { failure.replace((index, error)) } else { Some((index, error)) };
        drop(failure);
        // An error's source is the user's, and a launch must not unwind while others work on it.
        let _ = catch_panic(|| {
            drop(loser);
            Ok(())
        });
    }

    #[inline]
    pub(super) fn outcome(&mut self) -> Result<()> {
        let failure = self.failure.get_mut().unwrap_or_else(PoisonError::into_inner);
        failure.take().map_or(Ok(()), |(_, error)| Err(error))
    }

    pub(super) fn address(&self) -> usize {
        ptr::from_ref(self).expose_provenance()
    }
}

/// Part `index` of `0..items` cut into `parts` nearly equal ranges.
#[inline]
fn share(index: usize, parts: usize, items: usize) -> Range<usize> {
    let (size, longer) = (items / parts, items % parts);
    let start = |index: usize| index * size + index.min(longer);
    start(index)..start(index + 1)
}

/// One task of a [`launch`](super::launch).
pub struct Task<'a> {
    job: &'a Job<'a>,
    index: usize,
    count: usize,
    threads: usize,
    /// Not `Sync`: the barrier counts each task once.
    one_thread: PhantomData<Cell<()>>,
}

impl Task<'_> {
    /// This task's number, from zero.
    pub fn index(&self) -> usize {
        self.index
    }

    /// How many tasks the launch has.
    pub fn count(&self) -> usize {
        self.count
    }

    /// This task's part of `0..items`. The tasks' parts cover that range exactly once.
    pub fn share_of(&self, items: usize) -> Range<usize> {
        share(self.index, self.count, items)
    }

    /// Waits until every other task has reached a barrier too, or has ended.
    ///
    /// # Errors
    /// If the launch has more tasks than threads, so that waiting would never end. The launch then
    /// fails even if the task carries on.
    pub fn barrier(&self) -> Result<()> {
        let Self { job, index, count, threads, .. } = *self;
        if count > threads {
            let error = error!(
                RUNTIME,
                "parallel barrier: {count} tasks must run at once, but {threads} threads are free"
            );
            job.fail(index, error.clone());
            return Err(error);
        }
        job.barrier.wait(count, &job.team.signal, || job.team.is_orphaned());
        Ok(())
    }
}

impl fmt::Debug for Task<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Task({} of {})", self.index, self.count)
    }
}
