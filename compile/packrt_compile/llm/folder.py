"""From a Hugging Face model to a folder in MLC-LLM's layout."""

import contextlib
import io
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
import tvm
from tvm.contrib import tvmjs

from .. import description, verify
from ..errors import CompileError
from ..program import build
from ..pytorch import failing_as
from ..targets import Machine
from . import check, families
from .packing import BITS
from .program import Program
from .weights import Weights

LIBRARY, _CONFIG = "model.so", "mlc-chat-config.json"
_CHUNK, _BATCH = 512, 16  # the most tokens, and the most sequences, in a step
_OWN_FILES = (
    "params_shard_*.bin",
    "chat_template.jinja",
    "tokenizer.json",
    "tokenizer_config.json",
)


def write(
    source: str,
    folder: Path,
    machine: Machine,
    linker: str,
    quantize: str | None,
    checks: bool,
    say: Callable[[str], object],
) -> float | None:
    """Gives the largest difference from Transformers, if they were compared."""
    if quantize not in BITS:
        raise CompileError(f"expected the quantisation f16, int8 or int4, got {quantize!r}")
    _expect_replaceable(folder)
    say("reading the model")
    model, tokenizer = _load(source)
    network = families.read(model)
    weights = Weights(network, BITS[quantize], machine)
    shared = _settings(model, network, quantize)
    say(f"generating code for {machine.name}")
    module = Program(network, weights, machine).module(_metadata(shared, network, weights, machine))
    # That pass breaks TVM's own attention kernels for GPUs.
    with tvm.transform.PassContext(config={"tirx.disable_cse_tir": True}):
        executable = build(module, machine)

    # A folder that exists may be on another disk than its parent.
    near = folder if folder.exists() else folder.parent
    with tempfile.TemporaryDirectory(dir=near, prefix=".packrt-compile-") as name:
        staged, difference = Path(name), None
        executable.export_library(str(staged / LIBRARY), cc=linker)
        say("packing the weights")
        tensors = ((weight.name, weight.make()) for weight in weights.all)
        with contextlib.redirect_stdout(io.StringIO()):
            facts = {"ParamSize": len(weights.all)}
            tvmjs.dump_tensor_cache(tensors, name, "raw", facts, show_progress=False)
        if tokenizer is None:
            say(
                "the model has no tokenizer; `packrt generate` needs a tokenizer.json in the folder"
            )
        else:
            tokenizer.save_pretrained(name)
            # Without its indentation it is a third of the size, and opens sooner.
            tokenizer.backend_tokenizer.save(str(staged / "tokenizer.json"), pretty=False)
        files = sorted(path.name for path in staged.glob("tokenizer*"))
        config = _config(shared, model, files)
        (staged / _CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        if checks:
            say("comparing with Transformers")
            try:
                difference = check.compare(
                    staged / LIBRARY, model, BITS[quantize], machine, network.context
                )
                say(f"the largest difference is {difference:.2g}")
            except verify.Unchecked as reason:
                say(f"not compared: {reason}")
        _move(staged, folder)
    return difference


def _load(source: str) -> tuple[Any, Any]:
    transformers.logging.disable_progress_bar()
    with failing_as(f"loading {source} with Transformers"):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise ValueError("expected weights in floating point, got a quantization_config")
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype="auto", output_loading_info=True
        )
        if found["missing_keys"]:
            raise ValueError(f"its files lack the weights {sorted(found['missing_keys'])[:3]}")
        # Without any such file, Transformers makes up an empty tokenizer.
        names = ("tokenizer.json", "tokenizer.model", "vocab.json")
        if Path(source).is_dir() and not any((Path(source) / name).exists() for name in names):
            return model.eval(), None
        return model.eval(), transformers.AutoTokenizer.from_pretrained(
            source, trust_remote_code=False
        )


def _settings(model: Any, network: families.Network, quantize: str | None) -> dict[str, object]:
    """What MLC states both in the library and beside it."""
    return {
        "model_type": model.config.model_type,
        "quantization": f"packrt-{quantize or 'f32'}",
        "context_window_size": network.context,
        "sliding_window_size": -1,
        "attention_sink_size": -1,
        "prefill_chunk_size": min(_CHUNK, network.context),
        "tensor_parallel_shards": 1,
        "pipeline_parallel_stages": 1,
    }


def _metadata(
    shared: dict[str, object], network: families.Network, weights: Weights, machine: Machine
) -> str:
    heads, common = network.heads, {"preprocs": [], "pipeline_stages": [0]}
    embed = {
        "inputs": [{"name": "input_ids", "dtype": "int32", "shape": ["length"]}],
        "outputs": [
            {
                "name": "embeddings",
                "dtype": "float32",
                "shape": ["length", network.embedding.shape[1]],
            }
        ],
    }
    metadata = {
        "packrt": description.record(
            machine, {"length": {"min": 1, "max": None}}, {"embed": embed}
        ),
        **shared,
        "kv_state_kind": "kv_cache",
        "max_batch_size": _BATCH,
        "params": [
            {"name": w.name, "shape": w.shape, "dtype": w.dtype, **common} for w in weights.all
        ],
        "kv_cache": {
            "num_hidden_layers": len(network.layers),
            "num_attention_heads": heads.queries,
            "num_key_value_heads": heads.keys,
            "head_dim": heads.size,
        },
        "memory_usage": {},
    }
    return json.dumps(metadata)


def _config(shared: dict[str, object], model: Any, tokenizer_files: list[str]) -> dict[str, object]:
    own = model.generation_config
    ends = [own.eos_token_id] if isinstance(own.eos_token_id, int) else own.eos_token_id or []
    names = "temperature top_p top_k repetition_penalty bos_token_id eos_token_id".split()
    return {
        "version": "0.1.0",
        "packrt": {"version": description.VERSION},
        **shared,
        "model_config": model.config.to_diff_dict(),
        "vocab_size": model.config.vocab_size,
        **{name: getattr(own, name) for name in names if getattr(own, name) is not None},
        "tokenizer_files": tokenizer_files,
        # MLC's format for plain text. A chat goes through the tokenizer's own template.
        "conv_template": {
            "name": "LM",
            "roles": {"user": "", "assistant": ""},
            "seps": [""],
            "stop_token_ids": ends,
        },
    }


def _expect_replaceable(folder: Path) -> None:
    if not folder.parent.is_dir() or folder.is_file():
        raise CompileError(f"expected the output {folder} to be a folder in one that exists")
    if not folder.exists() or not any(folder.iterdir()):
        return
    with contextlib.suppress(OSError, ValueError):
        if "packrt" in json.loads((folder / _CONFIG).read_bytes()):
            return
    raise CompileError(
        f"{folder} has files that packrt-compile did not write; choose another output"
    )


def _move(staged: Path, folder: Path) -> None:
    """Keeps the user's own files. The library comes last, so a half-replaced folder fails."""
    folder.mkdir(exist_ok=True)
    for old in (folder / LIBRARY, *(old for pattern in _OWN_FILES for old in folder.glob(pattern))):
        old.unlink(missing_ok=True)
    for new in sorted(staged.iterdir(), key=lambda new: (new.name == LIBRARY, new.name != _CONFIG)):
        new.replace(folder / new.name)
