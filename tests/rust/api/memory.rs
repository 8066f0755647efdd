//! The memory pool. Its figures are process-wide, so each test has a process to itself.

use std::thread;

use packrt::{DataType, Device, MemoryStats, Tensor};
use proptest::prelude::*;

use crate::seeded;
use crate::support::isolated;

const MIB: usize = 1 << 20;

fn stats() -> MemoryStats {
    Device::CPU.memory_stats().unwrap()
}

fn block(bytes: usize) -> Tensor {
    Tensor::empty([bytes], DataType::U8, Device::CPU).unwrap()
}

#[test]
fn the_cache_keeps_to_its_limit_and_trims_to_nothing() {
    isolated(|| {
        Device::CPU.set_pool_limit(8 * MIB).unwrap();
        let live = Tensor::from_slice(&[7u8; 4096], [4096]).unwrap();
        for pages in 1..=2000 {
            drop(block(pages * 4096));
            assert!(stats().pooled <= 8 * MIB);
        }
        assert!(stats().pooled > 0);
        Device::CPU.trim_memory().unwrap();
        assert_eq!(
            (stats().pooled, stats().in_use, live.to_vec::<u8>().unwrap()),
            (0, 4096, vec![7; 4096])
        );
    });
}

/// The C functions are the only way to a workspace. One that was filled checks that nothing else wrote.
struct Workspace(*mut u8, Option<(usize, u8)>);

impl Workspace {
    fn filled(bytes: usize, pattern: Option<u8>) -> Self {
        let data = packrt::__abi::TVMBackendAllocWorkspace(1, 0, bytes as u64, 2, 32).cast::<u8>();
        // SAFETY: the workspace has that size.
        pattern.inspect(|pattern| unsafe { data.write_bytes(*pattern, bytes) });
        Self(data, pattern.map(|pattern| (bytes, pattern)))
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // SAFETY: the workspace was filled to that size, and is not used again.
        unsafe {
            if let Some((bytes, pattern)) = self.1 {
                assert!(std::slice::from_raw_parts(self.0, bytes) == vec![pattern; bytes]);
            }
            assert_eq!(packrt::__abi::TVMBackendFreeWorkspace(1, 0, self.0.cast()), 0);
        }
    }
}

#[test]
fn workspaces_in_any_order_stay_apart_while_another_thread_trims() {
    isolated(|| {
        let work = |seed: usize| {
            let mut live: [Option<Workspace>; 12] = Default::default();
            for step in 0..20_000 {
                let mixed = (seed + step).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40;
                live[mixed % 12] = Some(Workspace::filled(mixed % 5000, Some(mixed as u8)));
                if mixed.is_multiple_of(17) {
                    live = Default::default();
                }
            }
        };
        thread::scope(|scope| {
            let workers = [0, 1 << 20].map(|seed| scope.spawn(move || work(seed)));
            while !workers.iter().all(|worker| worker.is_finished()) {
                Device::CPU.trim_memory().unwrap();
                thread::yield_now();
            }
            workers.into_iter().for_each(|worker| worker.join().unwrap());
        });
        Device::CPU.trim_memory().unwrap();
        assert_eq!((stats().pooled, stats().in_use), (0, 0));
    });
}

#[test]
fn a_limit_that_is_lowered_during_a_kernel_reaches_its_workspaces_afterwards() {
    isolated(|| {
        let outer = Workspace::filled(MIB, Some(1));
        drop(Workspace::filled(MIB, Some(2)));
        thread::spawn(|| Device::CPU.set_pool_limit(0).unwrap()).join().unwrap();
        drop(outer);
        assert_eq!((stats().pooled, stats().in_use), (0, 0));
    });
}

#[cfg(all(target_os = "linux", target_arch = "x86_64", not(sanitized)))]
#[test]
fn the_pool_is_emptied_before_the_host_counts_as_out_of_memory() {
    crate::caps::capped(|| {
        let first = block(448 * MIB);
        let refused = Tensor::empty([700 * MIB], DataType::U8, Device::CPU);
        crate::support::assert_fails(refused, "MemoryError", &["734003200 bytes"]);
        drop(first);
        assert_eq!(stats().pooled, 448 * MIB);
        assert_eq!((block(700 * MIB).len(), stats().pooled), (700 * MIB, 0));
    });
}

#[test]
fn workspaces_keep_to_the_same_limit() {
    isolated(|| {
        Device::CPU.set_pool_limit(8 * MIB).unwrap();
        let use_workspace = |bytes| drop(Workspace::filled(bytes, None));
        for pages in 1..=2000 {
            use_workspace(pages * 4096);
            assert!(stats().pooled <= 8 * MIB);
        }
        let threads: Vec<_> =
            (0..100).map(|_| thread::spawn(move || use_workspace(1 << 20))).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert!((1..=8 * MIB).contains(&stats().pooled));
        Device::CPU.trim_memory().unwrap();
        assert_eq!((stats().pooled, stats().in_use), (0, 0));
    });
}

#[test]
fn a_full_cache_makes_room_for_the_sizes_now_in_use() {
    isolated(|| {
        Device::CPU.set_pool_limit(4 * MIB).unwrap();
        drop((0..1024).map(|_| block(4096)).collect::<Vec<_>>());
        drop(block(2 * MIB));
        let before = stats().allocations;
        drop(block(2 * MIB));
        assert_eq!(stats().allocations, before);
    });
}

#[test]
fn blocks_pass_between_threads_and_outlive_them() {
    isolated(|| {
        for _ in 0..100 {
            let made = thread::spawn(|| block(MIB)).join().unwrap();
            thread::spawn(move || drop(made)).join().unwrap();
        }
        assert_eq!((stats().allocations, stats().in_use, stats().pooled), (1, 0, MIB));
    });
}

#[test]
fn live_blocks_never_overlap_and_the_figures_add_up() {
    isolated(|| {
        let steps = prop::collection::vec((0usize..8, 0usize..300_000, 0u8..10), 1..60);
        proptest!(seeded(), |(steps in steps)| {
            let mut slots: [Option<Tensor>; 8] = Default::default();
            for (slot, bytes, action) in steps {
                match action {
                    0 => Device::CPU.set_pool_limit(bytes * 4).unwrap(),
                    1 => Device::CPU.trim_memory().unwrap(),
                    2..5 => slots[slot] = None,
                    _ => slots[slot] = Some(block(bytes)),
                }
                let mut live: Vec<_> = slots.iter().flatten().map(|tensor| (tensor.as_ptr().addr(), tensor.len())).collect();
                live.sort_unstable();
                prop_assert!(live.windows(2).all(|pair| pair[0].0 + pair[0].1.max(1) <= pair[1].0));
                prop_assert!(live.iter().all(|(start, _)| start % 128 == 0));
                let (stats, asked) = (stats(), live.iter().map(|(_, len)| len).sum::<usize>());
                prop_assert!(stats.pooled <= stats.pool_limit && stats.in_use + stats.pooled <= stats.peak);
                prop_assert!((asked..=asked * 3 + 1024 * live.len()).contains(&stats.in_use));
            }
        });
    });
}
