"""A weight in a model's files, which is read only when it is needed."""

from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]
    parts: Callable[[], np.ndarray] | None = None  # as `encodings.PARTS`, if it is quantised


def spelling(name: str, names: Container[str], prefix: str) -> str | None:
    """A body that was saved alone lacks the prefix."""
    spellings = name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}"
    return next((one for one in spellings if one in names), None)
