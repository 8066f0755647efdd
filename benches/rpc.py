"""Times TVM 0.27's client against `packrt serve` and against TVM's own server, in turn.

Usage: rpc.py PACKRT_COMMAND   It prints each case's name and both sides' nanoseconds, each round.
"""

import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import rpc

KERNELS = Path(__file__).resolve().parent.parent / "tests/fixtures/modern/kernels.so"
ROUNDS = 7


def median_ns(action: Callable[[], Any], times: int) -> float:
    def once() -> int:
        start = time.perf_counter_ns()
        action()
        return time.perf_counter_ns() - start

    return statistics.median(once() for _ in range(times))


def measure(port: int) -> dict[str, float]:
    def open_session() -> float:
        # The server has cleared up after the session before.
        time.sleep(0.05)
        return median_ns(lambda: rpc.connect("127.0.0.1", port), 1)

    figures = {"open": statistics.median(open_session() for _ in range(5))}
    remote = rpc.connect("127.0.0.1", port)
    remote.upload(str(KERNELS))
    kernels, device = remote.load_module(KERNELS.name), remote.cpu()
    add, small = kernels["add_f32"], tvm.runtime.tensor(np.ones(4, "float32"), device)
    figures["call"] = median_ns(lambda: add(small, small, small), 2000)

    host = tvm.runtime.tensor(np.ones(16 << 20, "float32"))
    large = host.copyto(device)
    figures["copy_in"] = median_ns(lambda: host.copyto(large), 3)
    figures["copy_out"] = median_ns(lambda: large.copyto(host), 3)

    x, out = (tvm.runtime.tensor(np.ones(1 << 16, "float32"), device) for _ in range(2))
    timer = kernels.time_evaluator("add_f32", device, number=1, repeat=5, min_repeat_ms=20)
    return {**figures, "evaluator": timer(x, x, out).median * 1e9}


def main() -> None:
    theirs = rpc.Server("127.0.0.1", 19300, 19399, silent=True)
    ours = subprocess.Popen([sys.argv[1], "serve", "--port=0"], stderr=subprocess.PIPE, text=True)
    try:
        assert ours.stderr
        port = int(re.findall(r"\d+", ours.stderr.readline())[-1])
        rounds = [(measure(port), measure(theirs.port)) for _ in range(ROUNDS)]
    finally:
        ours.terminate()
        theirs.terminate()
    for first, second in rounds:
        for name in first:
            print(name, first[name], second[name])


if __name__ == "__main__":
    main()
