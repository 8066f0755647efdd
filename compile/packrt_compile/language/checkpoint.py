"""Reads a Hugging Face model's weights by name, one at a time."""

import zipfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import torch

from ..errors import CompileError
from ..hub import Repository
from ..pytorch import failing_as
from .stored import Stored

_USUAL_FILES, _INDEX = ("model.safetensors", "pytorch_model.bin"), ".index.json"
ADAPTER_FILES = "adapter_model.safetensors", "adapter_model.bin"
_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def read(repository: Repository, files: tuple[str, str] = _USUAL_FILES) -> dict[str, Stored]:
    named = files == _USUAL_FILES and repository.config().get("transformers_weights")
    usual = (f"{name}{index}" for name in files for index in ("", _INDEX))
    for name in [str(named)] if named else usual:
        if not (path := repository.find(_inside(name))):
            continue
        listed = _safetensors if ".safetensors" in name else _pickled
        if not name.endswith(_INDEX):
            return listed(path)
        places = (repository.read_json(name) or {}).get("weight_map")
        if not isinstance(places, dict):
            raise CompileError(f"expected a weight_map of names and their files in {path}")
        weights: dict[str, Stored] = {}
        for shard in sorted({*map(str, places.values())}):
            if not (path := repository.find(_inside(shard))):
                raise CompileError(f"{repository.name} lacks {shard}, which its index lists")
            weights |= listed(path)
        return weights
    raise CompileError(f"expected a {named or ' or a '.join(files)} in {repository.name}")


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise CompileError(f"expected the weights in the model's own folder, got {name}")
    return name


def _safetensors(path: Path) -> dict[str, Stored]:
    def load(name: str) -> np.ndarray:
        # The file is mapped while it is open, so it would add up in memory.
        with safetensors.safe_open(path, "numpy") as file:
            return file.get_tensor(name)

    try:
        with safetensors.safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(name) for name in file.offset_keys()}
            kinds = {name: (tuple(x.get_shape()), x.get_dtype()) for name, x in parts.items()}
    except safetensors.SafetensorError as error:
        raise CompileError(f"expected whole safetensors in {path}: {error}") from error
    return {
        name: Stored(shape, _TYPES.get(kind, kind), partial(load, name))
        for name, (shape, kind) in kinds.items()
    }


def _pickled(path: Path) -> dict[str, Stored]:
    with failing_as(f"expected PyTorch's weights in {path}"):
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        tensors = {name: x for name, x in tensors.items() if isinstance(x, torch.Tensor)}

    def load(name: str) -> np.ndarray:
        tensor = tensors[name].detach()
        is_brain = tensor.dtype == torch.bfloat16
        return (
            tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            if is_brain
            else tensor.numpy()
        )

    return {
        name: Stored(tuple(x.shape), str(x.dtype).removeprefix("torch."), partial(load, name))
        for name, x in tensors.items()
    }
