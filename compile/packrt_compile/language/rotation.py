"""Rotary positions, from Transformers' `rope_parameters`, in float32 as it computes them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import CompileError
from ..ir import nodes

_ORIGINAL = "original_max_position_embeddings"
_ANY_KIND = f"rope_type type rope_theta finetuned partial_rotary_factor {_ORIGINAL}".split()
_KINDS = {
    "default": "",
    "linear": "factor",
    "llama3": "factor low_freq_factor high_freq_factor",
    "yarn": "factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate",
    "longrope": "factor attention_factor short_factor long_factor",
}


def rotary(settings: Mapping[str, Any], width: int, context: int, is_long: bool) -> nodes.Rotary:
    """`width` elements of a head turn. `is_long` picks LongRoPE's second set of factors."""
    if (kind := settings["rope_type"]) not in _KINDS:
        raise CompileError(f"expected one of the RoPE types {', '.join(_KINDS)}, got {kind}")
    given = {name: value for name, value in settings.items() if value is not None}
    if (odd := sorted(given.keys() - {*_ANY_KIND, *_KINDS[kind].split()})) and kind != "default":
        raise CompileError(f"the RoPE type {kind} has no setting `{odd[0]}`; remove it, if unused")
    theta, steps = float(given["rope_theta"]), np.arange(0, width, 2, dtype="float32") / width
    frequencies, gain = 1 / (theta ** steps.astype("float64")).astype("float32"), 1.0
    original = given.get(_ORIGINAL, context)
    factor = given.get("factor", context / original)
    if kind == "linear":
        frequencies /= factor
    elif kind == "llama3":
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        kept = np.clip((original / (2 * np.pi / frequencies) - low) / (high - low), 0, 1)
        frequencies = (1 - kept) * frequencies / factor + kept * frequencies
    elif kind == "yarn":
        slowed = _yarn_ramp(given, width, theta, original)
        frequencies = slowed * frequencies / factor + (1 - slowed) * frequencies
        gain, both = _yarn_gain(factor, 1), [given.get(x) for x in ("mscale", "mscale_all_dim")]
        if all(both):
            gain = _yarn_gain(factor, both[0]) / _yarn_gain(factor, both[1])
    elif kind == "longrope":
        name = "long_factor" if is_long else "short_factor"
        if len(given[name]) != len(frequencies):
            raise CompileError(f"expected {len(frequencies)} of {name}, got {len(given[name])}")
        frequencies /= np.array(given[name], "float32")
        gain = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1
    return nodes.Rotary(
        tuple(frequencies.tolist()), theta, float(given.get("attention_factor", gain))
    )


def long_from(settings: Mapping[str, Any], context: int) -> int | None:
    """The length past which all of a sequence takes LongRoPE's second set of factors."""
    is_twofold = settings.get("rope_type") == "longrope" and settings[_ORIGINAL] < context
    return settings[_ORIGINAL] if is_twofold else None


def _yarn_gain(factor: float, weight: Any) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_ramp(given: Mapping[str, Any], width: int, theta: float, original: int) -> np.ndarray:
    """From 0 for pairs that turn often in the original context, to 1 for those that hardly do."""
    low, high = (
        width * math.log(original / (2 * math.pi * turns)) / (2 * math.log(theta))
        for turns in (given.get("beta_fast") or 32, given.get("beta_slow") or 1)
    )
    if given.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return np.clip((np.arange(width // 2, dtype="float32") - low) / (high - low or 1e-3), 0, 1)
