"""How Transformers would choose a model's tokens, as the settings of its folder."""

import math
from collections.abc import Callable
from typing import Any

from ..errors import CompileError

# Each with Transformers' default, and the least and greatest values that make sense.
_NUMBERS = {
    "temperature": (1.0, 0, math.inf),
    "top_p": (1.0, 0, 1),
    "min_p": (0.0, 0, 1),
    "top_k": (50, -math.inf, 2**31),
    "repetition_penalty": (1.0, 1e-9, math.inf),
}
_HONOURED = (*_NUMBERS, "do_sample", "bos_token_id", "eos_token_id")
# These change neither which tokens come nor how many.
_HARMLESS = """pad_token_id transformers_version use_cache cache_implementation cache_config
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    chat_format compile_config disable_compile low_memory""".split()
_SWITCHED_OFF = {
    **dict.fromkeys("num_beams num_beam_groups num_return_sequences length_penalty".split(), 1),
    **dict.fromkeys("typical_p encoder_repetition_penalty guidance_scale".split(), 1),
}


def _is_token(name: str, value: Any) -> bool:
    """Elsewhere a 0 switches a setting off."""
    return name.endswith("_token_id") and value == 0


def settings(
    given: dict[str, Any],
    context: int,
    vocabulary: int,
    ends: list[Any],
    warn: Callable[[str], object],
) -> dict[str, Any]:
    """`given` is a `generation_config.json`. `ends` serve if it has no ids that end a text."""
    chosen: dict[str, Any] = {"do_sample": bool(given.get("do_sample"))}
    for name, (usual, low, high) in _NUMBERS.items():
        value = usual if given.get(name) is None else given[name]
        if not isinstance(value, int | float) or not low <= value <= high or math.isinf(value):
            raise CompileError(
                f"expected a usable number for {name} in generation_config.json, got {value!r}"
            )
        chosen[name] = max(int(value), 0) if name == "top_k" else float(value)

    def tokens(*ids: Any) -> list[int]:
        flat = (one for some in ids for one in (some if isinstance(some, list) else [some]))
        return [*dict.fromkeys(n for n in flat if isinstance(n, int) and 0 <= n < vocabulary)]

    chosen["bos_token_id"] = next(iter(tokens(given.get("bos_token_id"))), None)
    chosen["eos_token_id"] = tokens(given.get("eos_token_id")) or tokens(*ends)
    ignored = [
        f"{name}={value}"
        for name, value in given.items()
        if name not in (*_HONOURED, *_HARMLESS) and not name.startswith("_")
        if (value and value != _SWITCHED_OFF.get(name)) or _is_token(name, value)
        if name != "max_length" or not isinstance(value, int) or value < context
    ]
    if ignored:
        warn(
            f"packrt does not apply these settings of generation_config.json: {', '.join(ignored)}"
        )
    return chosen
