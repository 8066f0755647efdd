"""Relax operators that call back into the runtime -> operators.so and needs_kv_cache.so.

Expected values come from TVM's Python-hosted runtime, since some of these operators
exist only there. A case has the name of its function, plus a suffix if there are several.
"""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, topi
from tvm.relax import op
from tvm.relax.op.vm import call_tir_dyn as call_tir_dyn_op
from tvm.script import tirx as T

from common import cpu_target, export, load_vm, run_vm, to_tvm

RNG = np.random.default_rng(0)
BUILDER = relax.BlockBuilder()
CPU = relax.VDevice("llvm")


@dataclass
class Function:
    """`body` maps parameters to a result. By default they are typed after the first case."""

    name: str
    body: Callable[..., Any]
    inputs: Sequence[Any]
    types: Sequence[Any] = ()
    more_cases: dict[str, Sequence[Any]] = field(default_factory=dict)
    pure: bool = True


def type_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return relax.TensorType(value.shape, str(value.dtype))
    return tvm.ir.PrimType({bool: "bool", int: "int64", float: "float64"}[type(value)])


def with_ties(dtype: str, *shape: int) -> np.ndarray:
    """Few distinct values, so that the order of equal elements matters."""
    values = RNG.integers(-3, 4, shape)
    return (values * 0.75 if dtype.startswith("float") else values).astype(dtype)


def sorting() -> Iterator[Function]:
    for name, dtype, axis, descending in [
        ("sort_f32", "float32", -1, False),
        ("sort_f64_descending", "float64", 0, True),
        ("sort_f16", "float16", 1, False),
        ("sort_i32_descending", "int32", -2, True),
        ("sort_i64", "int64", 2, False),
    ]:
        body = partial(op.sort, axis=axis, descending=descending)
        yield Function(name, body, [with_ties(dtype, 3, 4, 5)])

    for name, dtype, axis, descending, index in [
        ("argsort_f32_i32", "float32", -1, False, "int32"),
        ("argsort_f32_i64_descending", "float32", 1, True, "int64"),
        ("argsort_f64_f32", "float64", 0, False, "float32"),
        ("argsort_f16_i64_descending", "float16", -1, True, "int64"),
        ("argsort_i32_i64", "int32", 1, False, "int64"),
        ("argsort_i64_i32_descending", "int64", 0, True, "int32"),
    ]:
        body = partial(op.argsort, axis=axis, descending=descending, dtype=index)
        yield Function(name, body, [with_ties(dtype, 3, 4, 5)])

    for name, dtype, k, axis, kind, largest, index in [
        ("topk_f32_both", "float32", 3, -1, "both", True, "int64"),
        ("topk_f32_values_smallest", "float32", 2, 1, "values", False, "int64"),
        ("topk_f64_indices", "float64", 2, 0, "indices", True, "int32"),
        ("topk_f16_both_smallest", "float16", 3, -1, "both", False, "int32"),
        ("topk_i8_both", "int8", 1, 1, "both", True, "int64"),
        ("topk_u8_indices_smallest", "uint8", 4, 2, "indices", False, "int64"),
        ("topk_i32_values", "int32", 2, -2, "values", True, "int32"),
        ("topk_i64_all", "int64", 0, -1, "both", True, "int64"),
    ]:
        body = partial(op.topk, k=k, axis=axis, ret_type=kind, largest=largest, dtype=index)
        yield Function(name, body, [with_ties(dtype, 3, 4, 5)])

    # Non-maximum suppression sorts only the first `count` scores of each row.
    yield Function(
        "argsort_nms",
        lambda x, count: BUILDER.call_te(topi.argsort, x, count, axis=1, is_ascend=False),
        [with_ties("float32", 3, 6), np.array([6, 4, 0], "i4")],
    )


def unique() -> Iterator[Function]:
    """The ONNX importer asks for the first one to four outputs, sorted or not, on any axis."""
    flat = np.array([2.5, -1, 2.5, 7, 0, -1, 2.5, 3], "f4")
    grid = np.array([[2, 1, 2, 0, 1], [-1, 5, -1, 5, 4], [2, 1, 2, 0, 1], [-1, 0, -1, 9, 9]], "i8")
    for order in ("sorted", "unsorted"):
        for label, x, axis in [("flat", flat, None), ("axis0", grid, 0), ("last", grid, -1)]:
            for outputs in (1, 2, 3, 4):
                index, inverse, counts = (outputs > i for i in (1, 2, 3))
                body = partial(
                    op.unique,
                    sorted=order == "sorted",
                    return_index=index,
                    return_inverse=inverse,
                    return_counts=counts,
                    axis=axis,
                )
                yield Function(f"unique_{order}_{label}_{outputs}", body, [x])

    yield Function(
        "unique_counts_only", partial(op.unique, sorted=False, return_counts=True), [flat]
    )
    yield Function("unique_inverse_only", partial(op.unique, return_inverse=True), [flat])
    yield Function(
        "unique_middle_axis",
        lambda x: op.unique(x, False, True, True, True, 1),
        [with_ties("int32", 2, 3, 2)[:, [1, 0, 1, 2, 0]].copy()],
    )
    # No inverse here: for a matrix without an axis, its shape depends on NumPy's version.
    yield Function(
        "unique_any",
        partial(op.unique, return_index=True, return_counts=True),
        [with_ties("int8", 3, 4)],
        types=[relax.TensorType(ndim=-1, dtype=None)],
        more_cases={
            "f16": [with_ties("float16", 9)],
            "bool": [np.array([True, False, True])],
            "nan": [np.array([np.nan, 1, -np.inf, np.nan, 1], "f8")],
            "empty": [np.zeros(0, "f4")],
        },
    )


def views() -> Iterator[Function]:
    x = np.arange(48, dtype="f4").reshape(4, 12)
    view = op.memory.view
    yield Function("view_shape", lambda x: view(x, [6, 8]), [x])
    yield Function("view_dtype", lambda x: view(x, [4, 24], "uint16"), [x])
    yield Function("view_offset", lambda x: view(x, [2, 3], None, 20), [x])

    def doubled(x: Any, offset: int) -> Any:
        part = BUILDER.emit(op.memory.ensure_zero_offset(view(x, [2, 3], None, offset)))
        return part + part

    yield Function("view_aligned_into_kernel", partial(doubled, offset=64), [x])
    yield Function("view_unaligned_into_kernel", partial(doubled, offset=20), [x])


@T.prim_func(s_tir=True)
def affine(a: T.Buffer((4,), "int64"), out: T.Buffer((4,), "int64"), m: T.int64, n: T.int64):
    for i in range(4):
        out[i] = a[i] * m + n


def call_tir_dyn(a: Any) -> Any:
    out = BUILDER.emit(op.builtin.alloc_tensor(relax.ShapeExpr([4]), "int64", 0))
    kernel = BUILDER.add_func(affine, "affine")
    BUILDER.emit(call_tir_dyn_op(kernel, relax.Tuple([a, out, relax.ShapeExpr([3, 7])])))
    return out


def to_device(x: Any) -> Any:
    return op.to_vdevice(x, CPU)


def reshape_to(x: Any, extents: Any) -> Any:
    rows, columns = te.var("rows", "int64"), te.var("columns", "int64")
    shape = BUILDER.emit(op.tensor_to_shape(extents))
    BUILDER.match_cast(shape, relax.ShapeType([rows, columns]))
    return relax.Tuple([op.reshape(x, (rows, columns)), shape])


def prim_values(count: Any, scale: Any, flag: Any) -> Any:
    constants = [relax.prim_value(value) for value in (7, 0.5)]
    return relax.Tuple([count, scale, flag, relax.prim_value(count * 2 + 1), *constants])


def print_values(x: Any) -> Any:
    BUILDER.emit(op.print(x, op.shape_of(x), format="x = {}, shape = {}"))
    BUILDER.emit(op.print(relax.prim_value(7), relax.Tuple([x, tvm.ir.StringImm("text")])))
    return x


def assert_formatted(condition: Any, x: Any) -> Any:
    """The form that the PyTorch importer emits."""
    BUILDER.emit(op.assert_op(condition, [tvm.ir.StringImm("the condition is false")], "{}"))
    return x


def assert_plain(condition: Any, x: Any) -> Any:
    BUILDER.emit(op.assert_op(condition))
    return x


def others() -> Iterator[Function]:
    x, anything = np.array([1, 2, 3], "f4"), relax.TensorType(ndim=-1, dtype=None)
    yield Function(
        "nonzero",
        op.nonzero,
        [with_ties("float32", 2, 3, 4)],
        types=[anything],
        more_cases={
            "bool": [np.array([False, True, True, False])],
            "f16": [np.array([[-0.0, np.nan], [0.5, 0]], "f2")],
            "scalar": [np.array(5, "i4")],
            "none": [np.zeros((2, 2), "i8")],
        },
    )
    yield Function(
        "shape_to_tensor",
        lambda x: op.shape_to_tensor(op.shape_of(x)),
        [np.zeros((2, 1, 3), "i1")],
        types=[relax.TensorType(ndim=3, dtype="int8")],
    )
    yield Function("tensor_to_shape", reshape_to, [np.arange(6, dtype="f4"), np.array([3, 2])])
    yield Function("call_tir_dyn", call_tir_dyn, [np.arange(4)], pure=False)
    yield Function("to_device", to_device, [x])
    yield Function("prim_values", prim_values, [20, 1.5, True])
    yield Function("print_values", print_values, [x], pure=False)
    yield Function("assert_formatted", assert_formatted, [np.array(True), x], pure=False)
    yield Function("assert_plain", assert_plain, [True, x], pure=False)


def export_operators() -> None:
    functions = [*sorting(), *unique(), *views(), *others()]
    for f in functions:
        types = f.types or [type_of(value) for value in f.inputs]
        params = [relax.Var(f"arg{i}", ty) for i, ty in enumerate(types)]
        with BUILDER.function(f.name, params, pure=f.pure):
            BUILDER.emit_func_output(f.body(*params))
    mod = BUILDER.get()
    mod.update_global_info("vdevice", [CPU])
    with cpu_target() as target:
        export(relax.build(mod, target, relax_pipeline="default_build"), "operators")

    vm = load_vm("operators")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for f in functions:
            run_vm(vm, "operators", f.name, f.name, *f.inputs)
            for suffix, inputs in f.more_cases.items():
                run_vm(vm, "operators", f"{f.name}_{suffix}", f.name, *inputs)
    print(f"print_values wrote {printed.getvalue()!r}")
    for name, condition in (("assert_formatted", np.array(False)), ("assert_plain", False)):
        try:
            vm[name](to_tvm(condition), to_tvm(np.zeros(3, "f4")))
        except AssertionError as error:
            print(f"{name}: {error}")
        else:
            raise RuntimeError(f"{name} accepted a false condition")


def export_kv_cache() -> None:
    """main(x: (2, 4)) -> x, by way of the cache that language models use."""
    builder, matrix = relax.BlockBuilder(), relax.TensorType((2, 4), "float32")
    x, shape = relax.Var("x", matrix), relax.ShapeExpr([2, 4])
    prefix = "vm.builtin.attention_kv_cache_"
    with builder.function("main", [x]):
        cache = op.call_pure_packed(
            f"{prefix}create", x, shape, relax.prim_value(2), ty_args=relax.AnyType()
        )
        builder.emit_func_output(op.call_pure_packed(f"{prefix}view", cache, shape, ty_args=matrix))
    export(relax.build(builder.get(), cpu_target()), "needs_kv_cache")
    values = np.eye(2, 4, dtype="f4")
    np.testing.assert_array_equal(load_vm("needs_kv_cache")["main"](to_tvm(values)).numpy(), values)


if __name__ == "__main__":
    export_operators()
    export_kv_cache()
