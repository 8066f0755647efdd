"""Llama, and the steps in which its relatives differ."""

from typing import Any

from ...errors import CompileError
from ...ir import nodes
from ...ir.view import View
from ..network import Network
from ..rotation import long_from, rotary
from . import Family

_LOCAL, _FULL = "sliding_attention", "full_attention"


class Llama(Family, types=("llama",)):
    def layers(self, net: Network, x: View) -> View:
        numbers = range(self.config.num_hidden_layers)
        self._rotations = [self.rotation(number, net.is_long) for number in numbers]
        net.has_one_rotation = len({*self._rotations}) == 1 and not self.long_from()
        for number in numbers:
            x = self.layer(net, x, f"model.layers.{number}", number)
        return x

    def layer(self, net: Network, x: View, name: str, number: int) -> View:
        normed = self.norm(net, x, f"{name}.input_layernorm")
        x = net.add(x, self.attention(net, normed, f"{name}.self_attn", number))
        normed = self.norm(net, x, f"{name}.post_attention_layernorm")
        return net.add(x, self.mlp(net, normed, f"{name}.mlp"))

    def attention(self, net: Network, x: View, name: str, number: int) -> View:
        config = self.config
        heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        q, k, v = self.project(net, x, name, [count * self.head_width() for count in heads])
        q, k = self.heads(net, q, f"{name}.q"), self.heads(net, k, f"{name}.k")
        if rotation := self._rotations[number]:
            q, k = net.rope(q, rotation), net.rope(k, rotation)
        mixed = net.attend(q, k, net.heads(v, self.head_width()), self.scale(), self.window(number))
        return net.linear(mixed, {f"{name}.o_proj": x.shape[1]}, self.flag("attention_bias"))[0]

    def project(self, net: Network, x: View, name: str, widths: list[int]) -> list[View]:
        columns = {f"{name}.{part}_proj": n for part, n in zip("qkv", widths, strict=True)}
        return net.linear(x, columns, self.flag("attention_bias"))

    def heads(self, net: Network, x: View, name: str) -> View:
        """The queries or the keys, ready to be turned."""
        return net.heads(x, self.head_width())

    def mlp(self, net: Network, x: View, name: str) -> View:
        has_bias, inner = self.flag("mlp_bias"), self.config.intermediate_size
        [gate] = net.linear(x, {f"{name}.gate_proj": inner}, has_bias)
        [up] = net.linear(x, {f"{name}.up_proj": inner}, has_bias)
        gated = net.graph.map("mul", net.activate(gate, self.activation()), up)
        return net.linear(gated, {f"{name}.down_proj": x.shape[1]}, has_bias)[0]

    def norm(self, net: Network, x: View, name: str) -> View:
        return net.norm(x, name, self.config.rms_norm_eps)

    def last_norm(self, net: Network, x: View) -> View:
        return self.norm(net, x, "model.norm")

    def activation(self) -> str:
        return str(self.config.hidden_act)

    def head_width(self) -> int:
        config = self.config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    def scale(self) -> float:
        return float(self.head_width() ** -0.5)

    def window(self, number: int) -> int | None:
        """How many tokens a layer sees, if not all."""
        if not self.config.declares("layer_types"):
            return self.config.sliding_window if self.config.declares("sliding_window") else None
        if (kind := self.config.layer_types[number]) not in (_LOCAL, _FULL):
            raise CompileError(f"expected layer_types of {_LOCAL} and {_FULL}, got {kind}")
        return self.config.sliding_window if kind == _LOCAL else None

    def rope_settings(self, number: int) -> Any:
        return self.config.rope_parameters

    def rotation(self, number: int, is_long: bool) -> nodes.Rotary | None:
        settings, context = self.rope_settings(number), self.config.max_position_embeddings
        return rotary(settings, self.turned_width(settings), context, is_long)

    def turned_width(self, settings: Any) -> int:
        share = settings.get("partial_rotary_factor", 1)
        if settings["rope_type"] != "default" and share != 1:
            raise CompileError(f"expected a partial_rotary_factor of 1, got {share}")
        return self.head_width()

    def long_from(self) -> int | None:
        context, numbers = self.config.max_position_embeddings, range(self.config.num_hidden_layers)
        return next(
            filter(None, (long_from(self.rope_settings(n), context) for n in numbers)), None
        )

    def flag(self, name: str) -> bool:
        """Transformers ignores one that the family does not have."""
        return self.config.declares(name) and bool(getattr(self.config, name))
