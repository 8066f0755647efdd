//! The random family, which fills a tensor on any device. Each thread has a generator of its own.

use std::f64::consts::TAU;

use half::{bf16, f16};

use crate::base::{DataType, Result, ensure, fail};
use crate::function::registry::BuiltIns;
use crate::tensor::TensorRef;

pub(super) fn add(built_ins: &mut BuiltIns) {
    built_ins.add("tvm.contrib.random.randint", integers);
    built_ins.add("tvm.contrib.random.uniform", uniform);
    built_ins.add("tvm.contrib.random.normal", normal);
    built_ins.add("tvm.contrib.random.random_fill", fill);
    built_ins.add("tvm.contrib.random.random_fill_for_measure", fill);
}

/// Writes the low bytes of each word that `draw` gives to one element.
fn write(out: TensorRef<'_>, item_bytes: usize, mut draw: impl FnMut() -> u64) -> Result<()> {
    let mut bytes = vec![0; out.byte_len()];
    bytes
        .chunks_mut(item_bytes)
        .for_each(|item| item.copy_from_slice(&draw().to_le_bytes()[..item.len()]));
    out.copy_from_bytes(&bytes)
}

/// A float type's bits for a number, and the number that those bits stand for.
fn rounding(dtype: DataType) -> Result<fn(f64) -> (u64, f64)> {
    Ok(match dtype {
        DataType::F16 => {
            |number| (f16::from_f64(number).to_bits().into(), f16::from_f64(number).into())
        }
        DataType::BF16 => {
            |number| (bf16::from_f64(number).to_bits().into(), bf16::from_f64(number).into())
        }
        DataType::F32 => |number| ((number as f32).to_bits().into(), (number as f32).into()),
        DataType::F64 => |number| (number.to_bits(), number),
        _ => fail!(TYPE, "expected a tensor of floats, got {dtype}"),
    })
}

fn item_bytes(dtype: DataType) -> usize {
    usize::from(dtype.bits()).div_ceil(8).min(8)
}

/// From `low` up to `high`, as far as the type reaches.
fn integers(low: i64, high: i64, out: TensorRef<'_>) -> Result<()> {
    let (dtype, bits) = (out.dtype(), out.dtype().bits());
    let reach = match (dtype.code(), bits) {
        (DataType::CODE_INT, 8 | 16 | 32 | 64) => -1_i128 << (bits - 1)..1 << (bits - 1),
        (DataType::CODE_UINT, 8 | 16 | 32 | 64) => 0..1 << bits,
        _ => fail!(TYPE, "expected a tensor of integers, got {dtype}"),
    };
    let range = reach.start.max(low.into()) as i64..reach.end.min(high.into()) as i64;
    ensure!(!range.is_empty(), VALUE, "expected a range that holds a {dtype}, got {low} to {high}");
    write(out, item_bytes(dtype), || fastrand::i64(range.clone()) as u64)
}

fn uniform(low: f64, high: f64, out: TensorRef<'_>) -> Result<()> {
    ensure!(
        low < high && (high - low).is_finite(),
        VALUE,
        "expected a finite range, got {low} to {high}"
    );
    let round = rounding(out.dtype())?;
    // Rounding may reach `high`, which is not in the range.
    write(out, item_bytes(out.dtype()), || {
        Some(round(low + (high - low) * fastrand::f64()))
            .filter(|(_, number)| *number < high)
            .unwrap_or(round(low))
            .0
    })
}

fn normal(mean: f64, deviation: f64, out: TensorRef<'_>) -> Result<()> {
    ensure!(
        deviation > 0.0 && deviation.is_finite(),
        VALUE,
        "expected a standard deviation above 0, got {deviation}"
    );
    let round = rounding(out.dtype())?;
    let standard = || (-2.0 * (1.0 - fastrand::f64()).ln()).sqrt() * (TAU * fastrand::f64()).cos();
    write(out, item_bytes(out.dtype()), || round(mean + deviation * standard()).0)
}

/// Data to time a kernel on. As in TVM it is from 1 to 10, so that nothing is skipped for being zero.
fn fill(out: TensorRef<'_>) -> Result<()> {
    match out.dtype() {
        dtype if rounding(dtype).is_ok() => uniform(1.0, 10.0, out),
        DataType::BOOL => write(out, 1, || 1),
        dtype if dtype.bits() < 8 => write(out, 1, || fastrand::u64(0x11..0x1E)),
        dtype => write(out, item_bytes(dtype), || fastrand::u64(1..10)),
    }
}
