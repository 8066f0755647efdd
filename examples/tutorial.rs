//! Runs the `quadrant.so` that `docs/compiling-models.md` builds, from the current directory.

use packrt::{Device, Model, Module, Tensor};

fn main() -> packrt::Result<()> {
    // SAFETY: a compiled library is native code, and we built this one.
    let module = unsafe { Module::load("quadrant.so")? };
    let model = Model::new(&module, Device::CPU)?;

    let points = Tensor::from_slice(&[1.0f32, 1.0, -1.0, 1.0, -1.0, -1.0], [3, 2])?;
    let quadrants: Tensor = model.call("main", (&points,))?;
    println!("{:?}", quadrants.to_vec::<i64>()?);
    Ok(())
}
