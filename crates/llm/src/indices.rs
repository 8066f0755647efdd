//! Index tensors for the kernels.

use packrt::{DataType, Device, Result, Tensor};

pub(crate) fn upload(numbers: &[i32], shape: &[usize], device: Device) -> Result<Tensor> {
    let tensor = Tensor::empty(shape, DataType::I32, device)?;
    tensor.copy_from_slice(numbers)?;
    Ok(tensor)
}

pub(crate) fn upload_list(numbers: impl IntoIterator<Item = i32>, on: Device) -> Result<Tensor> {
    let numbers = Vec::from_iter(numbers);
    upload(&numbers, &[numbers.len()], on)
}
