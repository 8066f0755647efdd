"""The operations of `Map` and `Reduce`, on numbers or vectors of them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from .code import Code, Expr, constant, convert, element_type, lanes_of, spread, vector_type

# Rational functions of x², to be multiplied by x. Fitted for a relative error of 3e-7 in float32.
_ERF = (
    3.92,
    (1.12837915, 0.190407232, 0.0527488283, 0.00376565106, 0.00028488371, 2.0500841e-06),
    (1.0, 0.502076757, 0.114109432, 0.0149692844, 0.0011625442, 3.80917339e-05),
)
_TANH = (
    9.0,
    (1.0, 0.133810244, 0.00349558668, 2.06090597e-05, 1.33546321e-08),
    (1.0, 0.4671434, 0.0258769766, 0.00032856325, 7.77654585e-07),
)
_LN2_HIGH = 355 / 512  # few bits, so that its multiples are exact
_ROUNDER = 1.5 * 2**23  # adding this leaves a float's nearest integer in its low bits


def _like(value: Expr, number: float) -> Expr:
    return spread(constant(number, element_type(value)), lanes_of(value))


def _is_constant(value: Expr) -> bool:
    return isinstance(getattr(value, "value", None), int | float | tirx.FloatImm | tirx.IntImm)


def _extreme(kind: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """TVM's `Max` and `Min` give their second operand if either is NaN."""

    def choose(a: Expr, b: Expr) -> Expr:
        if _is_constant(b) or "float" not in element_type(a):
            return kind(b, a)
        return kind(a, b) if _is_constant(a) else tirx.Select(tirx.isnan(a), a, kind(a, b))

    return choose


def _divide(a: Expr, b: Expr) -> Expr:
    if not element_type(a).startswith("int") or _is_constant(b):
        return tirx.Div(a, b)
    # The processor traps on the lowest integer over -1.
    negates = tirx.EQ(b, _like(b, -1))
    return tirx.Select(negates, _like(a, 0) - a, tirx.Div(a, tirx.Select(negates, _like(b, 1), b)))


def _boolean(logical: Callable[..., Expr], bitwise: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *args: (logical if element_type(args[0]) == "bool" else bitwise)(*args)


_OPERATIONS: dict[str, Callable[..., Expr]] = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": _divide,
    "max": _extreme(tirx.Max),
    "min": _extreme(tirx.Min),
    "equal": _boolean(lambda a, b: tirx.Select(a, b, tirx.Not(b)), tirx.EQ),
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "and": _boolean(tirx.And, tirx.bitwise_and),
    "or": _boolean(tirx.Or, tirx.bitwise_or),
    "xor": _boolean(lambda a, b: tirx.Select(a, tirx.Not(b), b), tirx.bitwise_xor),
    "not": _boolean(tirx.Not, tirx.bitwise_not),
    "shift_right": tirx.shift_right,
    "shift_left": tirx.shift_left,
    "where": tirx.Select,
    "is_nan": tirx.isnan,
    "round": tirx.nearbyint,
    "fmod": tirx.Mod,
    "pow": tirx.pow,
    "abs": lambda x: tirx.abs(x) if "float" in element_type(x) else tirx.Max(x, _like(x, 0) - x),
    **{name: getattr(tirx, name) for name in "sqrt log floor ceil sin cos exp erf tanh".split()},
}


def apply(code: Code, op: str, dtype: str, operands: Sequence[Expr]) -> Expr:
    lanes = max(map(lanes_of, operands))
    args = [spread(operand, lanes) for operand in operands]
    if op == "cast":
        [value] = args
        is_test = dtype == "bool"
        return tirx.Not(tirx.EQ(value, _like(value, 0))) if is_test else convert(value, dtype)
    if op in ("add", "sub", "mul") and dtype == "uint32":
        # TVM tells LLVM that these never wrap round.
        wide = (convert(arg, "uint64" if op == "mul" else "int64") for arg in args)
        return convert(_OPERATIONS[op](*wide), dtype)
    # The C library's functions take one number at a time.
    if op in ("exp", "erf", "tanh") and dtype in ("float32", "float16") and not code.is_gpu:
        x = code.let(convert(args[0], "float32"))
        result = _exp(code, x) if op == "exp" else _odd(code, x, *(_ERF if op == "erf" else _TANH))
        return convert(result, dtype)
    if op == "erf" and dtype == "float32":  # which Metal and Vulkan lack
        return _odd(code, args[0], *_ERF)
    if op == "erf" and not code.is_gpu:
        each = [tirx.Shuffle(args, [lane]) for lane in range(lanes)] if lanes > 1 else args
        results = [tirx.call_pure_extern(dtype, "erf", x) for x in each]
        return tirx.Shuffle(results, list(range(lanes))) if lanes > 1 else results[0]
    return _OPERATIONS[op](*args)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = _like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + _like(x, coefficient)
    return total


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return tirx.Min(_like(x, high), tirx.Max(_like(x, low), x))


def _odd(code: Code, x: Expr, limit: float, top: Sequence[float], bottom: Sequence[float]) -> Expr:
    x = code.let(_clamp(x, -limit, limit))
    square = code.let(x * x)
    return _clamp(tirx.Div(x * _polynomial(square, top), _polynomial(square, bottom)), -1, 1)


def _exp(code: Code, x: Expr) -> Expr:
    """Splits x into n ln 2 + r. Results that would be subnormal, and slow to use, are zero."""
    lowest, lanes = -86.5, lanes_of(x)
    bounded = code.let(_clamp(x, lowest, 89))
    shifted = code.let(bounded * _like(x, 1 / math.log(2)) + _like(x, _ROUNDER + 126))
    n = code.let(shifted - _like(x, _ROUNDER + 126))
    r = code.let(n * _like(x, _LN2_HIGH - math.log(2)) + (n * _like(x, -_LN2_HIGH) + bounded))
    bits = tirx.reinterpret(vector_type("int32", lanes), shifted)
    half_power = tirx.reinterpret(
        vector_type("float32", lanes), tirx.shift_left(bits, _like(bits, 23))
    )
    doubled = _polynomial(r, [2 / math.factorial(k) for k in range(7)])
    return tirx.Select(tirx.LT(x, _like(x, lowest)), _like(x, 0), doubled * half_power)


def identity(op: str, dtype: str) -> Expr:
    """What a reduction of no elements gives."""
    if op in ("add", "mul"):
        return constant(op == "mul", dtype)
    if "float" in dtype:
        return constant(math.inf if op in ("min", "trough") else -math.inf, dtype)
    return constant(np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max, dtype)


def combine(op: str, total: Expr, value: Expr) -> Expr:
    """One step of a reduction. `peak` and `trough` are quick extremes that overlook NaN."""
    quick = {"peak": tirx.Max, "trough": tirx.Min}
    return quick[op](value, total) if op in quick else _OPERATIONS[op](total, value)
