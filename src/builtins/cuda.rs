//! What TVM's CUDA runtime offers to compiled code.

use std::ffi::c_void;

use crate::backend::cuda::{Tiling, multiply};
use crate::base::{DataType, DeviceKind, Result, ensure};
use crate::device::{self, stream::Stream};
use crate::function::Rest;
use crate::function::registry::BuiltIns;
use crate::module::device::selected_device;

pub(super) fn add(built_ins: &mut BuiltIns) {
    built_ins.add("runtime.cuTensorMapEncodeTiled", encode_tensor_map);
    built_ins.add("runtime.get_cuda_stream", current_stream);
    built_ins.add("runtime.GetCudaDeviceCount", || {
        device::list(DeviceKind::CUDA).map_or(0, |all| all.len())
    });
    let products = [("tvm.contrib.cublas.matmul", 2), ("tvm.contrib.cublas.batch_matmul", 3)];
    super::products::add(built_ins, &products, multiply);
    built_ins.give_way(&products.map(|(name, _)| name));
    // It writes through a pointer.
    built_ins.restrict_to_native_callers(&["runtime.cuTensorMapEncodeTiled"]);
}

fn current_stream() -> Result<crate::Value> {
    let handle = Stream::current(selected_device(DeviceKind::CUDA))?.native_handle();
    // SAFETY: the handle is what its native callers expect, and valid while the stream is current.
    Ok(unsafe { crate::Value::from_pointer(handle) })
}

fn encode_tensor_map(
    map: *mut c_void,
    dtype: DataType,
    rank: usize,
    data: *mut c_void,
    rest: Rest<'_>,
) -> Result<()> {
    ensure!((1..=5).contains(&rank), VALUE, "expected 1 to 5 axes, got {rank}");
    let (modes, given) = (4 * rank - 1, rest.len());
    ensure!(
        given == modes + 4 || given == modes + 5,
        TYPE,
        "expected {} or {} numbers for {rank} axes, got {given}",
        modes + 4,
        modes + 5
    );
    let wide = |start, len| (start..start + len).map(|at| rest.at(at)).collect::<Result<_>>();
    let narrow = |start| (start..start + rank).map(|at| rest.at(at)).collect::<Result<_>>();
    let element = (given > modes + 4).then(|| rest.at::<i32>(modes + 4)).transpose()?;
    let tiling = Tiling {
        dtype,
        element: element.filter(|number| *number != -1),
        data,
        shape: wide(0, rank)?,
        strides: wide(rank, rank - 1)?,
        tile: narrow(2 * rank - 1)?,
        steps: narrow(3 * rank - 1)?,
        modes: [rest.at(modes)?, rest.at(modes + 1)?, rest.at(modes + 2)?, rest.at(modes + 3)?],
    };
    // SAFETY: only native callers reach this, and they pass room for a map.
    unsafe { tiling.encode(selected_device(DeviceKind::CUDA), map) }
}
