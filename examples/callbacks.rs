//! Offers a Rust closure to a compiled kernel, which calls it by name from its worker threads.
//!
//! Run it from a checkout, which has the kernel among its test fixtures.

use packrt::{Device, Module, Result, Tensor};

fn main() -> Result<()> {
    let library = std::env::args().nth(1).unwrap_or("tests/fixtures/modern/kernels.so".into());
    packrt::register("demo.square", |number: i64| number * number)?;

    // SAFETY: a compiled library is native code, and we trust this one.
    let kernels = unsafe { Module::load(library)? };
    let squares = Tensor::zeros::<i32>([8], Device::CPU)?;
    kernels.function("call_back_parallel")?.run((&squares,))?;
    println!("{squares}");
    Ok(())
}
