"""Compiles the products for CUDA, once for each shape of block: export_tiles.py FOLDER full|tiny"""

import json
import sys
import tempfile
from pathlib import Path

import onnx

from packrt_compile.targets.hardware import DEVICES, Block, WarpBlock

import export_common
from products import PRODUCTS

# These are tried beside the compiler's own.
CANDIDATES = {
    "f16": (
        WarpBlock(128, 256, 8, 64, 4),
        WarpBlock(128, 96, 8, 64, 4, resident=2),
        WarpBlock(64, 128, 4, 64, 4),
        WarpBlock(64, 32, 4, 128, 4, 2),
        WarpBlock(64, 16, 4, 128, 5, 2),
        WarpBlock(32, 32, 2, 128, 6, 4),
    ),
    "f32": (Block(128, 64, 8, 4, 16), Block(64, 64, 8, 4, 16), Block(64, 32, 4, 4, 32, 2)),
}


def save_products(size: str, path: Path) -> Path:
    """The `Relu` has each left operand stored as it would be within a model."""
    inputs, outputs, body, filters = [], [], [], []
    for n, product in enumerate(PRODUCTS[size]):
        inputs.append(f"float[b, {product.height}, {product.width}, {product.inputs}] x{n}")
        outputs.append(f"float y{n}")
        body.append(
            f"""r{n} = Relu(x{n}) t{n} = Transpose<perm = [0, 3, 1, 2]>(r{n})
            c{n} = Conv<pads = {[product.window // 2] * 4}>(t{n}, w{n})
            y{n} = Transpose<perm = [0, 2, 3, 1]>(c{n})"""
        )
        filters.append(onnx.numpy_helper.from_array(product.filters(), f"w{n}"))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18]>
        g ({", ".join(inputs)}) => ({", ".join(outputs)}) {{ {" ".join(body)} }}"""
    )
    model.graph.initializer.extend(filters)
    onnx.save(model, path)
    return path


def export(source: Path, size: str, precision: str, folder: Path) -> None:
    field = "blocks" if precision == "f32" else "warp_blocks"
    own = getattr(DEVICES["cuda"], field)
    blocks = dict.fromkeys((*own, *CANDIDATES[precision])) if size == "full" else own[-1:]
    libraries = []
    for number, block in enumerate((None, *blocks)):
        output, device = folder / f"{number}.so", {field: (block,)} if block else None
        found = export_common.build(
            source, output, "cuda", device, precision=precision, weights_apart=True
        )
        output.with_suffix(".safetensors").replace(folder / "weights.safetensors")
        kernels = [
            next(k for k, x in found.items() if x["work"] != 0 and f"`c{n}`" in x["nodes"])
            for n in range(len(PRODUCTS[size]))
        ]
        numbers = ", ".join(map(str, vars(block).values())) if block else "as chosen today"
        libraries.append({"title": numbers + " (in use)" * (block in own), "kernels": kernels})
    (folder / "facts.json").write_text(json.dumps(libraries))


def main(out: str, size: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source = save_products(size, Path(scratch, "products.onnx"))
        for precision in CANDIDATES:
            (folder := Path(out, f"tiles-{size}", precision)).mkdir(parents=True)
            export(source, size, precision, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
