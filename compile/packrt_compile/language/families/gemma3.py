"""Gemma 3's text model, which has norms on both sides of each block, and two kinds of layer."""

from typing import Any

from ...ir.view import View
from ..network import Network
from .qwen import Qwen3


class Gemma3(Qwen3, types=("gemma3_text", "gemma3")):
    def embedded(self, net: Network, x: View) -> View:
        return net.graph.map("mul", x, self.config.hidden_size**0.5)

    def layer(self, net: Network, x: View, name: str, number: int) -> View:
        normed = self.norm(net, x, f"{name}.input_layernorm")
        mixed = self.attention(net, normed, f"{name}.self_attn", number)
        x = net.add(x, self.norm(net, mixed, f"{name}.post_attention_layernorm"))
        made = self.mlp(net, self.norm(net, x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
        return net.add(x, self.norm(net, made, f"{name}.post_feedforward_layernorm"))

    def norm(self, net: Network, x: View, name: str) -> View:
        return net.norm(x, name, self.config.rms_norm_eps, offset=1)

    def last_step(self, net: Network, logits: View) -> View:
        if not (cap := self.config.final_logit_softcapping):
            return logits
        return net.graph.map("mul", net.graph.map("tanh", net.graph.map("div", logits, cap)), cap)

    def activation(self) -> str:
        return str(self.config.hidden_activation)

    def scale(self) -> float:
        return float(self.config.query_pre_attn_scalar**-0.5)

    def rope_settings(self, number: int) -> Any:
        return self.config.rope_parameters[self.config.layer_types[number]]
