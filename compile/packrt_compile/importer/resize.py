"""Resize, one axis after another."""

from fractions import Fraction
from functools import reduce

from ..graph import dims
from ..graph.builder import Graph, Operand
from ..graph.dims import Dim
from ..graph.view import View
from .call import Call, Declined, Value, converts, within
from .indexing import take_along


@converts("Resize", "Upsample")
def _resize(call: Call) -> Value:
    graph, x, is_old = call.graph, call.tensor(0), call.opset < 11
    if call.attribute("antialias") or call.attribute("exclude_outside"):
        raise Declined("antialiasing and exclude_outside are not supported")
    if call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Declined("keep_aspect_ratio_policy is not supported")
    axes = [within(axis, x.rank) for axis in call.attribute("axes") or range(x.rank)]
    scales: list[float | None] = [None] * len(axes)
    if call.has(3) and call.value(3).shape != (0,):
        sizes = call.sizes(3)
    else:
        given = call.attribute("scales") or call.constant(1 if is_old else 2).tolist()
        # 0.6 stands for three fifths, though as a float32 it is a little more.
        ratios, scales = [Fraction(scale).limit_denominator(4096) for scale in given], given
        sizes = [
            dims.floor_div(x.shape[a] * r.numerator, r.denominator)
            for a, r in zip(axes, ratios, strict=True)
        ]
    for axis, size, scale in zip(axes, sizes, scales, strict=True):
        if size != x.shape[axis] or scale not in (None, 1):
            graph.require(size, ("expected a size of zero or more, got ", size))
            graph.require(x.shape[axis] - 1, ("expected something to resize, got ", x.shape[axis]))
            x = _interpolate(call, x, axis, _sources(call, x.shape[axis], size, scale))
    return x


def _sources(call: Call, old: Dim, new: Dim, scale: float | None) -> View:
    """Where each new element lies among the old ones."""
    graph = call.graph
    mode = call.attribute(
        "coordinate_transformation_mode", "asymmetric" if call.opset < 11 else "half_pixel"
    )
    at, old_size = graph.cast(graph.count(new), "float32"), graph.lift(old, "float32")
    factor = graph.map("div", new, old_size) if scale is None else scale
    if mode == "asymmetric":
        return graph.map("div", at, factor)
    if mode == "align_corners":
        return graph.map("div", graph.map("mul", at, dims.tidy(old - 1)), dims.maximum(new - 1, 1))
    if mode not in ("half_pixel", "pytorch_half_pixel"):
        raise Declined(f"the coordinates {mode} are not supported")
    centres = graph.map("sub", graph.map("div", graph.map("add", at, 0.5), factor), 0.5)
    return centres if mode == "half_pixel" else graph.map("mul", centres, dims.minimum(new - 1, 1))


def _interpolate(call: Call, x: View, axis: int, sources: View) -> View:
    graph, mode = call.graph, call.attribute("mode", "nearest")

    def sample(positions: View) -> View:
        inside = graph.clamp(graph.cast(positions, "int64"), 0, dims.tidy(x.shape[axis] - 1))
        return take_along(graph, x, axis, graph.map("mul", inside, x.strides[axis]))

    if mode == "nearest":
        rounding = call.attribute(
            "nearest_mode", "floor" if call.opset < 11 else "round_prefer_floor"
        )
        op, shift = {"round_prefer_floor": ("ceil", -0.5), "round_prefer_ceil": ("floor", 0.5)}.get(
            rounding, (rounding, 0)
        )
        return sample(graph.map(op, graph.map("add", sources, shift)))
    if "float" not in x.dtype:
        raise Declined("only floats can be interpolated")
    below, a, terms = graph.map("floor", sources), call.attribute("cubic_coeff_a", -0.75), []
    for tap in (-1, 0, 1, 2) if mode == "cubic" else (0, 1):
        position = graph.map("add", below, tap)
        curve = [a + 2, -(a + 3), 0, 1] if tap in (0, 1) else [a, -5 * a, 8 * a, -4 * a]
        distance = graph.map("abs", graph.map("sub", sources, position))
        weight = _polynomial(graph, distance, curve if mode == "cubic" else [-1, 1])
        weight = graph.cast(weight, x.dtype).insert(1, *[1] * (x.rank - axis - 1))
        terms.append(graph.map("mul", sample(position), weight))
    return reduce(lambda a, b: graph.map("add", a, b), terms)


def _polynomial(graph: Graph, x: View, coefficients: list[Operand]) -> View:
    return reduce(
        lambda total, next_: graph.map("add", graph.map("mul", x, total), next_), coefficients
    )
