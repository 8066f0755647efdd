"""Times whole calls by the host's clock, and kernels by the GPU's."""

import json
import re
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

import packrt

BY_THE_HOST = "\nPyTorch's profiler saw no kernel, so each time includes a launch and a wait."


def peer_of(device: str, size: str) -> torch.device:
    """Where PyTorch runs. In a rehearsal, that is the CPU unless it has a GPU."""
    if size == "tiny" and not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(packrt.device(device).index)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    return torch.device("cuda")


def waiting_for(peer: torch.device) -> Callable[[], None]:
    return torch.cuda.synchronize if peer.type == "cuda" else lambda: None


def seconds(call: Callable[[], object], wait: Callable[[], None]) -> float:
    """The median over half a second, after the calls that compile and record."""
    times: list[float] = []
    while len(times) < 9 or sum(times[4:]) < 0.5:
        started = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - started)
    return statistics.median(times[4:])


def traced(call: Callable[[], object], calls: int = 10) -> dict[str, float]:
    """Seconds in each kernel for one warm call. PyTorch's profiler sees packrt's kernels too."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    found: dict[str, float] = defaultdict(float)
    events = (x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA)
    last_end = 0.0
    for event in sorted(events, key=lambda event: event.time_range.end):
        # The device's kernels of `product_3` are `product_3_0` and so on.
        name, span = re.sub(r"(_\d+)_\d+$", r"\1", event.name), event.time_range
        # A kernel may start early, and then waits for the one before it.
        found[name] += (span.end - max(span.start, last_end)) / 1e6 / calls
        last_end = span.end
    return dict(found)


def in_kernels(
    model: packrt.Model,
    library: Path,
    weights: Mapping[str, np.ndarray],
    inputs: Sequence[np.ndarray],
) -> tuple[dict[str, float], bool]:
    """Seconds in each kernel, and whether the GPU's own clock gave them."""
    if torch.cuda.is_available():
        call = partial(model["main"], *(packrt.tensor(x, model.device) for x in inputs))
        for _ in range(3):
            call()
        found = traced(call)
        if any(name.startswith("product_") for name in found):
            return found, True
    with tempfile.TemporaryDirectory() as scratch:
        packrt.save_weights(params := Path(scratch, "weights.safetensors"), weights)
        np.savez(given := Path(scratch, "inputs.npz"), *inputs)
        device = f"{model.device.type}:{model.device.index}"
        options = "--device", device, "--runs", "5", "--profile", "--json"
        command = Path(__file__).with_name("packrt"), "bench", library, given, "--params", params
        kernels = json.loads(subprocess.check_output([*command, *options]))["kernels"]
    return {kernel["name"]: kernel["ms"] / 1e3 for kernel in kernels}, False


def late(values: torch.Tensor) -> torch.Tensor:
    """A copy that the current stream only makes after some 50 ms."""
    copy = torch.zeros_like(values)
    torch.cuda._sleep(100_000_000)
    return copy.copy_(values)
