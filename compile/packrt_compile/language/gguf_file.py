"""Reads a GGUF file's settings and weights, under the names that Transformers has for them."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import transformers

from ..errors import CompileError
from ..pytorch import failing_as
from . import gguf_blocks, gguf_tokenizer
from .stored import Stored

_FAMILIES = {
    **{name: name for name in "llama qwen2 qwen3 phi3 smollm3 olmo2".split()},
    "gemma3": "gemma3_text",
}
# llama.cpp turns neighbours in these, where Transformers turns halves.
_INTERLEAVED = "llama", "smollm3"
_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ROPE_FIELDS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_HARMLESS = "vocab_size", "attention.value_length", "rope.scaling.finetuned", "expert_used_count"
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_A_LAYER = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_OWN_NAMES = {
    "gemma3": {"ffn_norm": "pre_feedforward_layernorm"},
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}


def read(path: Path) -> tuple[Any, dict[str, Stored], Any, dict[str, Any]]:
    """The parts of an `Origin`."""
    fields, tensors = _open(path)
    if (kind := fields.get("general.architecture")) not in _FAMILIES:
        raise CompileError(f"expected a GGUF file of {', '.join(_FAMILIES)}, got one of {kind}")
    if "token_embd.weight" not in tensors:
        raise CompileError(f"expected a whole model in {path}, which lacks `token_embd.weight`")
    own = {
        key.removeprefix(f"{kind}."): x for key, x in fields.items() if key.startswith(f"{kind}.")
    }
    with failing_as(f"reading the settings in {path}"):
        config = _config(kind, own, tensors)
        tokenizer, generation = gguf_tokenizer.read(fields)
    weights = {_name(kind, name): _weight(kind, name, x, config) for name, x in tensors.items()}
    return config, weights, tokenizer, generation


def _open(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    """A file may be one of several, of which the first has the settings."""
    paths = [path]
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", path.name, re.IGNORECASE):
        stem, count, ending = split.groups()
        paths = [path.with_name(f"{stem}-{n + 1:05}-of-{count}{ending}") for n in range(int(count))]
    with failing_as(f"expected a whole GGUF file in {path}"):
        readers = [gguf.GGUFReader(part) for part in paths]
        if readers[0].endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian")
        fields = {key: field.contents() for key, field in readers[0].fields.items()}
    return fields, {x.name: gguf_blocks.stored(x) for reader in readers for x in reader.tensors}


def _config(kind: str, own: dict[str, Any], tensors: dict[str, Stored]) -> Any:
    """It takes the tensors that are settings out of `tensors`."""
    given = {name: own.pop(key) for key, name in _FIELDS.items() if key in own}
    given["vocab_size"] = tensors["token_embd.weight"].shape[0]
    given["tie_word_embeddings"] = "output.weight" not in tensors
    heads = given["num_attention_heads"]
    width = given.setdefault("head_dim", given["hidden_size"] // heads)
    given |= {"num_key_value_heads": given.get("num_key_value_heads", heads), "pad_token_id": None}
    rope = _rope(own, tensors, width, given["max_position_embeddings"])
    window = own.pop("attention.sliding_window", 0) or None
    if kind == "gemma3":
        local = {"rope_type": "default", "rope_theta": own.pop("rope.freq_base_swa", 1e4)}
        rope = {"full_attention": rope, "sliding_attention": local}
        # llama.cpp knows the one size that differs by its depth.
        scalar = given["hidden_size"] // heads if given["num_hidden_layers"] == 62 else width
        given |= {"query_pre_attn_scalar": scalar, "sliding_window": window}
        given["sliding_window_pattern"] = own.pop(
            "attention.sliding_window_pattern", 6 if window else 1
        )
    elif kind == "phi3":  # llama.cpp gives it no window
        original = rope.get("original_max_position_embeddings", given["max_position_embeddings"])
        given["original_max_position_embeddings"] = original
    elif window:
        raise CompileError(f"packrt cannot apply `{kind}.attention.sliding_window` = {window}")
    if kind in _INTERLEAVED:
        given["attention_bias"] = "blk.0.attn_q.bias" in tensors
        given["mlp_bias"] = "blk.0.ffn_up.bias" in tensors
    for key, value in own.items():
        if key not in _HARMLESS and bool(value) != (key == "attention.causal"):
            raise CompileError(f"packrt cannot apply `{kind}.{key}` = {value}")
    return transformers.AutoConfig.for_model(_FAMILIES[kind], **given, rope_parameters=rope)


def _rope(
    own: dict[str, Any], tensors: dict[str, Stored], width: int, context: int
) -> dict[str, Any]:
    rope = {"rope_type": "none", "rope_theta": 1e4}
    rope |= {name: own.pop(key) for key, name in _ROPE_FIELDS.items() if key in own}
    if (turned := own.pop("rope.dimension_count", width)) != width:
        rope["partial_rotary_factor"] = (turned + 0.25) / width
    names = "rope_freqs", "rope_factors_short", "rope_factors_long"
    always, short, long = (tensors.pop(f"{name}.weight", None) for name in names)
    if (first := always or short) and (second := always or long):
        rope |= {"rope_type": "longrope", "factor": 1.0}
        rope |= {"short_factor": first.read().tolist(), "long_factor": second.read().tolist()}
        rope["attention_factor"] = own.pop("rope.scaling.attn_factor", 1.0)
        if always:
            rope["original_max_position_embeddings"] = context
    elif rope["rope_type"] == "none":
        rope["rope_type"] = "default"
        rope.pop("factor", None)
    return rope


def _name(kind: str, name: str) -> str:
    inner = _IN_A_LAYER | _OWN_NAMES.get(kind, {})
    match name.split("."):
        case [module, part] if module in _OUTER:
            return f"{_OUTER[module]}.{part}"
        case ["blk", number, module, part] if module in inner:
            return f"model.layers.{number}.{inner[module]}.{part}"
    raise CompileError(f"packrt has no place for the tensor `{name}` of a {kind} model")


def _weight(kind: str, name: str, stored: Stored, config: Any) -> Stored:
    if kind == "gemma3" and name.endswith("norm.weight"):  # the file has added the 1
        return Stored(stored.shape, "float32", lambda: stored.read().astype("float32") - 1)
    if kind not in _INTERLEAVED or not re.search(r"\.attn_[qk]\.", name):
        return stored

    def in_halves(read: Any) -> np.ndarray:
        pairs = read().reshape(-1, config.head_dim // 2, 2, *stored.shape[1:])
        return pairs.swapaxes(1, 2).reshape(stored.shape)

    parts = stored.parts and partial(in_halves, stored.parts)
    return replace(stored, read=partial(in_halves, stored.read), parts=parts)
