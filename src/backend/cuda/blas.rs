//! Matrix products by cuBLAS, which is only loaded once a library calls for one.

use std::ffi::{c_int, c_void};
use std::ptr::from_ref;

use super::device::Cuda;
use super::{error, functions, toolkit};
use crate::backend::cuda_family::{Handle, Interface, Library, Vendor, narrow};
use crate::base::{DataType, DeviceKind, Once, Result, ensure, fail, locked};
use crate::device::stream::Stream;
use crate::tensor::{Product, TensorRef};

static INTERFACE: Interface = Interface {
    title: "cuBLAS",
    variable: "PACKRT_CUBLAS_LIBRARY",
    prefix: "cublas",
    out_of_memory: Some(3),
    status_name: error::blas_status,
};

functions! {
    /// From CUDA 11.
    Blas {
        create(handle: *mut *mut c_void) = cublasCreate_v2;
        set_stream(handle: *mut c_void, stream: *mut c_void) = cublasSetStream_v2;
        multiply(
            handle: *mut c_void, turns_a: c_int, turns_b: c_int, m: c_int, n: c_int, k: c_int,
            alpha: *const c_void,
            a: *const c_void, a_type: c_int, a_pitch: c_int, a_stride: i64,
            b: *const c_void, b_type: c_int, b_pitch: c_int, b_stride: i64,
            beta: *const c_void,
            c: *mut c_void, c_type: c_int, c_pitch: c_int, c_stride: i64,
            batch: c_int, sum_type: c_int, algorithm: c_int
        ) = cublasGemmStridedBatchedEx;
    }
}

const CUBLAS_COMPUTE_32F: c_int = 68;
const CUBLAS_COMPUTE_64F: c_int = 70;
const CUBLAS_COMPUTE_32I: c_int = 72;
const CUBLAS_GEMM_DEFAULT: c_int = -1;

/// Their numbers in `cudaDataType_t`.
const TYPES: [(DataType, c_int); 6] = [
    (DataType::F32, 0),
    (DataType::F64, 1),
    (DataType::F16, 2),
    (DataType::I8, 3),
    (DataType::I32, 10),
    (DataType::BF16, 14),
];

fn sum_type(dtypes: [DataType; 3]) -> Result<c_int> {
    use DataType as T;
    Ok(match dtypes {
        [T::F64, T::F64, T::F64] => CUBLAS_COMPUTE_64F,
        [T::I8, T::I8, T::I32] => CUBLAS_COMPUTE_32I,
        [a @ (T::F32 | T::F16 | T::BF16 | T::I8), b, c]
            if a == b && (c == T::F32 || c == a && a != T::I8) =>
        {
            CUBLAS_COMPUTE_32F
        }
        [a, b, c] => fail!(
            TYPE,
            "expected factors of one type, and a result of that float, of float32, or of int32 \
             for int8; got {a}, {b} and {c}"
        ),
    })
}

/// Enqueues it on the current stream.
pub(crate) fn multiply(product: Product<'_>) -> Result<()> {
    let [a, b, out] = product.tensors.map(|(tensor, _)| tensor.device());
    ensure!(
        out.kind() == DeviceKind::CUDA && [a, b] == [out; 2],
        VALUE,
        "expected tensors on one CUDA device, got {a}, {b} and {out}"
    );
    let is_compact = product.tensors.iter().all(|(tensor, _)| tensor.is_contiguous());
    ensure!(is_compact, VALUE, "expected tensors without strides");
    product.check_and(|sizes| enqueue(product, sizes))
}

fn enqueue(product: Product<'_>, [batch, rows, columns, depth]: [usize; 4]) -> Result<()> {
    let Product { tensors: [(left, turns_b), (right, turns_a), (out, _)], rank, alpha, beta } =
        product;
    let (device, sum_type) = (out.device(), sum_type([left, right, out].map(TensorRef::dtype))?);
    // cuBLAS reads as many bytes as a sum has.
    let [alpha, beta] = [alpha, beta].map(|factor| match sum_type {
        CUBLAS_COMPUTE_64F => factor.to_bits(),
        CUBLAS_COMPUTE_32I => (factor as i32 as u32).into(),
        _ => (factor as f32).to_bits().into(),
    });
    let describe = |tensor: TensorRef<'_>| -> Result<_> {
        let (shape, own) = (tensor.shape(), |(it, _): &(DataType, _)| *it == tensor.dtype());
        let (_, dtype) = TYPES.into_iter().find(own).expect("it has a type of sum");
        let is_repeated = rank == 2 || shape[0] == 1;
        let stride = if is_repeated { 0 } else { (shape[1] * shape[2]) as i64 };
        Ok((tensor.address().pointer().cast(), dtype, narrow(shape[rank - 1].max(1))?, stride))
    };
    // cuBLAS goes by columns, so it is asked for the transposed product.
    let (a, b, c) = (describe(right)?, describe(left)?, describe(out)?);
    let [turns_b, turns_a] = [turns_b, turns_a].map(c_int::from);
    let (m, n, k, batch) = (narrow(columns)?, narrow(rows)?, narrow(depth)?, narrow(batch)?);

    static BLAS: Once<Result<Blas>> = Once::new();
    let cuda = Cuda::of(device)?;
    let load = || Blas::bind(Library::open(&INTERFACE, toolkit::blas(cuda.driver.version.0))?);
    let calls = BLAS.get_or_init(load).as_ref().map_err(Clone::clone)?;
    let (stream, mut handle) = (Stream::current(device)?, locked(&cuda.blas));
    let Handle(handle) = &mut *handle;
    if handle.is_null() {
        // SAFETY: the device is entered, and the handle is written to its locked place.
        cuda.beside_captures(|_| unsafe { calls.create(handle) })?;
    }
    let [alpha, beta] = [&alpha, &beta].map(|factor| from_ref(factor).cast());
    stream.enqueue("multiplying with cuBLAS", |stream| {
        // SAFETY: the lock keeps other threads from the handle. The tensors are on its device,
        // and have the sizes and types that cuBLAS is told.
        cuda.with(|_| unsafe {
            calls.set_stream(*handle, stream.native_handle())?;
            calls.multiply(
                *handle,
                turns_a,
                turns_b,
                m,
                n,
                k,
                alpha,
                a.0,
                a.1,
                a.2,
                a.3,
                b.0,
                b.1,
                b.2,
                b.3,
                beta,
                c.0,
                c.1,
                c.2,
                c.3,
                batch,
                sum_type,
                CUBLAS_GEMM_DEFAULT,
            )
        })
    })
}
