//! The sort family, which kernels call with their output tensors. Equal elements keep their order.

use half::{bf16, f16};

use crate::base::{DataType, Result, ensure, error, fail};
use crate::function::Rest;
use crate::function::registry::BuiltIns;
use crate::tensor::{Scalar, TensorRef};

pub(super) fn add(built_ins: &mut BuiltIns) {
    built_ins.add("tvm.contrib.sort.sort", sort);
    built_ins.add("tvm.contrib.sort.argsort", argsort);
    built_ins.add("tvm.contrib.sort.argsort_nms", argsort_nms);
    built_ins.add("tvm.contrib.sort.topk", topk);
}

/// The position of a possibly negative axis.
pub(super) fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let position = if axis < 0 { axis.saturating_add(rank as i64) } else { axis };
    ensure!((0..rank as i64).contains(&position), INDEX, "expected one of {rank} axes, got {axis}");
    Ok(position as usize)
}

struct Request<'a> {
    input: TensorRef<'a>,
    axis: usize,
    ascending: bool,
    /// How many of each lane's first elements are wanted.
    keep: usize,
    /// How many elements of each lane take part, if not all. The others stay in place.
    counts: Option<Vec<i32>>,
}

impl<'a> Request<'a> {
    /// Sorts whole lanes.
    fn whole(input: TensorRef<'a>, axis: i64, ascending: bool) -> Result<Self> {
        let axis = resolve_axis(axis, input.shape().len())?;
        Ok(Self { input, axis, ascending, keep: input.shape()[axis], counts: None })
    }

    fn write(&self, values: Option<TensorRef<'_>>, indices: Option<TensorRef<'_>>) -> Result<()> {
        let mut shape = self.input.shape().to_vec();
        let extent = std::mem::replace(&mut shape[self.axis], self.keep);
        for output in values.iter().chain(&indices) {
            ensure!(
                output.shape() == shape,
                VALUE,
                "expected an output of shape {shape:?}, got {:?}",
                output.shape()
            );
        }
        if shape.contains(&0) {
            return Ok(());
        }
        let (bytes, scalars) = self.input.decode()?;
        let inner: usize = shape[self.axis + 1..].iter().product();
        // For each element of the output, its index along the axis.
        let mut chosen = vec![0; shape.iter().product()];
        let mut order = Vec::with_capacity(extent);
        for lane in 0..chosen.len() / self.keep {
            let (outer, within) = (lane / inner, lane % inner);
            order.clear();
            order.extend(
                (0..extent)
                    .map(|index| (scalars[(outer * extent + index) * inner + within], index)),
            );
            let count = self.counts.as_ref().map_or(extent, |counts| {
                counts[lane].clamp(0, extent.min(i32::MAX as usize) as i32) as usize
            });
            self.sort_front(&mut order[..count]);
            for (rank, (_, index)) in order[..self.keep].iter().enumerate() {
                chosen[(outer * self.keep + rank) * inner + within] = *index;
            }
        }
        if let Some(values) = values {
            let (dtype, item) = (self.input.dtype(), bytes.len() / scalars.len());
            ensure!(
                values.dtype() == dtype,
                TYPE,
                "expected an output of {dtype}, got {}",
                values.dtype()
            );
            let source = |(position, index): (usize, &usize)| {
                (position / (self.keep * inner) * extent + index) * inner + position % inner
            };
            let gathered: Vec<_> = chosen
                .iter()
                .enumerate()
                .map(source)
                .flat_map(|at| &bytes[at * item..][..item])
                .copied()
                .collect();
            values.copy_from_bytes(&gathered)?;
        }
        indices.map_or(Ok(()), |indices| write_indices(&chosen, indices))
    }

    /// Puts the first `keep` elements of a lane in order.
    fn sort_front(&self, lane: &mut [(Scalar, usize)]) {
        let compare = |(a, first): &(Scalar, usize), (b, second): &(Scalar, usize)| {
            if self.ascending { a.order(b) } else { b.order(a) }.then(first.cmp(second))
        };
        let keep = self.keep.min(lane.len());
        if keep < lane.len() {
            lane.select_nth_unstable_by(keep, compare);
        }
        lane[..keep].sort_unstable_by(compare);
    }
}

fn write_indices(indices: &[usize], output: TensorRef<'_>) -> Result<()> {
    macro_rules! write_as {
        ($convert:expr) => {
            output.copy_from_slice(&indices.iter().copied().map($convert).collect::<Vec<_>>())
        };
    }
    match output.dtype() {
        DataType::I16 => write_as!(|index| index as i16),
        DataType::I32 => write_as!(|index| index as i32),
        DataType::I64 => write_as!(|index| index as i64),
        DataType::U32 => write_as!(|index| index as u32),
        DataType::U64 => write_as!(|index| index as u64),
        DataType::F16 => write_as!(|index| f16::from_f32(index as f32)),
        DataType::BF16 => write_as!(|index| bf16::from_f32(index as f32)),
        DataType::F32 => write_as!(|index| index as f32),
        DataType::F64 => write_as!(|index| index as f64),
        other => Err(error!(TYPE, "expected an output that can hold indices, got {other}")),
    }
}

fn sort(input: TensorRef<'_>, values: TensorRef<'_>, axis: i64, ascending: bool) -> Result<()> {
    Request::whole(input, axis, ascending)?.write(Some(values), None)
}

fn argsort(input: TensorRef<'_>, indices: TensorRef<'_>, axis: i64, ascending: bool) -> Result<()> {
    Request::whole(input, axis, ascending)?.write(None, Some(indices))
}

fn argsort_nms(
    input: TensorRef<'_>,
    counts: TensorRef<'_>,
    indices: TensorRef<'_>,
    axis: i64,
    ascending: bool,
) -> Result<()> {
    let (request, counts) = (Request::whole(input, axis, ascending)?, counts.to_vec::<i32>()?);
    let (lanes, given) = (input.len().checked_div(request.keep).unwrap_or(0), counts.len());
    ensure!(given >= lanes, VALUE, "expected a count for each of {lanes} lanes, got {given}");
    Request { counts: Some(counts), ..request }.write(None, Some(indices))
}

/// The rest is one or two outputs, `k`, the axis, which outputs those are, and the direction.
fn topk(input: TensorRef<'_>, rest: Rest<'_>) -> Result<()> {
    let options = rest.len().max(5) - 4;
    let mut request = Request::whole(input, rest.at(options + 1)?, rest.at(options + 3)?)?;
    let (k, extent) = (rest.at::<i64>(options)?, request.keep);
    ensure!(k <= extent as i64, VALUE, "expected k of at most {extent}, got {k}");
    if k > 0 {
        request.keep = k as usize;
    }
    match rest.at(options + 2)? {
        "both" => request.write(Some(rest.at(0)?), Some(rest.at(1)?)),
        "values" => request.write(Some(rest.at(0)?), None),
        "indices" => request.write(None, Some(rest.at(0)?)),
        other => fail!(VALUE, "expected both, values or indices, got {other:?}"),
    }
}
