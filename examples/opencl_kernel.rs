//! Runs a kernel written in OpenCL C, and times it on the device.

use packrt::device::{KernelSignature, Program};
use packrt::{DataType, Device, Module, Result, Stream, Tensor};

const SOURCE: &str = "
kernel void axpy(global const float *x, global float *y, float a) {
    size_t i = get_global_id(0);
    y[i] += a * x[i];
}";

fn main() -> Result<()> {
    let device = Device::opencl(0);
    let parameters = [DataType::HANDLE, DataType::HANDLE, DataType::F32];
    let signature = KernelSignature::new("axpy", &parameters, &["blockIdx.x", "threadIdx.x"]);
    let program = Program::new("cl", SOURCE, [signature]);
    // SAFETY: the signature is the source's, and launches have one thread for each element.
    let axpy = unsafe { Module::from_program(device.kind(), program) }.function("axpy")?;

    let x = Tensor::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [4])?.copy_to(device)?;
    let y = Tensor::zeros::<f32>([4], device)?;
    // The first launch compiles the program, or finds it in the cache.
    axpy.run((&x, &y, 10.0, 2, 2))?;

    let stream = Stream::current(device)?;
    let start = stream.record()?;
    axpy.run((&x, &y, 0.5, 2, 2))?;
    let elapsed = stream.record()?.elapsed_since(&start)?;
    println!("{:?} in {elapsed:?} on {}", y.to_vec::<f32>()?, device.info()?.name);
    Ok(())
}
