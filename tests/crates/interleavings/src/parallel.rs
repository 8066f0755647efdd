//! The launch protocol. Shuttle reports any schedule in which a thread waits for ever.

#[path = "../../../../src/parallel/barrier.rs"]
mod barrier;
#[path = "../../../../src/parallel/float_mode.rs"]
mod float_mode;
#[path = "../../../../src/parallel/job.rs"]
mod job;
#[path = "../../../../src/parallel/signal.rs"]
mod signal;
#[path = "../../../../src/parallel/team.rs"]
mod team;

mod sync {
    pub(super) use shuttle::hint::spin_loop;
    pub(super) use shuttle::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
    pub(super) use shuttle::sync::{Condvar, Mutex};
    pub(super) use shuttle::thread::yield_now;

    // Spinning only adds schedules in which nothing happens.
    pub(super) const PATIENCE: std::time::Duration = std::time::Duration::ZERO;
    pub(super) const LINGER: std::time::Duration = std::time::Duration::ZERO;
}

use std::sync::atomic::Ordering::SeqCst;

use job::Split;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Runner, thread};
use sync::AtomicUsize;
use team::Team;

use crate::base::error;

const SCHEDULES: usize = 4000;

fn explore(workers: usize, scenario: fn(&'static Team)) {
    let run = move || {
        let summon = |team: &'static Team, seat| {
            thread::spawn(move || team.serve(seat));
            true
        };
        scenario(Box::leak(Box::new(Team::new(workers, Box::new(summon)))));
    };
    Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES), Default::default()).run(run);
    Runner::new(PctScheduler::new_from_seed(1, 4, SCHEDULES), Default::default()).run(run);
}

/// No task passes a barrier early, and every task has ended when the launch returns.
fn meet_twice(team: &'static Team) {
    let (steps, tasks) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let outcome = team.launch(Split::PerThread, &|task| {
        tasks.store(task.count(), SeqCst);
        for phase in 1..=2 {
            steps.fetch_add(1, SeqCst);
            task.barrier()?;
            assert!(steps.load(SeqCst) >= phase * task.count());
        }
        steps.fetch_add(1, SeqCst);
        Ok(())
    });
    assert_eq!((outcome.is_ok(), steps.load(SeqCst)), (true, 3 * tasks.load(SeqCst)));
}

#[test]
fn each_task_runs_once_in_successive_launches() {
    explore(2, |team| {
        for _ in 0..2 {
            let runs = [(); 5].map(|()| AtomicUsize::new(0));
            team.launch(Split::Exactly(5), &|task| Ok(_ = runs[task.index()].fetch_add(1, SeqCst)))
                .unwrap();
            assert!(runs.iter().all(|runs| runs.load(SeqCst) == 1));
        }
    });
}

#[test]
fn concurrent_callers_meet_their_own_tasks() {
    explore(2, |team| {
        let other = thread::spawn(move || meet_twice(team));
        meet_twice(team);
        other.join().unwrap();
    });
}

#[test]
fn nested_launches_meet_their_own_tasks() {
    explore(3, |team| {
        team.launch(Split::Exactly(2), &|task| task.barrier().map(|()| meet_twice(team))).unwrap()
    });
}

#[test]
fn a_failed_task_releases_the_barrier_and_its_error_is_kept() {
    explore(2, |team| {
        let outcome = team.launch(Split::PerThread, &|task| match task.index() {
            1 => Err(error!(VALUE, "task 1")),
            _ => task.barrier().and_then(|()| task.barrier()),
        });
        assert_eq!(outcome.unwrap_err().message(), "task 1");
    });
}
