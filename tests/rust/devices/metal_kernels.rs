//! The Metal fixtures' kernels in Rust, so that TVM's host code has a device even with no driver.

use packrt::device::{Address, KernelArgument};

use crate::custom_device::Simulator;

/// A launch's arguments, in the order of TVM's generated source.
struct Arguments<'a>(&'a [KernelArgument]);

impl Arguments<'_> {
    fn buffer(&self, position: usize) -> *mut f32 {
        let KernelArgument::Buffer(address) = self.0[position] else { panic!("not a buffer") };
        Address::pointer(address).cast()
    }

    fn get(&self, position: usize, at: usize) -> f32 {
        // SAFETY: each body stays within the bounds of the kernel that it stands for.
        unsafe { *self.buffer(position).add(at) }
    }

    fn fill(&self, position: usize, len: usize, value: impl Fn(usize) -> f32) {
        // SAFETY: each kernel is launched with buffers of at least the `len` that it fills.
        (0..len).for_each(|at| unsafe { *self.buffer(position).add(at) = value(at) });
    }

    fn bits(&self, position: usize) -> usize {
        match self.0[position] {
            KernelArgument::Bits32(bits) => bits as usize,
            KernelArgument::Bits64(bits) => bits as usize,
            _ => panic!("not a scalar"),
        }
    }

    fn float(&self, position: usize) -> f32 {
        f32::from_bits(self.bits(position) as u32)
    }

    /// The length, which comes last.
    fn n(&self) -> usize {
        self.bits(self.0.len() - 1)
    }

    fn product(&self, [a, b, out]: [usize; 3], [rows, depth, columns]: [usize; 3]) {
        self.fill(out, rows * columns, |at| {
            let term =
                |k| self.get(a, at / columns * depth + k) * self.get(b, k * columns + at % columns);
            (0..depth).map(term).sum()
        });
    }
}

type Body = fn(&Arguments<'_>);

/// Where each coefficient is, as parameters are sorted by name: `c0`, `c1`, `c10`, and so on.
const COEFFICIENTS: [usize; 17] = [2, 3, 11, 12, 13, 14, 15, 16, 17, 18, 4, 5, 6, 7, 8, 9, 10];

pub fn for_metal() -> Simulator {
    let kernels: [(&str, Body); 9] = [
        ("vadd_kernel", |k| k.fill(2, k.n(), |at| k.get(0, at) + k.get(1, at))),
        ("scale_kernel", |k| k.fill(0, k.n(), |at| k.get(1, at) * k.float(2))),
        ("polynomial_kernel", |k| {
            k.fill(0, 100, |at| {
                COEFFICIENTS.iter().fold(0.0, |sum, c| sum * k.get(1, at) + k.float(*c))
            });
        }),
        ("two_stage_kernel", |k| k.fill(0, k.n(), |at| k.get(1, at).exp())),
        ("two_stage_kernel_1", |k| k.fill(0, k.n(), |at| k.get(1, at) + k.get(1, k.n() - 1 - at))),
        ("matmul_kernel", |k| k.product([0, 1, 2], [32, 64, 48])),
        ("fused_matmul_relu_kernel", |k| k.product([2, 1, 0], [4, 32, 64])),
        ("fused_matmul_relu_kernel_1", |k| k.fill(0, 4 * 64, |at| k.get(1, at).max(0.0))),
        ("matmul1_kernel", |k| k.product([1, 0, 2], [4, 64, 10])),
    ];
    kernels.into_iter().fold(Simulator::new(1 << 30), |simulator, (name, body)| {
        simulator.with_kernel(name, move |arguments, _| {
            body(&Arguments(arguments));
            Ok(())
        })
    })
}
