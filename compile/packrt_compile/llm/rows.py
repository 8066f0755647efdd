"""Kernels that treat each token by itself."""

import math
from typing import Any

from tvm import tirx

from ..kernels.checks import fail
from ..kernels.code import Expr, Index, constant, convert, index, spread
from ..targets import Machine
from .kernel import Kernel, Sums, size
from .packing import Packing
from .products import scales_of, unscaled


def check(what: str, machine: Machine) -> Any:
    """Takes indices, and the number that they must be below."""
    code, count = Kernel(machine, on_host=True), size("count")
    indices, limit = code.tensor([count], "int32"), code.scalar("int64")
    with code.loop(count) as at:
        value = indices.number(at)
        with code.when(tirx.Or(value < 0, value >= limit)):
            fail(code, [f"expected {what} from 0 to ", limit - 1, ", got ", value])
    return code.done()


def embed(packing: Packing, machine: Machine) -> Any:
    """Takes ids, and the table in the form in which it also gives the logits."""
    code, count, (_, blocks, elements) = Kernel(machine), size("count"), packing.shape
    ids, table = code.tensor([count], "int32"), code.tensor(packing.shape, packing.dtype)
    out = code.tensor([count, packing.depth])

    def write(row: Index) -> None:
        panel, column = code.split(ids.number(row), packing.width)
        is_low = column < packing.half
        with code.loop(blocks) as block, code.loop(packing.block // packing.per_word) as number:
            start = code.let((panel * blocks + block) * elements + column)
            word = code.let(table.load(start + packing.scale_words + number * packing.width))
            to = row * packing.depth + block * packing.block + number * packing.per_word
            if packing.bits >= 16:
                out.store(to, convert(word, "float32"))
                return
            pair = code.let(table.load(start - tirx.Select(is_low, index(0), index(packing.half))))
            scale = code.let(tirx.Select(is_low, *scales_of(pair)))
            for place in range(packing.per_word):
                out.store(to + place, unscaled(word, place, packing.bits) * scale)

    code.each_row(count, write)
    return code.done()


def take(width: int, machine: Machine, adds: bool = False, is_last: bool = False) -> Any:
    """Takes a table, the numbers of its rows unless the last is meant, and any rows to add."""
    code, length, count = Kernel(machine), size("length"), index(1) if is_last else size("count")
    table = code.tensor([length, width])
    numbers = None if is_last else code.tensor([count], "int32")
    base = code.tensor([count, width]) if adds else None
    out = code.tensor([count, width])

    def write(row: Index) -> None:
        source = numbers.number(row) if numbers else length - 1
        with code.loop(width) as column:
            value, at = table.load(source * width + column), row * width + column
            out.store(at, value + base.load(at) if base else value)

    code.each_row(count, write)
    return code.done()


def normalize(width: int, epsilon: float, is_centred: bool, machine: Machine) -> Any:
    """Layer norm if it is centred, which also has a bias. Otherwise RMS norm."""
    code, count, lanes = Kernel(machine), size("count"), math.gcd(width, machine.lanes)
    x, weight = code.tensor([count, width]), code.tensor([width])
    bias = code.tensor([width]) if is_centred else None
    out = code.tensor([count, width])

    def mean(sums: Sums) -> Expr:
        total = code.let(sums[0])
        parts = [tirx.Shuffle([total], [lane]) for lane in range(lanes)] if lanes > 1 else [total]
        return sum(parts[1:], parts[0]) / constant(width, "float32")

    def write(row: Index) -> None:
        def load(step: Index) -> Expr:
            value = x.load(row * width + step * lanes, lanes)
            return code.let(value if centre is None else value - centre)

        centre = None
        if is_centred:
            sums = Sums(code, 1, lanes)
            with code.loop(width // lanes) as step:
                sums[0] = sums[0] + load(step)
            centre = code.let(spread(mean(sums), lanes))
        squares = Sums(code, 1, lanes)
        with code.loop(width // lanes) as step:
            value = load(step)
            squares.add_product(0, value, value)
        deviation = tirx.sqrt(mean(squares) + constant(epsilon, "float32"))
        factor = code.let(spread(constant(1, "float32") / deviation, lanes))
        with code.loop(width // lanes) as step:
            value = load(step) * factor * weight.load(step * lanes, lanes)
            value = value + bias.load(step * lanes, lanes) if bias else value
            out.store(row * width + step * lanes, value)

    code.each_row(count, write)
    return code.done()
