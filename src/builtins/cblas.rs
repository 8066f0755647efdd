//! The matrix products that a model calls if it was compiled with `-libs=cblas`.

use crate::base::{DataType, Result, ensure, fail};
use crate::function::Omissible;
use crate::function::registry::BuiltIns;
use crate::parallel;
use crate::tensor::{TensorRef, Use};

/// Below this many multiplications, waking another thread costs more than it saves.
const WORTH_SHARING: usize = 1 << 18;

pub(super) fn add(built_ins: &mut BuiltIns) {
    for (name, rank) in [
        ("tvm.contrib.cblas.matmul", 2),
        ("tvm.contrib.cblas.batch_matmul", 3),
        ("tvm.contrib.cblas.batch_matmul_iterative", 3),
    ] {
        let product = move |a: TensorRef<'_>,
                            b: TensorRef<'_>,
                            out: TensorRef<'_>,
                            flip_a: bool,
                            flip_b: bool,
                            alpha: Omissible<f64>,
                            beta: Omissible<f64>| {
            multiply(
                rank,
                [(a, flip_a), (b, flip_b), (out, false)],
                [alpha.0.unwrap_or(1.0), beta.0.unwrap_or(0.0)],
            )
        };
        built_ins.add(name, product);
    }
}

/// A batch of matrices in the host's memory.
#[derive(Clone, Copy)]
struct Batch {
    address: usize,
    /// Matrices, rows and columns.
    shape: [usize; 3],
    strides: [isize; 3],
}

impl Batch {
    fn new(tensor: TensorRef<'_>, rank: usize, is_flipped: bool) -> Result<Self> {
        let (given, address) = (tensor.shape(), tensor.address().pointer());
        ensure!(given.len() == rank, VALUE, "expected {rank} axes, got the shape {given:?}");
        ensure!(
            tensor.device().is_host(),
            VALUE,
            "expected a tensor on the host, got one on {}",
            tensor.device()
        );
        let item = usize::from(tensor.dtype().bits() / 8);
        ensure!(
            address.addr().is_multiple_of(item),
            VALUE,
            "expected aligned elements, got them at {address:?}"
        );
        let (mut shape, mut strides) = ([1; 3], [0; 3]);
        shape[3 - rank..].copy_from_slice(given);
        strides[3 - rank..].copy_from_slice(&tensor.strides());
        if is_flipped {
            shape.swap(1, 2);
            strides.swap(1, 2);
        }
        Ok(Self { address: address.expose_provenance(), shape, strides })
    }

    /// A batch of one stands for every matrix.
    fn at<T>(&self, matrix: usize, row: usize, column: usize) -> *mut T {
        let index = [if self.shape[0] == 1 { 0 } else { matrix }, row, column];
        let offset = index.iter().zip(self.strides).map(|(index, stride)| *index as isize * stride);
        std::ptr::with_exposed_provenance_mut::<T>(self.address).wrapping_offset(offset.sum())
    }
}

/// `out = alpha * a * b + beta * out`. Each tensor comes with whether to transpose it.
fn multiply(
    rank: usize,
    tensors: [(TensorRef<'_>, bool); 3],
    [alpha, beta]: [f64; 2],
) -> Result<()> {
    let [a, b, out] = tensors.map(|(tensor, _)| tensor);
    let dtypes = [a, b, out].map(TensorRef::dtype);
    ensure!(
        dtypes == [DataType::F32; 3] || dtypes == [DataType::F64; 3],
        TYPE,
        "expected three tensors of float32 or of float64, got {dtypes:?}"
    );
    let is_apart = out.is_contiguous() && !out.overlaps(a)? && !out.overlaps(b)?;
    ensure!(is_apart, VALUE, "expected a contiguous output that shares no memory with the inputs");
    let _claims = [a.claim(Use::CopyOut)?, b.claim(Use::CopyOut)?, out.claim(Use::CopyIn)?];
    let [a, b, out] = tensors.map(|(tensor, is_flipped)| Batch::new(tensor, rank, is_flipped));
    let (a, b, out) = (a?, b?, out?);
    let ([count, rows, columns], depth) = (out.shape, a.shape[2]);
    let fits = |batch: Batch, matrix: [usize; 2]| {
        [1, count].contains(&batch.shape[0]) && batch.shape[1..] == matrix
    };
    if !fits(a, [rows, depth]) || !fits(b, [depth, columns]) {
        fail!(VALUE, "cannot multiply {:?} by {:?} into {:?}", a.shape, b.shape, out.shape);
    }

    // Each task takes a band of every matrix, along its longer side.
    let is_small =
        [count, rows, columns].iter().fold(depth, |work, size| work.saturating_mul(*size))
            < WORTH_SHARING;
    parallel::launch(is_small.then_some(1), |task| {
        let (rows, columns) = if rows > columns {
            (task.share_of(rows), 0..columns)
        } else {
            (0..rows, task.share_of(columns))
        };
        macro_rules! band {
            ($gemm:ident, $matrix:expr) => {
                matrixmultiply::$gemm(
                    rows.len(),
                    depth,
                    columns.len(),
                    alpha as _,
                    a.at($matrix, rows.start, 0),
                    a.strides[1],
                    a.strides[2],
                    b.at($matrix, 0, columns.start),
                    b.strides[1],
                    b.strides[2],
                    beta as _,
                    out.at($matrix, rows.start, columns.start),
                    out.strides[1],
                    out.strides[2],
                )
            };
        }
        for matrix in 0..count {
            // SAFETY: the shapes and the type were checked, and the memory is claimed. The output is
            // contiguous and apart from the inputs, and no two tasks have the same band of it.
            unsafe {
                if dtypes[0] == DataType::F32 { band!(sgemm, matrix) } else { band!(dgemm, matrix) }
            }
        }
        Ok(())
    })
}
