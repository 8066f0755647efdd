//! One kernel in Rust and in C++, called in turn. Prints the nanoseconds of each.

use packrt::{Device, Function, Module, Result, Tensor};
use packrt_benches::compare;

fn main() -> Result<()> {
    let [rust, cpp] = [1, 2].map(|at| {
        let path = std::env::args().nth(at).expect("the paths of two libraries");
        // SAFETY: `benches/run` has just built both libraries.
        unsafe { Module::load(path) }?.function("scale")
    });
    let (rust, cpp) = (rust?, cpp?);
    for len in [4, 1024] {
        let zeros = || Tensor::zeros::<f32>([len], Device::CPU);
        let (x, out) = (zeros()?, zeros()?);
        let call = |kernel: &Function, count| {
            (0..count).try_for_each(|_| kernel.run((&x, 2.0, &out))).unwrap();
        };
        compare(&len.to_string(), 50_000, |count| call(&rust, count), |count| call(&cpp, count));
    }
    Ok(())
}
