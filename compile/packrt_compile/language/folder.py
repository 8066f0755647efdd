"""From a Hugging Face model to a folder in MLC-LLM's layout."""

import importlib.util
import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import output
from ..check import language as checking
from ..emit import description, weights
from ..hub import Repository
from ..ir.program import Cache
from ..job import Job
from ..pytorch import failing_as
from . import functions, generation, origin, replacing
from .replacing import LIBRARY

_CHUNK, _BATCH = 512, 16  # the most tokens, and the most sequences, in a step


def write(source: Repository | Path, folder: Path, job: Job) -> float | None:
    """Gives the largest difference from Transformers, if they were compared."""
    replacing.earlier_config(folder)
    job.say("reading the model")
    model = origin.read(source)
    config, tokenizer, context = model.config, model.tokenizer, model.config.max_position_embeddings
    if not job.encoding and any(weight.parts for weight in model.weights.values()):
        job = replace(job, rounds_activations=job.may_round)
    program, long_from = functions.build(config, model.weights, job.encoding)
    if not job.machine.device.shares_memory:
        functions.add_candidates(program, config.vocab_size)
    ends = [config.eos_token_id, tokenizer and tokenizer.eos_token_id]
    choosing = generation.settings(model.generation, context, config.vocab_size, ends, job.warn)
    job.lower(program)
    assert program.cache
    shared, apart = _settings(config, job), weights.by_name(program)
    link = job.build(
        program, apart, shared | _engine_settings(program.cache) | {"long_from": long_from}
    )

    # A folder that exists may be on another disk than its parent.
    with output.staging(folder if folder.exists() else folder.parent, folder) as staged:
        link(staged / LIBRARY)
        job.say("packing the weights")
        weights.write_shards(apart, staged)
        if tokenizer is not None:
            _write_tokenizer(tokenizer, staged)
            if tokenizer.split_special_tokens:
                job.warn("packrt does not apply split_special_tokens of tokenizer_config.json")
        settings = _config(shared | choosing, config, staged)
        (staged / replacing.CONFIG).write_text(json.dumps(settings))

        def compare() -> tuple[float, float | None]:
            outcome = checking.compare(staged / LIBRARY, model, long_from or context, program, job)
            _expect_to_open(staged, job.machine.device.name)
            return outcome

        difference = job.check("Transformers", compare)
        replacing.move(staged, folder, settings, job.warn)
    if not (folder / replacing.TOKENIZER).exists():
        job.warn(
            "the model has no tokenizer; `packrt generate` needs a tokenizer.json in the folder"
        )
    return difference


def _expect_to_open(folder: Path, device: str) -> None:
    """Only the runtime knows which tokenizers it reads."""
    if importlib.util.find_spec("packrt") and (folder / replacing.TOKENIZER).exists():
        import packrt

        with failing_as("packrt cannot open the compiled model"):
            packrt.LanguageModel(folder, device)


def _write_tokenizer(tokenizer: Any, folder: Path) -> None:
    with failing_as("saving the tokenizer"):
        # JSON has no infinity, and dropout is for training.
        tokenizer.model_max_length = min(tokenizer.model_max_length, 10**30)
        if getattr(tokenizer.backend_tokenizer.model, "dropout", None):
            tokenizer.backend_tokenizer.model.dropout = None
        if isinstance(tokenizer.chat_template, str) and not tokenizer.chat_template.strip():
            tokenizer.chat_template = None
        tokenizer.save_pretrained(folder)
        # Without its indentation it is a third of the size, and opens sooner.
        tokenizer.backend_tokenizer.save(str(folder / replacing.TOKENIZER), pretty=False)
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)


def _settings(config: Any, job: Job) -> dict[str, object]:
    """What MLC states both in the library and beside it."""
    return {
        "model_type": config.model_type,
        "quantization": f"packrt-{job.encoding or 'exact'}",
        "context_window_size": config.max_position_embeddings,
        "sliding_window_size": -1,
        "attention_sink_size": -1,
        "prefill_chunk_size": min(_CHUNK, config.max_position_embeddings),
        "tensor_parallel_shards": 1,
        "pipeline_parallel_stages": 1,
    }


def _engine_settings(cache: Cache) -> dict[str, object]:
    return {
        "kv_state_kind": "kv_cache",
        "max_batch_size": _BATCH,
        "kv_cache": {
            "num_hidden_layers": cache.layers,
            "num_attention_heads": cache.query_heads,
            "num_key_value_heads": cache.key_heads,
            "head_dim": cache.width,
        },
        "memory_usage": {},
    }


def _config(settings: dict[str, Any], config: Any, staged: Path) -> dict[str, Any]:
    files = [name for name in replacing.TEXT_FILES if (staged / name).exists()]
    # MLC's format for plain text. A chat goes through the tokenizer's own template.
    conversation = {
        "name": "LM",
        "roles": {"user": "", "assistant": ""},
        "seps": [""],
        "stop_token_ids": settings["eos_token_id"],
    }
    settings = settings | {"conv_template": conversation}
    return {
        "version": "0.1.0",
        **settings,
        "model_config": json.loads(config.to_json_string()),
        "vocab_size": config.vocab_size,
        "tokenizer_files": [name for name in files if name.startswith("tokenizer")],
        # What was written, from which the runtime tells what is lost, and a compile what is edited.
        "packrt": {
            "version": description.VERSION,
            "files": {name: output.digest(staged / name) for name in files},
            "settings": {name: settings[name] for name in replacing.EDITABLE},
        },
    }
