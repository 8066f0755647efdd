"""Runs a library: on packrt if that is installed, and otherwise on TVM's runtime."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tvm
from tvm import relax

from ..errors import CompileError, Unchecked
from ..ir.program import PAGE
from ..targets.choice import runs_here
from ..targets.machine import Machine


class Loaded:
    """A library and its weights, on a device of packrt's, or on TVM's runtime if there is none."""

    def __init__(self, library: Path, weights: Path | None, device: str | None = None) -> None:
        self.cache: Any = None
        self.weights: Any = None
        if device is None:
            self.functions = relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())
            self._find, self._shape = tvm.get_global_func, tvm.runtime.ShapeTuple
            self.tensor = tvm.runtime.tensor
        else:
            import packrt

            self.functions = packrt.Model(packrt.load_module(library), device)
            self._find, self._shape = packrt.get_global_func, packrt.Shape
            self.tensor = lambda array: packrt.tensor(array, device=device)
        names = [weight["name"] for weight in json.loads(self.functions["_metadata"]())["params"]]
        if weights and device:
            self.weights = tuple(
                map(packrt.load_weights(weights, device=device).__getitem__, names)
            )
        elif weights and weights.is_dir():
            self.builtin("tensor_cache.load", str(weights), 1, 0)
            self.weights = self.builtin("param_array_from_cache_by_name_unpacked", *names)
            self.builtin("tensor_cache.clear")
        elif weights:
            arrays = safetensors.numpy.load_file(weights)
            self.weights = [self.tensor(arrays.pop(name)) for name in names]

    def call(self, name: str, *arguments: Any) -> Any:
        return self.functions[name](*arguments, *([] if self.weights is None else [self.weights]))

    def builtin(self, name: str, *arguments: Any) -> Any:
        """A list travels as a shape."""
        values = (self._shape(a) if isinstance(a, list) else a for a in arguments)
        return self._find(f"vm.builtin.{name}")(*values)

    def create_cache(self, sequences: int, capacity: int, chunk: int, slides: bool = False) -> None:
        sizes = [self._shape([n]) for n in (sequences, capacity, chunk, PAGE, int(slides))]
        self.cache = self.functions["create_tir_paged_kv_cache"](*sizes)

    def forward(self, name: str, batch: dict[int, list[int]], *tree: list[int]) -> np.ndarray:
        """Adds tokens to a language model's sequences as an engine does. Gives rows of logits."""
        lengths = [len(tokens) for tokens in batch.values()]
        x = self.call("embed", self.tensor(np.concatenate([*batch.values()], dtype="int32")))
        leading = [len(batch), 1] if name == "batch_decode" else [1, sum(lengths)]
        inputs = [self.builtin("reshape", x, [*leading, x.shape[1]])]
        if name == "batch_prefill":
            inputs.append(self.tensor(np.cumsum(lengths, dtype="int32") - 1))
        self.builtin("kv_state_begin_forward", self.cache, [*batch], lengths, *tree)
        logits, _ = self.call(name, *inputs, self.cache)
        self.builtin("kv_state_end_forward", self.cache)
        return logits.numpy().reshape(-1, logits.shape[2])


def load(library: Path, weights: Path | None, machine: Machine) -> Loaded:
    """TVM's wheels can run nothing on a GPU, and hold a library's weights several times over."""
    if not runs_here(machine):
        raise Unchecked("this machine cannot run code for that processor or system")
    is_on_host = machine.device.shares_memory
    device = machine.device.name if importlib.util.find_spec("packrt") or not is_on_host else None
    try:
        return Loaded(library, weights, device)
    except Exception as error:
        if is_on_host:
            raise CompileError(f"the library does not load: {error}") from error
        raise Unchecked(f"that needs the packrt package and a device: {error}") from error


def failure(error: Exception, place: str) -> Exception:
    """What a library's error means for the check. It may be meant for a better device than this."""
    if isinstance(error, NotImplementedError):
        return Unchecked(f"this machine's device cannot run it: {str(error).splitlines()[0]}")
    return CompileError(f"the library fails where {place}: {error}")
