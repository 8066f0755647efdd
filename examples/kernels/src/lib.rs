//! Kernels in Rust, for packrt and for `tvm_ffi.load_module`.

#![forbid(unsafe_code)]

use packrt_export::{
    DataType, Device, Error, ErrorKind, Result, Tensor, TensorMut, TensorRef, export,
};

/// Writes `x * factor` to `out`.
#[export]
fn scale(x: TensorRef, factor: f64, mut out: TensorMut) -> Result<()> {
    out.expect_shape(x.shape())?;
    for (out, x) in out.as_mut_slice::<f32>()?.iter_mut().zip(x.as_slice::<f32>()?) {
        *out = x * factor as f32;
    }
    Ok(())
}

/// Divides `x` by its length. Returns the new tensor, and the length.
#[export]
fn normalize(x: TensorRef) -> Result<(Tensor, f32)> {
    let values = x.as_slice::<f32>()?;
    let length = values.iter().map(|value| value * value).sum::<f32>().sqrt();
    if length == 0.0 {
        return Err(Error::new(ErrorKind::new("ZeroDivisionError"), "the length is 0"));
    }
    let mut out = Tensor::new(x.shape(), DataType::F32, Device::CPU)?;
    for (out, value) in out.as_mut_slice::<f32>()?.iter_mut().zip(values) {
        *out = value / length;
    }
    Ok((out, length))
}

/// Says what a tensor holds, and where.
#[export]
fn describe(x: TensorRef) -> Result<String> {
    Ok(format!("{}{:?} on {}", x.dtype()?, x.shape(), x.device()))
}
