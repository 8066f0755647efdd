//! Memory, copies, streams and events, which need no kernel.

use std::thread;
use std::time::Instant;

use packrt::device::{self, MemoryKind};
use packrt::{DataType, Device, Stream, Tensor};

use crate::support::assert_fails;
use crate::{devices, on_each_device};

/// Bytes that differ from place to place and from seed to seed, and are never zero.
fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + at / 251 + seed * 7) % 255 + 1) as u8).collect()
}

fn filled(len: usize, seed: usize, device: Device) -> Tensor {
    Tensor::from_slice(&pattern(len, seed), [len]).unwrap().copy_to(device).unwrap()
}

fn empty(len: usize, device: Device) -> Tensor {
    Tensor::empty([len], DataType::U8, device).unwrap()
}

#[track_caller]
fn assert_holds(tensor: &Tensor, expected: &[u8]) {
    let actual = tensor.to_bytes().unwrap();
    let difference = actual.iter().zip(expected).position(|(got, want)| got != want);
    assert_eq!((actual.len(), difference), (expected.len(), None), "length, first difference");
}

#[test]
fn a_device_describes_itself() {
    on_each_device(|device| {
        let info = device.info().unwrap();
        assert!(!info.name.is_empty() && !info.platform.is_empty(), "{info:?}");
        assert!(info.memory_kinds.contains(&MemoryKind::Device));
        assert!(info.offset_alignment.is_power_of_two());
        assert!(device::list(device.kind()).unwrap().contains(&device));
        if !device.is_host() {
            let absent = Device::new(device.kind(), 999);
            assert_fails(absent.info(), "ValueError", &[&absent.to_string(), "index below"]);
        }
    });
}

#[test]
fn bytes_survive_a_round_trip() {
    on_each_device(|device| {
        for len in [1, 3, 127, 128, 129, 4099, (3 << 20) + 1] {
            assert_holds(&filled(len, len, device), &pattern(len, len));
        }
    });
}

#[test]
fn zeros_overwrite_a_recycled_block() {
    on_each_device(|device| {
        for len in [1, 6, 128, 1001, 70_001] {
            drop(filled(len, 1, device));
            assert_holds(&Tensor::zeros::<u8>([len], device).unwrap(), &vec![0; len]);
        }
    });
}

#[test]
fn empty_tensors_work_as_a_new_threads_first_call() {
    on_each_device(|device| {
        let work = move || {
            let tensor = Tensor::zeros::<f32>([0, 3], device).unwrap();
            tensor.copy_from(&Tensor::zeros::<f32>([0, 3], Device::CPU).unwrap()).unwrap();
            assert!(tensor.copy_to(device).unwrap().to_vec::<f32>().unwrap().is_empty());
            assert_eq!(tensor.copy_to(Device::CPU).unwrap().shape(), [0, 3]);
        };
        thread::spawn(work).join().unwrap();
    });
}

#[test]
fn a_tensor_moves_between_threads() {
    on_each_device(|device| {
        let tensor = thread::spawn(move || filled(500, 1, device)).join().unwrap();
        thread::spawn(move || assert_holds(&tensor, &pattern(500, 1))).join().unwrap();
        thread::spawn(move || device.trim_memory().unwrap()).join().unwrap();
    });
}

#[test]
fn copies_at_odd_offsets_leave_their_neighbours() {
    on_each_device(|device| {
        let (tensor, other) = (filled(1000, 1, device), filled(1000, 2, device));
        let mut expected = pattern(1000, 1);
        tensor.slice(0, 3..10).unwrap().copy_from_slice(&[9u8; 7]).unwrap();
        expected[3..10].fill(9);
        tensor.slice(0, 501..602).unwrap().copy_from(&other.slice(0, 7..108).unwrap()).unwrap();
        expected[501..602].copy_from_slice(&pattern(1000, 2)[7..108]);
        assert_holds(&tensor, &expected);
        assert_holds(&tensor.slice(0, 499..506).unwrap(), &expected[499..506]);
    });
}

#[test]
fn copies_within_one_tensor_may_overlap() {
    on_each_device(|device| {
        let (tensor, mut expected) = (filled(600, 1, device), pattern(600, 1));
        for (from, to) in [(0, 300), (10, 50), (50, 10)] {
            let part = |start| tensor.slice(0, start..start + 200).unwrap();
            part(to).copy_from(&part(from)).unwrap();
            expected.copy_within(from..from + 200, to);
            assert_holds(&tensor, &expected);
        }
    });
}

#[test]
fn strided_tensors_are_copied_both_ways() {
    on_each_device(|device| {
        let matrix = Tensor::from_slice(&[1, 2, 3, 4, 5, 6], [2, 3]).unwrap();
        let matrix = matrix.copy_to(device).unwrap();
        assert_eq!(matrix.permute([1, 0]).unwrap().to_vec::<i32>().unwrap(), [1, 4, 2, 5, 3, 6]);
        matrix.slice(1, 1..2).unwrap().copy_from_slice(&[20, 50]).unwrap();
        let reversed = matrix.as_strided([6], [-1], 20).unwrap();
        assert_eq!(reversed.to_vec::<i32>().unwrap(), [6, 50, 4, 3, 20, 1]);
    });
}

#[test]
fn copies_go_between_any_two_devices() {
    on_each_device(|from| {
        for &to in devices() {
            let target = filled(5000, 2, to);
            let source = filled(5000, 1, from).slice(0, 1..4001).unwrap();
            target.slice(0, 1000..).unwrap().copy_from(&source).unwrap();
            assert_holds(&target, &[&pattern(1000, 2), &pattern(5000, 1)[1..4001]].concat());
        }
    });
}

#[test]
fn a_stream_runs_its_copies_in_order() {
    on_each_device(|device| {
        const LEN: usize = 100_000;
        let pinned = || Tensor::pinned([LEN], DataType::U8, device).unwrap();
        let pageable = || empty(LEN, Device::CPU);
        for host in [&pinned as &dyn Fn() -> Tensor, &pageable] {
            let stream = Stream::new(device).unwrap();
            let (first, second) = (empty(LEN, device), empty(LEN, device));
            let results: Vec<_> = (0..8).map(|_| host()).collect();
            for (seed, result) in results.iter().enumerate() {
                // The stream must keep the input alive by itself.
                let input = host();
                input.copy_from_slice(&pattern(LEN, seed)).unwrap();
                stream.copy(&input, &first).unwrap();
                stream.copy(&first, &second).unwrap();
                stream.copy(&second, result).unwrap();
            }
            stream.synchronize().unwrap();
            for (seed, result) in results.iter().enumerate() {
                assert_holds(result, &pattern(LEN, seed));
            }
        }
    });
}

#[test]
fn an_event_orders_two_streams() {
    on_each_device(|device| {
        const LEN: usize = 1 << 20;
        let (producer, consumer) = (Stream::new(device).unwrap(), Stream::new(device).unwrap());
        let (source, middle) = (filled(LEN, 1, device), filled(LEN, 2, device));
        let (ballast, result) = (empty(LEN, device), empty(LEN, Device::CPU));
        device.synchronize().unwrap();
        (0..8).for_each(|_| producer.copy(&source, &ballast).unwrap());
        producer.copy(&ballast, &middle).unwrap();
        consumer.wait(&producer.record().unwrap()).unwrap();
        consumer.copy(&middle, &result).unwrap();
        consumer.record().unwrap().synchronize().unwrap();
        assert_holds(&result, &pattern(LEN, 1));
    });
}

#[test]
fn polling_an_event_is_enough_to_finish_a_download() {
    on_each_device(|device| {
        let (stream, start) = (Stream::current(device).unwrap(), Instant::now());
        let result = empty(4096, Device::CPU);
        stream.copy(&filled(4096, 3, device), &result).unwrap();
        let event = stream.record().unwrap();
        while !event.is_complete().unwrap() {
            assert!(start.elapsed().as_secs() < 60, "the event never fired");
            thread::yield_now();
        }
        assert_eq!(*result.read::<u8>().unwrap(), *pattern(4096, 3));
    });
}

#[test]
fn events_measure_the_work_between_them() {
    on_each_device(|device| {
        let (from, to) = (filled(2 << 20, 1, device), empty(2 << 20, device));
        let (stream, clock) = (Stream::current(device).unwrap(), Instant::now());
        let start = stream.record().unwrap();
        (0..4).for_each(|_| stream.copy(&from, &to).unwrap());
        let elapsed = stream.record().unwrap().elapsed_since(&start).unwrap();
        assert!(!elapsed.is_zero() && elapsed <= clock.elapsed() * 2, "{elapsed:?}");
    });
}

#[test]
fn an_event_outlives_its_stream() {
    on_each_device(|device| {
        let event = Stream::new(device).unwrap().record().unwrap();
        assert!(event.is_complete().unwrap());
        Stream::current(device).unwrap().wait(&event).unwrap();
        Stream::current(Device::CPU).unwrap().wait(&event).unwrap();
    });
}

#[test]
fn each_thread_has_its_own_current_stream() {
    on_each_device(|device| {
        let own = Stream::new(device).unwrap();
        let shared = own.make_current().unwrap();
        assert_eq!(Stream::current(device).unwrap(), own);
        assert_eq!(thread::spawn(move || Stream::current(device)).join().unwrap().unwrap(), shared);
        assert_eq!(shared.make_current().unwrap(), own);
    });
}

#[test]
fn threads_share_a_device() {
    on_each_device(|device| {
        let work = |worker: usize| {
            if worker.is_multiple_of(2) {
                Stream::new(device).unwrap().make_current().unwrap();
            }
            for seed in worker * 20..worker * 20 + 20 {
                let copy = filled(3000, seed, device).copy_to(device).unwrap();
                assert_holds(&copy, &pattern(3000, seed));
            }
        };
        thread::scope(|scope| {
            let workers: Vec<_> = (0..4).map(|worker| scope.spawn(move || work(worker))).collect();
            workers.into_iter().for_each(|worker| worker.join().unwrap());
        });
    });
}

#[test]
fn blocks_are_reused_and_can_be_given_back() {
    on_each_device(|device| {
        let kept = filled(100, 1, device);
        drop(Tensor::zeros::<u8>([5 << 20], device).unwrap());
        let before = device.memory_stats().unwrap();
        (0..20).for_each(|_| drop(Tensor::zeros::<u8>([5 << 20], device).unwrap()));
        // Other tests allocate on the CPU meanwhile.
        if !device.is_host() {
            assert_eq!(device.memory_stats().unwrap().allocations, before.allocations);
        }
        device.trim_memory().unwrap();
        assert!(before.pooled >= 5 << 20 && device.memory_stats().unwrap().pooled < 5 << 20);
        assert_holds(&kept, &pattern(100, 1));
    });
}

#[test]
fn running_out_of_memory_is_an_error_that_passes() {
    on_each_device(|device| {
        let huge = 1usize << 60;
        let phrases = [&*huge.to_string(), &*device.to_string()];
        assert_fails(Tensor::empty([huge], DataType::U8, device), "MemoryError", &phrases);
        assert_holds(&filled(1 << 20, 1, device), &pattern(1 << 20, 1));
    });
}
