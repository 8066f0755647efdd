"""Times each shape of block on each product: tiles.py DEVICE full|tiny f16|f32"""

import json
import math
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import packrt

import compiled
import report
import seeded
import timing
from products import BATCHES, PRODUCTS, Product

TOLERANCES = {"f16": 2e-3, "f32": 2e-5}


def operation(product: Product, x: torch.Tensor) -> Any:
    """PyTorch's usual call for it, channels last."""
    filters = torch.from_numpy(product.filters()).to(x)
    if product.window == 1:
        return partial(torch.nn.functional.linear, x, filters.flatten(1).contiguous())
    planes, padding = x.permute(0, 3, 1, 2), product.window // 2
    return lambda: torch.conv2d(planes, filters, padding=padding).permute(0, 2, 3, 1)


def count_blocks(title: str, product: Product, batch: int) -> int:
    rows, columns = map(int, title.split(", ")[:2])
    return math.ceil(batch * product.height * product.width / rows) * math.ceil(
        product.outputs / columns
    )


@cache
def load(library: Path, device: str) -> tuple[packrt.Model, Any]:
    weights = packrt.load_weights(library.with_name("weights.safetensors"))
    return packrt.Model(packrt.load_module(library), device, weights=weights), weights


def compare(device: str, size: str, precision: str, batch: int) -> None:
    folder, products = compiled.MODELS / f"tiles-{size}" / precision, PRODUCTS[size]
    peer, dtype = timing.peer_of(device, size), torch.half if precision == "f16" else torch.float
    inputs = [seeded.uniform(n, product.shape(batch)) for n, product in enumerate(products)]
    lefts = [torch.from_numpy(x).to(peer).relu() for x in inputs]
    pairs = [*zip(products, lefts, strict=True)]
    wanted = [operation(product, x.double())().cpu().numpy() for product, x in pairs]
    title = f"{device}: microseconds for {precision} products at batch {batch}"
    report.table(title, "Block", *map(str, products))
    best, is_traced = [(math.inf, "")] * len(products), peer.type == "cuda"
    for number, shape in enumerate(json.loads((folder / "facts.json").read_text())):
        report.cells(shape["title"])
        with report.attempt():
            model, weights = load(library := folder / f"{number}.so", device)
            results = [y.numpy() for y in model.run(*inputs).values()]
            times, is_traced = timing.in_kernels(model, library, weights, inputs)
            for at, kernel in enumerate(shape["kernels"]):
                error = compiled.difference(results[at], wanted[at])
                if not error < TOLERANCES[precision]:
                    report.cells(report.fail(f"off by {error:.1e}"))
                    continue
                report.cells(f"{times[kernel] * 1e6:.1f}")
                if number:
                    best[at] = min(best[at], (times[kernel], shape["title"]))
        report.row()
    report.row(
        "**The fastest**",
        *(
            title and f"{title}; {count_blocks(title, product, batch)} blocks"
            for (_, title), product in zip(best, products, strict=True)
        ),
    )
    report.cells("PyTorch")
    for product, x in pairs:
        call = operation(product, x.to(dtype))
        time = timing.seconds(call, timing.waiting_for(peer))
        if is_traced:
            time = sum(timing.traced(call).values())
        report.cells(f"{time * 1e6:.1f}")
    report.row()
    if not is_traced:
        report.say(timing.BY_THE_HOST)


def main(device: str, size: str, precision: str) -> None:
    for batch in BATCHES[size]:
        compare(device, size, precision, batch)
    report.finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
