"""Compiles small models that reach every kind of kernel, for each GPU: export_small.py FOLDER

What they should give comes from the CPU's libraries, which the compiler checks against ONNX Runtime
and Transformers.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers

import packrt_compile

import export_common

TARGETS = "cuda", "rocm", "opencl", "vulkan"
# A precision and an encoding, and how far they may be from float32 with the same weights.
VARIANTS = {("f32", None): 1e-4, ("f16", None): 1e-2, ("bf16", "int4"): 5e-2}
KINDS = {"product", "attention", "rows", "windows", "elements", "look_up"}

NETWORK = """<ir_version: 10, opset_import: ["": 20]>
g (int64[b, n] ids) => (float normed, float pooled, float gram, float sums, float top, float put) {
    x = Gather(table, ids)
    q = MatMul(x, wq) k = MatMul(x, wk) t = Transpose<perm = [0, 2, 1]>(k)
    s = MatMul(q, t) p = Softmax(s) m = MatMul(p, x)
    g = MatMul(m, gate) u = MatMul(m, up) a = Gelu(g) h = Mul(a, u)
    normed = LayerNormalization(h, gain)
    image = Reshape(x, planes) c = Conv<pads = [1, 1, 1, 1]>(image, filters) r = Relu(c)
    pooled = MaxPool<kernel_shape = [2, 2]>(r)
    gram = MatMul(t, q)
    sums = CumSum(x, one)
    top, places = TopK(x, three)
    first = ReduceMax<keepdims = 0>(x, last) put = ScatterElements<axis = 1, reduction = "add">(
        spread, ids, first)
}"""


def network(folder: Path) -> Path:
    shapes = {"wq": (64, 64), "wk": (64, 64), "gate": (64, 136), "up": (64, 136)}
    shapes |= {"table": (300, 64), "spread": (2, 300)}
    random, model = np.random.default_rng(0), onnx.parser.parse_model(NETWORK)
    constants: dict[str, Any] = {
        name: random.standard_normal(shape, "f4") / (2 if name == "table" else 8)
        for name, shape in {**shapes, "gain": (136,), "filters": (72, 8, 3, 3)}.items()
    }
    constants |= {"planes": [0, 8, -1, 8], "one": 1, "three": [3], "last": [2]}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(x), name) for name, x in constants.items()
    )
    onnx.save(model, folder / "network.onnx")
    return folder / "network.onnx"


def llama(folder: Path) -> Path:
    config = transformers.LlamaConfig(
        vocab_size=1100,
        hidden_size=128,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.08,
    )
    torch.manual_seed(0)
    model = export_common.stir(transformers.LlamaForCausalLM(config).eval())
    return export_common.save_language_model(model, folder / "llama")


def export(source: Path, cases: list[list[int]], out: Path) -> set[str]:
    """Gives the kinds of kernel."""
    ending, kinds = "" if source.is_dir() else ".so", set()
    for (precision, quantize), tolerance in VARIANTS.items():
        name = "-".join(filter(None, (source.stem, precision, quantize)))
        (folder := out / name).mkdir(parents=True)
        for target in TARGETS:
            # So few rows would otherwise get only the smallest shapes of block.
            output, device = folder / f"{target}{ending}", {"multiprocessors": 1}
            found = export_common.build(
                source, output, target, device, precision=precision, quantize=quantize
            )
            kinds |= {kernel.rpartition("_")[0] for kernel in found}
        cpu = folder / f"cpu{ending}"
        checked = packrt_compile.compile(source, cpu, quantize=quantize)
        assert checked.largest_difference is not None, f"{name} was not compared with its source"
        export_common.store(folder, "cpu", generates=not ending, cases=cases, tolerance=tolerance)
        (Path.unlink if ending else shutil.rmtree)(cpu)
    return kinds


def main(out: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # Each length has a shape of block of its own, and fills none. The last reply starts a page.
        kinds = export(network(Path(scratch)), [[1, 5], [1, 41], [2, 70]], Path(out, "small"))
        kinds |= export(llama(Path(scratch)), [[70, 2], [13, 6]], Path(out, "small"))
    assert kinds >= KINDS, f"no small model has {KINDS - kinds}"


if __name__ == "__main__":
    main(*sys.argv[1:])
