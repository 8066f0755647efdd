"""The families of models that can be compiled, as one kind of network."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import CompileError

FAMILIES = ("llama", "qwen2", "gpt2")


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int


@dataclass
class Affine:
    """Transformers' modules that make one matrix or norm. Their weights are read when needed."""

    modules: list[Any]

    def _weights(self) -> list[Any]:
        return [m.weight.T if is_transposed(m) else m.weight for m in self.modules]

    @property
    def shape(self) -> tuple[int, ...]:
        weights = self._weights()
        return (sum(len(weight) for weight in weights), *weights[0].shape[1:])

    @property
    def has_bias(self) -> bool:
        return getattr(self.modules[0], "bias", None) is not None

    def weight(self) -> np.ndarray:
        return _joined(self._weights())

    def bias(self) -> np.ndarray:
        return _joined([module.bias for module in self.modules])


def is_transposed(module: Any) -> bool:
    return type(module).__name__ == "Conv1D"


def _joined(tensors: list[Any]) -> np.ndarray:
    joined = np.concatenate([tensor.detach().float().numpy() for tensor in tensors])
    if not np.isfinite(joined).all():
        raise CompileError(f"expected finite weights, got {joined[~np.isfinite(joined)][0]}")
    return joined


@dataclass
class Layer:
    attention_norm: Affine
    qkv: Affine
    output: Affine
    mlp_norm: Affine
    up: Affine  # with the gate before it, if there is one
    down: Affine
    scale: float


@dataclass
class Network:
    heads: Heads
    context: int
    epsilon: float
    activation: str
    is_gated: bool
    embedding: Affine
    layers: list[Layer]
    norm: Affine
    head: Affine | None  # None if the embedding serves
    positions: Affine | None = None
    rope: dict[str, Any] = field(default_factory=dict)
    frequencies: list[float] = field(default_factory=list)


def _affine(*modules: Any) -> Affine:
    return Affine(list(modules))


def read(model: Any) -> Network:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = {
        "embedding": _affine(embedding),
        "head": None if head.weight is embedding.weight else _affine(head),
    }
    return (_gpt2 if model.config.model_type == "gpt2" else _llama)(model.base_model, ends)


def _llama(body: Any, ends: dict[str, Any]) -> Network:
    config, rope = body.config, body.config.rope_parameters
    if rope["rope_type"] not in ("default", "llama3"):
        raise CompileError(f"expected the RoPE type default or llama3, got {rope['rope_type']}")
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise CompileError("expected full attention in every layer, got use_sliding_window")
    layers = [
        Layer(
            _affine(layer.input_layernorm),
            _affine(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
            _affine(layer.self_attn.o_proj),
            _affine(layer.post_attention_layernorm),
            _affine(layer.mlp.gate_proj, layer.mlp.up_proj),
            _affine(layer.mlp.down_proj),
            layer.self_attn.scaling,
        )
        for layer in body.layers
    ]
    size = body.layers[0].self_attn.head_dim
    return Network(
        Heads(config.num_attention_heads, config.num_key_value_heads, size),
        config.max_position_embeddings,
        config.rms_norm_eps,
        config.hidden_act,
        is_gated=True,
        layers=layers,
        norm=_affine(body.norm),
        rope=rope,
        frequencies=body.rotary_emb.inv_freq.tolist(),
        **ends,
    )


def _gpt2(body: Any, ends: dict[str, Any]) -> Network:
    config = body.config
    size = config.n_embd // config.n_head
    scale = size**-0.5 if config.scale_attn_weights else 1.0
    layers = [
        Layer(
            _affine(block.ln_1),
            _affine(block.attn.c_attn),
            _affine(block.attn.c_proj),
            _affine(block.ln_2),
            _affine(block.mlp.c_fc),
            _affine(block.mlp.c_proj),
            scale / (number if config.scale_attn_by_inverse_layer_idx else 1),
        )
        for number, block in enumerate(body.h, 1)
    ]
    return Network(
        Heads(config.n_head, config.n_head, size),
        config.n_positions,
        config.layer_norm_epsilon,
        config.activation_function,
        is_gated=False,
        layers=layers,
        norm=_affine(body.ln_f),
        positions=_affine(body.wpe),
        **ends,
    )
