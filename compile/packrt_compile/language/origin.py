"""A language model as it was read, whatever its files were."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from ..errors import CompileError
from ..hub import TOKENIZER_SETTINGS, Repository
from ..pytorch import failing_as
from . import adapter, checkpoint
from .families import expect_family
from .stored import Stored

# Where a model that also sees images keeps its text part.
_TEXT_PREFIXES = {"language_model.": "", "model.language_model.": "model."}


@dataclass(frozen=True)
class Origin:
    config: Any  # Transformers', which has filled in the defaults
    weights: dict[str, Stored]  # by Transformers' names
    tokenizer: Any  # or None
    generation: dict[str, Any]  # as in generation_config.json


def read(source: Repository | Path) -> Origin:
    transformers.logging.disable_progress_bar()
    if isinstance(source, Path):
        return Origin(*importlib.import_module(".gguf_file", __package__).read(source))
    if (settings := source.read_json(adapter.SETTINGS)) is None:
        return _read_whole(source)
    base = _read_whole(adapter.base_of(source, settings))
    weights = adapter.merged(source, settings, base.weights, base.config)
    generation = source.read_json("generation_config.json") or base.generation
    return Origin(
        base.config, weights, _tokenizer(source, base.config) or base.tokenizer, generation
    )


def _read_whole(source: Repository) -> Origin:
    written = source.config()
    expect_family(written.get("model_type"))
    with failing_as(f"loading {source.name} with Transformers"), source.settings() as settings:
        whole = transformers.AutoConfig.from_pretrained(settings, **source.options)
        if getattr(whole, "quantization_config", None):
            raise CompileError(
                f"expected {source.name} to be in floating point, got a quantization_config"
            )
        if (generation := source.read_json("generation_config.json")) is None:
            generation = transformers.GenerationConfig.from_model_config(written).to_diff_dict()
    tokenizer, weights = _tokenizer(source, whole), checkpoint.read(source)
    for prefix, plain in _TEXT_PREFIXES.items():
        found = {name: x for name, x in weights.items() if name.startswith(prefix)}
        weights |= {plain + name.removeprefix(prefix): x for name, x in found.items()}
    return Origin(whole.get_text_config(), weights, tokenizer, generation)


def _tokenizer(source: Repository, config: Any) -> Any:
    # Without any such file, Transformers makes up an empty tokenizer.
    if not any(map(source.find, ("tokenizer.json", "tokenizer.model", "vocab.json"))):
        return None
    for name in TOKENIZER_SETTINGS:  # Transformers would pass over one that fails to arrive
        source.find(name)
    with failing_as(f"loading {source.name} with Transformers"), source.settings() as settings:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            settings, config=config, **source.options
        )
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"its {type(tokenizer).__name__} cannot be saved as a tokenizer.json")
        return tokenizer
