//! The back end's logic, through the public interface, over a mock of Metal.

mod mock;

use std::sync::atomic::Ordering::SeqCst;

use self::mock::Mock;
use super::device::Gpu;
use super::driver::{Driver, Storage};
use crate::device::{DeviceInfo, KernelSignature, Program, register};
use crate::{DataType, Device, DeviceKind, ErrorKind, Module, Stream, Tensor};

fn device() -> (Device, Mock) {
    let mock = Mock::default();
    (register(DeviceKind::METAL, Gpu::new(mock.clone(), DeviceInfo::new("mock"))).unwrap(), mock)
}

fn on<T: crate::Element>(device: Device, elements: &[T]) -> Tensor {
    Tensor::from_slice(elements, [elements.len()]).unwrap().copy_to(device).unwrap()
}

#[test]
fn copies_work_at_every_alignment() {
    let (device, _) = device();
    let bytes: Vec<u8> = (1..=40).collect();
    let source = on(device, &bytes);
    for (from, to, len) in [(0, 0, 8), (4, 8, 12), (1, 0, 8), (0, 3, 8), (4, 4, 7), (5, 2, 31)] {
        let target = Tensor::zeros::<u8>([37], device).unwrap();
        let window = target.slice(0, to..to + len).unwrap();
        window.copy_from(&source.slice(0, from..from + len).unwrap()).unwrap();
        let mut expected = [0; 37];
        expected[to..to + len].copy_from_slice(&bytes[from..from + len]);
        assert_eq!(target.to_vec::<u8>().unwrap(), expected);
        assert_eq!(window.to_vec::<u8>().unwrap(), bytes[from..from + len]);
    }
}

#[test]
fn a_long_unaligned_copy_covers_every_byte() {
    let bytes: Vec<u8> = (0..300_001u32).map(|index| (index % 251) as u8).collect();
    assert!(on(device().0, &bytes).to_vec::<u8>().unwrap() == bytes);
}

#[test]
fn events_order_streams_and_end_downloads() {
    let (device, _) = device();
    let (first, second) = (Stream::new(device).unwrap(), Stream::new(device).unwrap());
    let (source, middle) = (on(device, &[1, 2, 3]), on(device, &[0, 0, 0]));
    let result = Tensor::zeros::<i32>([3], Device::CPU).unwrap();
    first.copy(&source, &middle).unwrap();
    let copied = first.record().unwrap();
    second.wait(&copied).unwrap();
    second.copy(&middle, &result).unwrap();
    let done = second.record().unwrap();
    assert!(!done.is_complete().unwrap());
    done.synchronize().unwrap();
    assert_eq!(result.to_vec::<i32>().unwrap(), [1, 2, 3]);
    assert!(copied.is_complete().unwrap() && !done.elapsed_since(&copied).unwrap().is_zero());
}

#[test]
fn commands_share_a_command_buffer_until_the_application_has_the_queue() {
    let (device, mock) = device();
    let (stream, from, to) =
        (Stream::new(device).unwrap(), on(device, &[1, 2]), on(device, &[0, 0]));
    let commits_for = |copies: usize| {
        let before = mock.0.commits.load(SeqCst);
        (0..copies).for_each(|_| stream.copy(&from, &to).unwrap());
        mock.0.commits.load(SeqCst) - before
    };
    assert_eq!(commits_for(100), 3);
    let before = mock.0.commits.load(SeqCst);
    stream.native_handle();
    assert_eq!(mock.0.commits.load(SeqCst) - before, 1, "what was held back goes first");
    assert_eq!(commits_for(5), 5);
    stream.synchronize().unwrap();
    assert_eq!(to.to_vec::<i32>().unwrap(), [1, 2]);
}

#[test]
fn a_failed_command_buffer_is_reported_once_and_leaks_nothing() {
    let (device, mock) = device();
    let tensor = on(device, &[1, 2]);
    mock.0.fail_next_commit.store(true, SeqCst);
    assert!(tensor.to_vec::<i32>().unwrap_err().message().contains("page fault"));
    assert_eq!(tensor.to_vec::<i32>().unwrap(), [1, 2]);
    let too_large = Tensor::zeros::<u8>([2 << 20], device).unwrap_err();
    assert_eq!(*too_large.kind(), ErrorKind::OUT_OF_MEMORY);
    drop(tensor);
    device.trim_memory().unwrap();
    assert_eq!(mock.0.live_buffers.load(SeqCst), 0);
}

#[test]
fn the_applications_queues_and_buffers_are_adopted() {
    let ((device, mock), (other, _)) = (device(), device());
    let (queue, buffer) =
        (mock.new_queue().unwrap(), mock.new_buffer(16, Storage::Private).unwrap());
    // SAFETY: the queue and the buffer outlive their use, and the wrong uses are refused.
    unsafe {
        let stream = Stream::from_native(device, Mock::queue_handle(&queue)).unwrap();
        assert_eq!(stream.native_handle(), Mock::queue_handle(&queue));
        assert!(Stream::from_native(device, std::ptr::null_mut()).is_err());
        let wrap = |len, device| {
            Tensor::from_raw_parts(buffer.as_ptr(), 4, &[len], None, DataType::I32, device, ())
        };
        wrap(3, device).unwrap().copy_from_slice(&[7, 8, 9]).unwrap();
        assert_eq!(wrap(2, device).unwrap().to_vec::<i32>().unwrap(), [7, 8]);
        assert!(wrap(4, device).unwrap_err().message().contains("at least 20 bytes, got 16"));
        assert!(wrap(3, other).unwrap_err().message().contains("another device"));
        mock.release(buffer);
    }
}

#[test]
fn programs_are_checked_against_metals_limits() {
    let (device, mock) = device();
    let run = |format, code: &str, options: &[&str], threads: usize| {
        let parameters = [DataType::HANDLE, DataType::HANDLE, DataType::F32, DataType::I32];
        let tags = ["threadIdx.x", "tir.use_dyn_shared_memory"];
        let mut program =
            Program::new(format, code, [KernelSignature::new("scale_kernel", &parameters, &tags)]);
        program.options = Some(options.iter().map(|option| option.to_string()).collect());
        let (out, x) = (on(device, &[0f32; 2]), on(device, &[1f32, 2.0]));
        // SAFETY: the mock checks every access.
        let module = unsafe { Module::from_program(DeviceKind::METAL, program) };
        module.function("scale_kernel")?.run((&out, &x, 1.5, 2, threads, 5))?;
        out.to_vec::<f32>()
    };
    assert_eq!(run("metallib", "MTLB scale_kernel", &[], 2).unwrap(), [1.5, 3.0]);
    for (options, fast_math) in [(&[][..], true), (&["-fno-fast-math"], false)] {
        assert_eq!(run("metal", "scale_kernel", options, 2).unwrap(), [1.5, 3.0]);
        assert_eq!(mock.0.last_fast_math.load(SeqCst), fast_math);
    }
    let message = |outcome: crate::Result<_>| outcome.unwrap_err().message().to_owned();
    assert!(message(run("metal", "scale_kernel", &["-O2"], 2)).contains("got `-O2`"));
    assert!(message(run("ptx", "scale_kernel", &[], 2)).contains("got `ptx`"));
    assert!(message(run("metal", "scale_kernel", &[], 512)).contains("allows 256"));
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn a_library_from_tvm_launches_its_kernel() {
    let (device, _) = device();
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/gpu/metal/scale.so");
    // SAFETY: this project built the library.
    let scale = unsafe { Module::load(path) }.unwrap().function("scale").unwrap();
    let x: Vec<_> = (0..100u8).map(f32::from).collect();
    let out = Tensor::zeros::<f32>([100], device).unwrap();
    scale.run((&on(device, &x), 0.5, &out)).unwrap();
    assert_eq!(out.to_vec::<f32>().unwrap(), x.iter().map(|x| x / 2.0).collect::<Vec<_>>());
}
