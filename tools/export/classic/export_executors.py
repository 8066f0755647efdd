"""Small programs for the Relay VM, AOT and classic Relax, which use every instruction."""

from __future__ import annotations

import numpy as np
import tvm
from tvm import relax, relay, te
from tvm.contrib import cblas, random
from tvm.relay.loops import while_loop

from common import HOST, SEED, out_dir, uniform
from export_models import Builder, mlp, to_module
from older_bytecode import rewrite
from recorder import Recorder

RNG = np.random.default_rng(SEED)
ANY = relay.Any()

LISTS = """#[version = "0.0.5"]
type Chain { Link(int32, Chain), End }
def @count(%n: int32) -> Chain { if (%n == 0) { End } else { Link(%n, @count(%n - 1)) } }
def @total(%chain: Chain) -> int32 {
    match (%chain) { Link(%head, %rest) => %head + @total(%rest), End => 0 }
}
def @first(%chain: Chain) -> int32 { match? (%chain) { Link(%head, _) => %head } }
def @main(%n: int32, %long: int32) { (@count(%n), @total(@count(%long)), @first(@count(%long))) }
"""
CLOSURES = """#[version = "0.0.5"]
def @twice(%f: fn(float32) -> float32, %x: float32) -> float32 { %f(%f(%x)) }
def @main(%x: float32, %y: float32) {
    let %less = fn(%z: float32) { %z * 2f - %y };
    let %pick = if (%x > %y) { %less } else { fn(%z: float32) { %z + %x } };
    @twice(%pick, %x)
}
"""


def scalars(dtype: str, *rows: tuple[float, ...]) -> list[list[np.ndarray]]:
    return [[np.array(value, dtype) for value in row] for row in rows]


def small_mlp() -> tuple[tvm.IRModule, dict[str, np.ndarray], list[list[np.ndarray]]]:
    builder = Builder()
    module = to_module(mlp(builder, relay.var("data", shape=(2, 8, 8))))
    return module, builder.params, [[uniform(RNG, 2, 8, 8)]]


def loop() -> tvm.IRModule:
    """Adds the numbers below `n`, in `n` rounds."""
    n, at, total = (relay.var(name, shape=(), dtype="int64") for name in ("n", "at", "total"))
    one, zero = relay.const(1, "int64"), relay.const(0, "int64")
    rounds = while_loop(lambda at, _: at < n, [at, total], lambda at, total: [at + one, total + at])
    return to_module(relay.TupleGetItem(rounds(zero, zero), 1))


def attention() -> tuple[tvm.IRModule, dict[str, np.ndarray]]:
    """One block of a transformer, for any number of tokens."""
    builder = Builder()
    x = relay.var("tokens", shape=(ANY, 16))
    heads = [relay.reshape(builder.dense(x, 16, 16), (-1, 2, 8)) for _ in range(3)]
    query, key, value = (relay.transpose(it, (1, 0, 2)) for it in heads)
    weights = relay.nn.softmax(relay.nn.batch_matmul(query, key))
    mixed = relay.nn.batch_matmul(weights, relay.transpose(value, (0, 2, 1)))
    out = x + relay.reshape(relay.transpose(mixed, (1, 0, 2)), (-1, 16))
    return to_module(out), builder.params


def export_relay(recorder: Recorder) -> None:
    module, params, calls = small_mlp()
    recorder.relay_vm("vm_mlp", module, calls, params=params)
    recorder.relay_vm("vm_mlp_apart", module, calls, params=params, apart=256)
    recorder.relay_vm("vm_mlp_all_apart", module, calls, params=params, apart=1)
    recorder.relay_vm("vm_loop", loop(), scalars("int64", (0,), (10,), (2000,)))
    recorder.relay_vm("vm_lists", tvm.relay.fromtext(LISTS), scalars("int32", (0, 1), (3, 2000)))
    recorder.relay_vm(
        "vm_closures", tvm.relay.fromtext(CLOSURES), scalars("float32", (3, 1), (1, 3))
    )
    module, params = attention()
    recorder.relay_vm(
        "vm_attention", module, [[uniform(RNG, n, 16)] for n in (1, 7)], params=params
    )

    x = relay.var("x", shape=(ANY, 3))
    found, constant = relay.argwhere(x > relay.const(0.0)), relay.const(np.array([True, False]))
    parts = [found, found * relay.const(2), relay.Tuple([relay.shape_of(x), constant, x])]
    rows = [uniform(RNG, 4, 3), -np.ones((2, 3), "float32"), np.zeros((0, 3), "float32")]
    recorder.relay_vm("vm_search", to_module(relay.Tuple(parts)), [[it] for it in rows])


def export_older_forms(recorder: Recorder) -> None:
    bytecode = (recorder.out / "vm_lists.ro").read_bytes()
    for version in ("0.8.0", "0.13.0", "0.14.dev0"):
        (recorder.out / f"vm_lists-{version}.ro").write_bytes(rewrite(bytecode, version))


def export_two_devices(recorder: Recorder) -> None:
    """This compiler cannot run OpenCL, so the test computes `(x + 1) * x - x` itself."""
    x = relay.var("x", shape=(ANY,))
    on_host = relay.annotation.on_device(x + relay.const(1.0), tvm.cpu())
    module = to_module(relay.device_copy(on_host, tvm.cpu(), tvm.opencl()))
    y = relay.var("y", shape=(ANY,))
    module = to_module(module["main"].body * y - y)
    targets = [tvm.target.Target("opencl", HOST), tvm.target.Target(HOST, HOST)]
    config = {"relay.fallback_device_type": tvm.opencl().device_type}
    with tvm.transform.PassContext(opt_level=3, config=config):
        executable = relay.vm.compile(module, target=targets)
    executable.mod.export_library(str(recorder.out / "vm_two_devices.so"))


def export_aot(recorder: Recorder) -> None:
    module, params, calls = small_mlp()
    recorder.aot("aot_mlp", module, calls, params=params)
    recorder.aot("aot_pools", module, calls, params=params, pools=True)
    left, right = relay.var("in:0", shape=(3,)), relay.var("b.x", shape=(3,), dtype="int8")
    parts = [left > relay.const(0.0), left, right + right]
    calls = [[uniform(RNG, 3), np.array([1, 2, 3], "int8")]]
    recorder.aot("aot_names", to_module(relay.Tuple(parts)), calls)


def relax_mlp() -> tvm.IRModule:
    builder, rows = relax.BlockBuilder(), tvm.tir.Var("rows", "int64")
    x = relax.Var("x", relax.TensorStructInfo((rows, 8), "float32"))
    with builder.function("main", [x]):
        hidden = relax.op.nn.relu(relax.op.matmul(x, relax.const(uniform(RNG, 8, 16))))
        out = builder.emit(relax.op.matmul(hidden, relax.const(uniform(RNG, 16, 4))))
        flat = relax.op.reshape(out, (rows * 4,))
        is_positive = relax.op.greater(out, relax.const(0.0))
        builder.emit_func_output(relax.Tuple([flat, relax.op.shape_of(out), is_positive]))
    return builder.get()


RELAX_LOOP = """
@I.ir_module
class Loop:
    @R.function
    def count(left: R.Tensor((), "int32"), total: R.Tensor((), "int32")) -> R.Tensor((), "int32"):
        if R.greater(left, R.const(0)):
            out = Loop.count(R.subtract(left, R.const(1)), R.add(total, left))
        else:
            out = total
        return out

    @R.function
    def main(n: R.Tensor((), "int32")):
        @R.function
        def shifted(value: R.Tensor((), "int32")) -> R.Tensor((), "int32"):
            return R.add(value, n)

        return shifted(Loop.count(n, R.const(0)))
"""


def export_relax(recorder: Recorder) -> None:
    recorder.relax("relax_mlp", relax_mlp(), [[uniform(RNG, rows, 8)] for rows in (0, 2, 5)])
    module = relax.transform.LambdaLift()(tvm.script.from_source(RELAX_LOOP))
    recorder.relax("relax_loop", module, scalars("int32", (0,), (40,)))


def export_helpers(recorder: Recorder) -> None:
    """Kernels that call helpers. This build of TVM has no BLAS, so NumPy is the reference."""
    a, b = te.placeholder((70, 90)), te.placeholder((80, 90))
    left, right = te.placeholder((3, 5, 4), "float64"), te.placeholder((1, 5, 6), "float64")
    outputs = {
        "dense": ([a, b], cblas.matmul(a, b, False, True)),
        "batched": ([left, right], cblas.batch_matmul(left, right, True, False)),
        "randint": ([], random.randint(-3, 4, (4096,))),
        "uniform": ([], random.uniform(2, 3, (4096,))),
        "normal": ([], random.normal(5, 2, (4096,))),
    }
    module = tvm.IRModule()
    for name, (inputs, out) in outputs.items():
        module.update(tvm.lower(te.create_schedule(out.op), [*inputs, out], name=name))
    tvm.build(module, target=HOST).export_library(str(recorder.out / "helpers.so"))
    for name, (x, y) in {"dense": (a, b), "batched": (left, right)}.items():
        first, second = (uniform(RNG, *map(int, it.shape)).astype(it.dtype) for it in (x, y))
        product = first @ second.T if name == "dense" else first.transpose(0, 2, 1) @ second
        for label, array in {"a": first, "b": second, "out": product}.items():
            np.save(recorder.out / f"{name}.{label}.npy", array)


def main() -> None:
    recorder = Recorder(out_dir())
    for export in (
        export_relay,
        export_older_forms,
        export_two_devices,
        export_aot,
        export_relax,
        export_helpers,
    ):
        export(recorder)


if __name__ == "__main__":
    main()
