//! A model that was compiled for OpenCL. It needs a driver, such as PoCL.

use packrt::{Device, Model, Module, Tensor, npy};

fn main() -> packrt::Result<()> {
    // SAFETY: a compiled library is native code, and we trust this one.
    let module = unsafe { Module::load("tests/fixtures/gpu/opencl/mlp.so")? };
    let model = Model::new(&module, Device::opencl(0))?;
    let input = npy::read(&mut std::fs::File::open("tests/fixtures/gpu/data/mlp.in0.npy")?, None)?;
    let scores: Tensor = model.call("main", (&input,))?; // host inputs are copied to the device
    println!("{:?}", scores.to_vec::<f32>()?); // waits, and copies back
    Ok(())
}
