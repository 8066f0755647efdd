//! The OpenCL back end on a real driver. `tests/groups/opencl.sh` says which tests suit which.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

#[path = "../../support/mod.rs"]
mod support;

mod command;
mod plain_opencl;

use std::path::PathBuf;
use std::sync::Arc;

use packrt::device::{KernelSignature, MemoryKind, Program};
use packrt::{
    DataType, Device, DeviceKind, Function, Model, Module, Result, Stream, Tensor, Value, opencl,
};

use crate::plain_opencl::{self as plain, Application, Handle};
use crate::support::{
    assert_close, assert_fails, cases, fixture, floats, leaves, load, npy, try_load, unaligned,
};

const DEVICE: Device = Device::opencl(0);

/// The kernel `k` of `source`, which is launched by a number of blocks and one of threads.
fn kernel(source: &str, parameters: &[DataType], options: &[&str]) -> Function {
    let signature = KernelSignature::new("k", parameters, &["blockIdx.x", "threadIdx.x"]);
    let mut program = Program::new("cl", source, [signature]);
    program.options = Some(options.iter().map(ToString::to_string).collect());
    // SAFETY: these tests launch their kernels within bounds.
    unsafe { Module::from_program(DeviceKind::OPENCL, program) }.function("k").unwrap()
}

fn doubler() -> Function {
    kernel("kernel void k(global float *x) { x[get_global_id(0)] *= 2; }", &[DataType::HANDLE], &[])
}

mod programs {
    use super::*;

    #[test]
    fn scalars_of_every_type_and_options_reach_the_kernel() {
        let source = "kernel void k(global double *out, int a, uint b, long c, float d, double e) {
            out[0] = a; out[1] = b; out[2] = c; out[3] = d; out[4] = e; out[5] = EXTRA; }";
        let types = [
            DataType::HANDLE,
            DataType::I32,
            DataType::U32,
            DataType::I64,
            DataType::F32,
            DataType::F64,
        ];
        let out = Tensor::zeros::<f64>([6], DEVICE).unwrap();
        let args = (&out, -1, 4_000_000_000i64, -(1i64 << 40), 0.5, 1e300, 1, 1);
        kernel(source, &types, &["-DEXTRA=7"]).run(args).unwrap();
        assert_eq!(out.to_vec::<f64>().unwrap(), [-1.0, 4e9, -(2f64.powi(40)), 0.5, 1e300, 7.0]);
    }

    #[test]
    fn a_kernel_with_no_arguments_runs_as_a_new_threads_first_call() {
        let work = || kernel("kernel void k() {}", &[], &[]).run((1, 1)).and(DEVICE.synchronize());
        std::thread::spawn(work).join().unwrap().unwrap();
    }

    #[test]
    fn the_classic_kernels_run() {
        let module = load("classic/kernels_opencl.so");
        assert!(module.imports()[0].source().unwrap().contains("__kernel void"));
        let data = |name: &str| npy(fixture(&format!("classic/data/{name}.npy")));
        let [a, b] =
            ["vector_add.a", "vector_add.b"].map(|name| data(name).copy_to(DEVICE).unwrap());
        let out = Tensor::zeros::<f32>(a.shape(), DEVICE).unwrap();
        module.function("vector_add").unwrap().run((&a, &b, &out)).unwrap();
        assert_close(&out, &data("vector_add.out"), 1e-6, "vector_add");
        module.function("scale_shift").unwrap().run((&a, 2.5, -3, &out)).unwrap();
        assert_close(&out, &data("scale_shift.out"), 1e-6, "scale_shift");
        module.function("mirror_workspace").unwrap().run((&a, &out)).unwrap();
        assert_close(&out, &data("mirror.out"), 1e-6, "mirror_workspace");
    }

    #[test]
    fn the_classic_graph_model_runs() {
        let model = Model::new(&load("classic/mlp_opencl_factory.so"), DEVICE).unwrap();
        let data = |name: &str| npy(fixture(&format!("classic/data/mlp.{name}.npy")));
        let outputs = leaves(&model.call::<Value>("main", (&data("data"),)).unwrap());
        assert_eq!(outputs.len(), 2);
        for (output, name) in outputs.iter().zip(["out0", "out1"]) {
            assert_eq!(output.device(), DEVICE);
            assert_close(output, &data(name), 1e-5, name);
        }
    }
}

mod refusals {
    use super::*;

    #[test]
    fn the_compilers_log_is_in_the_error() {
        let outcome = kernel("kernel void k() { undeclared = 1; }", &[], &[]).run((1, 1));
        assert_fails(outcome, "RuntimeError", &["`k`", "CL_BUILD_PROGRAM_FAILURE", "undeclared"]);
    }

    #[test]
    fn an_absent_extension_is_named() {
        let source =
            "#pragma OPENCL EXTENSION cl_amd_fp64 : enable\n#ifndef cl_amd_fp64\n#error\n#endif";
        let outcome = kernel(source, &[], &[]).run((1, 1));
        assert_fails(outcome, "NotImplementedError", &["`k`", "lacks cl_amd_fp64"]);
    }

    #[test]
    fn a_signature_must_match_the_source() {
        let outcome = kernel("kernel void other() {}", &[], &[]).run((1, 1));
        assert_fails(outcome, "RuntimeError", &["`k`", "CL_INVALID_KERNEL_NAME"]);
        let outcome = kernel("kernel void k(int unlisted) {}", &[], &[]).run((1, 1));
        assert_fails(outcome, "TypeError", &["has 1 parameters", "lists 0"]);
    }

    #[test]
    fn too_much_local_memory_is_refused() {
        let limit = DEVICE.info().unwrap().max_shared_memory;
        let source = "kernel void k(int i) { volatile local char all[SIZE]; all[i] = 1; }";
        let outcome =
            kernel(source, &[DataType::I32], &[&format!("-DSIZE={}", 2 * limit)]).run((0, 1, 1));
        assert_fails(outcome, "ValueError", &["`k`", &(2 * limit).to_string(), &limit.to_string()]);
    }
}

mod models {
    use super::*;

    fn model(path: &str) -> Model {
        Model::new(&load(path), DEVICE).unwrap()
    }

    #[test]
    fn state_accumulates_on_the_host_as_on_the_device() {
        let (model, zeros) = (model("modern/in_place_opencl.so"), || floats(&[0.0; 4]));
        let strided = floats(&[0.0; 8]).as_strided([4], [2], 0).unwrap();
        for state in [zeros(), unaligned(&zeros()), strided, zeros().copy_to(DEVICE).unwrap()] {
            for count in [1.0, 2.0, 3.0] {
                let result: Tensor = model.call("main", (&state,)).unwrap();
                assert_eq!(state.to_vec::<f32>().unwrap(), [count; 4]);
                assert_eq!(result.to_vec::<f32>().unwrap(), [count; 4]);
            }
        }
    }

    #[test]
    fn each_input_goes_to_the_device_that_its_parameter_names() {
        let (model, host) = (model("modern/two_devices.so"), floats(&[1.0, 2.0, 3.0, 4.0]));
        let ports = &model.signature("main").unwrap().inputs;
        assert_eq!((ports[0].device, ports[1].device), (Some(Device::CPU), None));
        for second in [host.clone(), host.copy_to(DEVICE).unwrap()] {
            let result: Tensor = model.call("main", (&host, second)).unwrap();
            assert_eq!(result.to_vec::<f32>().unwrap(), [2.0, 8.0, 18.0, 32.0]);
        }
    }

    #[test]
    fn a_graph_for_the_cpu_says_where_it_runs() {
        let model = model("classic/mlp_factory.so");
        assert_eq!(model.device(), Device::CPU);
        assert!(model.warnings()[0].contains("not on opencl:0"), "{:?}", model.warnings());
        let cache = tempfile::tempdir().unwrap();
        let mut run = command::packrt(cache.path());
        run.current_dir(fixture("classic")).args(["run", "mlp_factory.so", "data/mlp.data.npy"]);
        let output = run.args(["--device", "opencl:0"]).output().unwrap();
        let warning = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && warning.contains("compiled for cpu"), "{warning}");
    }
}

mod interop {
    use super::*;

    fn adopt(application: &Application) -> Device {
        // SAFETY: the context is live.
        unsafe { opencl::adopt_device(application.context, application.device) }.unwrap()
    }

    fn wrap(
        device: Device,
        kind: MemoryKind,
        memory: Handle,
        len: usize,
        owner: Arc<()>,
    ) -> Result<Tensor> {
        // SAFETY: tests pass memory that they never free, and pointers that cover `len` floats.
        unsafe { opencl::adopt_memory(device, kind, memory, &[len], DataType::F32, owner) }
    }

    #[test]
    fn a_buffer_and_a_queue_are_shared_without_a_copy_or_a_wait() {
        let application = Application::new();
        let (device, queue, buffer) =
            (adopt(&application), application.queue(0), application.buffer(16));
        assert_eq!(adopt(&application), device);
        assert_eq!(opencl::context(device).unwrap(), application.context);
        assert_eq!(opencl::device_id(device).unwrap(), application.device);
        // SAFETY: the queue is live.
        let stream = unsafe { Stream::from_native(device, queue) }.unwrap();
        plain::release_queue(queue);
        stream.make_current().unwrap();
        assert_eq!(stream.native_handle(), queue);
        let owner = Arc::new(());
        let tensor = wrap(device, MemoryKind::Device, buffer, 4, owner.clone()).unwrap();
        assert_eq!(plain::references(buffer), 2);
        let lent = opencl::memory(&tensor.slice(0, 1..).unwrap()).unwrap();
        assert_eq!((lent.kind, lent.handle, lent.offset), (MemoryKind::Device, buffer, 4));

        let gate = application.block(queue);
        plain::write(queue, buffer, &[1.0, 2.0, 3.0, 4.0]);
        let launched = doubler().run((&tensor, 1, 4));
        drop(tensor);
        let owners_while_queued = Arc::strong_count(&owner);
        plain::fire(gate);
        launched.unwrap();
        assert_eq!(plain::read(queue, buffer, 0), [2.0, 4.0, 6.0, 8.0]);
        stream.synchronize().unwrap();
        assert_eq!((owners_while_queued, Arc::strong_count(&owner)), (2, 1));
        assert_eq!(device.memory_stats().unwrap().allocations, 0);
    }

    #[test]
    fn our_own_buffers_go_out_and_come_back() {
        let tensor = floats(&[1.0, 2.0, 3.0, 4.0]).copy_to(DEVICE).unwrap();
        let (stream, buffer) =
            (Stream::new(DEVICE).unwrap(), opencl::memory(&tensor).unwrap().handle);
        assert_eq!(plain::read(stream.native_handle(), buffer, 8), [3.0, 4.0]);
        // SAFETY: the export is fresh.
        let twin = unsafe {
            Tensor::from_managed::<packrt::dlpack_rs::ffi::DLManagedTensorVersioned>(
                tensor.slice(0, 1..).unwrap().to_managed().unwrap(),
            )
        }
        .unwrap();
        assert_eq!(opencl::memory(&twin).unwrap().handle, buffer);
        twin.copy_from(&tensor.slice(0, ..3).unwrap()).unwrap();
        assert_eq!(tensor.to_vec::<f32>().unwrap(), [1.0, 1.0, 2.0, 3.0]);
    }

    #[test]
    fn a_kernel_takes_a_view_of_a_sub_buffer() {
        let application = Application::new();
        let (device, parent) = (adopt(&application), application.buffer(1024));
        let part = plain::sub_buffer(parent, 256, 512);
        let tensor = wrap(device, MemoryKind::Device, part, 128, Arc::default()).unwrap();
        tensor.copy_from_slice(&[1.0f32; 128]).unwrap();
        doubler().run((&tensor.slice(0, 64..).unwrap(), 1, 1)).unwrap();
        device.synchronize().unwrap();
        assert_eq!(plain::read(application.queue(0), part, 252), [1.0, 2.0, 1.0]);
        assert_eq!(device.memory_stats().unwrap().staged, 0);
    }

    #[test]
    fn objects_that_do_not_fit_are_refused() {
        let (application, stranger) = (Application::new(), Application::new());
        let device = adopt(&application);
        let buffer = |buffer| wrap(device, MemoryKind::Device, buffer, 4, Arc::default());
        assert_fails(buffer(application.buffer(15)), "ValueError", &["at least 16 bytes, got 15"]);
        assert_fails(buffer(stranger.buffer(16)), "ValueError", &["of the context"]);
        assert_fails(buffer(Handle::default()), "ValueError", &["null"]);
        assert_fails(opencl::memory(&floats(&[0.0])), "ValueError", &["another back end"]);
        // SAFETY: the queues and the context are live.
        unsafe {
            assert_fails(
                Stream::from_native(device, stranger.queue(0)),
                "ValueError",
                &["context"],
            );
            assert_fails(
                Stream::from_native(device, application.queue(1)),
                "ValueError",
                &["in-order"],
            );
            let outsider = opencl::adopt_device(application.context, Handle::default());
            assert_fails(outsider, "ValueError", &["a device of the context"]);
        }
    }

    fn pointer_memory_works(kind: MemoryKind, allocate: fn(&Application, usize) -> Handle) {
        let application = Application::new();
        let (device, pointer) = (adopt(&application), allocate(&application, 512));
        let tensor = wrap(device, kind, pointer, 128, Arc::default()).unwrap();
        let lent = opencl::memory(&tensor).unwrap();
        assert_eq!((lent.kind, lent.handle), (kind, pointer));
        tensor.copy_from_slice(&[1.0f32; 128]).unwrap();
        // The last view is misaligned, so it goes through a buffer and back.
        for start in [0, 64, 65] {
            doubler().run((&tensor.slice(0, start..).unwrap(), 1, 2)).unwrap();
        }
        tensor.slice(0, 2..4).unwrap().copy_from(&tensor.slice(0, 65..67).unwrap()).unwrap();
        let values = tensor.copy_to(device).unwrap().to_vec::<f32>().unwrap();
        assert_eq!(
            [&values[..5], &values[64..68]].concat(),
            [2.0, 2.0, 4.0, 2.0, 1.0, 2.0, 4.0, 2.0, 1.0]
        );
        // SAFETY: PoCL's shared memory is the host's, and the device is idle.
        assert_eq!(unsafe { *pointer.cast::<[f32; 128]>() }, values[..]);
        assert_fails(tensor.to_dlpack(), "NotImplementedError", &["cl_mem"]);
    }

    #[test]
    fn svm_pointers_are_shared() {
        pointer_memory_works(MemoryKind::Svm, Application::svm);
    }

    #[test]
    fn usm_pointers_are_shared() {
        pointer_memory_works(MemoryKind::Usm, Application::usm);
    }
}

#[test]
fn the_command_runs_every_case() {
    command::run_all_cases("opencl");
}

#[test]
fn minilm_matches_the_cpu() {
    let folder = PathBuf::from(std::env::var_os("PACKRT_TEST_MODELS").expect("the models' folder"));
    let model = |name, device| Model::new(&try_load(folder.join(name)).unwrap(), device).unwrap();
    let (on_device, on_cpu) = (model("minilm_opencl.so", DEVICE), model("minilm.so", Device::CPU));
    for case in cases(&folder.join("cases/minilm_opencl"), &Value::NONE) {
        let [got, want] = [&on_device, &on_cpu]
            .map(|model| leaves(&model.call("main", case.inputs.as_slice()).unwrap()));
        assert_close(&got[0], &want[0], 1e-4, &case.label);
        case.check(&got, 1e-4);
    }
}

/// Passes anywhere. Under Oclgrind it shows that a fault in a kernel does reach the log.
#[test]
fn control_with_a_data_race() {
    let racy =
        kernel("kernel void k(global int *x) { *x = get_global_id(0); }", &[DataType::HANDLE], &[]);
    let out = Tensor::zeros::<i32>([1], DEVICE).unwrap();
    racy.run((&out, 2, 1)).and(DEVICE.synchronize()).unwrap();
}
