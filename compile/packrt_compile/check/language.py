"""Compares a language model's logits with Transformers'."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights

from ..errors import CompileError, Unchecked
from ..ir.program import Program, Rounding
from ..job import Job
from ..language.families import FAMILIES
from ..language.origin import Origin
from ..language.stored import spelling
from ..pytorch import failing_as
from . import rounding, running
from .judging import Comparison

_TOKENS = 24  # more than a page
_SHAKEN_ROWS = 4
_NOISE = 2.0**-20


def compare(
    library: Path, origin: Origin, context: int, program: Program, job: Job
) -> tuple[float, float | None]:
    """See `Job.check`. Only one model is in memory at a time."""
    count, vocabulary = min(_TOKENS, context), origin.config.vocab_size
    tokens = np.random.default_rng(0).integers(vocabulary, size=count).tolist()
    logits = _run(running.load(library, library.parent, job.machine), tokens)
    step = max(job.product_step, _NOISE)
    logits_of_rows = _reference(origin, tokens, program.rounded, _SHAKEN_ROWS, step)
    want, *shaken = np.delete(logits_of_rows, -3, axis=1)
    comparison = Comparison(logits, want, job.tolerance)
    for other in shaken:
        comparison.observe(want, other)
    if fault := comparison.fault():
        raise CompileError(f"wrong result: the logits differ from Transformers': {fault}")
    if excuse := comparison.excuse():
        raise Unchecked(f"`logits` {excuse}")
    if not (program.rounded or job.precision):
        return comparison.largest, None
    exact = np.delete(_reference(origin, tokens, {})[0], -3, axis=0)
    # Only the differences between a token's logits matter.
    return comparison.largest, rounding.loss(
        *(x - x.mean(1, keepdims=True) for x in (logits, exact))
    )


def _run(loaded: running.Loaded, tokens: list[int]) -> np.ndarray:
    """The logits after each token but the third from the end."""
    try:
        loaded.create_cache(1, len(tokens), len(tokens))
        loaded.builtin("kv_state_add_sequence", loaded.cache, 0)
        parts = {
            "batch_verify": tokens[:-3],
            "batch_prefill": tokens[-3:-1],
            "batch_decode": tokens[-1:],
        }
        return np.concatenate([loaded.forward(name, {0: part}) for name, part in parts.items()])
    except Exception as error:
        raise running.failure(error, "Transformers does not") from error


def _reference(
    origin: Origin,
    tokens: list[int],
    rounded: Mapping[str, Rounding],
    shaken: int = 0,
    step: float = 0,
) -> np.ndarray:
    """The logits after each token; and again with noise in the last digits.

    One module at a time has its weights, so that a large model takes little memory.
    """
    with failing_as("Transformers cannot build the model"), no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(origin.config, dtype="float32").eval()
    family, random = FAMILIES[origin.config.model_type], torch.Generator().manual_seed(0)
    tables = [f"{family.embedding}.weight", "lm_head.weight"]
    prefixes = {module: name for name, module in model.named_modules()}

    def weights_of(name: str, turn: Any) -> np.ndarray:
        is_tied = origin.config.tie_word_embeddings and name in tables
        names = [name, *tables * is_tied]
        found = next(filter(None, (spelling(x, origin.weights, family.prefix) for x in names)))
        values = origin.weights[found].read().astype("float32")
        if change := next(filter(None, map(rounded.get, names)), None):
            return turn(rounding.checked(name, turn(values), change.encoding))
        return values

    def load(module: Any, _: Any) -> None:
        turn = np.transpose if type(module).__name__ == "Conv1D" else np.asarray
        for name, parameter in module.named_parameters(prefixes[module], recurse=False):
            parameter.data = torch.from_numpy(weights_of(name, turn))

    def unload(module: Any, _inputs: Any, result: Any) -> None:
        noise = torch.rand(result[1:].shape, generator=random) * 2 - 1
        result[1:] += noise * step * (result[1:].abs() + result.abs().mean())
        for parameter in module.parameters(recurse=False):
            parameter.data = torch.empty(0)

    for module in (module for module in model.modules() if hasattr(module, "weight")):
        module.register_forward_pre_hook(load)
        module.register_forward_hook(unload)
    with torch.no_grad(), failing_as("Transformers cannot run the model"):
        return model(torch.tensor([tokens] * (1 + shaken)), use_cache=False).logits.numpy()
