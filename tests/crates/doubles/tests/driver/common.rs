//! What CUDA and ROCm both do.

use std::process::Command;

use packrt::device::{self, DeviceClass, KernelSignature, Program};
use packrt::{DataType, Stream, Tensor};

use crate::support::{assert_fails, isolated, isolated_with};
use crate::*;

#[test]
fn devices_are_described() {
    isolated(|| {
        assert_eq!(device::list(gpu(0).kind()).unwrap(), [gpu(0), gpu(1)]);
        let (info, second) = (gpu(0).info().unwrap(), gpu(1).info().unwrap());
        assert_eq!((&*info.name, &*second.name), ("Double 0", "Double 1"));
        assert_eq!(
            (info.class, second.class),
            (DeviceClass::DiscreteGpu, DeviceClass::IntegratedGpu)
        );
        assert!(info.platform_version.starts_with(&format!("{}.", release())), "{info:?}");
        assert_eq!(info.architecture, by_vendor("8.0", "gfx90a"));
        assert_eq!(
            (info.max_block, info.max_grid),
            ([1024, 512, 64], [(1 << 31) - 1, 65535, 65534])
        );
        assert_eq!(info.max_shared_memory, by_vendor(96, 64) << 10);
        assert_eq!((info.warp_size, info.multiprocessors), (Some(by_vendor(32, 64)), Some(7)));
        assert_eq!((info.clock_rate_khz, info.l2_cache), (Some(1_500_000), Some(4 << 20)));
        assert_eq!((info.total_memory, info.registers_per_block), (Some(1 << 30), Some(32768)));
        assert_fails(gpu(2).info(), "ValueError", &["an index below 2"]);
    });
}

#[test]
fn a_launch_lands_on_the_current_stream() {
    isolated(|| {
        let (reverse, stream) = (reverse(&[]), Stream::new(gpu(1)).unwrap());
        assert_reverses(&reverse, gpu(1));
        assert_eq!(double::last_launch().stream, 0);
        stream.make_current().unwrap();
        assert_reverses(&reverse, gpu(1));
        assert_ne!(stream.native_handle().addr(), 0);
        assert_eq!(double::last_launch().stream, stream.native_handle().addr());
    });
}

#[test]
fn an_event_orders_two_streams() {
    isolated(|| {
        let (reverse, out) = (reverse(&[]), integers(2, gpu(0)));
        gpu(0).synchronize().unwrap();
        let (producer, consumer) = (Stream::new(gpu(0)).unwrap(), Stream::new(gpu(0)).unwrap());
        producer.make_current().unwrap();
        reverse.run((5, &out, 1, 2, 8)).unwrap();
        consumer.make_current().unwrap();
        assert_eq!(out.to_vec::<i32>().unwrap(), [0, 0], "the double must not run ahead");
        consumer.wait(&producer.record().unwrap()).unwrap();
        assert_eq!(out.to_vec::<i32>().unwrap(), [6, 5]);
    });
}

#[test]
fn the_applications_streams_and_memory_are_used_but_never_released() {
    isolated(|| {
        let (native, address) = (double::create_stream(1), double::allocate(128, 1));
        // SAFETY: both are the device's, and are never released.
        let (stream, out) = unsafe {
            let out = Tensor::from_raw_parts(address, 64, &[2], None, DataType::I32, gpu(1), ());
            (Stream::from_native(gpu(1), native).unwrap(), out.unwrap())
        };
        let shared = stream.make_current().unwrap();
        reverse(&[]).run((1, &out, 1, 2, 8)).unwrap();
        assert_eq!(double::last_launch().stream, native.addr());
        assert_eq!(out.to_vec::<i32>().unwrap(), [2, 1]);
        shared.make_current().unwrap();
        drop((stream, out));
        gpu(1).trim_memory().unwrap();
        assert_eq!(double::live()[..2], [1, 1]);
    });
}

#[test]
fn the_manuals_code_shares_a_stream_and_memory() {
    isolated(|| {
        let (native, address) = (double::create_stream(1), double::allocate(4096, 1));
        // SAFETY: both are the device's, and are never released.
        let tensor = unsafe { manual::share(gpu(1), native, address) }.unwrap();
        tensor.copy_from_slice(&[1.5f32; 1024]).unwrap();
        assert_eq!((tensor.as_ptr(), tensor.to_vec::<f32>().unwrap()), (address, vec![1.5; 1024]));
        assert_eq!(Stream::current(gpu(1)).unwrap().native_handle(), native);
    });
}

#[test]
fn the_threads_device_is_left_as_it_was() {
    isolated(|| {
        let (reverse, before) = (reverse(&[]), double::current_device());
        assert_reverses(&reverse, gpu(1));
        assert_eq!(double::current_device(), before);
        double::select_device(1);
        for device in [gpu(0), gpu(1)] {
            assert_reverses(&reverse, device);
            assert!(Tensor::zeros::<u8>([1 << 40], device).is_err());
            assert_eq!(double::current_device(), 1);
        }
    });
}

#[test]
fn a_copy_between_devices_is_the_drivers() {
    isolated(|| {
        let first = Tensor::from_slice(&[1, 2, 3], [3]).unwrap().copy_to(gpu(0)).unwrap();
        assert_eq!(first.copy_to(gpu(1)).unwrap().to_vec::<i32>().unwrap(), [1, 2, 3]);
        double::fail(c"MemcpyPeer", 9999);
        let phrases = ["MemcpyPeerAsync failed with the status 9999"];
        assert_fails(first.copy_to(gpu(1)), "RuntimeError", &phrases);
    });
}

#[test]
fn everything_is_released() {
    isolated(|| {
        let (reverse, stream) = (reverse(&[]), Stream::new(gpu(0)).unwrap());
        let pinned = Tensor::pinned([8], DataType::I32, gpu(0)).unwrap();
        assert_eq!(pinned.to_vec::<i32>().unwrap(), [0; 8]);
        assert_reverses(&reverse, gpu(0));
        double::fail(c"EventRecord", 1);
        assert!(stream.record().is_err());
        let event = stream.record().unwrap();
        assert!(double::live()[..4].iter().all(|count| *count > 0));
        drop((reverse, stream, pinned, event));
        gpu(0).synchronize().unwrap();
        gpu(0).trim_memory().unwrap();
        assert_eq!(double::live(), [0; 5]);
    });
}

#[test]
fn a_lack_of_memory_empties_the_cache_and_retries() {
    isolated(|| {
        drop(integers(1 << 16, gpu(0)));
        double::fail(by_vendor(c"cuMemAlloc", c"hipMalloc"), double::OUT_OF_MEMORY);
        let _small = integers(1, gpu(0));
        assert_eq!(double::live()[0], 1);
        let name = by_vendor("CUDA_ERROR_OUT_OF_MEMORY", "hipErrorOutOfMemory");
        assert_fails(Tensor::zeros::<u8>([2 << 30], gpu(0)), "MemoryError", &[name]);
    });
}

#[test]
fn a_kernels_fault_survives_the_failed_releases_after_it() {
    isolated(|| {
        let (reverse, stream, out) =
            (reverse(&[]), Stream::new(gpu(0)).unwrap(), integers(4, gpu(0)));
        let event = stream.record().unwrap();
        double::fault_next_kernel(double::ILLEGAL_ADDRESS);
        reverse.run((0, &out, 1, 4, 16)).unwrap();
        let name = by_vendor("CUDA_ERROR_ILLEGAL_ADDRESS", "hipErrorIllegalAddress");
        assert_fails(out.to_vec::<i32>(), "RuntimeError", &[name]);
        assert_reverses(&reverse, gpu(1));
        drop((reverse, stream, out, event));
        gpu(0).trim_memory().unwrap();
        assert_fails(gpu(0).synchronize(), "RuntimeError", &[name]);
    });
}

#[test]
fn launches_keep_to_the_kernels_and_the_devices_limits() {
    isolated(|| {
        let (reverse, out) = (reverse(&[]), integers(64, gpu(0)));
        let most = gpu(0).info().unwrap().max_shared_memory;
        for bytes in [16, most, 50 << 10] {
            reverse.run((0, &out, 1, 4, bytes)).unwrap();
            assert_eq!(double::last_launch().shared_memory as usize, bytes);
        }
        assert_fails(reverse.run((0, &out, 1, 4, most + 1)), "ValueError", &["shared memory"]);
        assert_fails(
            reverse.run((0, &out, 1, 64, 256)),
            "ValueError",
            &["allows 32 for this kernel"],
        );
    });
}

#[test]
fn a_cooperative_launch_is_passed_on() {
    isolated(|| {
        let reverse = reverse(&["tir.use_cooperative_launch"]);
        if by_vendor(false, release() == 5) {
            let outcome = reverse.run((0, &integers(4, gpu(0)), 1, 4, 16));
            assert_fails(outcome, "NotImplementedError", &["hipModuleLaunchCooperativeKernel"]);
        } else {
            assert_reverses(&reverse, gpu(0));
            assert_eq!(double::last_launch().cooperative, 1);
        }
    });
}

#[test]
fn a_kernel_may_take_nothing_and_options_reach_the_compiler() {
    isolated(|| {
        let source =
            "#ifdef REFUSE\n#error told_to\n#endif\nextern \"C\" __global__ void idle() {}";
        let mut program = Program::new(
            by_vendor("cuda", "hip"),
            source,
            [KernelSignature::new("idle", &[], &[])],
        );
        kernel(program.clone()).run(()).unwrap();
        gpu(0).synchronize().unwrap();
        program.options = Some(vec!["-DREFUSE".into()]);
        assert_fails(kernel(program).run(()), "RuntimeError", &["CompileProgram", "told_to"]);
    });
}

#[test]
fn bad_programs_are_explained() {
    isolated(|| {
        let out = integers(4, gpu(0));
        let run = |format, code: &str| reverse_in(format, code, &[]).run((0, &out, 1, 4, 16));
        let (source, binary) = by_vendor(("cuda", "ptx"), ("hip", "hsaco"));
        let phrases = ["`reverse`", "RTC_ERROR_COMPILATION", "undeclared_thing"];
        assert_fails(
            run(source, &REVERSE.replace("= base", "= undeclared_thing")),
            "RuntimeError",
            &phrases,
        );
        let name = by_vendor("CUDA_ERROR_NOT_FOUND", "hipErrorNotFound");
        assert_fails(run(source, &REVERSE.replace("reverse", "other")), "RuntimeError", &[name]);
        let phrases =
            by_vendor(["CUDA_ERROR_INVALID_IMAGE", ".version"], ["hipErrorInvalidImage", "gfx90a"]);
        assert_fails(run(binary, "nonsense"), "RuntimeError", &phrases);
        assert_fails(run(source, "a\0b"), "ValueError", &["a NUL at byte 1"]);
        assert_fails(run("metal", ""), "NotImplementedError", &[binary, "got `metal`"]);
    });
}

#[test]
fn a_compiled_image_loads_as_a_binary() {
    isolated(|| {
        let image = compiled_image(REVERSE);
        assert!(image.starts_with(b"\x7fELF"));
        assert_reverses(&reverse_in(by_vendor("cubin", "hsaco"), image, &[]), gpu(0));
    });
}

#[test]
fn only_source_needs_the_compiler() {
    let variable = by_vendor("PACKRT_NVRTC_LIBRARY", "PACKRT_HIPRTC_LIBRARY");
    let cache = tempfile::tempdir().unwrap();
    isolated_with(
        &[(variable, "/missing/rtc.so"), ("PACKRT_CACHE_DIR", cache.path().to_str().unwrap())],
        || {
            let x = support::floats(&[1.0, 2.0]).copy_to(gpu(0)).unwrap();
            let module = support::load(by_vendor("gpu/cuda-ptx/vadd.so", "gpu/rocm/vadd.so"));
            let sum = Tensor::zeros::<f32>([2], gpu(0)).unwrap();
            module.function("vadd").unwrap().run((&x, &x, &sum)).unwrap();
            assert_eq!(sum.to_vec::<f32>().unwrap(), [2.0, 4.0]);
            let outcome = reverse(&[]).run((0, &sum, 1, 2, 8));
            assert_fails(outcome, "RuntimeError", &[variable, "/missing/rtc.so"]);
        },
    );
}

#[test]
fn a_second_process_finds_the_compiled_program_in_the_cache() {
    let variable = by_vendor("PACKRT_NVRTC_LIBRARY", "PACKRT_HIPRTC_LIBRARY");
    let folder = tempfile::tempdir().unwrap();
    let cache = ("PACKRT_CACHE_DIR", folder.path().to_str().unwrap());
    for variables in [&[cache][..], &[cache, (variable, "/missing/rtc.so")]] {
        isolated_with(variables, || assert_reverses(&reverse(&[]), gpu(0)));
    }
}

/// The double is only worth something if it notices.
#[test]
fn the_double_aborts_on_misuse() {
    const MISUSE: &str = "DOUBLE_TEST_MISUSE";
    if let Ok(misuse) = std::env::var(MISUSE) {
        let (len, device) = if misuse == "bounds" { (33, gpu(0)) } else { (32, gpu(1)) };
        // SAFETY: none, on purpose: the double stops the process before any access.
        let tensor = unsafe {
            Tensor::from_raw_parts(
                double::allocate(128, 0),
                0,
                &[len],
                None,
                DataType::I32,
                device,
                (),
            )
        };
        tensor.unwrap().to_vec::<i32>().unwrap();
        return;
    }
    for (misuse, message) in
        [("bounds", "132 bytes at offset 0 of 128"), ("device", "is on device 0, not 1")]
    {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child.arg("the_double_aborts_on_misuse").env(MISUSE, misuse).output().unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(message),
            "{output:?}"
        );
    }
}
