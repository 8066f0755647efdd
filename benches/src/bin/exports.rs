//! One kernel in Rust and in C++, called in turn. Prints the nanoseconds of each.

use std::time::Instant;

use packrt::{Device, Module, Result, Tensor};

const CALLS: u32 = 200_000;

fn main() -> Result<()> {
    // SAFETY: `benches/run` has just built both libraries.
    let kernels =
        std::env::args().skip(1).map(|path| unsafe { Module::load(path) }?.function("scale"));
    let kernels = kernels.collect::<Result<Vec<_>>>()?;
    for len in [4, 1024] {
        let (x, out) =
            (Tensor::zeros::<f32>([len], Device::CPU)?, Tensor::zeros::<f32>([len], Device::CPU)?);
        let mut times = vec![Vec::new(); kernels.len()];
        for _ in 0..21 {
            for (kernel, times) in kernels.iter().zip(&mut times) {
                let start = Instant::now();
                (0..CALLS).try_for_each(|_| kernel.run((&x, 2.0, &out)))?;
                times.push(start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS));
            }
        }
        print!("{len}");
        for mut times in times {
            times.sort_by(f64::total_cmp);
            print!(" {}", times[times.len() / 2]);
        }
        println!();
    }
    Ok(())
}
