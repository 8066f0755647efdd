//! Devices, tensors and threads, as front ends and generated code ask for them.

use std::ffi::c_void;

use super::scope::GlobalScope;
use crate::abi::classic::allocate_array;
use crate::base::{DataType, Device, DeviceKind, Result, fail};
use crate::device::{self, DeviceState};
use crate::function::registry::BuiltIns;
use crate::function::{Omissible, Rest};
use crate::module::device::select_device;
use crate::object::{Shape, Value, ValueRef};
use crate::parallel;
use crate::tensor::Tensor;

pub(super) fn add(built_ins: &mut BuiltIns) {
    built_ins.add("__tvm_set_device", |kind: i32, id: i32| select_device(Device::from_c(kind, id)));
    built_ins.add("runtime.GetDeviceAttr", attribute);
    built_ins.add("runtime.RuntimeEnabled", is_enabled);
    built_ins.add("runtime.TVMTensorAllocWithScope", allocate);
    built_ins.add("runtime.TVMArrayAllocWithScope", allocate_classic);
    built_ins.add("runtime.TVMArrayCreateView", create_view);
    built_ins.add("runtime.TVMTensorCreateView", create_view);
    built_ins.add("runtime.NumThreads", parallel::thread_count);
    built_ins.add("runtime.config_threadpool", configure_threads);
    // It follows a pointer.
    built_ins.restrict_to_native_callers(&["runtime.TVMArrayAllocWithScope"]);
}

fn allocate(
    shape: Shape,
    dtype: DataType,
    device: Device,
    _: Omissible<GlobalScope>,
) -> Result<Tensor> {
    Tensor::empty(shape, dtype, device)
}

/// Like [`allocate`], except that TVM 0.8 passes the shape as a pointer and a rank.
fn allocate_classic(args: Rest<'_>) -> Result<Tensor> {
    let (shape, next) = if args.len() == 5 {
        let (first, rank) = (args.at::<*mut c_void>(0)?, args.at(1)?);
        // SAFETY: only native callers reach this, and they pass that many extents.
        (Shape::new(unsafe { crate::abi::ffi::extents(first.cast(), rank) }?), 2)
    } else {
        (args.at(0)?, 1)
    };
    let (dtype, device) = (args.at(next)?, args.at(next + 1)?);
    args.get(next + 2).map(ValueRef::get::<GlobalScope>).transpose()?;
    allocate_array(
        &shape,
        if dtype == DataType::CLASSIC_BOOL { DataType::BOOL } else { dtype },
        device,
    )
}

/// TVM 0.17 added the type and the byte offset.
fn create_view(
    tensor: Tensor,
    shape: Shape,
    dtype: Omissible<DataType>,
    offset: Omissible<usize>,
) -> Result<Tensor> {
    tensor.view(shape, dtype.0.unwrap_or(tensor.dtype()), offset.0.unwrap_or(0))
}

fn attribute(device_type: i32, device_id: i32, kind: i64) -> Result<Value> {
    let device = Device::from_c(device_type, device_id);
    if kind == 0 {
        return Ok(Value::int(device.exists().into()));
    }
    let api = &DeviceState::of(device)?.api;
    let info = api.info();
    let limit = |limit: usize| Value::new((limit != usize::MAX).then_some(limit));
    match kind {
        1..=16 if device.is_host() => Ok(Value::NONE),
        1 => limit(info.max_threads_per_block),
        2 => Value::new(info.warp_size),
        3 => limit(info.max_shared_memory),
        4 if device.kind() == DeviceKind::CUDA => Value::new(&info.architecture),
        4 | 11 => Value::new(&info.platform_version),
        5 => Value::new(&info.name),
        6 => Value::new(info.clock_rate_khz),
        7 => Value::new(info.multiprocessors),
        8 => Value::new(format!("{:?}", info.max_block)),
        9 => Value::new(info.registers_per_block),
        10 => Value::new((device.kind() == DeviceKind::ROCM).then_some(&info.architecture)),
        12 => Value::new(&info.driver_version),
        13 => Value::new(info.l2_cache),
        14 => Value::new(info.total_memory),
        15 => Value::new(api.available_memory()),
        16 => Ok(Value::NONE),
        _ => fail!(VALUE, "expected an attribute from 0 to 16, got {kind}"),
    }
}

/// Whether this build has the back end, whether or not a device is present.
fn is_enabled(target: &str) -> Result<bool> {
    let kind = match target.split(' ').next().unwrap_or_default() {
        "gpu" | "nvptx" => DeviceKind::CUDA,
        "cl" | "sdaccel" => DeviceKind::OPENCL,
        "mtl" => DeviceKind::METAL,
        // Compilers and remote sessions are not part of this runtime.
        "llvm" | "stackvm" | "rpc" | "tflite" => return Ok(false),
        name => name.parse()?,
    };
    Ok(device::kinds().contains(&kind))
}

/// Threads are never pinned, so only the count is used.
fn configure_threads(
    _affinity: ValueRef<'_>,
    count: usize,
    cpus: Omissible<&[Value]>,
) -> Result<()> {
    let count =
        [Some(count), cpus.0.map(<[_]>::len)].into_iter().flatten().find(|count| *count > 0);
    parallel::set_thread_count(count.unwrap_or_else(parallel::default_thread_count))
}
