"""Small Relax programs that cover the VM's instructions and builtins.

Writes mlp.so and control.so, and each again as *_compiled.so, with its control code
compiled to machine code instead of bytecode.
"""

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, te
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

from common import cpu_target, export, load_vm, run_vm

RNG = np.random.default_rng(0)
W1, W2 = RNG.standard_normal((16, 32), "f4"), RNG.standard_normal((32, 4), "f4") / 8


def mlp() -> tvm.IRModule:
    """main(x: (n, 16)) -> (probabilities, best class), with the weights embedded."""
    x = relax.Var("x", relax.TensorType((te.var("n", "int64"), 16), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            hidden = relax.op.nn.relu(relax.op.matmul(x, relax.const(W1)))
            logits = builder.emit(relax.op.matmul(hidden, relax.const(W2)))
            both = relax.Tuple([relax.op.nn.softmax(logits), relax.op.argmax(logits, 1)])
            result = builder.emit_output(both)
        builder.emit_func_output(result)
    return builder.get()


@I.ir_module
class Control:
    @R.function
    def choose(flag: R.Tensor((), "bool"), x: R.Tensor(("n",), "float32")):
        if flag:
            y = R.add(x, x)
        else:
            y = R.negative(x)
        return y

    @R.function
    def factorial(k: R.Tensor((), "int64")) -> R.Tensor((), "int64"):
        more = R.greater(k, R.const(1, "int64"))
        if more:
            rest = Control.factorial(R.subtract(k, R.const(1, "int64")))
            result = R.multiply(k, rest)
        else:
            result = R.const(1, "int64")
        return result

    @R.function(private=True)
    def minus(x: R.Tensor((3,), "float32"), captured: R.Tensor((3,), "float32")):
        return R.subtract(x, captured)

    @R.function
    def make_subtractor(y: R.Tensor((3,), "float32")):
        return R.make_closure(Control.minus, (y,))

    @R.function
    def subtract_via_closure(x: R.Tensor((3,), "float32"), y: R.Tensor((3,), "float32")):
        closure = Control.make_subtractor(y)
        return R.invoke_pure_closure(closure, (x,), ty_args=R.Tensor((3,), "float32"))

    @R.function
    def flat_and_shape(x: R.Tensor(("m", "n"), "float32")):
        m, n = T.int64(), T.int64()
        with R.dataflow():
            flat = R.reshape(x, (m * n,))
            R.output(flat)
        return (flat, R.shape([n + 1, m]), R.prim_value(m))

    @R.function
    def ones(shape: R.Shape(["m", "n"])):
        m, n = T.int64(), T.int64()
        return R.ones((m, n), "int32")


def export_mlp(name: str, mode: str) -> None:
    export(relax.build(mlp(), cpu_target(), exec_mode=mode), name)
    vm = load_vm(name)
    for batch in (0, 1, 5):
        x = RNG.standard_normal((batch, 16), "f4")
        probabilities, best = run_vm(vm, name, f"batch{batch}", "main", x)
        exp = np.exp(np.maximum(x @ W1, 0) @ W2)
        np.testing.assert_allclose(probabilities, exp / exp.sum(1, keepdims=True), atol=1e-5)
        np.testing.assert_array_equal(best, exp.argmax(1))


def export_control(name: str, mode: str) -> None:
    export(relax.build(Control, cpu_target(), exec_mode=mode), name)
    vm = load_vm(name)
    x, y, grid = np.array([1, 2, 3], "f4"), np.array([9, 7, 5], "f4"), np.eye(2, 3, dtype="f4")
    for case, function, inputs, want in [
        ("choose_true", "choose", [np.array(True), x], [x + x]),
        ("choose_false", "choose", [np.array(False), x], [-x]),
        ("factorial", "factorial", [np.array(10, "i8")], [3628800]),
        ("closure", "subtract_via_closure", [x, y], [x - y]),
        ("flat_and_shape", "flat_and_shape", [grid], [grid.ravel(), 4, 2, 2]),
    ]:
        for got, w in zip(run_vm(vm, name, case, function, *inputs), want, strict=True):
            np.testing.assert_array_equal(got, w)
    assert vm["ones"](tvm_ffi.Shape([2, 3])).shape == (2, 3)


def main() -> None:
    for suffix, mode in {"": "bytecode", "_compiled": "compiled"}.items():
        export_mlp(f"mlp{suffix}", mode)
        export_control(f"control{suffix}", mode)


if __name__ == "__main__":
    main()
