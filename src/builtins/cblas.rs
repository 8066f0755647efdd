//! The matrix products that a model calls if it was compiled with `-libs=cblas`.

use crate::base::{DataType, Result, ensure};
use crate::function::registry::BuiltIns;
use crate::parallel;
use crate::tensor::{Product, TensorRef};

/// Below this many multiplications, waking another thread costs more than it saves.
const WORTH_SHARING: usize = 1 << 18;

pub(super) fn add(built_ins: &mut BuiltIns) {
    let names = [
        ("tvm.contrib.cblas.matmul", 2),
        ("tvm.contrib.cblas.batch_matmul", 3),
        ("tvm.contrib.cblas.batch_matmul_iterative", 3),
    ];
    super::products::add(built_ins, &names, |it| it.check_and(|sizes| multiply(it, sizes)));
}

/// A batch of matrices in the host's memory.
#[derive(Clone, Copy)]
struct Batch {
    address: usize,
    /// Between matrices, rows and columns.
    strides: [isize; 3],
}

impl Batch {
    fn new(tensor: TensorRef<'_>, rank: usize, is_flipped: bool) -> Result<Self> {
        let address = tensor.address().pointer();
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
        let mut strides = [0; 3];
        strides[3 - rank..].copy_from_slice(&tensor.strides());
        if tensor.shape()[0] == 1 {
            strides[0] = 0;
        }
        if is_flipped {
            strides.swap(1, 2);
        }
        Ok(Self { address: address.expose_provenance(), strides })
    }

    fn at<T>(&self, matrix: usize, row: usize, column: usize) -> *mut T {
        let index = [matrix, row, column];
        let offset = index.iter().zip(self.strides).map(|(index, stride)| *index as isize * stride);
        std::ptr::with_exposed_provenance_mut::<T>(self.address).wrapping_offset(offset.sum())
    }
}

fn multiply(product: Product<'_>, [count, rows, columns, depth]: [usize; 4]) -> Result<()> {
    let Product { tensors, rank, alpha, beta } = product;
    let dtypes = tensors.map(|(tensor, _)| tensor.dtype());
    ensure!(
        dtypes == [DataType::F32; 3] || dtypes == [DataType::F64; 3],
        TYPE,
        "expected three tensors of float32 or of float64, got {dtypes:?}"
    );
    let [a, b, out] = tensors.map(|(tensor, is_flipped)| Batch::new(tensor, rank, is_flipped));
    let (a, b, out) = (a?, b?, out?);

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
