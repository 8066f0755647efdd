"""Finds the model that the user means, as ONNX, with a way to run it in its own framework."""

import importlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from .errors import CompileError
from .importer.call import dtype_name
from .importer.folding import session_options
from .shapes import Axis, Port

Arrays = dict[str, np.ndarray]
_USUAL_ONNX_FILES = ("model.onnx", "onnx/model.onnx")


@dataclass
class Source:
    model: onnx.ModelProto
    framework: str
    run: Callable[[Arrays], list[np.ndarray]]
    examples: Arrays = field(default_factory=dict)
    # What the framework knows of its axes, which ONNX cannot say.
    bounds: dict[str, tuple[int, int | None]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def inputs(self) -> list[Port]:
        constants = {tensor.name for tensor in self.model.graph.initializer}
        return [self._port(v) for v in self.model.graph.input if v.name not in constants]

    def _port(self, value: onnx.ValueInfoProto) -> Port:
        tensor = value.type.tensor_type
        if not tensor.HasField("shape"):
            raise CompileError(f"expected the input `{value.name}` to be a tensor of a known rank")

        def axis(number: int, dim: Any) -> int | Axis:
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                return int(dim.dim_value)
            name = dim.dim_param if dim.dim_param not in ("", "?") else f"{value.name}_{number}"
            return Axis(name, *self.bounds.get(name, (1, None)))

        axes = tuple(axis(number, dim) for number, dim in enumerate(tensor.shape.dim))
        return Port(value.name, dtype_name(tensor.elem_type), axes)


def needing_torch(module: str = "pytorch") -> Any:
    try:
        return importlib.import_module(f".{module}", __package__)
    except ImportError as error:
        raise CompileError(
            f"this model needs `pip install 'packrt-compile[torch]'`: {error}"
        ) from error


def model_folder(model: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """A Hugging Face model's configuration or weights stand for its folder."""
    path = Path(model)
    return (
        path.parent
        if path.is_file() and path.suffix.lower() in (".json", ".safetensors")
        else model
    )


def family_of(model: Any) -> str | None:
    """The `model_type` of a Hugging Face name or folder."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model_folder(model))
    if not path.exists():
        _expect_hub_name(model)
        config = _fetch(str(model), "config.json")
    else:
        config = path / "config.json"
    if not config or not config.is_file():
        return None
    try:
        return str(json.loads(config.read_bytes())["model_type"])
    except (ValueError, KeyError, TypeError) as error:
        raise CompileError(f"expected JSON with a model_type in {config}: {error}") from error


def load(model: Any, example_inputs: Any = None, dynamic_shapes: Any = None) -> Source:
    if not isinstance(model, str | os.PathLike):
        return needing_torch().from_object(model, example_inputs, dynamic_shapes)
    path = Path(model)
    if path.is_dir():
        return _from_folder(path)
    if path.exists():
        return _from_file(path)
    _expect_hub_name(model)
    return _from_hub(str(model))


def _expect_hub_name(model: str | os.PathLike[str]) -> None:
    path = Path(model)
    is_file = path.suffix.lower() in (".onnx", ".pt2", ".pt")
    if is_file or len(path.parts) > 2 or str(model)[:1] in "./~":
        raise CompileError(f"no file or folder is called {model}")


def _from_file(path: Path) -> Source:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"PK"):
        return needing_torch().from_archive(path)
    if start.startswith(b"version https://git-lfs"):
        raise CompileError(f"{path} is a Git LFS pointer; run `git lfs pull` to get the model")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise CompileError(
            f"expected an ONNX model or a torch.export archive in {path}, got {start[:8]!r}..."
        )
    for tensor in _tensors(model.graph):
        if tensor.data_location == tensor.EXTERNAL:
            _read_external(tensor, path)
    sessions: list[onnxruntime.InferenceSession] = []

    def run(inputs: Arrays) -> list[np.ndarray]:
        if not sessions:
            sessions.append(
                onnxruntime.InferenceSession(path, session_options(), ["CPUExecutionProvider"])
            )
        return sessions[0].run(None, inputs)

    return Source(model, "ONNX Runtime", run)


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield attribute.t
        yield from _tensors(attribute.g)


def _read_external(tensor: onnx.TensorProto, model: Path) -> None:
    """ONNX's own reader refuses links, of which Hugging Face's cache consists."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries["location"].replace("\\", "/"))
    if location.is_absolute() or ".." in location.parts:
        raise CompileError(f"expected the data of `{tensor.name}` beside the model, got {location}")
    if not (model.parent / location).is_file():
        raise CompileError(f"{model} keeps its weights in {location}, which is not beside it")
    size = (
        int(np.prod(tensor.dims)) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    )
    with (model.parent / location).open("rb") as file:
        file.seek(int(entries.get("offset", 0)))
        tensor.raw_data = file.read(size)
    if len(tensor.raw_data) != size:
        raise CompileError(
            f"{location} is cut short: expected {size} bytes for `{tensor.name}`, "
            f"got {len(tensor.raw_data)}"
        )
    tensor.data_location = tensor.DEFAULT


def _from_folder(folder: Path) -> Source:
    files = [p for p in (*folder.glob("*"), *folder.glob("onnx/*")) if p.suffix.lower() == ".onnx"]
    usual = [p for p in files if p.relative_to(folder).as_posix().lower() in _USUAL_ONNX_FILES]
    if usual or len(files) == 1:
        return _from_file((usual or files)[0])
    if files and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        raise CompileError(
            f"{folder} has several models; name one of {sorted(p.name for p in files)}"
        )
    if not (folder / "config.json").is_file():
        raise CompileError(f"expected an ONNX file or a config.json in {folder}")
    return needing_torch().from_transformers(str(folder))


def _not_found(name: str, cause: str) -> CompileError:
    return CompileError(f"{name} is no file or folder, nor a model on Hugging Face: {cause}")


def _fetch(name: str, file: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except errors.EntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise _not_found(name, str(error).strip().splitlines()[0]) from error


def _from_hub(name: str) -> Source:
    for file in _USUAL_ONNX_FILES:
        if path := _fetch(name, file):
            for tensor in _tensors(onnx.load(path, load_external_data=False).graph):
                for entry in (entry for entry in tensor.external_data if entry.key == "location"):
                    if not (path.parent / entry.value).exists():
                        _fetch(name, (Path(file).parent / entry.value).as_posix())
            return _from_file(path)
    if _fetch(name, "config.json"):
        return needing_torch().from_transformers(name)
    raise _not_found(name, "it has no model.onnx and no config.json, or cannot be reached")
