"""Operators on single elements, and reductions."""

import math
import zlib
from collections.abc import Callable
from functools import reduce

import numpy as np

from ..graph import nodes
from ..graph.builder import Graph
from ..graph.view import View, dense_strides
from .call import Call, Value, converts, dtype_name, within

_DIRECT = {
    **{name: name.lower() for name in "Add Sub Mul And Or Xor Not Abs Sqrt Exp Log Tanh".split()},
    **{name: name.lower() for name in "Floor Ceil Round Sin Cos Less Equal Min Max".split()},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor", "Not")},
    "LessOrEqual": "less_equal",
    "IsNaN": "is_nan",
    "Sum": "add",
}


@converts(*_DIRECT)
def _direct(call: Call) -> Value:
    op, operands = _DIRECT[call.node.op_type], call.tensors()
    if len(operands) == 1 and op not in ("add", "min", "max"):
        return call.graph.map(op, *operands)
    return reduce(lambda a, b: call.graph.map(op, a, b), operands)


@converts("Greater", "GreaterOrEqual")
def _greater(call: Call) -> Value:
    op = "less" if call.node.op_type == "Greater" else "less_equal"
    return call.graph.map(op, call.tensor(1), call.tensor(0))


@converts("Where")
def _where(call: Call) -> Value:
    return call.graph.map("where", *call.tensors())


@converts("Cast", "CastLike")
def _cast(call: Call) -> Value:
    dtype = str(call.value(1).dtype) if call.has(1) else dtype_name(call.attribute("to"))
    value = call.value(0)
    return (
        value.astype(dtype)
        if isinstance(value, np.ndarray)
        else call.graph.cast(call.tensor(0), dtype)
    )


@converts("IsInf")
def _is_infinite(call: Call) -> Value:
    graph, x = call.graph, call.tensor(0)
    signs = [
        sign
        for name, sign in (("positive", 1), ("negative", -1))
        if call.attribute(f"detect_{name}", 1)
    ]
    tests = (graph.map("equal", x, sign * math.inf) for sign in signs)
    return reduce(
        lambda a, b: graph.map("or", a, b), tests, graph.lift(False, "bool").broadcast(x.shape)
    )


@converts("BitShift")
def _shift(call: Call) -> Value:
    graph, (x, count), is_left = call.graph, call.tensors(), call.attribute("direction") == "LEFT"
    inside = graph.clamp(count, 0, np.iinfo(x.dtype).bits - 1)
    shifted = graph.map("shift_left" if is_left else "shift_right", x, inside)
    emptied = 0 if is_left else graph.map("sub", 0, graph.cast(graph.map("less", x, 0), x.dtype))
    return graph.map("where", graph.map("equal", inside, count), shifted, emptied)


@converts("Neg")
def _negate(call: Call) -> Value:
    return call.graph.map("mul", call.tensor(0), -1)


@converts("Reciprocal")
def _reciprocal(call: Call) -> Value:
    return call.graph.map("div", 1, call.tensor(0))


@converts("Div", "Mod")
def _divide(call: Call) -> Value:
    graph, (a, b), is_div = call.graph, call.tensors(), call.node.op_type == "Div"
    divisor, is_float = call.value(1), "float" in a.dtype
    if not is_float and not (isinstance(divisor, np.ndarray) and divisor.all()):
        graph.check_values(graph.map("equal", b, 0), 0, 0, ("expected no divisor to be zero",))
    if is_div:
        is_norm = isinstance(b.base, nodes.Map) and b.base.op == "sqrt" and b.size != a.size
        return graph.map("mul", a, graph.map("div", 1, b)) if is_norm else graph.map("div", a, b)
    rest = (
        graph.map("fmod", a, b)
        if is_float
        else graph.map("sub", a, graph.map("mul", graph.map("div", a, b), b))
    )
    if call.attribute("fmod"):
        return rest
    signs_differ = graph.map("xor", graph.map("less", rest, 0), graph.map("less", b, 0))
    is_short = graph.map("and", signs_differ, graph.cast(rest, "bool"))
    return graph.map("where", is_short, graph.map("add", rest, b), rest)


@converts("Pow")
def _power(call: Call) -> Value:
    graph, base, exponent = call.graph, call.tensor(0), call.value(1)
    is_number = (
        isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.ndim <= base.rank
    )
    if is_number and isinstance(exponent, np.ndarray) and exponent.item() in (1, 2, 3, 4):
        return reduce(lambda a, b: graph.map("mul", a, b), [base] * int(exponent.item()))
    dtype = base.dtype if "float" in base.dtype else "float64"
    power = graph.map("pow", graph.cast(base, dtype), graph.cast(call.tensor(1), dtype))
    return graph.cast(power, base.dtype)


@converts("Erf")
def _erf(call: Call) -> Value:
    graph, x = call.graph, call.tensor(0)
    # GELU divides by the root of two. Here, a product in its place can do no harm.
    if isinstance(x.base, nodes.Map) and x.base.op == "div":
        dividend, divisor = x.base.operands
        if (
            isinstance(divisor.base, nodes.Constant)
            and divisor.base.size == 1
            and divisor.base.array.all()
        ):
            scaled = graph.map("mul", dividend, 1 / divisor.base.array.item())
            x = View(scaled.base, x.shape, x.strides, x.offset) if scaled.is_whole else x
    return graph.map("erf", x)


@converts("Relu")
def _relu(call: Call) -> Value:
    return call.graph.map("max", call.tensor(0), 0)


@converts("Clip")
def _clip(call: Call) -> Value:
    x = call.tensor(0)
    for op, name, position in (("max", "min", 1), ("min", "max", 2)):
        bound = call.tensor(position) if call.has(position) else call.attribute(name)
        x = x if bound is None else call.graph.map(op, x, bound)
    return x


@converts("LeakyRelu", "PRelu")
def _leaky(call: Call) -> Value:
    graph, x = call.graph, call.tensor(0)
    slope = call.tensor(1) if call.has(1) else call.attribute("alpha", 0.01)
    return graph.map("where", graph.map("less", x, 0), graph.map("mul", x, slope), x)


@converts("Sigmoid")
def _sigmoid(call: Call) -> Value:
    graph = call.graph
    return graph.map(
        "div", 1, graph.map("add", graph.map("exp", graph.map("mul", call.tensor(0), -1)), 1)
    )


@converts("HardSigmoid", "HardSwish")
def _hard(call: Call) -> Value:
    graph, x, is_swish = call.graph, call.tensor(0), call.node.op_type == "HardSwish"
    scaled = graph.map("mul", x, 1 / 6 if is_swish else call.attribute("alpha", 0.2))
    gate = graph.clamp(graph.map("add", scaled, call.attribute("beta", 0.5)), 0, 1)
    return graph.map("mul", x, gate) if is_swish else gate


@converts("Softplus")
def _softplus(call: Call) -> Value:
    graph, x = call.graph, call.tensor(0)
    small = graph.map("exp", graph.map("mul", graph.map("abs", x), -1))
    # Adding 1 to a very small number would lose it.
    logarithm = graph.map(
        "where", graph.map("less", small, 3e-4), small, graph.map("log", graph.map("add", small, 1))
    )
    return graph.map("add", graph.map("max", x, 0), logarithm)


@converts("Gelu")
def _gelu(call: Call) -> Value:
    graph, x = call.graph, call.tensor(0)
    if call.attribute("approximate") == "tanh":
        factor = graph.map("add", graph.map("mul", graph.map("mul", x, x), 0.044715), 1)
        gate = graph.map(
            "tanh", graph.map("mul", graph.map("mul", x, math.sqrt(2 / math.pi)), factor)
        )
    else:
        gate = graph.map("erf", graph.map("mul", x, math.sqrt(0.5)))
    return graph.map("mul", x, graph.map("add", graph.map("mul", gate, 0.5), 0.5))


def mean(graph: Graph, axes: list[int], *factors: View) -> View:
    if factors[0].dtype == "float16":  # in which the sum and the count would overflow
        return graph.cast(
            mean(graph, axes, *(graph.cast_stored(view, "float32") for view in factors)), "float16"
        )
    total, count = graph.reduce("add", axes, *factors), math.prod(factors[0].shape[a] for a in axes)
    return graph.map("div", total, count)


def _drop(call: Call, reduced: View, axes: list[int]) -> View:
    if call.attribute("keepdims", 1):
        return reduced
    return reduced.permute([axis for axis in range(reduced.rank) if axis not in axes])


def _log_sum_exp(graph: Graph, axes: list[int], x: View) -> View:
    # Taking out the largest keeps the exponentials in range, unless it is infinite itself.
    most = float(np.finfo(x.dtype).max)
    largest = graph.clamp(graph.reduce("max", axes, x), -most, most)
    total = graph.reduce("add", axes, graph.map("exp", graph.map("sub", x, largest)))
    return graph.map("add", graph.map("log", total), largest)


_REDUCTIONS: dict[str, Callable[[Graph, list[int], View], View]] = {
    "Sum": lambda graph, axes, x: graph.reduce("add", axes, x),
    "Prod": lambda graph, axes, x: graph.reduce("mul", axes, x),
    "Max": lambda graph, axes, x: graph.reduce("max", axes, x),
    "Min": lambda graph, axes, x: graph.reduce("min", axes, x),
    "Mean": mean,
    "L1": lambda graph, axes, x: graph.reduce("add", axes, graph.map("abs", x)),
    "SumSquare": lambda graph, axes, x: graph.reduce("add", axes, x, x),
    "L2": lambda graph, axes, x: graph.map("sqrt", graph.reduce("add", axes, x, x)),
    "LogSum": lambda graph, axes, x: graph.map("log", graph.reduce("add", axes, x)),
    "LogSumExp": _log_sum_exp,
}


@converts(*(f"Reduce{name}" for name in _REDUCTIONS))
def _reduce(call: Call) -> Value:
    graph, x, name = call.graph, call.tensor(0), call.node.op_type.removeprefix("Reduce")
    axes = [within(axis, x.rank) for axis in call.numbers("axes", 1) or []]
    is_each_alone = not axes and call.attribute("noop_with_empty_axes")
    axes, dtype = axes or list(range(x.rank)), x.dtype
    wider = {"bool": "uint8", "float16": "float32"}.get(dtype, dtype)
    if "float" not in dtype and name in ("L2", "LogSum", "LogSumExp"):
        wider = "float64"
    x = graph.cast(x, wider)
    if is_each_alone:
        alone = _REDUCTIONS[name](graph, [x.rank], x.insert(x.rank, 1))
        return graph.cast(alone, dtype).permute(range(x.rank))
    return _drop(call, graph.cast(_REDUCTIONS[name](graph, axes, x), dtype), axes)


@converts("ArgMax", "ArgMin")
def _position_of_extreme(call: Call) -> Value:
    graph, x = call.graph, call.tensor(0)
    axis, is_last = call.axis(x.rank), call.attribute("select_last_index")
    is_hit = graph.map("equal", x, graph.reduce(call.node.op_type[3:].lower(), [axis], x))
    if "float" in x.dtype:
        is_hit = graph.map("or", is_hit, graph.map("is_nan", x))
    positions = graph.count(x.shape[axis]).insert(1, *[1] * (x.rank - axis - 1))
    hits = graph.map("where", is_hit, positions, 0 if is_last else x.shape[axis])
    return _drop(call, graph.reduce("max" if is_last else "min", [axis], hits), [axis])


@converts("CumSum")
def _running_sum(call: Call) -> Value:
    graph, axis = call.graph, within(int(call.constant(1).item()), len(call.value(0).shape))

    def directed(view: View) -> View:
        length = view.shape[-1]
        return (
            view.slice(view.rank - 1, length - 1, length, -1) if call.attribute("reverse") else view
        )

    x, options = (
        graph.whole(directed(call.tensor(0).move(axis, -1))),
        (call.attribute("exclusive", 0),),
    )
    return directed(
        graph.add(nodes.Sequential, x.shape, x.dtype, (x,), "running_sum", options)
    ).move(-1, axis)


@converts("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def _random(call: Call) -> Value:
    """A hash of each element's position, as a library keeps no state between calls."""
    graph, like = call.graph, call.value(0) if call.has(0) else None
    shape = tuple(call.attribute("shape") if like is None else like.shape)
    dtype = "float32" if like is None else str(like.dtype)
    dtype = dtype_name(call.attribute("dtype")) if call.attribute("dtype") else dtype
    positions = View(graph.count(1).base, shape, dense_strides(shape))

    def uniform(stream: int) -> View:
        seed = zlib.crc32(f"{call.attribute('seed')} {call.node.output[0]} {stream}".encode())
        bits = graph.map("add", graph.cast(positions, "uint32"), seed)
        for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
            bits = graph.map("mul", bits, factor)
            bits = graph.map("xor", bits, graph.map("shift_right", bits, 15))
        top = graph.cast(graph.map("shift_right", bits, 9), "float32")
        return graph.map("mul", graph.map("add", top, 0.5), 2.0**-23)

    if "Uniform" in call.node.op_type:
        start = call.attribute("low", 0.0)
        unit, scale = uniform(0), call.attribute("high", 1.0) - start
    else:
        radius = graph.map("sqrt", graph.map("mul", graph.map("log", uniform(0)), -2))
        unit = graph.map("mul", radius, graph.map("cos", graph.map("mul", uniform(1), 2 * math.pi)))
        start, scale = call.attribute("mean", 0.0), call.attribute("scale", 1.0)
    return graph.cast(graph.map("add", graph.map("mul", unit, scale), start), dtype)
