"""Files and helpers that the tests share."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parents[2]
MODERN = ROOT / "tests/fixtures/modern"
CLASSIC = ROOT / "tests/fixtures/classic"
GPU = ROOT / "tests/fixtures/gpu"
CHAT = ROOT / "tests/fixtures/llm/chat"
DIGITS = ROOT / "examples/assets/digits.so"


def placed(values: np.ndarray, offset: int = 0) -> np.ndarray:
    """A copy that starts `offset` bytes after a 64-byte boundary."""
    room = np.zeros(values.nbytes + 128, "u1")
    start = -room.ctypes.data % 64 + offset
    copy = room[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def read_case(path: Path) -> tuple[list[Any], list[np.ndarray]]:
    """The inputs and outputs that a fixture's exporter recorded."""
    case = json.loads(path.read_text())

    def load(entry: Any) -> Any:
        return np.load(path.parent / entry["file"]) if isinstance(entry, dict) else entry

    return [load(entry) for entry in case["inputs"]], [load(entry) for entry in case["outputs"]]


def run_python(source: str, cwd: Path | None = None, timeout: int = 60) -> str:
    """Runs a script in a new interpreter, which must exit cleanly, and gives its output."""
    path = os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(source)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "panicked" not in done.stderr
    assert "Exception ignored" not in done.stderr
    return done.stdout


def blocks(page: str, language: str) -> list[str]:
    found = re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S)
    assert found, f"{page} has no {language}"
    return found


class Producer:
    """Offers an array through `__dlpack__` alone, and records how it was asked."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.requests: list[dict[str, Any]] = []

    def __dlpack__(self, **options: Any) -> Any:
        self.requests.append(options)
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()


class LegacyProducer(Producer):
    """A producer from before DLPack 1.0."""

    def __dlpack__(self, stream: int | None = None) -> Any:  # type: ignore[override]
        return self.array.__dlpack__(stream=stream)
