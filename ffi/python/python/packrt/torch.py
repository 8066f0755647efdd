"""A model as a PyTorch module."""

import itertools
import weakref
from typing import Any

import torch

from ._description import OPERATIONS, Ports
from ._native import Model

__all__ = ["wrap"]

# An operator's arguments cannot be objects, so a compiled graph knows a module by its number.
_MODULES: weakref.WeakValueDictionary[int, "_Wrapped"] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_SYMBOLIC = {**OPERATIONS, "Min": torch.sym_min, "Max": torch.sym_max}


def _call(number: int, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    module = _MODULES[number]
    given = dict(enumerate(x.detach() for x in inputs))
    outputs = module.model.run(given, function=module.ports.function).values()
    return [torch.from_dlpack(x) for x in outputs]


_operator = torch.library.custom_op("packrt::call", _call, mutates_args=())


@_operator.register_fake
def _plan(number: int, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    module, unknown = _MODULES[number], torch.library.get_ctx().new_dynamic_size
    shapes = module.ports.output_shapes([x.shape for x in inputs], _SYMBOLIC)
    kind, index = module.model.device.type, module.model.device.index
    return [
        torch.empty(
            [unknown() if size is None else size for size in shape],
            dtype=getattr(torch, port["dtype"]),
            device="cpu" if kind == "cpu" else torch.device(kind.replace("rocm", "cuda"), index),
        )
        for port, shape in zip(module.ports.outputs, shapes, strict=True)
    ]


class _Wrapped(torch.nn.Module):
    def __init__(self, model: Model, function: str) -> None:
        super().__init__()
        self.model, self.ports, self.number = model, Ports.of(model, function), next(_numbers)
        _MODULES[self.number] = self

    def forward(self, *args: torch.Tensor, **named: torch.Tensor) -> Any:
        inputs = self.ports.in_order(args, named)
        # Only the operator can say that it has no gradient.
        is_watched = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        call = _operator if is_watched or torch.compiler.is_compiling() else _call
        outputs = call(self.number, inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self.model, self.ports.function)

    def __deepcopy__(self, _: object) -> torch.nn.Module:
        return wrap(self.model, self.ports.function)


def wrap(model: Model, function: str = "main") -> torch.nn.Module:
    """A module that calls a model from packrt-compile, also under `torch.compile`.

    It takes the inputs by position or name, and gives a tensor or a tuple. It has no gradient.
    """
    return _Wrapped(model, function)
