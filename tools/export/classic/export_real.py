"""A real model for each executor: MiniLM for the Relay VM and for Relax, and ResNet-18 for AOT.

Usage: export_real.py DIR MINILM_ONNX
"""

from __future__ import annotations

import sys

import numpy as np
import onnx
from tvm import relax, relay
from tvm.relax.frontend.onnx import from_onnx

from common import out_dir, uniform
from export_models import Builder, resnet18, to_module
from recorder import Recorder


def sentence(rng: np.random.Generator, length: int) -> list[np.ndarray]:
    tokens = rng.integers(1000, 30000, (1, length))
    return [tokens, np.ones_like(tokens), np.zeros_like(tokens)]


def main() -> None:
    recorder, builder, minilm = Recorder(out_dir()), Builder(), onnx.load(sys.argv[2])
    names = [it.name for it in minilm.graph.input]

    network = to_module(resnet18(builder, relay.var("data", shape=(1, 3, 224, 224))))
    image = uniform(builder.rng, 1, 3, 224, 224)
    recorder.aot("aot_resnet18", network, [[image]], params=builder.params)

    # This release forgot to say that `erf` keeps a shape.
    relay.op.op.register_shape_func("erf", False, relay.op._tensor.elemwise_shape_func)
    module, _ = relay.frontend.from_onnx(minilm, dict.fromkeys(names, (1, relay.Any())))
    calls = [sentence(builder.rng, length) for length in (9, 40)]
    recorder.relay_vm("vm_minilm", module, calls, apart=1024)

    module = relax.transform.DecomposeOpsForInference()(
        from_onnx(minilm, {it: [1, 9] for it in names})
    )
    recorder.relax("relax_minilm", relax.get_pipeline("zero")(module), calls[:1], "bytecode")


if __name__ == "__main__":
    main()
