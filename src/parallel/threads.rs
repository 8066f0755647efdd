//! The threads of the process, and those that a model has to itself.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::team::Team;
use super::workers::Workers;
use crate::base::{Lock, Result, catch_panic, ensure, forever, limits};

/// A team, and the rayon pools that lend it threads. The child of a `fork` replaces all three.
pub(crate) struct Crew {
    team: AtomicPtr<Team>,
    threads: Lock<Threads>,
}

struct Threads {
    chosen: Option<usize>,
    /// The only lasting reference, so that replacing it ends the threads.
    workers: Option<Arc<Workers>>,
    /// Likewise, those that make calls in the background. A worker must never be busy with one.
    callers: Option<Arc<Workers>>,
    /// One for each count that has been used. They are kept, since a launch may still use an earlier one.
    teams: Vec<&'static Team>,
}

static PROCESS: Crew = Crew::new();
/// A worker may outlast its model for a moment, so crews are used again and never freed.
static DISBANDED: Lock<Vec<&'static Crew>> = Lock::new(Vec::new());

thread_local!(static OWN: Cell<Option<&'static Crew>> = const { Cell::new(None) });

/// How many threads a launch uses at most, the caller included.
///
/// That is the count from [`set_thread_count`], or else `TVM_NUM_THREADS`, `OMP_NUM_THREADS`, or
/// the CPUs that the affinity mask and the cgroup quota allow. While the system refuses to start
/// that many, launches use fewer and keep asking, after one warning. Inside a call of a model that
/// has threads of its own, it is their number.
pub fn thread_count() -> usize {
    Crew::current().count()
}

/// Sets the number of threads for later launches. With 1, no thread is started.
///
/// # Errors
/// If `count` is zero or over 1,024.
pub fn set_thread_count(count: usize) -> Result<()> {
    expect_count(count)?;
    PROCESS.threads.lock().chosen = Some(count);
    if PROCESS.built().is_some_and(|team| team.threads() != count) {
        PROCESS.rebuild();
    }
    Ok(())
}

fn expect_count(count: usize) -> Result<()> {
    let limit = limits::THREADS;
    ensure!((1..=limit).contains(&count), VALUE, "expected 1 to {limit} threads, got {count}");
    Ok(())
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

/// A crew whose threads end when this is dropped.
pub(crate) struct OwnCrew(pub(crate) &'static Crew);

impl OwnCrew {
    pub(crate) fn new(count: usize) -> Result<Self> {
        expect_count(count)?;
        let spare = DISBANDED.lock().pop();
        let crew = spare.unwrap_or_else(|| forever(Box::new(Crew::new())));
        crew.threads.lock().chosen = Some(count);
        Ok(Self(crew))
    }
}

impl Drop for OwnCrew {
    fn drop(&mut self) {
        let mut state = self.0.threads.lock();
        let retired = self.0.retire(&mut state);
        drop(state);
        drop(retired);
        DISBANDED.lock().push(self.0);
    }
}

impl Crew {
    const fn new() -> Self {
        let threads = Threads { chosen: None, workers: None, callers: None, teams: Vec::new() };
        Self { team: AtomicPtr::new(ptr::null_mut()), threads: Lock::new(threads) }
    }

    pub(crate) fn of_process() -> &'static Self {
        &PROCESS
    }

    #[inline]
    pub(super) fn current() -> &'static Self {
        OWN.get().unwrap_or(&PROCESS)
    }

    /// Runs `body` with this thread's launches going to this crew.
    #[inline]
    pub(crate) fn serving<T>(&'static self, body: impl FnOnce() -> T) -> T {
        struct Leave(Option<&'static Crew>);

        impl Drop for Leave {
            #[inline]
            fn drop(&mut self) {
                OWN.set(self.0);
            }
        }

        let _leave = Leave(OWN.replace(Some(self)));
        body()
    }

    pub(crate) fn count(&'static self) -> usize {
        self.built().map_or_else(|| self.configured(), Team::threads)
    }

    /// Runs `call` on another thread. Calls start in order, and as many run at once as the crew has threads.
    pub(crate) fn in_background(&'static self, call: impl FnOnce() + Send + 'static) -> Result<()> {
        let count = self.team().threads();
        let mut state = self.threads.lock();
        state.callers = state.callers.take().or_else(|| Workers::new(count).map(Arc::new));
        let callers = state.callers.clone();
        drop(state);
        let has_started = callers.is_some_and(|callers| callers.spawn(callers.count(), call));
        ensure!(has_started, RUNTIME, "the system refuses to start a thread for the call");
        Ok(())
    }

    fn configured(&'static self) -> usize {
        let chosen = self.threads.lock().chosen;
        chosen.unwrap_or_else(default_thread_count)
    }

    #[inline]
    fn built(&self) -> Option<&'static Team> {
        // SAFETY: the pointer is null or a leaked team.
        unsafe { self.team.load(Ordering::Acquire).as_ref() }.filter(|team| !team.is_orphaned())
    }

    #[inline]
    pub(super) fn team(&'static self) -> &'static Team {
        self.built().unwrap_or_else(|| self.rebuild())
    }

    /// Has a worker serve a seat of the current team.
    fn summon(&'static self, team: &'static Team, seat: usize) -> bool {
        let workers = self.threads.lock().workers.clone();
        // A launch must not unwind, and this may reach the program's `tracing` subscriber.
        let spawn = |workers: Arc<Workers>| {
            catch_panic(|| Ok(workers.spawn(seat + 1, move || serve(team, seat))))
        };
        let workers = workers.filter(|workers| workers.count() + 1 == team.threads());
        workers.is_some_and(|workers| spawn(workers).unwrap_or(false))
    }

    /// The pools are to be dropped outside the lock.
    fn retire(&self, state: &mut Threads) -> Option<impl Sized + use<>> {
        let pools = (state.workers.take(), state.callers.take());
        let is_ours = self.built().is_some();
        self.team.store(ptr::null_mut(), Ordering::Release);
        state.teams.retain(|team| !team.is_orphaned());
        if !is_ours {
            // A pool from before a fork has no threads to tell.
            std::mem::forget(pools);
            return None;
        }
        Some(pools)
    }

    #[cold]
    fn rebuild(&'static self) -> &'static Team {
        let wanted = self.configured();
        let mut state = self.threads.lock();
        let count = state.chosen.unwrap_or(wanted);
        if let Some(team) = self.built().filter(|team| team.threads() == count) {
            return team;
        }
        let retired = self.retire(&mut state);
        let known = state.teams.iter().copied().find(|team| team.threads() == count);
        let summon = Box::new(|team, seat| self.summon(team, seat));
        let team = known.unwrap_or_else(|| forever(Box::new(Team::new(count - 1, summon))));
        state.teams.extend(known.is_none().then_some(team));
        self.team.store(ptr::from_ref(team).cast_mut(), Ordering::Release);
        state.workers = Workers::new(count - 1).map(Arc::new);
        drop(state);
        drop(retired);
        team
    }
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
