"""The operations of `Map` and `Reduce`, on numbers or vectors of them."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from tvm import tirx

from ..ir.nodes import Step
from .code import Code, Expr, constant, convert, element_type, lanes_of, ramp, spread, vector_type

# Rational functions of x², to be multiplied by x. Fitted for a relative error of 3e-7 in float32.
# At its limit each has passed 1, whatever the rounding, so its tails are exact.
_ERF = (
    4.2,
    (1.12837915, 0.190407232, 0.0527488283, 0.00376565106, 0.00028488371, 2.0500841e-06),
    (1.0, 0.502076757, 0.114109432, 0.0149692844, 0.0011625442, 3.80917339e-05),
)
_TANH = (
    9.7,
    (1.0, 0.133810244, 0.00349558668, 2.06090597e-05, 1.33546321e-08),
    (1.0, 0.4671434, 0.0258769766, 0.00032856325, 7.77654585e-07),
)
_LN2_HIGH = 355 / 512  # few bits, so that its multiples are exact
_C_LIBRARY = "tan asin acos atan sinh cosh asinh acosh atanh erf".split()
_ROUNDER = 1.5 * 2**23  # adding this leaves a float's nearest integer in its low bits


def _like(value: Expr, number: float) -> Expr:
    return spread(constant(number, element_type(value)), lanes_of(value))


def _is_constant(value: Expr) -> bool:
    return isinstance(getattr(value, "value", None), int | float | tirx.FloatImm | tirx.IntImm)


def _at_least(x: Expr, low: Expr) -> Expr:
    """It keeps an `x` that is NaN, which a GPU's own `max` would not."""
    return tirx.Select(tirx.LT(x, low), low, x)


def _at_most(x: Expr, high: Expr) -> Expr:
    return tirx.Select(tirx.LT(high, x), high, x)


def _extreme(
    of_integers: Callable[[Expr, Expr], Expr], bounded: Callable[[Expr, Expr], Expr]
) -> Callable[[Expr, Expr], Expr]:
    """The result is NaN if either operand is."""

    def choose(a: Expr, b: Expr) -> Expr:
        if "float" not in element_type(a):
            return of_integers(b, a)
        if _is_constant(b):
            return b if math.isnan(getattr(b.value, "value", b.value)) else bounded(a, b)
        return tirx.Select(tirx.isnan(a), a, bounded(b, a))

    return choose


def _wrapping(code: Code, op: str, a: Expr, b: Expr) -> Expr:
    """An integer that overflows wraps round. TVM tells LLVM that none does, and C assumes so."""
    dtype = element_type(a)
    bits = np.iinfo(dtype).bits
    if not code.uses_llvm:
        unsigned = f"uint{max(bits, 32)}"
        a, b = (
            constant(x.value % 2**bits, unsigned) if _is_constant(x) else convert(x, unsigned)
            for x in (a, b)
        )
        return convert(_OPERATIONS[op](a, b), dtype)
    # LLVM narrows it again.
    roomy = dtype if bits < 32 else f"{'u' * (op == 'mul' and dtype[0] == 'u')}int{2 * bits}"
    return convert(_OPERATIONS[op](convert(a, roomy), convert(b, roomy)), dtype)


def _signed_quotient(code: Code, a: Expr, b: Expr) -> Expr:
    """The processor traps on the lowest integer over -1."""
    negates = code.let(tirx.EQ(b, _like(b, -1)))
    quotient = tirx.Div(a, tirx.Select(negates, _like(b, 1), b))
    return tirx.Select(negates, _wrapping(code, "sub", _like(a, 0), a), quotient)


def _integer_power(code: Code, base: Expr, exponent: Expr) -> Expr:
    """By squaring, since a float cannot hold every result. `exponent` is not negative."""
    dtype, at = element_type(base), ramp(0, lanes_of(base))
    power, square = (code.scratch(lanes_of(base), dtype) for _ in range(2))
    code.store(power, at, constant(1, dtype))
    code.store(square, at, base)
    with code.loop(np.iinfo(element_type(exponent)).bits) as bit:
        shift = spread(convert(bit, element_type(exponent)), lanes_of(base))
        digit = tirx.bitwise_and(tirx.shift_right(exponent, shift), _like(exponent, 1))
        so_far, factor = (code.let(tirx.BufferLoad(buffer, [at])) for buffer in (power, square))
        more = _wrapping(code, "mul", so_far, factor)
        code.store(power, at, tirx.Select(tirx.EQ(digit, _like(digit, 0)), so_far, more))
        code.store(square, at, _wrapping(code, "mul", factor, factor))
    return tirx.BufferLoad(power, [at])


def _boolean(logical: Callable[..., Expr], bitwise: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *args: (logical if element_type(args[0]) == "bool" else bitwise)(*args)


_OPERATIONS: dict[str, Callable[..., Expr]] = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "max": _extreme(tirx.Max, _at_least),
    "min": _extreme(tirx.Min, _at_most),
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
    **{name: getattr(tirx, name) for name in "abs sqrt log floor ceil sin cos exp tanh".split()},
    **{name: getattr(tirx, name) for name in _C_LIBRARY},
}


def apply(code: Code, op: str, dtype: str, operands: Sequence[Expr]) -> Expr:
    lanes = max(map(lanes_of, operands))
    args = [spread(operand, lanes) for operand in operands]
    if op == "cast":
        is_bits = dtype == "bfloat16" and code.uses_llvm
        return to_bfloat16(code.let(args[0])) if is_bits else _cast(args[0], dtype)
    if op == "bits":
        return tirx.reinterpret(vector_type(dtype, lanes), code.let(args[0]))
    if "int" in dtype:
        return _on_integers(code, op, args)
    if op in code.own_functions and dtype == "float32":
        return code.own_functions[op](code, *map(code.let, args))
    if op in ("exp", "quick_exp") and dtype == "float32" and code.uses_llvm:
        return (exponential if op == "exp" else _quick_exp)(code, code.let(args[0]))
    if op == "tanh" and dtype == "float32":  # some drivers' own never reaches 1
        return _odd(code, args[0], *_TANH)
    if op == "erf" and dtype == "float32":  # which Metal and Vulkan lack
        return _odd(code, args[0], *_ERF)
    if op in (*_C_LIBRARY, "tanh") and code.uses_llvm:  # TVM's own formulas for these are rough
        each = [tirx.Shuffle(args, [lane]) for lane in range(lanes)] if lanes > 1 else args
        name = f"{op}f" if dtype == "float32" else op
        results = [tirx.call_pure_extern(dtype, name, x) for x in each]
        return tirx.Shuffle(results, list(range(lanes))) if lanes > 1 else results[0]
    return _OPERATIONS[op.removeprefix("quick_")](*args)


def all_steps(code: Code, steps: Sequence[Step], values: list[Expr]) -> list[Expr]:
    """The values, followed by each step's result."""
    for op, dtype, positions in steps:
        result = apply(code, op, dtype, [values[at] for at in positions])
        values = [*values, code.let(result, is_link=True)]
    return values


def apply_steps(code: Code, steps: Sequence[Step], values: list[Expr]) -> Expr:
    return all_steps(code, steps, values)[-1]


def to_bfloat16(x: Expr) -> Expr:
    """Its bits. A tie goes to the even side."""
    bits = tirx.reinterpret(vector_type("uint32", lanes_of(x)), x)
    rounded = bits + _like(bits, 0x7FFF) + (bits >> _like(bits, 16) & _like(bits, 1))
    return convert(
        tirx.Select(tirx.isnan(x), _like(bits, 0x7FC0), rounded >> _like(bits, 16)), "uint16"
    )


def from_bfloat16(bits: Expr) -> Expr:
    wide = convert(bits, "uint32")
    return tirx.reinterpret(vector_type("float32", lanes_of(bits)), wide << _like(wide, 16))


def as_number(code: Code, dtype: str, stored: Expr) -> Expr:
    """A CPU holds a bfloat16 as its bits."""
    return from_bfloat16(stored) if dtype == "bfloat16" and code.uses_llvm else stored


def _cast(value: Expr, dtype: str) -> Expr:
    if dtype == "bool":
        return tirx.Not(tirx.EQ(value, _like(value, 0)))
    if "float" in element_type(value) and dtype in ("int8", "uint8", "int16", "uint16", "uint32"):
        # A float that is out of range then wraps round, as in ONNX Runtime and PyTorch.
        value = convert(value, "int64" if dtype == "uint32" else "int32")
    return convert(value, dtype)


def _on_integers(code: Code, op: str, args: list[Expr]) -> Expr:
    is_signed = element_type(args[0]).startswith("int")
    if op in ("add", "sub", "mul"):
        return _wrapping(code, op, *args)
    if op == "abs":
        [x] = args
        return tirx.Max(x, code.let(_wrapping(code, "sub", _like(x, 0), x))) if is_signed else x
    if op == "div" and not code.uses_llvm:  # where a divisor of zero is reported only later
        divisor = code.let(args[1])
        args[1] = code.let(
            tirx.Select(tirx.EQ(divisor, _like(divisor, 0)), _like(divisor, 1), divisor)
        )
    if op == "div" and is_signed:
        return _signed_quotient(code, *args)
    return _integer_power(code, *args) if op == "pow" else _OPERATIONS[op](*args)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = _like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + _like(x, coefficient)
    return total


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return _at_most(_at_least(x, _like(x, low)), _like(x, high))


def _odd(code: Code, x: Expr, limit: float, top: Sequence[float], bottom: Sequence[float]) -> Expr:
    x = code.let(_clamp(code.let(x), -limit, limit), is_link=True)
    square = code.let(x * x)
    ratio = code.quick_quotient(x * polynomial(square, top), polynomial(square, bottom))
    return _clamp(code.let(ratio, is_link=True), -1, 1)


def _split(code: Code, x: Expr, bias: int) -> tuple[Expr, Expr]:
    """Writes x as n ln 2 + r. Gives integers whose low bits are n + `bias`, and twice e^r."""
    shifted = code.let(x * _like(x, 1 / math.log(2)) + _like(x, _ROUNDER + bias))
    n = code.let(shifted - _like(x, _ROUNDER + bias))
    r = code.let(n * _like(x, _LN2_HIGH - math.log(2)) + (n * _like(x, -_LN2_HIGH) + x))
    bits = tirx.reinterpret(vector_type("int32", lanes_of(x)), shifted)
    return bits, polynomial(r, [2 / math.factorial(k) for k in range(7)])


def _with_exponent(bits: Expr) -> Expr:
    floats = vector_type("float32", lanes_of(bits))
    return tirx.reinterpret(floats, tirx.shift_left(bits, _like(bits, 23)))


def exponential(code: Code, x: Expr) -> Expr:
    """The power of two comes as two factors, so that the result may be subnormal."""
    is_zero = tirx.LT(x, _like(x, -104))
    bits, doubled = _split(code, code.let(_clamp(x, -104, 89)), 253)
    bits = code.let(bits)
    half = code.let(tirx.shift_right(bits, _like(bits, 1)))
    # Masked elements are common, and some processors are slow to underflow.
    last = tirx.Select(is_zero, _like(x, 0), _with_exponent(bits - half))
    return doubled * _with_exponent(half) * last


def _quick_exp(code: Code, x: Expr) -> Expr:
    """Results that would be subnormal, and slow to use, are zero."""
    lowest = -86.5
    bits, doubled = _split(code, code.let(_clamp(x, lowest, 89)), 126)
    return tirx.Select(tirx.LT(x, _like(x, lowest)), _like(x, 0), doubled * _with_exponent(bits))


def identity(op: str, dtype: str) -> Expr:
    """What a reduction of no elements gives."""
    if op in ("add", "mul"):
        return constant(op == "mul", dtype)
    if "float" in dtype:
        return constant(math.inf if op in ("min", "trough") else -math.inf, dtype)
    return constant(np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max, dtype)


def combine(code: Code, op: str, total: Expr, value: Expr) -> Expr:
    """One step of a reduction. `peak` and `trough` are quick extremes that overlook NaN."""
    quick = {"peak": tirx.Max, "trough": tirx.Min}
    if op in quick:
        return quick[op](value, total)
    return apply(code, op, element_type(total), [total, value])


def product(code: Code, factors: Sequence[Expr], dtype: str) -> Expr:
    return reduce(lambda a, b: combine(code, "mul", a, b), (convert(x, dtype) for x in factors))
