//! Warm calls do not reach the system allocator, apart from their results.
#![cfg(all(target_os = "linux", target_arch = "x86_64", not(sanitized)))]

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use packrt::{Device, Function, Model, Tensor, Value, Weights};
use support::{fixture, floats, isolated, load};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

// SAFETY: everything is forwarded to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: `System` has the same rule for `layout` as this method: it is not empty.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: every block of this allocator came from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Requests to the heap and for mapped blocks, in a hundred calls after a few to warm up.
fn allocations_of(call: impl Fn()) -> u64 {
    let count = || ALLOCATIONS.get() + Device::CPU.memory_stats().unwrap().allocations;
    count();
    (0..5).for_each(|_| call());
    let before = count();
    (0..100).for_each(|_| call());
    count() - before
}

#[test]
fn warm_calls_allocate_nothing() {
    isolated(|| {
        // Waking a sleeping worker hands rayon a boxed job, and when that happens depends on timing.
        packrt::parallel::set_thread_count(1).unwrap();
        assert_eq!(allocations_of(|| drop(std::hint::black_box(Box::new(1)))), 100);
        let add = Function::new(|a: i64, b: f64, name: &str| a as f64 + b + name.len() as f64);
        assert_eq!(allocations_of(|| assert_eq!(add.call::<f64>((1, 2.0, "ab")).unwrap(), 5.0)), 0);
        let (kernel, x, y) = (
            load("modern/kernels.so").function("reverse_exp").unwrap(),
            floats(&[0.0; 9]),
            floats(&[0.0; 9]),
        );
        assert_eq!(allocations_of(|| kernel.run((&x, &y)).unwrap()), 0);

        let input =
            |shape: &[usize]| Value::from(Tensor::zeros::<f32>(shape, Device::CPU).unwrap());
        let weights =
            crate::support::tuple_of(&Weights::load(fixture("modern/mlp_params.params")).unwrap());
        for (library, args) in [
            ("modern/mlp.so", vec![input(&[5, 16])]),
            ("modern/mlp_compiled.so", vec![input(&[5, 16])]),
            ("modern/mlp_params.so", vec![input(&[5, 16]), weights]),
            ("classic/mlp_factory.so", vec![input(&[2, 8, 8])]),
        ] {
            let model = Model::new(&load(library), Device::CPU).unwrap();
            assert_eq!(
                allocations_of(|| drop(model.call::<Value>("main", args.as_slice()).unwrap())),
                0,
                "{library}"
            );
        }
    });
}
