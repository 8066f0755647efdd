"""Writes a model of Transformers as GGUF, by llama.cpp's conventions."""

import json

import gguf
import numpy as np

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}


def write(model, tokenizer, path, kind="F32", cut="smollm"):
    """`cut` names the tokenizer's way with words. Without one, it is SentencePiece's."""
    config = model.config
    family = ARCHITECTURES.get(config.model_type, config.model_type)
    out = gguf.GGUFWriter(path, family)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    write_settings(out, config, width)
    write_tokenizer(out, tokenizer, config.vocab_size, cut)
    [architecture] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, value in model.named_parameters():
        array = value.detach().float().numpy()
        if family in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            halves = array.reshape(-1, 2, width // 2, *array.shape[1:])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        array = array + 1 if family == "gemma3" and "norm" in name else array
        own = gguf.GGMLQuantizationType[kind if array.ndim == 2 else "F32"]
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        out.add_tensor(name, gguf.quantize(array, own), raw_dtype=own)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def write_settings(out, config, width):
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_block_count(config.num_hidden_layers)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_key_length(width)
    out.add_value_length(width)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    out.add_rope_freq_base(rope["rope_theta"])
    out.add_rope_dimension_count(int(width * rope.get("partial_rotary_factor", 1)))
    if config.model_type in ("gemma3_text", "phi3"):
        out.add_sliding_window(config.sliding_window or 0)
    if rope["rope_type"] in ("linear", "yarn"):
        out.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        out.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        out.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "longrope":
        out.add_rope_scaling_attn_factors(rope["attention_factor"])
        for name in ("long", "short"):
            out.add_tensor(f"rope_factors_{name}.weight", np.array(rope[f"{name}_factor"], "f4"))
    if rope["rope_type"] == "llama3":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        plain = rope["rope_theta"] ** (-np.arange(0, width, 2) / width)
        slowed = ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
        out.add_tensor("rope_freqs.weight", (plain / slowed).astype("f4"))


def write_tokenizer(out, tokenizer, size, cut):
    kinds, added = gguf.TokenType, tokenizer.added_tokens_decoder
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    types = [
        kinds.CONTROL if number in added else kinds.BYTE if token[:3] == "<0x" else kinds.NORMAL
        for number, token in enumerate(tokens)
    ]
    out.add_token_list(tokens + [f"[PAD{number}]" for number in range(len(tokens), size)])
    out.add_token_types(types + [kinds.UNUSED] * (size - len(tokens)))
    out.add_tokenizer_model("gpt2" if cut else "llama")
    if cut:
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        out.add_tokenizer_pre(cut)
        out.add_token_merges([" ".join(pair) for pair in merges])
    else:
        out.add_token_scores([-float(number) for number in range(size)])
    out.add_bos_token_id(tokenizer.bos_token_id)
    out.add_eos_token_id(tokenizer.eos_token_id)
    out.add_add_bos_token(not cut)
    if tokenizer.chat_template:
        out.add_chat_template(tokenizer.chat_template)
