"""Export small graphs, or ResNet-18, with seeded weights, for the graph executor.

Usage: export_models.py OUT [resnet18]
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import tvm
from tvm import relay
from tvm.contrib import graph_executor

from common import HOST, SEED, out_dir, save_case, uniform


class Builder:
    """Makes Relay layers and remembers the weights drawn for them."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(SEED)
        self.params: dict[str, np.ndarray] = {}

    def weight(self, shape: tuple[int, ...], mean: float, spread: float) -> relay.Var:
        name = f"w{len(self.params)}"
        self.params[name] = (mean + spread * uniform(self.rng, *shape)).astype("float32")
        return relay.var(name, shape=shape)

    def dense(self, x: relay.Expr, inputs: int, outputs: int) -> relay.Expr:
        x = relay.nn.dense(x, self.weight((outputs, inputs), 0.0, (3 / inputs) ** 0.5))
        return relay.nn.bias_add(x, self.weight((outputs,), 0.0, 0.1))

    def conv_norm(
        self, x: relay.Expr, inputs: int, outputs: int, size: int, stride: int
    ) -> relay.Expr:
        spread = (3 / (inputs * size * size)) ** 0.5
        kernel = self.weight((outputs, inputs, size, size), 0.0, spread)
        x = relay.nn.conv2d(
            x, kernel, strides=stride, padding=size // 2, channels=outputs, kernel_size=size
        )
        gamma, beta, mean, variance = (self.weight((outputs,), m, 0.1) for m in (1, 0, 0, 1))
        return relay.nn.batch_norm(x, gamma, beta, mean, variance)[0]

    def residual(self, x: relay.Expr, inputs: int, outputs: int) -> relay.Expr:
        stride = 1 if inputs == outputs else 2
        y = relay.nn.relu(self.conv_norm(x, inputs, outputs, 3, stride))
        y = self.conv_norm(y, outputs, outputs, 3, 1)
        shortcut = x if stride == 1 else self.conv_norm(x, inputs, outputs, 1, stride)
        return relay.nn.relu(y + shortcut)


def mlp(builder: Builder, data: relay.Var) -> relay.Expr:
    """Two outputs (logits, probabilities); the leading reshape becomes a `__nop` node."""
    hidden = relay.nn.relu(builder.dense(relay.reshape(data, (2, 64)), 64, 32))
    logits = builder.dense(hidden, 32, 10)
    return relay.Tuple([logits, relay.nn.softmax(logits)])


def resnet18(builder: Builder, data: relay.Var) -> relay.Expr:
    """One output: 1000 logits."""
    x = relay.nn.relu(builder.conv_norm(data, 3, 64, 7, 2))
    x = relay.nn.max_pool2d(x, pool_size=3, strides=2, padding=1)
    width = 64
    for next_width in (64, 64, 128, 128, 256, 256, 512, 512):
        x = builder.residual(x, width, next_width)
        width = next_width
    return builder.dense(relay.nn.batch_flatten(relay.nn.global_avg_pool2d(x)), width, 1000)


def to_module(body: relay.Expr) -> tvm.IRModule:
    return tvm.IRModule.from_expr(relay.Function(relay.analysis.free_vars(body), body))


def export(out: Path, name: str, body: relay.Expr, builder: Builder, data: np.ndarray) -> None:
    """Write NAME_factory.so, the three-file form, and the outputs of TVM's own runtime."""
    with tvm.transform.PassContext(opt_level=3):
        factory = relay.build(to_module(body), target=HOST, params=builder.params)
    factory.export_library(str(out / f"{name}_factory.so"))
    factory.get_lib().export_library(str(out / f"{name}.so"))
    (out / f"{name}.graph.json").write_text(factory.get_graph_json())
    (out / f"{name}.params").write_bytes(tvm.runtime.save_param_dict(factory.get_params()))

    library = tvm.runtime.load_module(str(out / f"{name}_factory.so"))
    executor = graph_executor.GraphModule(library["default"](tvm.cpu()))
    executor.run(data=data)
    count = executor.get_num_outputs()
    outputs = {f"out{i}": executor.get_output(i).numpy() for i in range(count)}
    save_case(out, name, data=data, **outputs)


def export_linked_mlp(out: Path) -> None:
    """The same MLP with its weights linked into the code instead of serialised."""
    builder = Builder()
    module = to_module(mlp(builder, relay.var("data", shape=(2, 8, 8))))
    executor = relay.backend.Executor("graph", {"link-params": True})
    with tvm.transform.PassContext(opt_level=3):
        factory = relay.build(module, target=HOST, params=builder.params, executor=executor)
    factory.export_library(str(out / "mlp_linked_factory.so"))


def export_pair(out: Path) -> None:
    """x -> (x, x + 1): the first output is the input itself, with no operator in between."""
    x = relay.var("x", shape=(2,))
    factory = relay.build(to_module(relay.Tuple([x, x + relay.const(1.0)])), target=HOST)
    factory.export_library(str(out / "pair_factory.so"))


def main() -> None:
    out, large = out_dir(), sys.argv[2:] == ["resnet18"]
    network, shape = (resnet18, (1, 3, 224, 224)) if large else (mlp, (2, 8, 8))
    builder = Builder()
    body = network(builder, relay.var("data", shape=shape))
    export(out, network.__name__, body, builder, uniform(builder.rng, *shape))
    if not large:
        export_linked_mlp(out)
        export_pair(out)


if __name__ == "__main__":
    main()
