"""timm ResNet-18 with dynamic batch (NHWC input) -> resnet18.so plus separate weights.

The weights stay outside the library and are written in both of TVM's formats:
resnet18.params and resnet18-cache/. Call main(image, [param_0, param_1, ...]).
"""

import time
from typing import Any

import numpy as np
import tvm
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file
from tvm import relax, te
from tvm.contrib import tvmjs

import cpu_schedule
from common import OUT, cpu_target, load_vm, record, to_tvm

Weights = dict[str, np.ndarray]


class NumpyOps:
    """The network's layers in NumPy: the independent reference."""

    def __init__(self) -> None:
        self.params: list[np.ndarray] = []

    @staticmethod
    def _windows(x: np.ndarray, size: int, stride: int) -> np.ndarray:
        pad = (size // 2, size // 2)
        padded = np.pad(x, ((0, 0), pad, pad, (0, 0)))
        return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]

    def conv(self, x: np.ndarray, w: np.ndarray, b: np.ndarray, stride: int) -> np.ndarray:
        self.params += [w, b]
        return np.tensordot(self._windows(x, len(w), stride), w, ((4, 5, 3), (0, 1, 2))) + b

    def relu(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0)

    def pool(self, x: np.ndarray) -> np.ndarray:
        return self._windows(x, 3, 2).max((4, 5))  # zero padding is harmless after a ReLU

    def head(self, x: np.ndarray, w: np.ndarray, b: np.ndarray) -> np.ndarray:
        self.params += [w, b]
        return x.mean((1, 2)) @ w + b


class RelaxOps:
    """The same layers as Relax expressions, reading weights in order from a tuple."""

    def __init__(self, params: relax.Var, count: int) -> None:
        self._params = (params[i] for i in range(count))

    def conv(self, x: relax.Expr, w: np.ndarray, _b: np.ndarray, stride: int) -> relax.Expr:
        y = relax.op.nn.conv2d(
            x, next(self._params), stride, len(w) // 2, data_layout="NHWC", kernel_layout="HWIO"
        )
        return y + next(self._params)

    def relu(self, x: relax.Expr) -> relax.Expr:
        return relax.op.nn.relu(x)

    def pool(self, x: relax.Expr) -> relax.Expr:
        return relax.op.nn.max_pool2d(x, 3, 2, 1, layout="NHWC")

    def head(self, x: relax.Expr, _w: np.ndarray, _b: np.ndarray) -> relax.Expr:
        return relax.op.matmul(relax.op.mean(x, [1, 2]), next(self._params)) + next(self._params)


def network(ops: NumpyOps | RelaxOps, weights: Weights, x: Any) -> Any:
    """ResNet-18 with each batch norm folded into its convolution; x suits `ops`."""

    def conv(x: Any, name: str, norm: str, stride: int) -> Any:
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        kernel = weights[f"{name}.weight"].transpose(2, 3, 1, 0) * scale
        return ops.conv(x, np.ascontiguousarray(kernel), bias, stride)

    x = ops.pool(ops.relu(conv(x, "conv1", "bn1", 2)))
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = ops.relu(conv(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = conv(y, f"{block}.conv2", f"{block}.bn2", 1)
        if stride == 2:
            x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = ops.relu(y + x)
    return ops.head(x, np.ascontiguousarray(weights["fc.weight"].T), weights["fc.bias"])


def main() -> None:
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    images = np.random.default_rng(0).standard_normal((2, 224, 224, 3), "float32")
    reference = NumpyOps()
    want = network(reference, weights, images)

    start = time.perf_counter()
    image = relax.Var("image", relax.TensorType((te.var("n", "int64"), 224, 224, 3), "float32"))
    types = [relax.TensorType(p.shape, "float32") for p in reference.params]
    params = relax.Var("params", relax.TupleType(types))
    builder = relax.BlockBuilder()
    with builder.function("main", [image, params]):
        with builder.dataflow():
            logits = builder.emit_output(network(RelaxOps(params, len(types)), weights, image))
        builder.emit_func_output(logits)
    cpu_schedule.build(builder.get(), cpu_target()).export_library(str(OUT / "resnet18.so"))
    print(f"compiled in {time.perf_counter() - start:.1f} s")

    named = {f"param_{i}": to_tvm(p) for i, p in enumerate(reference.params)}
    tvm.runtime.save_param_dict_to_file(named, str(OUT / "resnet18.params"))
    tvmjs.dump_tensor_cache(named, str(OUT / "resnet18-cache"), "raw", show_progress=False)

    vm = load_vm("resnet18")
    for batch in (1, 2):
        start = time.perf_counter()
        got = vm["main"](to_tvm(images[:batch]), list(named.values())).numpy()
        elapsed = time.perf_counter() - start
        np.testing.assert_allclose(got, want[:batch], atol=1e-3)
        record("resnet18", f"batch{batch}", "main", [images[:batch], "<params>"], [got])
        print(f"batch {batch}: {elapsed:.3f} s, off by {abs(got - want[:batch]).max():.1e}")


if __name__ == "__main__":
    main()
