//! Launches and copies on OpenCL, against a hand-written loop in the same context.
//!
//! Prints `case packrt_ns baseline_ns`.

use std::ptr::{null, null_mut};

use cl3::{command_queue, kernel, program};
use packrt::device::{KernelSignature, Program};
use packrt::{DataType, Device, Module, Result, Stream, Tensor, opencl};
use packrt_benches::compare;

const SOURCE: &str = "kernel void add(global float *a, global float *b, global float *c, int n) {
    size_t i = get_global_id(0);
    if (i < n) c[i] = a[i] + b[i];
}";

fn main() -> Result<()> {
    let device = Device::opencl(0);
    let stream = Stream::current(device)?;
    let zeros = || Tensor::zeros::<f32>([1 << 20], device);
    let (a, b, c) = (zeros()?, zeros()?, zeros()?);
    let parameters = [DataType::HANDLE, DataType::HANDLE, DataType::HANDLE, DataType::I32];
    let signature = KernelSignature::new("add", &parameters, &["blockIdx.x", "threadIdx.x"]);
    // SAFETY: the signature is the source's, and `n` is within the tensors.
    let module =
        unsafe { Module::from_program(device.kind(), Program::new("cl", SOURCE, [signature])) };
    let add = module.function("add")?;
    stream.synchronize()?;

    // The bindings' wrappers make an event for each command, which a tight loop would not.
    let cl = cl3::load_library().as_ref().expect("the loader");
    let ok = |status| assert_eq!(status, Some(0));
    let (context, id) = (opencl::context(device)?, opencl::device_id(device)?);
    let buffers = [&a, &b, &c].map(|tensor| opencl::memory(tensor).unwrap().handle);
    // SAFETY: the context and the device are live.
    let queue = unsafe { command_queue::create_command_queue(context, id, 0) }.unwrap();
    let built = program::create_program_with_source(context, &[SOURCE]).unwrap();
    program::build_program(built, &[id], c"", None, null_mut()).unwrap();
    let plain_add = kernel::create_kernel(built, c"add").unwrap();

    for (case, count) in [("opencl_launch", 256), ("opencl_launch_and_wait", 1)] {
        let ours = |count| {
            (0..count).for_each(|_| add.run((&a, &b, &c, 64, 1, 64)).unwrap());
            stream.synchronize().unwrap();
        };
        compare(case, count, ours, |count| {
            for _ in 0..count {
                for (index, buffer) in (0..).zip(&buffers) {
                    ok(cl.clSetKernelArg(plain_add, index, 8, std::ptr::from_ref(buffer).cast()));
                }
                ok(cl.clSetKernelArg(plain_add, 3, 4, std::ptr::from_ref(&64i32).cast()));
                ok(cl.clEnqueueNDRangeKernel(
                    queue,
                    plain_add,
                    1,
                    null(),
                    &64,
                    &64,
                    0,
                    null(),
                    null_mut(),
                ));
            }
            ok(cl.clFinish(queue));
        });
    }

    for (size, len) in [("4_KiB", 1 << 10), ("4_MiB", 1 << 20)] {
        let (values, target) = (vec![1.0f32; len], a.slice(0, ..len)?);
        let ours = |count| (0..count).for_each(|_| target.copy_from_slice(&values).unwrap());
        compare(&format!("opencl_upload_{size}"), 4, ours, |count| {
            for _ in 0..count {
                let (to, from) = (buffers[0], values.as_ptr().cast());
                ok(cl.clEnqueueWriteBuffer(queue, to, 1, 0, len * 4, from, 0, null(), null_mut()));
            }
        });
    }
    Ok(())
}
