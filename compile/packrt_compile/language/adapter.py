"""Merges a LoRA adapter, as PEFT saves it, into the weights of its base model."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CompileError
from ..hub import Repository
from . import checkpoint
from .families import FAMILIES
from .stored import Stored, spelling

SETTINGS = "adapter_config.json"
_REFUSED = """layer_replication alora_invocation_tokens trainable_token_indices target_parameters
    use_qalora arrow_config use_bdlora""".split()
# These change the base model's own weights before training.
_OTHER_BASES = "pissa", "olora", "corda", "loftq", "lora_ga"
_PART = re.compile(r"(.+?)\.(lora_\w+?(?:\.bias)?|(?:base_layer\.)?(?:weight|bias))(?:\.weight)?")
_HEAD = "lm_head.weight"


def base_of(source: Repository, settings: dict[str, Any]) -> Repository:
    if not (name := settings.get("base_model_name_or_path")):
        raise CompileError(f"expected a base_model_name_or_path in the {SETTINGS} of {source.name}")
    beside = (folder / name for folder in (Path(source.name), Path(source.name).parent))
    found = next((path for path in (Path(name), *beside) if path.is_dir()), None)
    try:
        base = Repository.of(found or name, None if found else settings.get("revision"))
        assert base
        base.config()
    except CompileError as error:
        raise CompileError(f"{source.name} is an adapter for {name}: {error}") from error
    return base


def merged(
    source: Repository, settings: dict[str, Any], base: dict[str, Stored], config: Any
) -> dict[str, Stored]:
    """`config` is changed if the adapter has more tokens, or unties the two tables."""
    _expect_plain_lora(settings)
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, stored in checkpoint.read(source, checkpoint.ADAPTER_FILES).items():
        if not (found := _PART.fullmatch(name.removeprefix("base_model.model."))):
            raise CompileError(f"cannot merge the adapter's `{name}`")
        modules[found[1]][found[2].removeprefix("base_layer.")] = stored
    family, weights = FAMILIES[config.model_type], dict(base)

    def spelt(name: str) -> str:
        return spelling(name, weights, family.prefix) or name

    table = spelt(f"{family.embedding}.weight")
    if config.tie_word_embeddings and table in weights:
        weights[_HEAD] = (modules.get(family.embedding) or {}).get("weight", weights[table])
        # A table that was trained whole is a copy, which the other is not tied to.
        if [*modules.get(family.embedding, ())] == ["weight"]:
            is_resized = weights[_HEAD].shape != base[table].shape
            weights[_HEAD] = weights[_HEAD] if is_resized else base[table]
    for module, parts in modules.items():
        weight, bias = spelt(f"{module}.weight"), spelt(f"{module}.bias")
        if weight not in weights:
            raise CompileError(f"the adapter has `{module}`, which its base model lacks")
        weights |= {n: parts.pop(k) for k, n in (("weight", weight), ("bias", bias)) if k in parts}
        if parts:
            weights[weight] = _adapted(module, weights[weight], parts, settings, config)
    config.vocab_size = weights[table].shape[0] if table in weights else config.vocab_size
    return weights


def _expect_plain_lora(settings: dict[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise CompileError(f"expected an adapter whose peft_type is LORA, got {kind}")
    start = str(settings.get("init_lora_weights")).lower()
    odd = [name for name in _REFUSED if settings.get(name)]
    if odd := odd + ["init_lora_weights"] * start.startswith(_OTHER_BASES):
        raise CompileError(
            f"cannot merge an adapter that has `{odd[0]}` = {settings[odd[0]]!r}; merge it with "
            "PEFT's merge_and_unload, save the result, and compile that"
        )


def _adapted(
    module: str, base: Stored, parts: dict[str, Stored], settings: dict[str, Any], config: Any
) -> Stored:
    is_table = "lora_embedding_A" in parts
    down, up = (parts.pop(f"lora_{'embedding_' * is_table}{side}", None) for side in "AB")
    lengths = parts.pop("lora_magnitude_vector", None)
    if parts or not down or not up:
        raise CompileError(f"cannot merge `{module}`: expected lora_A and lora_B, got {[*parts]}")
    is_turned = is_table or (config.model_type == "gpt2" and module != "lm_head")
    if (up.shape[0], down.shape[1])[:: -1 if is_turned else 1] != base.shape:
        raise CompileError(
            f"the adapter's `{module}` is for another model: it changes {up.shape[0]} x "
            f"{down.shape[1]} weights, and the base has {list(base.shape)}"
        )
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    rank = down.shape[0] ** (0.5 if settings.get("use_rslora") else 1)
    scale = next(own, settings["lora_alpha"]) / rank
    return Stored(base.shape, "float32", partial(_sum, base, up, down, scale, is_turned, lengths))


def _sum(
    base: Stored, up: Stored, down: Stored, scale: float, is_turned: bool, lengths: Stored | None
) -> np.ndarray:
    own, left, right = (part.read().astype("float32") for part in (base, up, down))
    rows = (own.T if is_turned else own) + np.float32(scale) * (left @ right)
    if lengths:  # DoRA gives each row's length apart
        rows *= (lengths.read().astype("float32") / np.linalg.norm(rows, axis=1))[:, None]
    return np.ascontiguousarray(rows.T if is_turned else rows)
