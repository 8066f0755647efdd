//! The caching allocator. Its figures are process-wide, so each test has a process to itself.

use std::thread;

use packrt::{DataType, Device, MemoryStats, Stream, Tensor};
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
        Device::CPU.set_cache_limit(8 * MIB).unwrap();
        let live = Tensor::from_slice(&[7u8; 4096], [4096]).unwrap();
        for pages in 1..=2000 {
            drop(block(pages * 4096));
            assert!(stats().cached <= 8 * MIB);
        }
        assert!(stats().cached > 0);
        Device::CPU.trim_memory().unwrap();
        assert_eq!(
            (stats().cached, stats().in_use, live.to_vec::<u8>().unwrap()),
            (0, 4096, vec![7; 4096])
        );
    });
}

#[test]
fn workspaces_keep_to_the_same_limit() {
    // The C functions are the only way to a workspace.
    use packrt::__abi::{TVMBackendAllocWorkspace, TVMBackendFreeWorkspace};
    isolated(|| {
        Device::CPU.set_cache_limit(8 * MIB).unwrap();
        let use_workspace = |bytes| {
            assert_eq!(
                TVMBackendFreeWorkspace(1, 0, TVMBackendAllocWorkspace(1, 0, bytes, 2, 32)),
                0
            )
        };
        for pages in 1..=2000 {
            use_workspace(pages * 4096);
            assert!(stats().cached <= 8 * MIB);
        }
        let threads: Vec<_> =
            (0..100).map(|_| thread::spawn(move || use_workspace(1 << 20))).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert!((1..=8 * MIB).contains(&stats().cached));
        Device::CPU.trim_memory().unwrap();
        assert_eq!((stats().cached, stats().in_use), (0, 0));
    });
}

#[test]
fn a_full_cache_makes_room_for_the_sizes_now_in_use() {
    isolated(|| {
        Device::CPU.set_cache_limit(4 * MIB).unwrap();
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
        assert_eq!((stats().allocations, stats().in_use, stats().cached), (1, 0, MIB));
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
                    0 => Device::CPU.set_cache_limit(bytes * 4).unwrap(),
                    1 => Device::CPU.trim_memory().unwrap(),
                    2..5 => slots[slot] = None,
                    _ => slots[slot] = Some(block(bytes)),
                }
                let mut live: Vec<_> = slots.iter().flatten().map(|tensor| (tensor.as_ptr().addr(), tensor.len())).collect();
                live.sort_unstable();
                prop_assert!(live.windows(2).all(|pair| pair[0].0 + pair[0].1.max(1) <= pair[1].0));
                prop_assert!(live.iter().all(|(start, _)| start % 128 == 0));
                let (stats, asked) = (stats(), live.iter().map(|(_, len)| len).sum::<usize>());
                prop_assert!(stats.cached <= stats.cache_limit && stats.in_use + stats.cached <= stats.peak);
                prop_assert!((asked..=asked * 3 + 1024 * live.len()).contains(&stats.in_use));
            }
        });
    });
}

#[test]
fn host_streams_keep_time() {
    let stream = Stream::new(Device::CPU).unwrap();
    let previous = stream.make_current().unwrap();
    assert!(Stream::current(Device::CPU).unwrap() == stream && previous != stream);
    assert_eq!(thread::spawn(|| Stream::current(Device::CPU).unwrap()).join().unwrap(), previous);
    let start = stream.record().unwrap();
    thread::sleep(std::time::Duration::from_millis(2));
    assert!(stream.record().unwrap().elapsed_since(&start).unwrap().as_millis() >= 2);
}
