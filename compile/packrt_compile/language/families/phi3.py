"""Phi-3, which joins its matrices, and may turn only a part of each head."""

from typing import Any

from ...ir.view import View
from ..network import Network, split
from .llama import Llama


class Phi3(Llama, types=("phi3",)):
    def project(self, net: Network, x: View, name: str, widths: list[int]) -> list[View]:
        return split(net.linear(x, {f"{name}.qkv_proj": sum(widths)}, has_bias=False)[0], widths)

    def mlp(self, net: Network, x: View, name: str) -> View:
        inner = self.config.intermediate_size
        [both] = net.linear(x, {f"{name}.gate_up_proj": 2 * inner}, has_bias=False)
        gate, up = split(both, [inner, inner])
        gated = net.graph.map("mul", net.activate(gate, self.activation()), up)
        return net.linear(gated, {f"{name}.down_proj": x.shape[1]}, has_bias=False)[0]

    def turned_width(self, settings: Any) -> int:
        return int(self.head_width() * settings.get("partial_rotary_factor", 1))
