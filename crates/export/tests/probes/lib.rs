//! A function for each behaviour that the hosts' tests check.

#![forbid(unsafe_code)]

use packrt_export::{
    DataType, Device, Error, ErrorKind, Function, Result, Tensor, TensorMut, TensorRef,
    current_stream, export,
};

#[export]
fn address(x: TensorRef) -> usize {
    x.data().addr()
}

#[export]
fn stream(device: Device) -> usize {
    current_stream(device).addr()
}

#[export]
fn echo(
    small: u8,
    flag: bool,
    real: f32,
    text: &str,
    dtype: DataType,
    device: Device,
) -> (u8, bool, f32, &str, DataType, Device) {
    (small, flag, real, text, dtype, device)
}

#[export("count_bytes")]
fn r#type(bytes: Option<&[u8]>) -> Option<usize> {
    bytes.map(<[u8]>::len)
}

#[export]
fn zeros(shape: Vec<usize>, dtype: DataType, device: Device) -> Result<Tensor> {
    Tensor::new(&shape, dtype, device)
}

#[export]
fn sum_into(parts: Vec<TensorRef>, out: Option<TensorMut>) -> Result<Vec<f32>> {
    let sums = parts
        .iter()
        .map(|part| Ok(part.as_slice::<f32>()?.iter().sum()))
        .collect::<Result<Vec<f32>>>()?;
    if let Some(mut out) = out {
        out.as_mut_slice()?.copy_from_slice(&sums);
    }
    Ok(sums)
}

#[export]
fn fail(kind: &str, message: String) -> Result<()> {
    Err(Error::new(ErrorKind::new(kind), message))
}

#[export]
fn read_file(path: &str) -> std::io::Result<String> {
    std::fs::read_to_string(path)
}

#[export]
fn count(args: Vec<i64>) -> usize {
    args.len()
}

#[export]
fn panics() {
    panic!("as it was asked to");
}

#[export]
fn call_global(name: &str, number: i64) -> Result<i64> {
    Function::global(name)?.call((number,))
}

#[export]
fn call_back(callback: Function) -> Result<String> {
    callback.call((Tensor::new(&[2], DataType::I32, Device::CPU)?, "a longer string"))
}
