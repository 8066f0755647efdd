//! The Relax VM's built-ins for memory, tuples and calls.

use std::ffi::c_void;

use smallvec::SmallVec;

use super::{Entry, nothing};
use crate::abi::classic::expect_global_scope;
use crate::base::{Context, DataType, Device, Result, error};
use crate::device::pool::Purpose;
use crate::function::{CallArgs, Function};
use crate::model::relax::{Closure, VmContext};
use crate::object::{Value, ValueKind, ValueRef};
use crate::tensor::{Scalar, Storage, Tensor, TensorRef, layout};

pub(super) const SAFE: &[Entry] = &[
    ("vm.builtin.alloc_tensor", alloc_tensor),
    ("vm.builtin.reshape", reshape),
    ("vm.builtin.ensure_zero_offset", ensure_zero_offset),
    ("vm.builtin.to_device", to_device),
    ("vm.builtin.read_if_cond", read_if_cond),
    ("vm.builtin.null_value", |_| Ok(Value::NONE)),
    ("vm.builtin.copy", |args| args.get(0)),
    ("vm.builtin.make_tuple", |args| Value::array(args.values.iter().map(ValueRef::keep))),
    ("vm.builtin.tuple_getitem", |args| {
        args.at(0)?.item(args.get(1)?).cloned().context(|| args.name)
    }),
    ("vm.builtin.make_closure", make_closure),
    ("vm.builtin.invoke_closure", |args| args.get::<Function>(1)?.call_packed(args.rest(2)?)),
    ("vm.builtin.call_tir_dyn", call_tir_dyn),
    ("vm.builtin.memory_manager.clear", |_| crate::device::trim_all().map(nothing)),
];

pub(super) const UNSAFE: &[Entry] = &[
    ("vm.builtin.alloc_storage", alloc_storage),
    ("vm.builtin.tuple_reset_item", tuple_reset_item),
];

fn alloc_storage(args: CallArgs<'_>) -> Result<Value> {
    // SAFETY: native callers and bytecode pass the running VM's context.
    let context = unsafe { args.get::<*mut c_void>(0)?.cast::<VmContext>().as_ref() };
    let context =
        context.ok_or_else(|| args.at_fault(0, error!(TYPE, "expected a VM, got null")))?;
    let (extents, index, dtype) = (args.extents(1)?, args.get(2)?, args.get(3)?);
    let is_global = args.values.get(4).and_then(ValueRef::text_bytes) == Some(b"global");
    let scope = if is_global { None } else { args.optional(4)? };
    let allocate = || {
        expect_global_scope(scope)?;
        Storage::allocate(
            context.device(index)?,
            layout::byte_len(layout::unsigned(extents)?, dtype)?,
            Purpose::InStreamOrder,
        )
    };
    Ok(Value::from_object(allocate().context(|| args.name)?.into_object()))
}

fn alloc_tensor(args: CallArgs<'_>) -> Result<Value> {
    let (storage, offset, extents, dtype) =
        (args.at(0)?, args.get(1)?, args.extents(2)?, args.get::<DataType>(3)?);
    let place = || {
        let tensor = Tensor::in_storage(
            Storage::of(storage)?.clone(),
            offset,
            layout::unsigned(extents)?,
            dtype,
        )?;
        // Compiled-mode code hands the tensor straight to kernels, which refuse an offset.
        Ok::<_, crate::Error>(if offset == 0 { tensor } else { tensor.folded()?.unwrap_or(tensor) })
    };
    place().map(Value::from).context(|| args.name)
}

fn reshape(args: CallArgs<'_>) -> Result<Value> {
    let (tensor, extents) = (args.get::<Tensor>(0)?, args.extents(1)?);
    layout::unsigned(extents)
        .and_then(|shape| tensor.reshape(shape))
        .map(Value::from)
        .context(|| args.name)
}

fn ensure_zero_offset(args: CallArgs<'_>) -> Result<Value> {
    let tensor: Tensor = args.get(0)?;
    Ok(match tensor.as_ref().is_kernel_ready() {
        true => tensor,
        false => tensor.folded()?.map_or_else(|| tensor.copy_to(tensor.device()), Ok)?,
    }
    .into())
}

fn to_device(args: CallArgs<'_>) -> Result<Value> {
    let (tensor, device) =
        (args.get::<TensorRef<'_>>(0)?, Device::from_c(args.get(1)?, args.get(2)?));
    expect_global_scope(args.optional(3)?)
        .and_then(|()| tensor.copy_to(device))
        .map(Value::from)
        .context(|| args.name)
}

/// A scalar condition, or the first element of an integer or bool tensor.
pub(super) fn condition(args: CallArgs<'_>) -> Result<bool> {
    if args.at(0)?.kind() != ValueKind::Tensor {
        return args.get(0);
    }
    let tensor: TensorRef<'_> = args.get(0)?;
    match tensor.decode().context(|| args.name)?.1.first() {
        Some(first @ (Scalar::Bool(_) | Scalar::Int(_) | Scalar::Uint(_))) => Ok(!first.is_zero()),
        _ => Err(args.at_fault(
            0,
            error!(
                TYPE,
                "expected a bool or an integer, got {}{:?}",
                tensor.dtype(),
                tensor.shape()
            ),
        )),
    }
}

fn read_if_cond(args: CallArgs<'_>) -> Result<Value> {
    Value::new(condition(args)?)
}

fn tuple_reset_item(args: CallArgs<'_>) -> Result<Value> {
    // SAFETY: a model that calls this gets copies of its caller's tuples; C callers answer for theirs.
    unsafe { args.at(0)?.reset_item(args.get(1)?) }.map(nothing).context(|| args.name)
}

fn make_closure(args: CallArgs<'_>) -> Result<Value> {
    args.get::<Function>(0)?;
    Ok(Function::from_callable(Closure::new(args.values.iter().map(ValueRef::keep))?).into())
}

/// Calls a kernel with its last argument, a shape, spread into integers.
fn call_tir_dyn(args: CallArgs<'_>) -> Result<Value> {
    let last = args.len().max(2) - 1;
    let (function, extents) = (args.get::<Function>(0)?, args.extents(last)?);
    let extents: SmallVec<[_; 8]> = extents.iter().copied().map(Value::int).collect();
    function.call_packed(
        &args.values[1..last]
            .iter()
            .copied()
            .chain(extents.iter().map(Value::as_ref))
            .collect::<SmallVec<[_; 16]>>(),
    )
}
