"""Shared by the export scripts: output folder, seeded data and .npy files."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import numpy as np

SEED = 20240101
# Without -mcpu the code runs on any x86-64 machine. This LLVM predates the x86-64-vN
# names, so each is given as the first processor of that level.
LEVELS = {"x86-64-v2": "nehalem", "x86-64-v3": "haswell", "x86-64-v4": "skylake-avx512"}
MCPU = os.environ.get("EXPORT_MCPU")
TRIPLE = os.environ.get("EXPORT_TRIPLE", "x86_64-linux-gnu")
HOST = f"llvm -mtriple={TRIPLE}" + (f" -mcpu={LEVELS.get(MCPU, MCPU)}" if MCPU else "")


def out_dir() -> Path:
    """Return the folder named on the command line (the first argument), creating it."""
    path = Path(sys.argv[1])
    path.mkdir(parents=True, exist_ok=True)
    return path


def uniform(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Return float32 values drawn from [-1, 1)."""
    return rng.uniform(-1.0, 1.0, shape).astype("float32")


def save_case(out: Path, case: str, /, **arrays: np.ndarray) -> None:
    """Write each array to data/CASE.NAME.npy."""
    folder = out / "data"
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"{case}.{name}.npy", array)
