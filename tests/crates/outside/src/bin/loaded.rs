//! With no link flag or export, a kernel runs and its error comes back as an `Err`.

use packrt::{Device, Module, Result, Tensor};

fn main() -> Result<()> {
    // SAFETY: the library was compiled from this project's own sources.
    let add = unsafe { Module::load("modern/kernels.so")? }.function("add_f32")?;
    let (counting, ones) =
        (Tensor::from_slice(&[0f32, 1.0, 2.0, 3.0], [4])?, Tensor::from_slice(&[1f32; 4], [4])?);
    let sum = Tensor::zeros::<f32>([4], Device::CPU)?;
    add.run((&counting, &ones, &sum))?;
    assert_eq!(sum.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
    assert!(add.run((&counting, &ones)).unwrap_err().message().contains("add_f32"));
    assert!(!std::fs::read_to_string("/proc/self/maps")?.contains("libtvm"));
    println!("loaded: ok");
    Ok(())
}
