"""Run what Apache TVM compiles, on NumPy, PyTorch and JAX arrays.

For example::

    kernels = packrt.load_module("kernels.so")
    kernels["add"](a, b, out)

    model = packrt.Model(packrt.load_module("model.so"))
    scores = model["main"](images).numpy()
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._classes import get_class
from ._containers import Dict, List
from ._native import (
    Cancellation,
    Device,
    Function,
    Generation,
    LanguageModel,
    Model,
    Module,
    Object,
    Stream,
    Tensor,
    __version__,
    device,
    devices,
    empty,
    from_dlpack,
    get_global_func,
    list_global_func_names,
    load_module,
    load_weights,
    remove_global_func,
    save_weights,
    set_thread_count,
    tensor,
    thread_count,
    use_raw_stream,
)
from ._registry import register_global_func
from ._session import (
    ExecutionMode,
    GraphOptimizationLevel,
    InferenceSession,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_available_providers,
    get_device,
)
from ._values import CancelledError, InputError, Piece, Shape, Weights, dtype

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """These two import their frameworks, so they wait until they are used."""
        if name in ("jax", "torch"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Cancellation",
    "CancelledError",
    "Device",
    "Dict",
    "ExecutionMode",
    "Function",
    "Generation",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "LanguageModel",
    "List",
    "Model",
    "Module",
    "Object",
    "Piece",
    "RunOptions",
    "SessionOptions",
    "Shape",
    "Stream",
    "Tensor",
    "Weights",
    "__version__",
    "device",
    "devices",
    "disable_telemetry_events",
    "dtype",
    "empty",
    "from_dlpack",
    "get_available_providers",
    "get_class",
    "get_device",
    "get_global_func",
    "list_global_func_names",
    "load_module",
    "load_weights",
    "register_global_func",
    "remove_global_func",
    "save_weights",
    "set_thread_count",
    "tensor",
    "thread_count",
    "use_raw_stream",
]
