"""Sees to it that no field of a model's configuration is passed over."""

import dataclasses
from typing import Any

from ..errors import CompileError

# These change no logit, or only give other fields their values.
_HARMLESS = """architectures transformers_version dtype use_cache initializer_range id2label
    label2id problem_type return_dict output_hidden_states chunk_size_feed_forward pretraining_tp
    bos_token_id eos_token_id pad_token_id reorder_and_upcast_attn use_sliding_window
    sliding_window max_window_layers no_rope_layer_interval original_max_position_embeddings
    head_dim max_position_embeddings""".split()


class Watched:
    """Transformers' configuration, which notes the fields that are read."""

    def __init__(self, config: Any) -> None:
        self._config, self._read = config, {*_HARMLESS}

    def __getattr__(self, name: str) -> Any:
        self._read.add(self._config.attribute_map.get(name, name))
        return getattr(self._config, name)

    def declares(self, name: str) -> bool:
        return any(field.name == name for field in dataclasses.fields(self._config))

    def expect_all_read(self) -> None:
        """Transformers' model reads only the fields that its configuration declares."""
        config, usual = self._config, type(self._config)()
        for name in (field.name for field in dataclasses.fields(config)):
            is_for_training = "drop" in name or name.startswith("summary_")
            value = getattr(config, name, None)
            if name in self._read or is_for_training or value == getattr(usual, name, None):
                continue
            if value or getattr(usual, name, None):
                raise CompileError(f"packrt cannot apply `{name}` = {value!r} of config.json")
        if getattr(config, "is_heterogeneous", False):
            raise CompileError("packrt cannot apply `per_layer_config` of config.json")
