//! The arguments of a matrix product that a library hands to a BLAS.

use super::{TensorRef, Use};
use crate::base::{Result, ensure};

/// `out = alpha * a * b + beta * out`, for matrices or batches of them.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    /// `a`, `b` and `out`, each with whether to transpose it.
    pub(crate) tensors: [(TensorRef<'a>, bool); 3],
    pub(crate) rank: usize,
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
}

impl Product<'_> {
    /// Claims the tensors for `multiply`, which gets the batch, the rows, the columns and the depth.
    ///
    /// A factor with a batch of one stands for every matrix.
    pub(crate) fn check_and(&self, multiply: impl FnOnce([usize; 4]) -> Result<()>) -> Result<()> {
        let [a, b, out] = self.tensors.map(|(tensor, is_flipped)| {
            let (given, rank, mut shape) = (tensor.shape(), self.rank, [1; 3]);
            ensure!(given.len() == rank, VALUE, "expected {rank} axes, got the shape {given:?}");
            shape[3 - rank..].copy_from_slice(given);
            Ok(if is_flipped { [shape[0], shape[2], shape[1]] } else { shape })
        });
        let (a, b, out @ [count, rows, columns]) = (a?, b?, out?);
        let fits =
            |[own, rest @ ..]: [usize; 3], matrix| [1, count].contains(&own) && rest == matrix;
        let (depth, sizes) = (a[2], [count, rows, columns, a[2]]);
        ensure!(
            fits(a, [rows, depth]) && fits(b, [depth, columns]),
            VALUE,
            "cannot multiply {a:?} by {b:?} into {out:?}"
        );
        let [a, b, out] = self.tensors.map(|(tensor, _)| tensor);
        ensure!(
            out.is_contiguous() && !out.overlaps(a)? && !out.overlaps(b)?,
            VALUE,
            "expected a contiguous output that shares no memory with the inputs"
        );
        let _claims = [a.claim(Use::CopyOut)?, b.claim(Use::CopyOut)?, out.claim(Use::CopyIn)?];
        multiply(sizes)
    }
}
