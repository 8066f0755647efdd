//! Operators whose result's size depends on the data. They follow NumPy and ONNX.

use std::cmp::Ordering;

use super::sort::resolve_axis;
use crate::base::{Result, error};
use crate::function::Omissible;
use crate::function::registry::BuiltIns;
use crate::object::Value;
use crate::tensor::{Tensor, TensorRef};

pub(super) fn add(built_ins: &mut BuiltIns) {
    built_ins.add("relax.run.unique", unique);
    built_ins.add("relax.run.nonzero", nonzero);
}

/// The next kernel expects the result where the input was.
fn beside(input: TensorRef<'_>, result: Tensor) -> Result<Value> {
    let device = input.device();
    Ok(if device.is_host() { result } else { result.copy_to(device)? }.into())
}

/// One row of coordinates for each axis.
fn nonzero(input: TensorRef<'_>) -> Result<Value> {
    let (_, scalars) = input.decode()?;
    let found: Vec<_> =
        (0..scalars.len()).filter(|position| !scalars[*position].is_zero()).collect();
    let shape = if input.shape().is_empty() { &[1] } else { input.shape() };
    let coordinates = (0..shape.len()).flat_map(|axis| {
        let step: usize = shape[axis + 1..].iter().product();
        found.iter().map(move |position| (position / step % shape[axis]) as i64)
    });
    beside(input, Tensor::from_slice(&coordinates.collect::<Vec<_>>(), [shape.len(), found.len()])?)
}

fn unique(
    input: TensorRef<'_>,
    sorted: bool,
    wants_firsts: bool,
    wants_inverse: bool,
    wants_counts: bool,
    axis: Omissible<i64>,
) -> Result<Value> {
    let (mut shape, axis) = match axis.0 {
        Some(axis) => (input.shape().to_vec(), resolve_axis(axis, input.shape().len())?),
        None => (vec![input.len()], 0),
    };
    let (bytes, scalars) = input.decode()?;
    let (outer, extent, inner) = (
        shape[..axis].iter().product::<usize>(),
        shape[axis],
        shape[axis + 1..].iter().product::<usize>(),
    );
    let run = |outer: usize, index: usize| {
        (outer * extent + index) * inner..(outer * extent + index + 1) * inner
    };
    let compare = |a: &usize, b: &usize| {
        let pairs = (0..if inner == 0 { 0 } else { outer })
            .flat_map(|outer| scalars[run(outer, *a)].iter().zip(&scalars[run(outer, *b)]));
        pairs.map(|(a, b)| a.order(b)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };

    let mut order = Vec::new();
    order
        .try_reserve_exact(extent)
        .map_err(|_| error!(OUT_OF_MEMORY, "cannot order {extent} slices"))?;
    order.extend(0..extent);
    order.sort_by(compare);
    // Each group lists its members in order of appearance, as the sort is stable.
    let mut groups: Vec<&[usize]> = order.chunk_by(|a, b| compare(a, b).is_eq()).collect();
    if !sorted {
        groups.sort_unstable_by_key(|group| group[0]);
    }
    let item = input.dtype().item_bits() / 8;
    let runs = (0..if bytes.is_empty() { 0 } else { outer })
        .flat_map(|outer| groups.iter().map(move |group| run(outer, group[0])));
    let values: Vec<_> =
        runs.flat_map(|run| &bytes[run.start * item..run.end * item]).copied().collect();
    shape[axis] = groups.len();
    let values = beside(input, Tensor::from_bytes(&values, shape, input.dtype())?)?;

    let mut inverse = vec![0; extent];
    for (number, group) in groups.iter().enumerate() {
        group.iter().for_each(|member| inverse[*member] = number as i64);
    }
    let firsts: Vec<_> = groups.iter().map(|group| group[0] as i64).collect();
    let counts = groups.iter().map(|group| group.len() as i64).collect();
    let mut results = vec![values];
    for (wanted, numbers) in
        [(wants_firsts, firsts), (wants_inverse, inverse), (wants_counts, counts)]
    {
        if wanted {
            results.push(beside(input, Tensor::from_slice(&numbers, [numbers.len()])?)?);
        }
    }
    if results.len() == 1 { Ok(results.remove(0)) } else { Value::new(results) }
}
