//! How TVM's code calls a BLAS.

use crate::base::Result;
use crate::function::Omissible;
use crate::function::registry::BuiltIns;
use crate::tensor::{Product, TensorRef};

/// Each name comes with the number of axes that its tensors have.
pub(super) fn add(
    built_ins: &mut BuiltIns,
    names: &[(&'static str, usize)],
    multiply: fn(Product<'_>) -> Result<()>,
) {
    for &(name, rank) in names {
        let product = move |a: TensorRef<'_>,
                            b: TensorRef<'_>,
                            out: TensorRef<'_>,
                            flip_a: bool,
                            flip_b: bool,
                            alpha: Omissible<f64>,
                            beta: Omissible<f64>| {
            let tensors = [(a, flip_a), (b, flip_b), (out, false)];
            let (alpha, beta) = (alpha.0.unwrap_or(1.0), beta.0.unwrap_or(0.0));
            multiply(Product { tensors, rank, alpha, beta })
        };
        built_ins.add(name, product);
    }
}
