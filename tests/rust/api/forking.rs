//! A child can use everything, whatever its parent's threads were doing. Under qemu it cannot start threads.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use packrt::parallel::launch;
use packrt::{Device, Tensor, registry};

use crate::parallel::{two_phases, with_threads};
use crate::support::{floats, isolated, load, unaligned};

/// Runs `body` in a forked child, which must end well and soon.
fn in_child(body: impl FnOnce()) {
    // SAFETY: the child runs only `body`, and leaves without running exit handlers.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err().into(),
            );
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
}

fn use_everything() {
    two_phases();
    launch(None, |task| task.barrier()).unwrap();
    registry::replace("fork.f", || 1);
    Tensor::zeros::<f32>([256], Device::CPU).unwrap();
    static SHARED: std::sync::LazyLock<packrt::Module> =
        std::sync::LazyLock::new(|| load("modern/mlp.so"));
    packrt::Module::from_functions::<&str>("importer", []).import(&SHARED).unwrap();
    packrt::Model::new(&SHARED, Device::CPU).unwrap();
}

#[test]
fn fork_before_during_and_after_launches() {
    with_threads(4, || {
        in_child(use_everything);
        use_everything();
        in_child(|| launch(None, |task| Ok(assert_eq!(task.count(), 4))).unwrap());
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| std::iter::repeat_with(use_everything).find(|()| done.load(SeqCst)));
            }
            let forks = std::panic::catch_unwind(|| (0..40).for_each(|_| in_child(use_everything)));
            done.store(true, SeqCst);
            forks.unwrap();
        });
        launch(None, |task| {
            Ok(if task.index() == 0 {
                in_child(use_everything)
            })
        })
        .unwrap();
    });
}

/// Sets up each piece of lazy state that a first call needs.
fn start_up() {
    let x = unaligned(&floats(&[1.0; 4]));
    registry::get("vm.builtin.copy").unwrap().run((&x,)).unwrap();
    launch(Some(2), |_| Ok(())).unwrap();
    Device::CPU.info().unwrap();
}

#[test]
fn fork_during_start_up() {
    isolated(|| {
        // Each round needs a process that has not used the runtime yet.
        for round in 0..400 {
            in_child(|| {
                let started = AtomicBool::new(false);
                thread::scope(|scope| {
                    scope.spawn(|| (started.store(true, SeqCst), start_up()));
                    while !started.load(SeqCst) {
                        thread::yield_now();
                    }
                    (0..round * 8).for_each(|_| std::hint::spin_loop());
                    in_child(start_up);
                });
            });
        }
    });
}

#[test]
fn fork_while_the_registry_is_read_and_written() {
    isolated(|| {
        packrt::register("lasting", || 7).unwrap();
        let churn = |index: usize| {
            let name = format!("passing.{}", index % 64);
            registry::replace(&name, || ());
            assert_eq!(registry::get("lasting").unwrap().call::<i64>(()).unwrap(), 7);
            registry::remove(&name);
        };
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| (0..).take_while(|_| !done.load(SeqCst)).for_each(churn));
            }
            let child = || ((0..64).for_each(churn), assert!(registry::names().len() > 64)).1;
            let forks = std::panic::catch_unwind(|| (0..200).for_each(|_| in_child(child)));
            done.store(true, SeqCst);
            forks.unwrap();
        });
    });
}
