"""Finds the model that the user means, as ONNX, with a way to run it in its own framework."""

import importlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from .conditions import Condition
from .errors import CompileError
from .files import first_bytes, refuse_lfs_pointer
from .hub import Repository
from .importer import reading, tidying
from .importer.call import dtype_name
from .shapes import Axis, Port, constant_for

Arrays = dict[str, np.ndarray]
_USUAL_ONNX_FILES = ("model.onnx", "onnx/model.onnx")


@dataclass
class Source:
    model: onnx.ModelProto
    weights: Arrays  # its large constants, which are not in `model`, and which nothing can change
    framework: str
    # The model itself, if it is not ONNX.
    run: Callable[[Arrays], list[np.ndarray]] | None = None
    examples: Arrays = field(default_factory=dict)
    # What the framework knows of its axes, which ONNX cannot say.
    bounds: dict[str, tuple[int, int | None]] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.notes = [*self.notes, *tidying.tidy(self.model.graph)]
        # The check must not depend on what the compiler does to `model`.
        self.original = self.model.SerializeToString()
        for array in self.weights.values():
            array.flags.writeable = False

    def inputs(self) -> list[Port]:
        constants = {*self.weights, *(tensor.name for tensor in self.model.graph.initializer)}
        return [self._port(v) for v in self.model.graph.input if v.name not in constants]

    def only(self, *outputs: str) -> "Source":
        model = onnx.ModelProto.FromString(self.original)
        ports = {port.name: (at, port) for at, port in enumerate(model.graph.output)}
        del model.graph.output[:]
        model.graph.output.extend(ports[name][1] for name in outputs)
        tidying.prune(model.graph)

        def run(inputs: Arrays) -> list[np.ndarray]:
            results = self.run(inputs) if self.run else []
            return [results[ports[name][0]] for name in outputs]

        return replace(self, model=model, run=self.run and run)

    def with_constants(self, values: Mapping[str, Any]) -> "Source":
        """For those that are among its inputs."""
        fixed = {x.name: constant_for(x, values[x.name]) for x in self.inputs() if x.name in values}
        if not fixed:
            return self
        model, run = onnx.ModelProto.FromString(self.original), self.run
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(x, name) for name, x in fixed.items()
        )
        shapes = {name: x.shape for name, x in fixed.items()}
        return replace(
            self,
            model=model,
            run=run and (lambda inputs: run(inputs | fixed)),
            examples={name: x for name, x in self.examples.items() if name not in fixed},
            conditions=[condition.given(shapes) for condition in self.conditions],
        )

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


def load(
    model: Any, repository: Repository | None, example_inputs: Any, dynamic_shapes: Any
) -> dict[str, Source]:
    """By the name of the function that each becomes."""
    if repository is not None:
        from . import sentences  # which builds on this module

        if not (modules := sentences.modules_of(repository)):
            return _from_repository(repository, is_body=False)
        if (folder := modules[0][1]) and not repository.folder:
            raise CompileError(
                f"{repository.name} has its body in {folder}; download it, and give its folder"
            )
        own = Repository(f"{repository.name}/{folder}", None) if folder else repository
        return sentences.with_modules(
            _from_repository(own, is_body=True)["main"], repository, modules
        )
    if isinstance(model, str | os.PathLike):
        return {"main": _from_file(Path(model))}
    return {"main": needing_torch().from_object(model, example_inputs, dynamic_shapes)}


def _from_repository(repository: Repository, is_body: bool) -> dict[str, Source]:
    if repository.folder and (path := _onnx_in_folder(repository.folder)):
        return {"main": _from_file(path)}
    for file in () if repository.folder else _USUAL_ONNX_FILES:
        if path := repository.find(file):
            return {"main": _from_file(path, partial(_fetch_beside, repository, file))}
    repository.config()
    return needing_torch("pytorch.hugging_face").from_transformers(repository, is_body)


def _fetch_beside(repository: Repository, file: str, name: Path) -> None:
    repository.find((Path(file).parent / name).as_posix())


def _from_file(path: Path, fetch: Callable[[Path], object] = lambda _: None) -> Source:
    refuse_lfs_pointer(path)
    if (start := first_bytes(path)).startswith(b"PK"):
        return needing_torch().from_archive(path)
    if start.startswith(b"GGUF"):
        raise CompileError(f"{path} is a GGUF file, which compiles to a folder; name one with -o")
    if (found := reading.read(path, fetch)) is None:
        # An ONNX file starts with the field that has its version.
        what = "one that is cut short or damaged" if start[:1] == b"\x08" else f"{start[:8]!r}..."
        raise CompileError(
            f"expected an ONNX model or a torch.export archive in {path}, got {what}"
        )
    return Source(*found, "ONNX Runtime")


def _onnx_in_folder(folder: Path) -> Path | None:
    # macOS keeps a hidden file beside each one on some disks.
    files = [
        p
        for p in (*folder.glob("[!.]*"), *folder.glob("onnx/[!.]*"))
        if p.suffix.lower() == ".onnx"
    ]
    usual = [p for p in files if p.relative_to(folder).as_posix().lower() in _USUAL_ONNX_FILES]
    if usual or len(files) == 1:
        return (usual or files)[0]
    if files and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        raise CompileError(
            f"{folder} has several models; name one of {sorted(p.name for p in files)}"
        )
    return None
