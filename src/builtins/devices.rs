//! Devices, tensors and threads, as front ends and generated code ask for them.

use super::{Entry, nothing};
use crate::abi::classic::{allocate_array, expect_global_scope};
use crate::base::{Context, Device, DeviceKind, Result, fail};
use crate::device::{self, DeviceState};
use crate::function::CallArgs;
use crate::module::device::select_device;
use crate::object::{Shape, Value};
use crate::parallel;
use crate::tensor::Tensor;

pub(super) const SAFE: &[Entry] = &[
    ("__tvm_set_device", |args| {
        select_device(Device::from_c(args.get(0)?, args.get(1)?)).map(nothing)
    }),
    ("runtime.GetDeviceAttr", attribute),
    ("runtime.RuntimeEnabled", is_enabled),
    ("runtime.TVMTensorAllocWithScope", |args| {
        allocate(args, |shape, dtype, device| Tensor::empty(shape, dtype, device))
    }),
    ("runtime.TVMArrayCreateView", create_view),
    ("runtime.TVMTensorCreateView", create_view),
    ("runtime.NumThreads", |_| Value::new(parallel::thread_count())),
    ("runtime.config_threadpool", configure_threads),
];

pub(super) const UNSAFE: &[Entry] = &[("runtime.TVMArrayAllocWithScope", allocate_classic)];

/// Takes a shape, a type, a device and perhaps a scope.
fn allocate(
    args: CallArgs<'_>,
    allocate: fn(&[usize], crate::DataType, Device) -> Result<Tensor>,
) -> Result<Value> {
    let (shape, dtype, device) = (args.get::<Shape>(0)?, args.get(1)?, args.get(2)?);
    expect_global_scope(args.optional(3)?)
        .and_then(|()| allocate(&shape, dtype, device))
        .map(Value::from)
        .context(|| args.name)
}

fn allocate_classic(args: CallArgs<'_>) -> Result<Value> {
    let allocate_as_classic = |shape: &[usize], dtype: crate::DataType, device| {
        allocate_array(
            shape,
            if dtype == crate::DataType::CLASSIC_BOOL { crate::DataType::BOOL } else { dtype },
            device,
        )
    };
    if args.len() != 5 {
        return allocate(args, allocate_as_classic);
    }
    // TVM 0.8 passes the shape as a pointer and a rank.
    // SAFETY: native callers pass that many extents.
    let shape = unsafe {
        crate::abi::ffi::extents(args.get::<*mut std::ffi::c_void>(0)?.cast(), args.get(1)?)
    };
    let shape = Value::new(Shape::new(shape.context(|| args.name)?))?;
    allocate(
        CallArgs {
            values: &[shape.as_ref(), args.values[2], args.values[3], args.values[4]],
            ..args
        },
        allocate_as_classic,
    )
}

/// Takes a tensor and a shape, and from TVM 0.17 a type and a byte offset.
fn create_view(args: CallArgs<'_>) -> Result<Value> {
    let (tensor, shape) = (args.get::<Tensor>(0)?, args.get::<Shape>(1)?);
    let (dtype, offset) =
        (args.optional(2)?.unwrap_or(tensor.dtype()), args.optional(3)?.unwrap_or(0));
    tensor.view(shape, dtype, offset).map(Value::from).context(|| args.name)
}

fn attribute(args: CallArgs<'_>) -> Result<Value> {
    let (device, kind) = (Device::from_c(args.get(0)?, args.get(1)?), args.get::<i64>(2)?);
    if kind == 0 {
        return Ok(Value::int(device.exists().into()));
    }
    let api = &DeviceState::of(device).context(|| args.name)?.api;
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
        _ => fail!(VALUE, "{}: expected an attribute from 0 to 16, got {kind}", args.name),
    }
}

/// Whether this build has the back end, whether or not a device is present.
fn is_enabled(args: CallArgs<'_>) -> Result<Value> {
    let target: &str = args.get(0)?;
    let kind = match target.split(' ').next().unwrap_or_default() {
        "gpu" | "nvptx" => DeviceKind::CUDA,
        "cl" | "sdaccel" => DeviceKind::OPENCL,
        "mtl" => DeviceKind::METAL,
        // Compilers and remote sessions are not part of this runtime.
        "llvm" | "stackvm" | "rpc" | "tflite" => return Value::new(false),
        name => name.parse().context(|| args.name)?,
    };
    Value::new(device::kinds().contains(&kind))
}

/// Takes an affinity mode, a count and perhaps CPUs. Threads are never pinned, so only the count is used.
fn configure_threads(args: CallArgs<'_>) -> Result<Value> {
    let listed = args.optional::<&[Value]>(2)?.map(<[_]>::len);
    let count =
        [Some(args.get::<usize>(1)?), listed].into_iter().flatten().find(|count| *count > 0);
    parallel::set_thread_count(count.unwrap_or_else(parallel::default_thread_count))
        .map(nothing)
        .context(|| args.name)
}
