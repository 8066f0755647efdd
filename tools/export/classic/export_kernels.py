"""Export small CPU kernels as LLVM, C-source and system-library builds."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import tvm
from tvm import relay, te, tir

from common import HOST, SEED, out_dir, save_case, uniform

CALLBACK = "testing.fill_from"


def lower(name: str, schedule: te.Schedule, args: list[object]) -> tvm.IRModule:
    return tvm.lower(schedule, args, name=name)


def vector_add() -> tvm.IRModule:
    """vector_add(a[n], b[n], out[n]) for any n."""
    n = te.var("n")
    a, b = te.placeholder((n,), name="a"), te.placeholder((n,), name="b")
    out = te.compute((n,), lambda i: a[i] + b[i], name="out")
    return lower("vector_add", te.create_schedule(out.op), [a, b, out])


def matmul() -> tvm.IRModule:
    """matmul(a[m,k], b[k,n], out[m,n]) with the rows spread over threads."""
    m, k, n = te.var("m"), te.var("k"), te.var("n")
    a, b = te.placeholder((m, k), name="a"), te.placeholder((k, n), name="b")
    r = te.reduce_axis((0, k), name="r")
    out = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], axis=r), name="out")
    schedule = te.create_schedule(out.op)
    schedule[out].parallel(out.op.axis[0])
    return lower("matmul", schedule, [a, b, out])


def mirror_stages() -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    """out[i] = a[i]^2 + a[n-1-i]^2, through a temporary of unknown size."""
    n = te.var("n")
    a = te.placeholder((n,), name="a")
    square = te.compute((n,), lambda i: a[i] * a[i], name="square")
    out = te.compute((n,), lambda i: square[i] + square[n - 1 - i], name="out")
    return a, square, out


def mirror_workspace() -> tvm.IRModule:
    """mirror_workspace(a[n], out[n]): allocates and frees a workspace."""
    a, _, out = mirror_stages()
    return lower("mirror_workspace", te.create_schedule(out.op), [a, out])


def mirror_barrier() -> tvm.IRModule:
    """mirror_barrier(a[n], out[n]): two parallel phases, right only if the barrier holds."""
    a, square, out = mirror_stages()
    schedule = te.create_schedule(out.op)
    launch, inner = schedule[out].split(out.op.axis[0], nparts=1)
    schedule[out].pragma(launch, "parallel_launch_point")
    schedule[out].parallel(inner)
    schedule[square].compute_at(schedule[out], launch)
    schedule[square].parallel(square.op.axis[0])
    schedule[square].pragma(square.op.axis[0], "parallel_barrier_when_finish")
    return lower("mirror_barrier", schedule, [a, out])


def call_global() -> tvm.IRModule:
    """call_global(a[n], out[n]): calls CALLBACK(a, out, 7, 0.5, "tag")."""
    a = te.placeholder((te.var("n"),), name="a")
    out = te.extern(
        a.shape,
        [a],
        lambda ins, outs: tir.call_packed(CALLBACK, ins[0], outs[0], 7, 0.5, "tag"),
        name="out",
    )
    return lower("call_global", te.create_schedule(out.op), [a, out])


def scale_shift() -> tvm.IRModule:
    """scale_shift(a[n], scale: float32, shift: int32, out[n])."""
    a = te.placeholder((te.var("n"),), name="a")
    scale, shift = te.var("scale", "float32"), te.var("shift", "int32")
    out = te.compute(a.shape, lambda i: a[i] * scale + shift.astype("float32"), name="out")
    return lower("scale_shift", te.create_schedule(out.op), [a, scale, shift, out])


def scalar_function(name: str, params: list[tir.Var], value: tir.PrimExpr) -> tvm.IRModule:
    function = tir.PrimFunc(params, tir.Evaluate(tir.ret(value)))
    return tvm.IRModule({name: function.with_attr("global_symbol", name)})


def scalar_returns() -> list[tvm.IRModule]:
    """add_int(x, y), mul_float(x, y) and pick(flag: bool, x, y) return a value."""
    i, j = tir.Var("i", "int64"), tir.Var("j", "int64")
    p, q = tir.Var("p", "float64"), tir.Var("q", "float64")
    flag, x, y = tir.Var("flag", "bool"), tir.Var("x", "int64"), tir.Var("y", "int64")
    return [
        scalar_function("add_int", [i, j], i + j),
        scalar_function("mul_float", [p, q], p * q),
        scalar_function("pick", [flag, x, y], tir.Select(flag, x, y)),
    ]


def to_half() -> tvm.IRModule:
    """to_half(a[n]: float32, out[n]: float16): needs a soft-float routine on plain x86-64."""
    a = te.placeholder((te.var("n"),), name="a")
    out = te.compute(a.shape, lambda i: te.exp(a[i]).astype("float16"), name="out")
    return lower("to_half", te.create_schedule(out.op), [a, out])


def merge(modules: list[tvm.IRModule]) -> tvm.IRModule:
    merged = tvm.IRModule()
    for module in modules:
        merged.update(module)
    return merged


def portable_kernels() -> tvm.IRModule:
    makers = [vector_add, matmul, mirror_workspace, mirror_barrier, call_global, scale_shift]
    return merge([make() for make in makers] + scalar_returns())


def export_c(out: Path) -> None:
    """Write only the source: the tests compile it against the project's own headers."""
    source = out / "kernels_c.c"
    # This TVM version uses the module context in packed calls but forgets to define it.
    context = "void* __tvm_module_ctx = 0;\n"
    source.write_text(context + tvm.build(portable_kernels(), target="c").get_source())


def export_system_lib(out: Path) -> None:
    runtime = relay.backend.Runtime("cpp", {"system-lib": True})
    tvm.build(portable_kernels(), target=HOST, runtime=runtime).save(str(out / "kernels_sys.o"))


def save_data(out: Path) -> None:
    rng = np.random.default_rng(SEED)
    a, b = uniform(rng, 1027), uniform(rng, 1027)
    lhs, rhs = uniform(rng, 37, 53), uniform(rng, 53, 29)
    save_case(out, "vector_add", a=a, b=b, out=a + b)
    save_case(out, "matmul", a=lhs, b=rhs, out=lhs @ rhs)
    save_case(out, "mirror", a=a, out=a * a + (a * a)[::-1])
    save_case(out, "scale_shift", a=a, out=a * np.float32(2.5) + np.float32(-3))
    save_case(out, "call_global", a=a, out=a * np.float32(0.5) + np.float32(7))
    save_case(out, "to_half", a=a, out=np.exp(a).astype("float16"))


def main() -> None:
    out = out_dir()
    save_data(out)
    tvm.build(portable_kernels(), target=HOST).export_library(str(out / "kernels.so"))
    tvm.build(to_half(), target=HOST).export_library(str(out / "half.so"))
    export_system_lib(out)
    export_c(out)


if __name__ == "__main__":
    main()
