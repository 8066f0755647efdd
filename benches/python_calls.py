"""Time a four-element kernel's call from Python, through packrt and through tvm_ffi.

Prints `case packrt_ns tvm_ns` for each round. It needs the package, apache-tvm and NumPy.
"""

import timeit
from pathlib import Path
from typing import Any

import numpy as np
import tvm  # noqa: F401 (the library needs its runtime's symbols)
import tvm_ffi

import packrt

LIBRARY = Path(__file__).resolve().parents[1] / "tests/fixtures/modern/kernels.so"
CALLS = 20_000


def arrays(offset: int) -> list[np.ndarray]:
    """Two inputs and an output, each `offset` bytes after a 64-byte boundary."""
    room = np.ones(64, "float32")
    start = (-room.ctypes.data % 64 + offset) // 4
    return [room[start + 16 * i :][:4] for i in range(3)]


def timer(runtime: Any, args: list[Any]) -> timeit.Timer:
    add = runtime.load_module(LIBRARY)["add_f32"]
    add(*args)
    assert np.from_dlpack(args[2]).tolist() == [2, 2, 2, 2]
    return timeit.Timer("add(a, b, c)", "add, a, b, c = given", globals={"given": (add, *args)})


def main(rounds: int = 50) -> None:
    cases: dict[str, tuple[list[Any], list[Any]]] = {
        "python_own_tensors": (
            [packrt.tensor(array) for array in arrays(0)],
            [tvm_ffi.from_dlpack(array) for array in arrays(0)],
        ),
        "python_numpy": (arrays(0), arrays(0)),
        # packrt copies these to give the kernel the alignment that it assumes; tvm_ffi does not.
        "python_numpy_misaligned": (arrays(16), arrays(16)),
    }
    for case, (ours, theirs) in cases.items():
        timers = timer(packrt, ours), timer(tvm_ffi, theirs)
        for _ in range(rounds):
            print(case, *(round(each.timeit(CALLS) / CALLS * 1e9) for each in timers))


if __name__ == "__main__":
    main()
