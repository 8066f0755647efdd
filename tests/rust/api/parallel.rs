//! Parallel launches. The pool is process-wide, so each test has a process to itself.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use packrt::parallel::{launch, set_thread_count, thread_count};
use packrt::{Error, ErrorKind};
use rayon::prelude::*;

use crate::support::{assert_fails, isolated, isolated_with, status_bytes};

pub fn with_threads(count: usize, body: impl FnOnce()) {
    isolated(|| {
        set_thread_count(count).unwrap();
        body();
    });
}

fn counters<const N: usize>() -> [AtomicUsize; N] {
    [const { AtomicUsize::new(0) }; N]
}

fn workers() -> usize {
    let names = std::fs::read_dir("/proc/self/task")
        .unwrap()
        .filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("comm")).ok());
    names.filter(|name| name.starts_with("packrt-")).count()
}

/// The second phase reads what other tasks wrote in the first.
pub fn two_phases() {
    let (cells, sum) = (counters::<64>(), AtomicUsize::new(0));
    let outcome = launch(None, |task| {
        task.share_of(64).for_each(|index| cells[index].store(index + 1, SeqCst));
        task.barrier()?;
        sum.fetch_add(task.share_of(64).map(|index| cells[63 - index].load(SeqCst)).sum(), SeqCst);
        Ok(())
    });
    assert_eq!((outcome.is_ok(), sum.into_inner()), (true, 64 * 65 / 2));
}

#[test]
fn more_tasks_than_threads_cover_everything_once_but_cannot_meet() {
    with_threads(2, || {
        let cells = counters::<100>();
        launch(Some(8), |task| {
            Ok(task.share_of(100).for_each(|index| _ = cells[index].fetch_add(1, SeqCst)))
        })
        .unwrap();
        assert!(cells.iter().all(|cell| cell.load(SeqCst) == 1));
        let ignoring_the_refusal = launch(Some(8), |task| Ok(drop(task.barrier())));
        assert_fails(ignoring_the_refusal, "RuntimeError", &["8 tasks", "2 threads"]);
        launch(Some(2), |task| task.barrier()).unwrap();
        launch(Some(0), |_| panic!("there are no tasks")).unwrap();
        assert_fails(launch(Some(usize::MAX), |_| Ok(())), "ValueError", &["at most"]);
    });
}

#[test]
fn no_error_or_panic_is_lost_and_a_failed_task_leaves_the_barrier() {
    with_threads(1, || {
        for threads in [1, 4] {
            set_thread_count(threads).unwrap();
            for _ in 0..500 {
                let outcome = launch(None, |task| match task.index() + 1 == task.count() {
                    true => Err(Error::new(ErrorKind::VALUE, "the last task failed")),
                    false => task.barrier().and_then(|()| task.barrier()),
                });
                assert_fails(outcome, "ValueError", &["the last task failed"]);
            }
            let outcome = launch(Some(6), |task| {
                if task.index() >= 3 { panic!("task {}", task.index()) } else { Ok(()) }
            });
            assert_fails(outcome, "RuntimeError", &["task 3"]);
            two_phases();
        }
    });
}

#[test]
fn concurrent_callers_share_a_bounded_pool() {
    with_threads(4, || {
        thread::scope(|scope| {
            (0..8).for_each(|_| _ = scope.spawn(|| (0..1000).for_each(|_| two_phases())))
        });
        // A worker that has had no time to run has no name yet.
        assert!((1..=3).contains(&workers()));
    });
}

#[test]
fn launches_nest() {
    with_threads(4, || {
        let grid = counters::<16>();
        let row = |row: usize| {
            launch(Some(4), |task| Ok(_ = grid[row * 4 + task.index()].fetch_add(1, SeqCst)))
        };
        launch(Some(4), |task| row(task.index()).map(|()| two_phases())).unwrap();
        assert!(grid.iter().all(|cell| cell.load(SeqCst) == 1));
    });
}

#[test]
fn launches_work_inside_the_users_rayon_pool() {
    with_threads(3, || {
        for threads in [1, 4] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| (0..200).into_par_iter().for_each(|_| two_phases()));
        }
    });
}

#[test]
fn the_count_can_change_between_and_during_launches() {
    with_threads(2, || {
        thread::scope(|scope| {
            scope.spawn(|| (0..2000).for_each(|_| two_phases()));
            (0..60).for_each(|round| set_thread_count(1 + round % 5).unwrap());
        });
        launch(None, |task| Ok(assert_eq!(task.count(), 5))).unwrap();
        assert_fails(set_thread_count(0), "ValueError", &["got 0"]);
        assert_fails(set_thread_count(1025), "ValueError", &["1024"]);
    });
}

#[test]
fn one_thread_means_the_caller() {
    isolated_with(&[("TVM_NUM_THREADS", "1")], || {
        let caller = thread::current().id();
        launch(Some(4), |_| Ok(assert_eq!(thread::current().id(), caller))).unwrap();
        assert_eq!((thread_count(), workers()), (1, 0));
    });
}

fn affinity() -> String {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    status.lines().find(|line| line.starts_with("Cpus_allowed_list")).unwrap().into()
}

#[test]
fn the_default_follows_the_affinity_mask_and_nothing_is_pinned() {
    isolated_with(&[("TVM_NUM_THREADS", "nonsense")], || {
        // SAFETY: the set is plain data of the size given.
        unsafe {
            let mut one_cpu = std::mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut one_cpu);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&one_cpu), &one_cpu), 0);
        }
        assert_eq!(thread_count(), 1);
    });
}

#[test]
fn workers_inherit_the_callers_affinity() {
    with_threads(3, || {
        let before = affinity();
        launch(None, |task| task.barrier().map(|()| assert_eq!(affinity(), before))).unwrap();
        assert_eq!(affinity(), before);
    });
}

#[test]
fn idle_workers_go_to_sleep() {
    with_threads(4, || {
        two_phases();
        let is_asleep = |task: std::fs::DirEntry| {
            let stat = std::fs::read_to_string(task.path().join("stat")).unwrap();
            !stat.contains("(packrt-") || stat.contains(") S ")
        };
        let ticks = || {
            let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
            let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
            fields.skip(11).take(2).map(|field| field.parse::<u64>().unwrap()).sum::<u64>()
        };
        let before = ticks();
        while !std::fs::read_dir("/proc/self/task").unwrap().flatten().all(is_asleep) {
            assert!(ticks() < before + 100, "they have spun for a second of processor time");
            thread::sleep(Duration::from_millis(10));
        }
        two_phases();
    });
}

#[test]
fn changing_the_count_again_and_again_keeps_nothing() {
    with_threads(2, || {
        let flip = |round: usize| {
            set_thread_count(1 + round % 2 * 63).unwrap();
            launch(Some(1), |_| Ok(())).unwrap();
        };
        (0..100).for_each(flip);
        let before = status_bytes("RssAnon");
        (0..2000).for_each(flip);
        assert!(cfg!(sanitized) || status_bytes("RssAnon") < before + (2 << 20));
    });
}

// An emulator and the sanitizers need address space of their own.
#[cfg(all(target_arch = "x86_64", not(sanitized)))]
#[test]
fn a_refused_thread_is_a_warning_and_is_asked_for_again() {
    let printed = isolated_with(&[("TVM_NUM_THREADS", "3")], || {
        let tasks = || {
            let count = AtomicUsize::new(0);
            launch(None, |task| task.barrier().map(|()| count.store(task.count(), SeqCst)))
                .unwrap();
            count.into_inner()
        };
        crate::caps::set_cap(libc::RLIMIT_AS, status_bytes("VmSize") + (4 << 20));
        assert_eq!(tasks(), 1);
        crate::caps::set_cap(libc::RLIMIT_AS, libc::RLIM_INFINITY);
        while tasks() < 3 {}
    });
    assert!(printed.is_none_or(|text| text.contains("only 0 of 2 worker threads started")));
}

#[test]
fn workers_round_as_their_caller_does() {
    unsafe extern "C" {
        safe fn fegetround() -> i32;
        fn fesetround(mode: i32) -> i32;
    }
    const TOWARDS_ZERO: i32 = if cfg!(target_arch = "x86_64") { 0xC00 } else { 0xC0_0000 };
    with_threads(3, || {
        for mode in [0, TOWARDS_ZERO, 0] {
            // SAFETY: this process runs one test, which computes nothing in floating point.
            assert_eq!(unsafe { fesetround(mode) }, 0);
            launch(Some(3), |task| task.barrier().map(|()| assert_eq!(fegetround(), mode)))
                .unwrap();
        }
    });
}
