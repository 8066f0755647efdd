"""Pickled forms.

Stored pickles name this module and its `restore_*` functions, so those keep their names. Each takes
the form's version first, and goes on reading every version that was ever written.
"""

import pickle
import tempfile
import warnings
from pathlib import Path
from typing import Any

from ._native import Model, Module, Tensor, _tensor_over_buffer, load_module, tensor
from ._values import Weights

_VERSION = 1

_Reduced = tuple[Any, tuple[Any, ...]]


def _check(what: str, version: object) -> None:
    if version != _VERSION:
        raise pickle.UnpicklingError(
            f"expected a pickled {what} of version {_VERSION}, got version {version!r}; "
            "a newer packrt may read it"
        )


def reduce_tensor(source: Tensor, protocol: int) -> _Reduced:
    packed = memoryview(source._packed())
    data = pickle.PickleBuffer(packed) if protocol >= 5 else packed.tobytes()
    return restore_tensor, (_VERSION, source.shape, str(source.dtype), str(source.device), data)


def restore_tensor(version: int, *fields: Any) -> Tensor:
    _check("tensor", version)
    shape, dtype, device, data = fields
    shared = _tensor_over_buffer(data, shape, dtype)
    # Data from within the pickle is not aligned for kernels. Out-of-band data is meant for sharing.
    return tensor(shared, device) if isinstance(data, bytes | bytearray) else shared.to(device)


def reduce_module(content: bytes, forbid_staging: bool) -> _Reduced:
    return restore_module, (_VERSION, content, forbid_staging)


def restore_module(version: int, *fields: Any) -> Module:
    _check("module", version)
    content, forbid_staging = fields
    # The module keeps the deleted file, so it can be pickled again without holding the bytes.
    with tempfile.TemporaryDirectory(prefix="packrt-") as folder:
        path = Path(folder, "unpickled.so")
        path.write_bytes(content)
        return load_module(path, forbid_staging=forbid_staging)


def reduce_model(
    module: Module,
    device: str,
    graph: str | None,
    weights: dict[str, Tensor] | None,
    bytecode: bytes | None,
    limits: tuple[int | None, int | None],
) -> _Reduced:
    if limits != (None, None):
        return restore_limited_model, (_VERSION, module, device, graph, weights, bytecode, *limits)
    if bytecode is not None:
        return restore_relay_model, (_VERSION, module, device, bytecode, weights)
    return restore_model, (_VERSION, module, device, graph, weights)


def restore_model(version: int, *fields: Any) -> Model:
    _check("model", version)
    module, device, graph, weights = fields
    try:
        return Model(module, device, graph_json=graph, weights=weights)
    except ValueError:
        if graph is not None or not weights:
            raise
    # Release 0.1.0 bound weights of unknown order by their names, which is how they are stored.
    model = Model(module, device, weights=list(weights.values()))
    warnings.warn(
        "this model was pickled with its weights in a guessed order; check its results, or bind "
        "them again in the right order",
        stacklevel=2,
    )
    return model


def restore_relay_model(version: int, *fields: Any) -> Model:
    _check("model", version)
    module, device, bytecode, weights = fields
    return Model(module, device, bytecode=bytecode, weights=weights)


def restore_limited_model(version: int, *fields: Any) -> Model:
    _check("model", version)
    module, device, *values = fields
    names = "graph_json", "weights", "bytecode", "threads", "memory_limit"
    return Model(module, device, **dict(zip(names, values, strict=True)))


def reduce_weights(tensors: dict[str, Tensor], metadata: dict[str, str]) -> _Reduced:
    return restore_weights, (_VERSION, tensors, metadata, None)


def restore_weights(version: int, *fields: Any) -> Weights:
    _check("set of weights", version)
    tensors, metadata, _ = fields
    return Weights(tensors, metadata)
