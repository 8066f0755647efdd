"""Qwen2, which has biases, and Qwen3, which has a norm of each head."""

from ...ir.view import View
from ..network import Network
from .llama import Llama


class Qwen2(Llama, types=("qwen2",)):
    def project(self, net: Network, x: View, name: str, widths: list[int]) -> list[View]:
        columns = {f"{name}.{part}_proj": n for part, n in zip("qkv", widths, strict=True)}
        return net.linear(x, columns, has_bias=True)


class Qwen3(Llama, types=("qwen3",)):
    def heads(self, net: Network, x: View, name: str) -> View:
        return self.norm(net, super().heads(net, x, name), f"{name}_norm")
