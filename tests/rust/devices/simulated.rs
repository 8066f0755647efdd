//! The shared layer's promises, on simulators that can be paused, exhausted and crashed.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, ThreadId};

use packrt::device::{self, KernelArgument, KernelSignature, Program};
use packrt::{DataType, Device, DeviceKind, Error, ErrorKind, Function, Module, Stream, Tensor};

use crate::custom_device::Simulator;
use crate::support::assert_fails;

const MIB: usize = 1 << 20;

/// Registers a device as the first of a kind of its own, which is where a bare launch goes.
fn register(simulator: Simulator) -> Device {
    static KINDS: Mutex<i32> = Mutex::new(100);
    let mut kind = KINDS.lock().unwrap();
    *kind += 1;
    device::register(DeviceKind::from_code(*kind), simulator).unwrap()
}

fn kernel(device: Device, name: &str, parameters: &[DataType], tags: &[&str]) -> Function {
    let program = Program::new("sim", "", [KernelSignature::new(name, parameters, tags)]);
    // SAFETY: the kernels of these tests follow no pointer that the test does not check.
    unsafe { Module::from_program(device.kind(), program) }.function(name).unwrap()
}

/// Holds up the stream that runs the kernel `pause`, until it is opened or the test fails.
#[derive(Default)]
struct Gate(Arc<OnceLock<()>>);

impl Gate {
    fn simulator(&self) -> Simulator {
        let open = self.0.clone();
        Simulator::new(10 * MIB as u64).with_kernel("pause", move |_, _| {
            open.wait();
            Ok(())
        })
    }

    fn open(&self) {
        let _ = self.0.set(());
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.open();
    }
}

fn bytes(len: usize, device: Device) -> packrt::Result<Tensor> {
    Tensor::zeros::<u8>([len], device)
}

#[test]
fn a_fault_is_not_replaced_by_the_drops_after_it() {
    let fault = |_: &[KernelArgument], _| Err(Error::new(ErrorKind::RUNTIME, "bad address"));
    let device = register(Simulator::new(MIB as u64).with_kernel("crash", fault));
    device.set_pool_limit(0).unwrap();
    let (tensor, stream) = (bytes(100, device).unwrap(), Stream::new(device).unwrap());
    let (crash, shared) = (kernel(device, "crash", &[], &[]), stream.make_current().unwrap());
    crash.run(()).unwrap();
    shared.make_current().unwrap();
    drop((tensor, crash, stream));
    for _ in 0..2 {
        assert_fails(device.synchronize(), "RuntimeError", &["bad address"]);
    }
    assert_fails(bytes(100, device), "RuntimeError", &["lost"]);
}

#[test]
fn cached_memory_is_released_when_the_device_is_full() {
    let device = register(Simulator::new(10 * MIB as u64));
    drop((0..8).map(|_| bytes(MIB, device).unwrap()).collect::<Vec<_>>());
    assert_eq!(device.memory_stats().unwrap().pooled, 8 * MIB);
    drop(bytes(6 * MIB, device).unwrap());
    assert_fails(bytes(11 * MIB, device), "MemoryError", &["11534336", &device.to_string()]);
    bytes(MIB, device).unwrap();
}

#[test]
fn a_launch_lands_on_the_current_stream() {
    let seen = Arc::new(Mutex::new(Vec::<ThreadId>::new()));
    let log = seen.clone();
    let device = register(Simulator::new(0).with_kernel("note", move |_, _| {
        log.lock().unwrap().push(thread::current().id());
        Ok(())
    }));
    let work = move || {
        let note = kernel(device, "note", &[], &[]);
        let (first, second) = (Stream::new(device).unwrap(), Stream::new(device).unwrap());
        for stream in [&first, &second, &first] {
            stream.make_current().unwrap();
            note.run(()).unwrap();
            stream.synchronize().unwrap();
        }
    };
    thread::spawn(work).join().unwrap();
    let seen = seen.lock().unwrap();
    assert!(seen[0] == seen[2] && seen[0] != seen[1], "{seen:?}");
}

#[test]
fn a_busy_block_is_reused_only_in_stream_order() {
    let gate = Gate::default();
    let device = register(gate.simulator());
    let other = Stream::new(device).unwrap();
    kernel(device, "pause", &[], &[]).run(()).unwrap();
    let busy = bytes(4096, device).unwrap().as_ptr();
    assert_eq!(bytes(4096, device).unwrap().as_ptr(), busy);
    let for_anyone = Tensor::empty([4096], DataType::U8, device).unwrap();
    let shared = other.make_current().unwrap();
    let elsewhere = bytes(4096, device).unwrap();
    assert!(for_anyone.as_ptr() != busy && elsewhere.as_ptr() != busy);
    gate.open();
    shared.synchronize().unwrap();
    assert_eq!(bytes(4096, device).unwrap().as_ptr(), busy);
}

#[test]
fn a_thread_may_end_before_its_streams_worker_has_started() {
    let device = register(Simulator::new(0));
    for _ in 0..50 {
        let choose = move || drop(Stream::new(device).unwrap().make_current().unwrap());
        std::thread::spawn(choose).join().unwrap();
    }
    device.synchronize().unwrap();
}

#[test]
fn a_stream_waits_for_an_event_without_the_host() {
    let gate = Gate::default();
    let device = register(gate.simulator());
    let (data, result) = (bytes(8, device).unwrap(), bytes(8, Device::CPU).unwrap());
    kernel(device, "pause", &[], &[]).run(()).unwrap();
    let (paused, other) = (Stream::current(device).unwrap(), Stream::new(device).unwrap());
    paused.copy(&Tensor::from_slice(&[7u8; 8], [8]).unwrap(), &data).unwrap();
    other.wait(&paused.record().unwrap()).unwrap();
    other.copy(&data, &result).unwrap();
    let done = other.record().unwrap();
    assert!(!done.is_complete().unwrap());
    assert_fails(result.read::<u8>(), "BufferError", &[]);
    gate.open();
    done.synchronize().unwrap();
    assert_eq!(*result.read::<u8>().unwrap(), [7; 8]);
}

#[test]
fn each_limit_is_checked_before_the_driver_sees_the_launch() {
    let mut simulator = Simulator::new(0).with_kernel("wide", |_, _| Ok(()));
    simulator.info.max_block = [256, 8, 1];
    simulator.info.max_grid = [100, 1, 1];
    simulator.info.max_shared_memory = 1000;
    let tags = ["blockIdx.x", "threadIdx.x", "threadIdx.y", "tirx.use_dyn_shared_memory"];
    let wide = kernel(register(simulator), "wide", &[], &tags);
    wide.run((100, 32, 8, 1000)).unwrap();
    for (request, phrases) in [
        ((1, 1024, 1, 0), ["`wide`", "1024 threads", "allows 256"]),
        ((1, 1, 9, 0), ["`wide`", "[1, 9, 1]", "allows [256, 8, 1]"]),
        ((101, 1, 1, 0), ["`wide`", "[101, 1, 1]", "allows [100, 1, 1]"]),
        ((1, 1, 1, 1001), ["`wide`", "1001 bytes", "allows 1000"]),
    ] {
        assert_fails(wide.run(request), "ValueError", &phrases);
    }
}

/// TVM's host code frees the workspace while both kernels are still queued.
#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn a_workspace_is_reused_only_in_stream_order() {
    let (gate, workspaces) = (Gate::default(), Arc::new(Mutex::new(Vec::new())));
    let (open, log) = (gate.0.clone(), workspaces.clone());
    let simulator = Simulator::new(MIB as u64)
        .with_kernel("two_stage_kernel", move |arguments, _| {
            open.wait();
            log.lock().unwrap().push((thread::current().id(), arguments[0]));
            Ok(())
        })
        .with_kernel("two_stage_kernel_1", |_, _| Ok(()));
    let device = device::register(DeviceKind::METAL, simulator).unwrap();
    let library = crate::exported::library("metal", "two_stage");
    let two_stage = library.function("two_stage").unwrap();
    let [x, out] = [(); 2].map(|()| Tensor::empty([64], DataType::F32, device).unwrap());
    let [first, second] = [(); 2].map(|()| Stream::new(device).unwrap());
    for stream in [&first, &first, &second] {
        stream.make_current().unwrap();
        two_stage.run((&x, &out)).unwrap();
    }
    gate.open();
    device.synchronize().unwrap();
    let workspaces = workspaces.lock().unwrap();
    assert_eq!(workspaces.len(), 3);
    for (a, b) in [(0, 1), (0, 2), (1, 2)].map(|(a, b)| (workspaces[a], workspaces[b])) {
        assert_eq!(a.0 == b.0, a.1 == b.1, "one workspace for each stream: {workspaces:?}");
    }
}
