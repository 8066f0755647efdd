//! The process's team, and the rayon pool that lends it threads.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::team::Team;
use crate::base::{Lock, Result, ensure, forever, limits};

/// Teams are leaked, since a launch may still use an earlier one.
static TEAM: AtomicPtr<Team> = AtomicPtr::new(std::ptr::null_mut());
static STATE: Lock<State> = Lock::new(State { chosen: None, pool: None });

struct State {
    chosen: Option<usize>,
    /// The only lasting reference, so that replacing it ends the threads.
    pool: Option<Arc<ThreadPool>>,
}

/// How many threads a launch uses at most, the caller included.
///
/// That is the count from [`set_thread_count`], or else `TVM_NUM_THREADS`, `OMP_NUM_THREADS`, or
/// the CPUs that the affinity mask and the cgroup quota allow.
pub fn thread_count() -> usize {
    current().map_or_else(configured, Team::threads)
}

/// Sets the number of threads for later launches. With 1, no thread is started.
///
/// # Errors
/// If `count` is zero or over 1,024.
pub fn set_thread_count(count: usize) -> Result<()> {
    let limit = limits::THREADS;
    ensure!((1..=limit).contains(&count), VALUE, "expected 1 to {limit} threads, got {count}");
    STATE.lock().chosen = Some(count);
    if current().is_some_and(|team| team.threads() != count) {
        rebuild();
    }
    Ok(())
}

fn configured() -> usize {
    let chosen = STATE.lock().chosen;
    chosen.unwrap_or_else(default_thread_count)
}

pub(crate) fn default_thread_count() -> usize {
    let from_variable =
        |name| std::env::var(name).ok()?.trim().parse().ok().filter(|count| *count > 0);
    ["TVM_NUM_THREADS", "OMP_NUM_THREADS"]
        .into_iter()
        .find_map(from_variable)
        .or_else(|| std::thread::available_parallelism().ok().map(usize::from))
        .map_or(1, |count| count.min(limits::THREADS))
}

#[inline]
fn current() -> Option<&'static Team> {
    // SAFETY: the pointer is null or a leaked team.
    unsafe { TEAM.load(Ordering::Acquire).as_ref() }.filter(|team| !team.is_orphaned())
}

#[inline]
pub(super) fn team() -> &'static Team {
    current().unwrap_or_else(rebuild)
}

/// A task that waits in rayon runs other jobs meanwhile. If it served a second seat, that seat's task
/// could wait at a barrier for the one beneath it, so it leaves the seat to another thread.
fn serve(team: &'static Team, seat: usize) {
    thread_local!(static SERVING: Cell<bool> = const { Cell::new(false) });
    if SERVING.replace(true) {
        return rayon::spawn_fifo(move || serve(team, seat));
    }
    team.serve(seat);
    SERVING.set(false);
}

#[cold]
fn rebuild() -> &'static Team {
    let wanted = configured();
    let mut state = STATE.lock();
    let workers = state.chosen.unwrap_or(wanted) - 1;
    match current() {
        Some(team) if team.threads() == workers + 1 => return team,
        Some(_) => {}
        // A pool from before a fork has no threads to tell.
        None => std::mem::forget(state.pool.take()),
    }
    let builder = ThreadPoolBuilder::new()
        .num_threads(workers)
        .stack_size(8 << 20)
        .thread_name(|index| format!("packrt-{index}"));
    let pool = (workers > 0).then(|| builder.build().ok()).flatten().map(Arc::new);
    let (lender, seats) =
        (pool.as_ref().map(Arc::downgrade), if pool.is_some() { workers } else { 0 });
    let summon = move |team: &'static Team, seat| {
        let pool = lender.as_ref().and_then(|pool| pool.upgrade());
        pool.map(|pool| pool.spawn(move || serve(team, seat))).is_some()
    };
    let team: &'static Team = forever(Box::new(Team::new(seats, Box::new(summon))));
    TEAM.store(std::ptr::from_ref(team).cast_mut(), Ordering::Release);
    let retired = std::mem::replace(&mut state.pool, pool);
    drop(state);
    drop(retired);
    if seats < workers {
        tracing::warn!("could not start {workers} worker threads; launches run on their callers");
    }
    team
}
