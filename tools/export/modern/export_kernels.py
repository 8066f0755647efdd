"""Hand-written TIR kernels, one for each runtime service -> kernels.so.

kernels_no_barrier.so holds the parallel ones again, in a library that cannot reach the barrier.
"""

import ml_dtypes
import numpy as np
import tvm
from tvm import s_tir, te, tirx
from tvm.script import tirx as T

from common import cpu_target, export, record, to_tvm

NO_BARRIER = ("matmul", "triangular", "check_positive")


def vector_add(dtype: str) -> tirx.PrimFunc:
    """c = a + b over any length."""
    n = te.var("n", "int64")
    a, b = te.placeholder((n,), dtype, "a"), te.placeholder((n,), dtype, "b")
    return te.create_prim_func([a, b, te.compute((n,), lambda i: a[i] + b[i], "c")])


def narrow(source: str, dest: str) -> tirx.PrimFunc:
    """A cast; to float16 it needs a soft-float helper on baseline x86-64."""
    n = te.var("n", "int64")
    a = te.placeholder((n,), source, "a")
    return te.create_prim_func([a, te.compute((n,), lambda i: a[i].astype(dest), "b")])


def matmul() -> tirx.PrimFunc:
    """(m, 64) x (64, 32), parallel over rows."""
    m, k = te.var("m", "int64"), te.reduce_axis((0, 64), "k")
    a, b = te.placeholder((m, 64), name="a"), te.placeholder((64, 32), name="b")
    c = te.compute((m, 32), lambda i, j: te.sum(a[i, k] * b[k, j], k), "c")
    sch = s_tir.Schedule(te.create_prim_func([a, b, c]))
    rows, columns, depth = sch.get_loops(sch.get_sblock("c"))
    sch.reorder(rows, depth, columns)
    sch.parallel(rows)
    sch.vectorize(columns)
    return sch.mod["main"]


def triangular() -> tirx.PrimFunc:
    """out[i] = sum of sin(a[j] * a[i]) over j <= i: parallel, with ever more work per row."""

    @T.prim_func(s_tir=True)
    def kernel(a_handle: T.handle, out_handle: T.handle):
        n = T.int64()
        a = T.match_buffer(a_handle, (n,), "float32")
        out = T.match_buffer(out_handle, (n,), "float32")
        for i in T.parallel(n):
            out[i] = T.float32(0)
            for j in range(i + 1):
                out[i] = out[i] + T.sin(a[j] * a[i])

    return kernel


def reverse_exp() -> tirx.PrimFunc:
    """b = reversed(exp(a)) through a temporary as big as the input (a workspace)."""
    n = te.var("n", "int64")
    a = te.placeholder((n,), name="a")
    temp = te.compute((n,), lambda i: te.exp(a[i]), "temp")
    return te.create_prim_func([a, te.compute((n,), lambda i: temp[n - 1 - i], "b")])


@T.prim_func(s_tir=True)
def call_back(a: T.Buffer((4,), "float32")):
    T.call_packed("demo.observe", a, 7, 2.5, "from a kernel")


@T.prim_func(s_tir=True)
def call_back_parallel(a: T.Buffer((8,), "int32")):
    for i in T.parallel(8):
        a[i] = T.call_packed("demo.square", i)


@T.prim_func(s_tir=True)
def scale_int(x: T.int64, y: T.int32) -> T.int64:
    return x * T.Cast("int64", y)


@T.prim_func(s_tir=True)
def halve_if(x: T.float64, flag: T.bool) -> T.float64:
    return T.Select(flag, x * T.float64(0.5), x)


@T.prim_func(s_tir=True)
def is_even(x: T.int64) -> T.bool:
    return x % T.int64(2) == T.int64(0)


@T.prim_func(s_tir=True)
def check_positive(a: T.Buffer((8,), "float32")):
    for i in T.parallel(8):
        assert a[i] > T.float32(0), "element is not positive"


@T.prim_func(s_tir=True)
def two_phase(
    a: T.Buffer((64,), "float32"), b: T.Buffer((64,), "float32"), c: T.Buffer((64,), "float32")
):
    # One launch, two loops; the second reads what other tasks wrote in the first.
    with T.attr(0, "pragma_parallel_launch_point", 1):
        with T.attr(0, "pragma_parallel_barrier_when_finish", 1):
            for i in T.parallel(64):
                b[i] = a[i] * T.float32(2)
        for i in T.parallel(64):
            c[i] = b[63 - i] + T.float32(1)


def module(*only: str) -> tvm.IRModule:
    """The named kernels, or else all of them, under their exported names."""
    kernels = {
        "add_f32": vector_add("float32"),
        "add_f16": vector_add("float16"),
        "add_bf16": vector_add("bfloat16"),
        "add_i8": vector_add("int8"),
        "f64_to_f16": narrow("float64", "float16"),
        "f32_to_bool": narrow("float32", "bool"),
        "matmul": matmul(),
        "triangular": triangular(),
        "reverse_exp": reverse_exp(),
        "call_back": call_back,
        "call_back_parallel": call_back_parallel,
        "scale_int": scale_int,
        "halve_if": halve_if,
        "is_even": is_even,
        "check_positive": check_positive,
        "two_phase": two_phase,
    }
    return tvm.IRModule({n: kernels[n].with_attr("global_symbol", n) for n in only or kernels})


def main() -> None:
    libraries = {
        name: tvm.runtime.load_module(str(export(tirx.build(kernels, cpu_target()), name)))
        for name, kernels in (("kernels", module()), ("kernels_no_barrier", module(*NO_BARRIER)))
    }
    lib = libraries["kernels"]
    rng = np.random.default_rng(0)

    def check(name: str, inputs: list[np.ndarray], *want: np.ndarray) -> None:
        """Outputs are trailing arguments that the caller allocates."""
        for library in libraries if name in NO_BARRIER else ["kernels"]:
            outs = [to_tvm(np.zeros_like(w)) for w in want]
            libraries[library][name](*map(to_tvm, inputs), *outs)
            for out, w in zip(outs, want, strict=True):
                np.testing.assert_allclose(out.numpy().astype("f8"), w.astype("f8"), 1e-5, 1e-5)
            record(library, name, name, inputs, [out.numpy() for out in outs])

    for tag, dtype in {"f32": "f4", "f16": "f2", "bf16": ml_dtypes.bfloat16, "i8": "i1"}.items():
        a, b = rng.uniform(-60, 60, (2, 37)).astype(dtype)
        check(f"add_{tag}", [a, b], a + b)
    wide = rng.uniform(-60, 60, 37)
    check("f64_to_f16", [wide], wide.astype("f2"))
    check("f32_to_bool", [np.array([0, 2, -1], "f4")], np.array([False, True, True]))
    a, b = rng.standard_normal((19, 64), "f4"), rng.standard_normal((64, 32), "f4")
    check("matmul", [a, b], a @ b)
    check("reverse_exp", [a.ravel()], np.exp(a.ravel())[::-1].copy())
    check("two_phase", [a[0]], a[0] * 2, a[0, ::-1] * 2 + 1)
    row = rng.uniform(0, 1, 257).astype("f4")
    check("triangular", [row], np.tril(np.sin(np.outer(row, row))).sum(1))

    scalar_cases: list[tuple[str, list[object], object]] = [
        ("scale_int", [1 << 40, -3], -3 << 40),
        ("halve_if", [5.0, True], 2.5),
        ("is_even", [10], True),
    ]
    for name, args, want in scalar_cases:
        assert lib[name](*args) == want
        record("kernels", name, name, args, [np.asarray(want)])

    seen = []
    tvm.register_global_func("demo.observe", lambda _tensor, *rest: seen.append(rest))
    tvm.register_global_func("demo.square", lambda i: i * i)
    lib["call_back"](to_tvm(np.zeros(4, "f4")))
    assert seen == [(7, 2.5, "from a kernel")]
    check("call_back_parallel", [], np.arange(8, dtype="i4") ** 2)
    try:
        lib["check_positive"](to_tvm(np.arange(8, 0, -1, dtype="f4") - 1))
        print("check_positive: TVM lost the error (always with one thread, sometimes with more)")
    except RuntimeError as error:
        print(f"check_positive: {error}")


if __name__ == "__main__":
    main()
