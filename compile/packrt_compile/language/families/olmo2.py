"""OLMo 2, which has its norms after each block, and across all heads of the queries and keys."""

from ...ir.view import View
from ..network import Network
from .llama import Llama


class Olmo2(Llama, types=("olmo2",)):
    def layer(self, net: Network, x: View, name: str, number: int) -> View:
        mixed = self.attention(net, x, f"{name}.self_attn", number)
        x = net.add(x, self.norm(net, mixed, f"{name}.post_attention_layernorm"))
        made = self.mlp(net, x, f"{name}.mlp")
        return net.add(x, self.norm(net, made, f"{name}.post_feedforward_layernorm"))

    def heads(self, net: Network, x: View, name: str) -> View:
        return super().heads(net, self.norm(net, x, f"{name}_norm"), name)
