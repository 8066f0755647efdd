"""Run what Apache TVM compiles, on NumPy, PyTorch and JAX arrays.

For example::

    kernels = packrt.load_module("kernels.so")
    kernels["add"](a, b, out)

    model = packrt.Model(packrt.load_module("model.so"))
    scores = model["main"](images).numpy()
"""

from ._classes import get_class
from ._containers import Dict, List
from ._native import (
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
from ._values import InputError, Shape, Weights, dtype

__all__ = [
    "Device",
    "Dict",
    "Function",
    "Generation",
    "InputError",
    "LanguageModel",
    "List",
    "Model",
    "Module",
    "Object",
    "Shape",
    "Stream",
    "Tensor",
    "Weights",
    "__version__",
    "device",
    "devices",
    "dtype",
    "empty",
    "from_dlpack",
    "get_class",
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
