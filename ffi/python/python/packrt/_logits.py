"""Hands a generation's logits to Python code."""

from collections.abc import Callable
from typing import Any

from ._native import Tensor


def in_place(adjust: Callable[[list[int], Any], Any]) -> Callable[[tuple[int, ...], Tensor], None]:
    if not callable(adjust):
        raise TypeError(f"expected adjust_logits to be callable, got {type(adjust).__name__}")

    def call(tokens: tuple[int, ...], tensor: Tensor) -> None:
        logits = tensor.numpy()
        result = adjust(list(tokens), logits)
        if result is None:
            return
        shape = tuple(getattr(result, "shape", ()))
        if shape != logits.shape:
            raise ValueError(f"expected logits of the shape {logits.shape} or None, got {shape}")
        logits[:] = result

    return call
