"""The steps from a model to a library."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from . import output as outputs
from . import sentences, sources
from .check import graphs as checking
from .emit import linking, weights
from .errors import CompileError
from .files import first_bytes, refuse_lfs_pointer
from .hub import Repository
from .importer import Model, import_models
from .ir.encodings import ENCODINGS
from .job import Job
from .language.families import FAMILIES
from .shapes import Shapes, constrain_all
from .targets import choice
from .targets.machine import Machine
from .targets.systems import LINUX, SYSTEMS

_SYMBOLS_WITHIN = 1 << 20  # bytes from a library's start
_ENDINGS = {system.ending: system for system in SYSTEMS}

Kind = Literal["library", "folder"]
PRECISIONS = ("f32", "f16", "bf16")


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `compile` made."""

    library: Path
    #: The safetensors file if the weights are apart, or the index of a language model's.
    weights: Path | None
    #: From the source framework's results, or None unless every output was compared.
    largest_difference: float | None


def compile(
    model: Any,
    output: str | os.PathLike[str],
    *,
    kind: Kind | None = None,
    target: Any = None,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    weights_apart: bool = False,
    quantize: str | None = None,
    precision: str | None = None,
    check: bool = True,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    revision: str | None = None,
    tolerance: float | None = None,
    progress: Callable[[str], object] | None = None,
    explain: Callable[[str], object] | None = None,
) -> Report:
    """Compiles `model` to the library `output`, or raises `CompileError` and leaves no file.

    `model` is an ONNX file, a `torch.export` archive or program, a Hugging Face name or folder, or
    a `torch.nn.Module`. A module needs `example_inputs`, and takes `dynamic_shapes` as
    `torch.export.export` does. For the others, `example_inputs` may hold arrays by name, to check
    the library with. `shapes` gives an axis a size or a tuple of bounds, or an input its axes.
    `constants` gives inputs fixed values, so that the library does not take them.

    The `kind` of output is a folder for a language model that generates text, and otherwise a
    library. `quantize` is "f32", "f16", "bf16", "int8" or "int4". With a `precision` of "bf16",
    or on a GPU "f16", the operands of products are rounded to that type, and summed in float32.

    What the caller must know, such as that an output was not compared, goes to `progress`. Without
    that, it is a warning. `explain` gets the model as text after each of the compiler's passes.
    """
    path, warn = Path(output), progress or (lambda text: warnings.warn(text, stacklevel=2))
    if tolerance is not None and not 0 <= tolerance < np.inf:
        raise CompileError(f"expected a tolerance of zero or more, got {tolerance}")
    if quantize and quantize.lower() not in ENCODINGS:
        raise CompileError(
            f"expected one of the quantisations {', '.join(ENCODINGS)}, got {quantize!r}"
        )
    if kind not in (None, "library", "folder"):
        raise CompileError(f"expected the kind library or folder, got {kind!r}")
    repository = Repository.of(model, revision)
    encoding, say = ENCODINGS[quantize.lower()] if quantize else None, progress or (lambda _: None)
    machine = choice.resolve(target)
    is_scaled = bool(encoding and encoding.kind == "scaled")
    may_round = (precision or "").lower() != "f32"
    narrow = _narrow_type(precision, machine), is_scaled and may_round, may_round
    job = Job(machine, encoding, *narrow, check, tolerance, say, warn, explain)

    if (kind or usual_kind(model, repository, path)) == "folder":
        source = _language_source(model, repository)
        if shapes or constants or weights_apart or dynamic_shapes or example_inputs is not None:
            raise CompileError(
                f"shapes, constants, examples and weights apart are for a library, and {path} "
                "would be a language model's folder; for one pass of the model, give --kind library"
            )
        writer = sources.needing_torch("language.folder")
        difference = writer.write(source, path, job)
        return Report(
            library=path / writer.LIBRARY,
            weights=path / weights.INDEX,
            largest_difference=difference,
        )
    _expect_room_for_library(output, model)
    # packrt loads a file of any name, and one name for all systems ends in .so.
    if _ENDINGS.get(path.suffix.lower(), LINUX) not in (LINUX, machine.system):
        warn(f"{path.name} will be a library for {machine.system.name}; --target chooses another")
    say("reading the model")
    functions = sources.load(model, repository, example_inputs, dynamic_shapes)
    names = sorted({port.name for source in functions.values() for port in source.inputs()})
    is_given = isinstance(example_inputs, Mapping) and isinstance(model, str | os.PathLike)
    arrays = {name: np.asarray(x) for name, x in (example_inputs if is_given else {}).items()}
    examples = {name: x.astype(x.dtype.newbyteorder("="), "C") for name, x in arrays.items()}
    for kind_given, given in (("examples", examples), ("constants", constants or {})):
        if unknown := sorted(set(given) - set(names)):
            raise CompileError(f"expected {kind_given} for {names}, got one for {unknown[0]!r}")
    functions = {name: x.with_constants(constants or {}) for name, x in functions.items()}
    return _write_library(functions, shapes or {}, examples, path, weights_apart, job)


def _narrow_type(precision: str | None, machine: Machine) -> str | None:
    if (name := (precision or "f32").lower()) not in PRECISIONS:
        raise CompileError(
            f"expected one of the precisions {', '.join(PRECISIONS)}, got {precision!r}"
        )
    if name == "f16" and machine.device.shares_memory:
        raise CompileError(f"expected the precision f32 or bf16 for a CPU, got {name}")
    return None if name == "f32" else ENCODINGS[name].exact_for


def usual_kind(model: Any, repository: Repository | None, output: Path | None) -> Kind:
    """A language model also makes a library, of one pass, if the output is named like one."""
    if output and output.suffix.lower() in _ENDINGS:
        return "library"
    if _gguf_file(model, repository) or (repository and repository.find("adapter_config.json")):
        return "folder"
    if repository is None:
        return "library"
    if sentences.modules_of(repository):
        return "library"
    config = repository.read_json("config.json") or {}
    generates = any(name.endswith("ForCausalLM") for name in config.get("architectures") or ())
    return "folder" if generates or config.get("model_type") in FAMILIES else "library"


def _write_library(
    functions: dict[str, sources.Source],
    shapes: Shapes,
    examples: sources.Arrays,
    library: Path,
    weights_apart: bool,
    job: Job,
) -> Report:
    for note in dict.fromkeys(note for source in functions.values() for note in source.notes):
        job.warn(note)
    inputs = constrain_all({name: source.inputs() for name, source in functions.items()}, shapes)
    job.say(f"importing {sum(len(x.model.graph.node) for x in functions.values())} nodes")
    program = import_models(
        {
            name: Model(x.model, x.weights, inputs[name], x.conditions)
            for name, x in functions.items()
        }
    )
    program.metadata = {p.key: p.value for x in functions.values() for p in x.model.metadata_props}
    job.lower(program)
    beside = library.with_suffix(".safetensors")
    if apart := weights.by_size(program) if weights_apart else {}:
        weights.expect_replaceable(beside)
    link = job.build(program, apart, {})
    with outputs.staging(library.parent, library) as folder:
        staged, staged_weights = (
            folder / f"library{job.machine.system.ending}",
            folder / "weights.safetensors",
        )
        link(staged)
        if apart:
            weights.write_safetensors(apart, staged_weights)
        files = staged, staged_weights if apart else None
        difference = job.check(
            next(iter(functions.values())).framework,
            lambda: checking.compare(*files, program, functions, inputs, examples, job),
        )
        if apart:
            staged_weights.replace(beside)
        staged.replace(library)
    return Report(library=library, weights=beside if apart else None, largest_difference=difference)


def _expect_room_for_library(output: str | os.PathLike[str], model: Any) -> None:
    path = Path(output)
    if path.is_dir() or not path.parent.is_dir() or os.fspath(output).endswith(("/", os.sep)):
        raise CompileError(f"expected the output {output} to be a file in a folder that exists")
    if (ending := path.suffix.lower()) in (".onnx", ".pt2", ".safetensors"):
        raise CompileError(f"the output is a library, so its name cannot end in {ending}")
    if not path.is_file():
        return
    if isinstance(model, str | os.PathLike) and Path(model).exists() and path.samefile(model):
        raise CompileError(f"{path} is the model itself; choose another output name")
    with path.open("rb") as file:
        start = file.read(_SYMBOLS_WITHIN)
        is_code = start.startswith(tuple(system.start for system in SYSTEMS))
        if ending not in _ENDINGS and not (is_code and linking.EMBEDDED_SYMBOL.encode() in start):
            raise CompileError(
                f"{path} exists, and is no library of TVM's; choose another output name"
            )


def _gguf_file(model: Any, repository: Repository | None) -> Path | None:
    if repository:
        return repository.only_gguf()
    if not isinstance(model, str | os.PathLike) or not (path := Path(model)).is_file():
        return None
    refuse_lfs_pointer(path)
    return path if first_bytes(path).startswith(b"GGUF") else None


def _language_source(model: Any, repository: Repository | None) -> Repository | Path:
    if source := _gguf_file(model, repository) or repository:
        return source
    raise CompileError("only a language model can be compiled to a folder")
