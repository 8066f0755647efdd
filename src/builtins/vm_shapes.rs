//! The Relax VM's built-ins that check types and compute with shapes.

use std::cell::Cell;
use std::fmt::Display;

use super::Entry;
use crate::base::{Context, DataType, Device, Error, ErrorKind, Result, ensure, error, fail};
use crate::function::CallArgs;
use crate::object::{Value, ValueKind, type_index as ty};
use crate::tensor::layout::Dims;
use crate::tensor::{Tensor, TensorRef};

pub(super) const SAFE: &[Entry] = &[
    ("vm.builtin.alloc_shape_heap", alloc_shape_heap),
    ("vm.builtin.shape_of", |args| Ok(Value::shape(args.get::<TensorRef<'_>>(0)?.signed_shape()))),
    ("vm.builtin.tensor_to_shape", tensor_to_shape),
    ("relax.run.shape_to_tensor", |args| {
        args.extents(0)
            .and_then(|extents| Tensor::from_slice(extents, [extents.len()]))
            .map(Value::from)
    }),
    ("vm.builtin.check_tensor_info", check_tensor_info),
    ("vm.builtin.check_shape_info", check_shape_info),
    ("vm.builtin.check_tuple_info", check_tuple_info),
    ("vm.builtin.check_prim_value_info", check_prim_value_info),
    ("vm.builtin.check_func_info", |args| expect_kind(args, ValueKind::Function, "a function")),
    ("vm.builtin.check_string_info", |args| expect_kind(args, ValueKind::String, "a string")),
];

/// These use the shape heap without claiming it.
pub(super) const UNSAFE: &[Entry] = &[
    ("vm.builtin.match_shape", match_shape),
    ("vm.builtin.match_prim_value", match_prim_value),
    ("vm.builtin.make_shape", make_shape),
    ("vm.builtin.make_prim_value", |args| {
        Heap::at(args, 0)?.load(args.get(1)?, args.get(2)?).map(Value::int)
    }),
];

/// An error that ends with the compiler's long description of the place, which is the last argument.
#[cold]
fn mismatch(args: CallArgs<'_>, kind: ErrorKind, detail: impl Display) -> Error {
    let place =
        args.values.last().and_then(|last| last.get::<&str>().ok()).filter(|_| args.len() > 1);
    Error::new(kind, format!("{detail}, in {}", place.unwrap_or(args.name).trim_end()))
}

#[inline]
fn expect_kind(args: CallArgs<'_>, kind: ValueKind, expected: &str) -> Result<Value> {
    let value = args.at(0)?;
    if value.kind() == kind {
        Ok(Value::NONE)
    } else {
        Err(mismatch(args, ErrorKind::TYPE, value.mismatch(expected).message()))
    }
}

/// A rank or a length of -1 accepts any.
#[inline]
fn expect_size(args: CallArgs<'_>, found: usize, unit: &str) -> Result<Value> {
    match args.get::<i64>(1)? {
        expected if expected == -1 || expected == found as i64 => Ok(Value::NONE),
        expected => Err(mismatch(
            args,
            ErrorKind::VALUE,
            format_args!("expected {expected} {unit}, got {found}"),
        )),
    }
}

fn check_tensor_info(args: CallArgs<'_>) -> Result<Value> {
    expect_kind(args, ValueKind::Tensor, "a tensor")?;
    let tensor: TensorRef<'_> = args.get(0)?;
    expect_size(args, tensor.shape().len(), "axes")?;
    // "Any type" is written as no argument, as none, or (by TVM 0.25) as `void`.
    let is_void = |value: &crate::ValueRef<'_>| {
        value.raw.type_index == ty::DATA_TYPE && value.raw.as_dtype() == DataType::VOID
    };
    let expected =
        if args.len() > 3 && !is_void(args.at(2)?) { args.optional::<DataType>(2)? } else { None };
    match expected.filter(|expected| *expected != tensor.dtype()) {
        Some(expected) => Err(mismatch(
            args,
            ErrorKind::VALUE,
            format_args!("expected dtype {expected}, got {}", tensor.dtype()),
        )),
        None => Ok(Value::NONE),
    }
}

fn check_shape_info(args: CallArgs<'_>) -> Result<Value> {
    expect_kind(args, ValueKind::Shape, "a shape")?;
    expect_size(args, args.extents(0)?.len(), "axes")
}

fn check_tuple_info(args: CallArgs<'_>) -> Result<Value> {
    expect_kind(args, ValueKind::Tuple, "a tuple")?;
    expect_size(args, args.get::<&[Value]>(0)?.len(), "items in the tuple")
}

fn check_prim_value_info(args: CallArgs<'_>) -> Result<Value> {
    let (value, dtype) = (args.at(0)?, args.get::<DataType>(1)?);
    let accepted = match dtype.code() {
        DataType::CODE_INT | DataType::CODE_UINT | DataType::CODE_BOOL => {
            value.get::<i64>().is_ok()
        }
        DataType::CODE_HANDLE => value.get::<*mut std::ffi::c_void>().is_ok(),
        _ => value.get::<f64>().is_ok(),
    };
    if accepted {
        Ok(Value::NONE)
    } else {
        Err(mismatch(args, ErrorKind::TYPE, value.mismatch(&dtype.to_string()).message()))
    }
}

fn alloc_shape_heap(args: CallArgs<'_>) -> Result<Value> {
    let heap = Tensor::empty([args.get(1)?], DataType::I64, Device::CPU)?;
    heap.storage().access.make_always_native()?;
    Ok(heap.into())
}

/// The values of a function's symbolic extents.
struct Heap<'a>(&'a [Cell<i64>]);

impl<'a> Heap<'a> {
    #[inline(always)]
    fn at(args: CallArgs<'a>, position: usize) -> Result<Self> {
        let value = args.at(position)?;
        let Some(tensor) = value.object().and_then(Tensor::downcast) else {
            return args.get::<()>(position).map(|()| Self(&[]));
        };
        let (storage, raw) = (tensor.storage(), tensor.as_ref().raw());
        let is_vector = (raw.dtype, raw.device, raw.ndim) == (DataType::I64, Device::CPU, 1)
            && tensor.as_ref().is_kernel_ready();
        let is_writable =
            storage.access.is_always_native() && !storage.is_weight && !storage.read_only;
        ensure!(
            is_vector && is_writable && !raw.data.is_null(),
            TYPE,
            "{}: expected a shape heap",
            args.name
        );
        // SAFETY: no slice of these elements can exist, and a heap belongs to one running function.
        Ok(Self(unsafe { std::slice::from_raw_parts(raw.data.cast(), tensor.shape()[0]) }))
    }

    #[inline]
    fn slot(&self, index: i64) -> Result<&Cell<i64>> {
        self.0.get(index as usize).ok_or_else(|| {
            error!(INDEX, "expected a slot of a shape heap of {}, got {index}", self.0.len())
        })
    }

    #[inline]
    fn load(&self, code: i64, operand: i64) -> Result<i64> {
        match code {
            0 => Ok(operand),
            1 => self.slot(operand).map(Cell::get),
            _ => fail!(VALUE, "expected a shape code of 0 or 1, got {code}"),
        }
    }

    /// Records or compares `found`, and returns the value that it should have had.
    #[inline]
    fn unify(&self, found: i64, code: i64, operand: i64) -> Result<i64> {
        match code {
            0 => Ok(operand),
            1 => self.slot(operand).map(|slot| slot.set(found)).map(|()| found),
            2 => Ok(found),
            3 => self.slot(operand).map(Cell::get),
            _ => fail!(VALUE, "expected a match code from 0 to 3, got {code}"),
        }
    }
}

fn match_shape(args: CallArgs<'_>) -> Result<Value> {
    let shape =
        args.at(0)?.extents().map_or_else(|| args.get(0).map(TensorRef::signed_shape), Ok)?;
    let (heap, rank) = (Heap::at(args, 1)?, args.get::<usize>(2)?);
    if shape.len() != rank {
        return Err(mismatch(
            args,
            ErrorKind::RUNTIME,
            format_args!("expected {rank} axes, got the shape {shape:?}"),
        ));
    }
    for (axis, &found) in shape.iter().enumerate() {
        let expected = heap.unify(found, args.get(3 + 2 * axis)?, args.get(4 + 2 * axis)?)?;
        if expected != found {
            return Err(mismatch(
                args,
                ErrorKind::RUNTIME,
                format_args!("expected {expected} for shape[{axis}], got the shape {shape:?}"),
            ));
        }
    }
    Ok(Value::NONE)
}

fn match_prim_value(args: CallArgs<'_>) -> Result<Value> {
    let found = args.get(0)?;
    match Heap::at(args, 1)?.unify(found, args.get(2)?, args.get(3)?)? {
        expected if expected == found => Ok(Value::NONE),
        expected => Err(mismatch(
            args,
            ErrorKind::RUNTIME,
            format_args!("expected {expected}, got {found}"),
        )),
    }
}

fn make_shape(args: CallArgs<'_>) -> Result<Value> {
    let (heap, mut extents) = (Heap::at(args, 0)?, Dims::new());
    for axis in 0..args.get::<usize>(1)? {
        extents.push(heap.load(args.get(2 + 2 * axis)?, args.get(3 + 2 * axis)?)?);
    }
    Ok(Value::shape(&extents))
}

fn tensor_to_shape(args: CallArgs<'_>) -> Result<Value> {
    let tensor: TensorRef<'_> = args.get(0)?;
    let extents: Option<Dims<_>> = tensor
        .decode()
        .context(|| args.name)?
        .1
        .into_iter()
        .map(|scalar| scalar.as_integer())
        .collect();
    let extents = extents.filter(|_| tensor.shape().len() == 1).ok_or_else(|| {
        args.at_fault(
            0,
            error!(
                TYPE,
                "expected a vector of integers, got {}{:?}",
                tensor.dtype(),
                tensor.shape()
            ),
        )
    })?;
    Ok(Value::shape(&extents))
}
