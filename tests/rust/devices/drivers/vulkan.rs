//! The Vulkan back end on a real driver. `glslangValidator` compiles the tests' own shaders.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

#[path = "../../support/mod.rs"]
mod support;

mod command;
mod plain_vulkan;

use std::process::Command;
use std::sync::Arc;

use packrt::device::{KernelSignature, Program};
use packrt::{DataType, Device, DeviceKind, Function, Module, Stream, Tensor, vulkan};

use crate::plain_vulkan::Application;
use crate::support::{assert_fails, floats};

const DEVICE: Device = Device::vulkan(0);

fn compile(glsl: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let extension = "#extension GL_EXT_shader_explicit_arithmetic_types : enable";
    std::fs::write(folder.path().join("k.comp"), format!("#version 450\n{extension}\n{glsl}"))
        .unwrap();
    let mut compiler = Command::new("glslangValidator");
    command::output(compiler.args(["-V", "k.comp", "-o", "k.spv"]).current_dir(&folder));
    std::fs::read(folder.path().join("k.spv")).unwrap()
}

/// The entry point `main`, which is launched by a number of blocks.
fn kernel_of(code: Vec<u8>, parameters: &[DataType], uniform_scalars: bool) -> Function {
    let mut signature = KernelSignature::new("main", parameters, &["blockIdx.x"]);
    signature.uniform_scalars = uniform_scalars;
    let program = Program::new("vulkan", code, [signature]);
    // SAFETY: these tests launch their kernels within bounds.
    unsafe { Module::from_program(DeviceKind::VULKAN, program) }.function("main").unwrap()
}

fn kernel(glsl: &str, parameters: &[DataType]) -> Function {
    kernel_of(compile(glsl), parameters, false)
}

fn incrementer() -> Function {
    let glsl =
        "layout(binding = 0) buffer B { float x[]; }; void main() { x[gl_WorkGroupID.x] += 1; }";
    kernel(glsl, &[DataType::HANDLE])
}

#[test]
fn scalars_of_every_type_arrive_in_both_forms() {
    for (form, uniform) in [("push_constant", false), ("binding = 1", true)] {
        let glsl = format!(
            "layout(binding = 0) buffer B {{ double x[]; }};
            layout({form}) uniform S {{
                int a; layout(offset = 8) uint b; int64_t c; float d; double e;
            }};
            void main() {{ x[0] += a; x[1] += b; x[2] += double(c); x[3] += d; x[4] += e; }}"
        );
        let types = [
            DataType::HANDLE,
            DataType::I32,
            DataType::U32,
            DataType::I64,
            DataType::F32,
            DataType::F64,
        ];
        let (add, out) = (
            kernel_of(compile(&glsl), &types, uniform),
            Tensor::zeros::<f64>([5], DEVICE).unwrap(),
        );
        // Each launch of a batch must keep its own values.
        add.run((&out, -1, 4_000_000_000i64, -(1i64 << 40), 0.5, 1e300, 1)).unwrap();
        add.run((&out, -2, 1, 0, 0.25, 0.0, 1)).unwrap();
        assert_eq!(out.to_vec::<f64>().unwrap(), [-3.0, 4e9 + 1.0, -(2f64.powi(40)), 0.75, 1e300]);
    }
}

#[test]
fn a_kernel_with_no_arguments_runs_as_a_new_threads_first_call() {
    let work = || kernel("void main() {}", &[]).run((1,)).and(DEVICE.synchronize());
    std::thread::spawn(work).join().unwrap().unwrap();
}

#[test]
fn dependent_launches_and_copies_span_many_batches() {
    let (increment, mut tensor) = (incrementer(), Tensor::zeros::<f32>([8], DEVICE).unwrap());
    for round in 0..500 {
        increment.run((&tensor, 8)).unwrap();
        if round % 7 == 0 {
            tensor = tensor.copy_to(DEVICE).unwrap();
        }
    }
    assert_eq!(tensor.to_vec::<f32>().unwrap(), [500.0; 8]);
}

#[test]
fn a_copy_larger_than_the_staging_memory_goes_in_pieces() {
    let mut bytes = vec![0u8; (70 << 20) + 3];
    (0..bytes.len()).step_by(4099).for_each(|at| bytes[at] = (at % 251) as u8 + 1);
    let tensor = Tensor::from_slice(&bytes, [bytes.len()]).unwrap().copy_to(DEVICE).unwrap();
    assert!(tensor.to_bytes().unwrap() == bytes);
}

#[test]
fn what_the_device_cannot_run_is_refused() {
    let info = DEVICE.info().unwrap();
    let (threads, shared) = (info.max_threads_per_block, info.max_shared_memory);
    let wide = kernel("layout(local_size_x = 1024, local_size_y = 8) in; void main() {}", &[]);
    assert_fails(wide.run((1,)), "ValueError", &["`main`", "8192 threads", &threads.to_string()]);
    let greedy = kernel(&format!("shared int all[{shared}]; void main() {{ all[0] = 1; }}"), &[]);
    assert_fails(greedy.run((1,)), "ValueError", &[&(4 * shared).to_string(), &shared.to_string()]);
    let glsl =
        format!("struct S {{ int a; vec2 b[{shared}]; }}; shared S s; void main() {{ s.a = 1; }}");
    assert_fails(kernel(&glsl, &[]).run((1,)), "ValueError", &[&(8 * shared + 4).to_string()]);
    let many = vec![packrt::Value::new(1).unwrap(); 1001];
    let outcome = kernel("void main() {}", &[DataType::I32; 1000]).run(many.as_slice());
    assert_fails(outcome, "ValueError", &["8000 bytes of push constants"]);
    assert_fails(
        kernel_of(b"not a shader".into(), &[], false).run((1,)),
        "ValueError",
        &["SPIR-V"],
    );
    let large = Tensor::empty([129 << 20], DataType::U8, DEVICE).unwrap();
    incrementer().run((large.slice(0, ..1024).unwrap(), 1)).unwrap();
    let outcome = incrementer().run((&large, 1));
    assert_fails(outcome, "ValueError", &["`main`", "a buffer of", "allows 134217728"]);
    let tensor = Tensor::zeros::<f32>([1], DEVICE).unwrap();
    assert_fails(tensor.to_dlpack(), "NotImplementedError", &["vulkan::buffer"]);
}

#[test]
fn the_applications_device_queue_and_buffer_are_shared() {
    let application = Application::new();
    // SAFETY: the application never destroys its objects, and only submits through `with_queue`.
    let adopt = || unsafe { vulkan::adopt_device(application.handles) }.unwrap();
    let (device, buffer, owner) = (adopt(), application.buffer(16), Arc::new(()));
    assert_eq!((adopt(), vulkan::handles(device).unwrap()), (device, application.handles));
    // SAFETY: the buffer is that device's, has room for four floats, and is never destroyed.
    let tensor =
        unsafe { vulkan::adopt_buffer(device, buffer.raw, &[4], DataType::F32, owner.clone()) }
            .unwrap();
    let lent = vulkan::buffer(&tensor.slice(0, 1..).unwrap()).unwrap();
    assert_eq!((lent.handle, lent.offset), (buffer.raw, 4));

    let (stream, increment) = (Stream::current(device).unwrap(), incrementer());
    tensor.copy_from_slice(&[0.0f32; 4]).unwrap();
    increment.run((&tensor, 4)).unwrap();
    vulkan::with_queue(&stream, |queue| application.fill(queue, buffer.raw, 8, 10.0)).unwrap();
    increment.run((&tensor, 4)).unwrap();
    drop(tensor);
    stream.synchronize().unwrap();
    assert_eq!((buffer.read(), Arc::strong_count(&owner)), ([11.0, 11.0, 2.0, 2.0], 1));
    assert_eq!(device.memory_stats().unwrap().allocations, 0);

    let ours = floats(&[1.0, 2.0]).copy_to(device).unwrap();
    let raw = vulkan::buffer(&ours).unwrap().handle;
    vulkan::with_queue(&stream, |queue| application.fill(queue, raw, 4, 5.0)).unwrap();
    assert_eq!(ours.to_vec::<f32>().unwrap(), [5.0, 2.0]);
}

#[test]
fn handles_are_checked() {
    let mut handles = vulkan::handles(DEVICE).unwrap();
    // SAFETY: the handles are the runtime's own, and the altered ones are refused before any use.
    unsafe {
        assert_eq!(vulkan::adopt_device(handles).unwrap(), DEVICE);
        handles.queue_family = 99;
        assert_fails(vulkan::adopt_device(handles), "ValueError", &["queue family"]);
        handles.queue = std::ptr::null_mut();
        assert_fails(vulkan::adopt_device(handles), "ValueError", &["null"]);
        assert_fails(
            vulkan::adopt_buffer(DEVICE, 0, &[1], DataType::F32, ()),
            "ValueError",
            &["null"],
        );
    }
    assert_fails(vulkan::buffer(&floats(&[0.0])), "ValueError", &["another back end"]);
}

#[test]
fn the_command_runs_every_case() {
    command::run_all_cases("vulkan");
}

/// Passes anywhere. Under validation it shows that a missing barrier does get reported.
#[test]
fn control_with_no_barrier() {
    let application = Application::new();
    application.race(application.buffer(16).raw);
}

#[test]
fn a_binding_covers_its_tensor_and_not_the_pools_block() {
    let glsl = "layout(binding = 0) buffer B { int x[]; }; void main() { x[0] = x.length(); }";
    let (measure, whole) =
        (kernel(glsl, &[DataType::HANDLE]), Tensor::zeros::<i32>([1025], DEVICE).unwrap());
    for part in [0..1025, 0..7, 256..300] {
        let view = whole.slice(0, part.clone()).unwrap();
        measure.run((&view, 1)).unwrap();
        assert_eq!(view.to_vec::<i32>().unwrap()[0] as usize, part.len());
    }
}
