"""A model as a JAX function."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ._description import Ports
from ._native import Model, use_raw_stream
from ._values import InputError

__all__ = ["wrap"]


def wrap(model: Model, function: str = "main") -> Callable[..., Any]:
    """A function that calls a model from packrt-compile, also under `jax.jit` and `jax.vmap`.

    It takes the inputs by position or name, and gives an array or a tuple. It has no gradient.
    Unless JAX's 64-bit types are on, 32-bit ones stand in for them, by a copy.
    """
    ports = Ports.of(model, function)
    wanted = [np.dtype(port["dtype"]) for port in ports.inputs]
    given = [np.dtype(port["dtype"]) for port in ports.outputs]

    def fill(context: Any, outputs: list[Any], *inputs: Any) -> None:
        arrays = {
            at: x if x.dtype == dtype else np.asarray(x).astype(dtype)
            for at, (x, dtype) in enumerate(zip(inputs, wanted, strict=True))
        }
        # A bare capsule counts as writable.
        direct = {at: x.__dlpack__() for at, x in enumerate(outputs) if x.dtype == given[at]}
        if model.device.type in ("cuda", "rocm"):
            with use_raw_stream(model.device, context.stream):
                results = model.run(arrays, function=function, out=direct)
        else:
            results = model.run(arrays, function=function, out=direct)
        for at, result in enumerate(results.values()):
            if at not in direct:
                np.asarray(outputs[at])[...] = result.numpy()

    def call(*args: Any, **named: Any) -> Any:
        inputs = [*map(jax.numpy.asarray, ports.in_order(args, named))]
        for port, x, dtype in zip(ports.inputs, inputs, wanted, strict=True):
            if x.dtype != jax.dtypes.canonicalize_dtype(dtype):
                raise InputError(f"input `{port['name']}`: expected {dtype}, got {x.dtype}")
        shapes = ports.output_shapes([x.shape for x in inputs])
        if unknown := [p["name"] for p, s in zip(ports.outputs, shapes, strict=True) if None in s]:
            raise ValueError(
                f"{function}: JAX needs the shape of `{unknown[0]}` before the call, and the "
                "library does not give it; if no input's values decide it, compile the model again"
            )
        types = [
            jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
            for shape, dtype in zip(shapes, given, strict=True)
        ]
        outputs = buffer_callback(fill, types, vmap_method="sequential")(*inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return jax.jit(call)
