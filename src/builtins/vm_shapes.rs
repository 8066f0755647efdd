//! The Relax VM's built-ins that check types and compute with shapes.

use std::fmt::Display;

use crate::base::{DataType, Device, Error, ErrorKind, Result, error};
use crate::function::Rest;
use crate::function::registry::BuiltIns;
use crate::model::RunningModel;
use crate::model::relax::Heap;
use crate::object::{Extents, Value, ValueKind, ValueRef, type_index as ty};
use crate::tensor::layout::Dims;
use crate::tensor::{Tensor, TensorRef};

pub(super) fn add(built_ins: &mut BuiltIns) {
    built_ins.add("vm.builtin.alloc_shape_heap", alloc_shape_heap);
    built_ins
        .add("vm.builtin.shape_of", |tensor: TensorRef<'_>| Value::shape(tensor.signed_shape()));
    built_ins.add("vm.builtin.tensor_to_shape", tensor_to_shape);
    built_ins.add("relax.run.shape_to_tensor", |Extents(extents): Extents<'_>| {
        Tensor::from_slice(extents, [extents.len()])
    });
    built_ins.add_verbatim("vm.builtin.check_tensor_info", check_tensor_info);
    built_ins.add_verbatim("vm.builtin.check_shape_info", check_shape_info);
    built_ins.add_verbatim("vm.builtin.check_tuple_info", check_tuple_info);
    built_ins.add_verbatim("vm.builtin.check_prim_value_info", check_prim_value_info);
    built_ins.add_verbatim("vm.builtin.check_func_info", |value: ValueRef<'_>, place: Rest<'_>| {
        expect_kind(&value, ValueKind::Function, "a function", place)
    });
    built_ins.add_verbatim(
        "vm.builtin.check_string_info",
        |value: ValueRef<'_>, place: Rest<'_>| {
            expect_kind(&value, ValueKind::String, "a string", place)
        },
    );

    built_ins.add_verbatim("vm.builtin.match_shape", match_shape);
    built_ins.add_verbatim("vm.builtin.match_prim_value", match_prim_value);
    built_ins.add("vm.builtin.make_shape", make_shape);
    built_ins.add("vm.builtin.make_prim_value", |heap: Heap<'_>, code: i64, operand: i64| {
        heap.load(code, operand)
    });
    // They use the shape heap without claiming it.
    built_ins.restrict_to_native_callers(&[
        "vm.builtin.match_shape",
        "vm.builtin.match_prim_value",
        "vm.builtin.make_shape",
        "vm.builtin.make_prim_value",
    ]);
}

/// An error that ends with the compiler's long description of the place, which is the last argument.
#[cold]
fn mismatch(kind: ErrorKind, detail: impl Display, place: Rest<'_>) -> Error {
    let place = place.last().and_then(|last| last.get::<&str>().ok());
    Error::new(kind, format!("{detail}, in {}", place.unwrap_or("a model's check").trim_end()))
}

#[inline]
fn expect_kind(
    value: &ValueRef<'_>,
    kind: ValueKind,
    expected: &str,
    place: Rest<'_>,
) -> Result<()> {
    if value.kind() == kind {
        return Ok(());
    }
    Err(mismatch(ErrorKind::TYPE, value.mismatch(expected).message(), place))
}

/// A rank or a length of -1 accepts any.
#[inline]
fn expect_size(expected: i64, found: usize, unit: &str, place: Rest<'_>) -> Result<()> {
    if expected == -1 || expected == found as i64 {
        return Ok(());
    }
    Err(mismatch(ErrorKind::VALUE, format_args!("expected {expected} {unit}, got {found}"), place))
}

/// The rest is perhaps a type, and then the place.
fn check_tensor_info(value: ValueRef<'_>, rank: i64, rest: Rest<'_>) -> Result<()> {
    expect_kind(&value, ValueKind::Tensor, "a tensor", rest)?;
    let tensor: TensorRef<'_> = value.get()?;
    expect_size(rank, tensor.shape().len(), "axes", rest)?;
    // "Any type" is written as no argument, as none, or (by TVM 0.25) as `void`.
    let is_void = |value: &ValueRef<'_>| {
        value.raw.type_index == ty::DATA_TYPE && value.raw.as_dtype() == DataType::VOID
    };
    let expected: Option<DataType> =
        if rest.len() > 1 && !is_void(&rest[0]) { rest.at(0)? } else { None };
    match expected.filter(|expected| *expected != tensor.dtype()) {
        Some(expected) => Err(mismatch(
            ErrorKind::VALUE,
            format_args!("expected dtype {expected}, got {}", tensor.dtype()),
            rest,
        )),
        None => Ok(()),
    }
}

fn check_shape_info(value: ValueRef<'_>, rank: i64, place: Rest<'_>) -> Result<()> {
    expect_kind(&value, ValueKind::Shape, "a shape", place)?;
    expect_size(rank, value.get::<Extents<'_>>()?.0.len(), "axes", place)
}

fn check_tuple_info(value: ValueRef<'_>, len: i64, place: Rest<'_>) -> Result<()> {
    expect_kind(&value, ValueKind::Tuple, "a tuple", place)?;
    expect_size(len, value.get::<&[Value]>()?.len(), "items in the tuple", place)
}

fn check_prim_value_info(value: ValueRef<'_>, dtype: DataType, place: Rest<'_>) -> Result<()> {
    let accepted = match dtype.code() {
        DataType::CODE_INT | DataType::CODE_UINT | DataType::CODE_BOOL => {
            value.get::<i64>().is_ok()
        }
        DataType::CODE_HANDLE => value.get::<*mut std::ffi::c_void>().is_ok(),
        _ => value.get::<f64>().is_ok(),
    };
    if accepted {
        return Ok(());
    }
    Err(mismatch(ErrorKind::TYPE, value.mismatch(&dtype.to_string()).message(), place))
}

fn alloc_shape_heap(_: Option<RunningModel<'_>>, len: usize) -> Result<Tensor> {
    let heap = Tensor::empty([len], DataType::I64, Device::CPU)?;
    heap.give_up_slices()?;
    Ok(heap)
}

/// The rest is a code and an operand for each axis, and then the place.
fn match_shape(value: ValueRef<'_>, heap: Heap<'_>, rank: usize, rest: Rest<'_>) -> Result<()> {
    let shape = value.extents().map_or_else(|| value.get().map(TensorRef::signed_shape), Ok)?;
    let refuse = |expected: &dyn Display| {
        Err(mismatch(
            ErrorKind::RUNTIME,
            format_args!("expected {expected}, got the shape {shape:?}"),
            rest,
        ))
    };
    if shape.len() != rank {
        return refuse(&format_args!("{rank} axes"));
    }
    for (axis, &found) in shape.iter().enumerate() {
        let expected = heap.unify(found, rest.at(2 * axis)?, rest.at(2 * axis + 1)?)?;
        if expected != found {
            return refuse(&format_args!("{expected} for shape[{axis}]"));
        }
    }
    Ok(())
}

fn match_prim_value(
    found: i64,
    heap: Heap<'_>,
    code: i64,
    operand: i64,
    place: Rest<'_>,
) -> Result<()> {
    match heap.unify(found, code, operand)? {
        expected if expected == found => Ok(()),
        expected => Err(mismatch(
            ErrorKind::RUNTIME,
            format_args!("expected {expected}, got {found}"),
            place,
        )),
    }
}

/// The rest is a code and an operand for each axis.
fn make_shape(heap: Heap<'_>, rank: usize, rest: Rest<'_>) -> Result<Value> {
    let mut extents = Dims::new();
    for axis in 0..rank {
        extents.push(heap.load(rest.at(2 * axis)?, rest.at(2 * axis + 1)?)?);
    }
    Ok(Value::shape(&extents))
}

fn tensor_to_shape(tensor: TensorRef<'_>) -> Result<Value> {
    let extents: Option<Dims<_>> =
        tensor.decode()?.1.into_iter().map(|scalar| scalar.as_integer()).collect();
    let (dtype, shape) = (tensor.dtype(), tensor.shape());
    let extents = extents.filter(|_| shape.len() == 1);
    extents
        .map(|extents| Value::shape(&extents))
        .ok_or_else(|| error!(TYPE, "expected a vector of integers, got {dtype}{shape:?}"))
}
