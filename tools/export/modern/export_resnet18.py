"""timm ResNet-18 with dynamic batch (NHWC input) -> resnet18.so plus separate weights.

The weights stay outside the library and are written in both of TVM's formats:
resnet18.params and resnet18-cache/. Call main(image, [param_0, param_1, ...]).
"""

import tempfile
import time
from typing import Any

import numpy as np
import onnx
import tvm
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file
from tvm.contrib import tvmjs

import packrt_compile

from common import OUT, cpu_target, load_vm, record, to_tvm

Weights = dict[str, np.ndarray]


class NumpyOps:
    """The network's layers in NumPy: the independent reference."""

    @staticmethod
    def _windows(x: np.ndarray, size: int, stride: int) -> np.ndarray:
        pad = (size // 2, size // 2)
        padded = np.pad(x, ((0, 0), pad, pad, (0, 0)))
        return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]

    def conv(self, x: np.ndarray, w: np.ndarray, b: np.ndarray, stride: int) -> np.ndarray:
        return np.tensordot(self._windows(x, len(w), stride), w, ((4, 5, 3), (0, 1, 2))) + b

    def relu(self, x: np.ndarray, skipped: Any = 0) -> np.ndarray:
        return np.maximum(x + skipped, 0)

    def pool(self, x: np.ndarray) -> np.ndarray:
        return self._windows(x, 3, 2).max((4, 5))  # zero padding is harmless after a ReLU

    def head(self, x: np.ndarray, w: np.ndarray, b: np.ndarray) -> np.ndarray:
        return x.mean((1, 2)) @ w + b


class OnnxOps:
    """The same layers as ONNX nodes, whose tensors are names."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operator: str, x: str, *arrays: np.ndarray | str, **attributes: Any) -> str:
        name, inputs = f"t{len(self.nodes)}", [x]
        for array in arrays:
            inputs.append(array if isinstance(array, str) else f"c{len(self.constants)}")
            if not isinstance(array, str):
                self.constants.append(onnx.numpy_helper.from_array(array, inputs[-1]))
        self.nodes.append(onnx.helper.make_node(operator, inputs, [name], **attributes))
        return name

    def conv(self, x: str, w: np.ndarray, b: np.ndarray, stride: int) -> str:
        return self.add(
            "Conv", x, w.transpose(3, 2, 0, 1), b, strides=[stride] * 2, pads=[len(w) // 2] * 4
        )

    def relu(self, x: str, skipped: str | None = None) -> str:
        return self.add("Relu", x if skipped is None else self.add("Add", x, skipped))

    def pool(self, x: str) -> str:
        return self.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def head(self, x: str, w: np.ndarray, b: np.ndarray) -> str:
        return self.add("Gemm", self.add("Flatten", self.add("GlobalAveragePool", x)), w, b)


def network(ops: Any, weights: Weights, x: Any) -> Any:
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
        x = ops.relu(y, x)
    return ops.head(x, np.ascontiguousarray(weights["fc.weight"].T), weights["fc.bias"])


def fetch_weights() -> Weights:
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def to_onnx(weights: Weights) -> onnx.ModelProto:
    ops, helper = OnnxOps(), onnx.helper
    logits = network(ops, weights, ops.add("Transpose", "image", perm=[0, 3, 1, 2]))
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["n", 224, 224, 3])
    graph = helper.make_graph(
        ops.nodes, "resnet18", [image], [helper.make_empty_tensor_value_info(logits)], ops.constants
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def main() -> None:
    weights = fetch_weights()
    images = np.random.default_rng(0).standard_normal((2, 224, 224, 3), "float32")
    want = network(NumpyOps(), weights, images)
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(to_onnx(weights), file.name)
        report = packrt_compile.compile(
            file.name, OUT / "resnet18.so", target=cpu_target(), weights_apart=True, check=False
        )

    # Each name starts with `w` and the weight's place in the tuple.
    packed = sorted(
        load_file(report.weights).items(), key=lambda item: int(item[0][1:].split("_")[0])
    )
    named = {f"param_{i}": to_tvm(p) for i, (_, p) in enumerate(packed)}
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
