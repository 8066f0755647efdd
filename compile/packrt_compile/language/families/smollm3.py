"""SmolLM3, some of whose layers have no positions."""

from ...ir import nodes
from .llama import Llama


class SmolLm3(Llama, types=("smollm3",)):
    def rotation(self, number: int, is_long: bool) -> nodes.Rotary | None:
        rotation = super().rotation(number, is_long)
        return rotation if self.config.no_rope_layers[number] else None
