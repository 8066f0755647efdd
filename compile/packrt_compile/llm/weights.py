"""The tensors that a library takes, in their order."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..targets import Machine
from .families import Affine, Network
from .packing import Packing


@dataclass
class Weight:
    name: str
    shape: list[int]
    dtype: str
    make: Callable[[], np.ndarray]


@dataclass
class Stored:
    """Where a matrix or a norm is in the list of weights."""

    places: list[int]  # of the weight, and then any bias
    packing: Packing | None


def table_bits(bits: int) -> int:
    """The embedding and the logits suffer most from rounding, so they keep 8 bits."""
    return max(bits, 8)


class Weights:
    def __init__(self, network: Network, bits: int, machine: Machine) -> None:
        self.all: list[Weight] = []
        self._stored: dict[int, Stored] = {}
        self._machine = machine
        self._add("embedding", network.embedding, table_bits(bits))
        if network.positions:
            self._add("positions", network.positions)
        for number, layer in enumerate(network.layers):
            for name in ("attention_norm", "qkv", "output", "mlp_norm", "up", "down"):
                part_bits = None if name.endswith("norm") else bits
                is_gated = network.is_gated and name == "up"
                self._add(f"layers.{number}.{name}", getattr(layer, name), part_bits, is_gated)
        self._add("norm", network.norm)
        if network.head:
            self._add("head", network.head, table_bits(bits))

    def __getitem__(self, part: Affine) -> Stored:
        return self._stored[id(part)]

    def _add(
        self, name: str, part: Affine, bits: int | None = None, is_gated: bool = False
    ) -> None:
        packing = Packing.of(part.shape, bits, self._machine, is_gated) if bits else None
        if packing:
            weight = packing.shape, packing.dtype, lambda: packing.pack(part.weight())
            bias = [packing.panels, packing.width], "float32", lambda: packing.arrange(part.bias())
        else:
            weight = list(part.shape), "float32", part.weight
            bias = list(part.shape), "float32", part.bias
        new = [Weight(f"{name}.weight", *weight), Weight(f"{name}.bias", *bias)][
            : 1 + part.has_bias
        ]
        self._stored[id(part)] = Stored([len(self.all) + n for n in range(len(new))], packing)
        self.all += new
