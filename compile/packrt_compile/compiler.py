"""The steps from a model to a library."""

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from . import description, program, sources, targets, verify
from .errors import CompileError
from .importer import import_model
from .llm.families import FAMILIES
from .shapes import Shapes, constrain


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `compile` made."""

    library: Path
    #: The safetensors file if the weights are apart, or the index of a language model's.
    weights: Path | None
    #: From the source framework's results, or None if they were not compared.
    largest_difference: float | None


def compile(
    model: Any,
    output: str | os.PathLike[str],
    *,
    target: Any = None,
    shapes: Shapes | None = None,
    weights_apart: bool = False,
    quantize: str | None = None,
    check: bool = True,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    progress: Callable[[str], object] | None = None,
) -> Report:
    """Compiles `model` to the library `output`, or raises `CompileError` and leaves no file.

    `model` is an ONNX file, a `torch.export` archive or program, a Hugging Face name or folder, or
    a `torch.nn.Module`. A module needs `example_inputs`, and takes `dynamic_shapes` as
    `torch.export.export` does. For the others, `example_inputs` may hold arrays by name, to check
    the library with. `shapes` gives an axis a size or a tuple of bounds, or an input its axes.

    If `output` does not end in `.so`, `model` is a language model and `output` becomes its folder.
    Only then can `quantize` be "f16", "int8" or "int4".
    """
    say, library = progress or (lambda _: None), Path(output)
    if library.suffix != ".so":
        if shapes or weights_apart or dynamic_shapes or example_inputs is not None:
            raise CompileError(
                f"shapes, examples and weights apart need an output that ends in .so, got {library}"
            )
        return _compile_language_model(model, library, target, quantize, check, say)
    if quantize:
        raise CompileError(f"only a language model's folder can be quantised, not {library}")
    if library.is_dir() or not library.parent.is_dir():
        raise CompileError(f"expected the output {library} to be a file in a folder that exists")
    machine = targets.resolve(target)
    linker = _linker(machine)

    say("reading the model")
    source = sources.load(model, example_inputs, dynamic_shapes)
    for note in source.notes:
        say(note)
    inputs = constrain(source.inputs(), shapes or {})
    say(f"importing {len(source.model.graph.node)} nodes")
    graph = import_model(source.model, inputs, machine)
    planned = program.Program(graph, weights_apart)
    say(f"writing kernels for {len(planned.plan)} steps")
    module = planned.module(description.describe(graph, inputs, planned.weights))
    say(f"generating code for {machine.name}")
    executable = program.build(module, machine)

    with tempfile.TemporaryDirectory(dir=library.parent, prefix=".packrt-compile-") as folder:
        staged, weights = Path(folder) / "library.so", library.with_suffix(".safetensors")
        executable.export_library(str(staged), cc=linker)
        difference = None
        if check:
            say(f"comparing with {source.framework}")
            examples = (
                example_inputs
                if isinstance(example_inputs, Mapping) and not source.examples
                else {}
            )
            arrays = {name: np.asarray(array) for name, array in examples.items()}
            try:
                difference = verify.compare(staged, graph, planned.weights, source, inputs, arrays)
                say(f"the largest difference is {difference:.2g}")
            except verify.Unchecked as reason:
                say(f"not compared: {reason}")
        if planned.weights:
            _expect_replaceable(weights)
            safetensors.numpy.save_file(planned.weights, Path(folder) / "weights", _MARK)
            (Path(folder) / "weights").chmod(staged.stat().st_mode & 0o666)
            (Path(folder) / "weights").replace(weights)
        staged.replace(library)
    written = weights if planned.weights else None
    return Report(library=library, weights=written, largest_difference=difference)


def _compile_language_model(
    model: Any,
    folder: Path,
    target: Any,
    quantize: str | None,
    check: bool,
    say: Callable[[str], object],
) -> Report:
    family = sources.family_of(model)
    if family not in FAMILIES:
        found = f"{family} is not one" if family else "no config.json was found for this one"
        raise CompileError(
            f"expected an output name that ends in .so, got {folder}; a folder is for a language "
            f"model of the families {', '.join(FAMILIES)}, and {found}"
        )
    machine, writer = targets.resolve(target), sources.needing_torch("llm.folder")
    source, linker = str(sources.model_folder(model)), _linker(machine)
    difference = writer.write(
        source, folder, machine, linker, quantize and quantize.lower(), check, say
    )
    index = folder / "tensor-cache.json"
    return Report(library=folder / writer.LIBRARY, weights=index, largest_difference=difference)


_MARK = {"format": "packrt-compile", "version": str(description.VERSION)}


def _expect_replaceable(weights: Path) -> None:
    """`-o model.so` in a model's own folder must not cost the user `model.safetensors`."""
    if not weights.exists():
        return
    try:
        with safetensors.safe_open(weights, "numpy") as file:
            if (file.metadata() or {}).get("format") == _MARK["format"]:
                return
    except (safetensors.SafetensorError, OSError):
        pass
    raise CompileError(
        f"{weights} exists, and packrt-compile did not write it; choose another output name"
    )


def _linker(machine: targets.Machine) -> str:
    is_native = machine.architecture == targets.this_machine().architecture
    names = ["cc", "gcc", "clang"] if is_native else [f"{machine.architecture}-linux-gnu-gcc"]
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        raise CompileError(f"linking the library needs {names[0]}, which is not on PATH")
    return found
