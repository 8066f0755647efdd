//! The Relax VM's built-ins for memory, tuples and calls.

use smallvec::SmallVec;

use super::containers::{array, array_item};
use super::scope::GlobalScope;
use crate::base::{Context, DataType, Device, Result, cancel, fail};
use crate::device::KERNEL_ALIGNMENT;
use crate::device::pool::Purpose;
use crate::function::registry::BuiltIns;
use crate::function::{Function, Omissible, Rest};
use crate::model::RunningModel;
use crate::model::relax::{Closure, replay};
use crate::object::{Extents, Value, ValueKind, ValueRef};
use crate::tensor::{Scalar, Storage, Tensor, TensorRef, layout};

pub(super) fn add(built_ins: &mut BuiltIns) {
    built_ins.add("vm.builtin.alloc_storage", alloc_storage);
    built_ins.add("vm.builtin.alloc_tensor", alloc_tensor);
    built_ins.add("vm.builtin.reshape", reshape);
    built_ins.add("vm.builtin.ensure_zero_offset", ensure_zero_offset);
    built_ins.add("vm.builtin.to_device", to_device);
    built_ins.add("vm.builtin.read_if_cond", condition);
    built_ins.add("vm.builtin.null_value", || ());
    built_ins.add("vm.builtin.copy", |value: Value| value);
    built_ins.add("vm.builtin.make_tuple", array);
    built_ins.add("vm.builtin.tuple_getitem", array_item);
    built_ins.add("vm.builtin.tuple_reset_item", tuple_reset_item);
    built_ins.add("vm.builtin.make_closure", make_closure);
    built_ins.add_verbatim("vm.builtin.invoke_closure", invoke_closure);
    built_ins.add_verbatim("vm.builtin.call_tir_dyn", call_tir_dyn);
    built_ins.add("vm.builtin.memory_manager.clear", crate::device::trim_all);
    built_ins.add_verbatim("vm.builtin.cuda_graph.get_cached_alloc", replay::cached_allocation);
    built_ins.add_verbatim("vm.builtin.cuda_graph.run_or_capture", replay::run_or_capture);
    // Only a model has a use for bare storage, or can promise that a replay finds all as it was.
    built_ins.restrict_to_native_callers(&[
        "vm.builtin.alloc_storage",
        "vm.builtin.cuda_graph.run_or_capture",
    ]);
}

fn alloc_storage(
    model: RunningModel<'_>,
    shape: Extents<'_>,
    device: i64,
    dtype: DataType,
    _: Omissible<GlobalScope>,
) -> Result<Value> {
    let bytes = layout::byte_len(layout::unsigned(shape.0)?, dtype)?;
    let storage = Storage::allocate(model.device(device)?, bytes, Purpose::InStreamOrder)?;
    Ok(Value::from_object(storage.into_object()))
}

fn alloc_tensor(
    storage: ValueRef<'_>,
    offset: usize,
    shape: Extents<'_>,
    dtype: DataType,
) -> Result<Tensor> {
    // Compiled-mode code calls its kernels directly, but comes here for each one's result.
    cancel::check()?;
    let shape = layout::unsigned(shape.0)?;
    let tensor = Tensor::in_storage(Storage::of(&storage)?.clone(), offset, shape, dtype)?;
    // Compiled-mode code hands the tensor straight to kernels, which refuse an offset.
    if tensor.as_ref().is_kernel_ready() {
        return Ok(tensor);
    }
    Ok(tensor.folded(KERNEL_ALIGNMENT)?.unwrap_or(tensor))
}

fn reshape(tensor: ValueRef<'_>, shape: Extents<'_>) -> Result<Tensor> {
    let shape = layout::unsigned(shape.0)?;
    match tensor.object().and_then(Tensor::downcast) {
        // Borrowing it saves two locked instructions.
        Some(ours) => ours.reshape(shape),
        None => tensor.get::<Tensor>()?.reshape(shape),
    }
}

fn ensure_zero_offset(tensor: Tensor) -> Result<Tensor> {
    if tensor.as_ref().is_kernel_ready() {
        return Ok(tensor);
    }
    tensor.folded(KERNEL_ALIGNMENT)?.map_or_else(|| tensor.copy_to(tensor.device()), Ok)
}

fn to_device(
    tensor: TensorRef<'_>,
    kind: i32,
    id: i32,
    _: Omissible<GlobalScope>,
) -> Result<Tensor> {
    tensor.copy_to(Device::from_c(kind, id))
}

/// A scalar condition, or the first element of an integer or bool tensor.
pub(super) fn condition(value: ValueRef<'_>) -> Result<bool> {
    if value.kind() != ValueKind::Tensor {
        return value.get();
    }
    let tensor: TensorRef<'_> = value.get()?;
    match tensor.decode()?.1.first() {
        Some(first @ (Scalar::Bool(_) | Scalar::Int(_) | Scalar::Uint(_))) => Ok(!first.is_zero()),
        _ => {
            fail!(TYPE, "expected a bool or an integer, got {}{:?}", tensor.dtype(), tensor.shape())
        }
    }
}

/// In TVM this releases the item early. Here it stays, since whoever else has the tuple may be
/// borrowing it.
fn tuple_reset_item(tuple: ValueRef<'_>, index: i64) -> Result<()> {
    tuple.item(index).map(drop)
}

fn make_closure(function: Function, captured: Rest<'_>) -> Result<Function> {
    let parts = [Ok(function.into())].into_iter().chain(captured.each());
    Closure::new(parts).map(Function::from_callable)
}

fn invoke_closure(
    _: Option<RunningModel<'_>>,
    function: Function,
    args: Rest<'_>,
) -> Result<Value> {
    function.call_packed(&args)
}

/// Calls a kernel with the last argument, a shape, spread into integers.
fn call_tir_dyn(kernel: Function, args: Rest<'_>) -> Result<Value> {
    let last = args.len().saturating_sub(1);
    let Extents(extents) = args.at(last).context(|| "vm.builtin.call_tir_dyn")?;
    let extents: SmallVec<[_; 8]> = extents.iter().copied().map(Value::int).collect();
    let all = args[..last].iter().copied().chain(extents.iter().map(Value::as_ref));
    kernel.call_packed(&all.collect::<SmallVec<[_; 16]>>())
}
