"""The `packrt-compile` command."""

import argparse
import json
import re
import sys
import time
import warnings
from pathlib import Path

import numpy as np

from . import CompileError, compile, shapes
from .compiler import PRECISIONS, Kind, usual_kind
from .errors import InternalError
from .hub import Repository
from .ir.encodings import ENCODINGS
from .targets import choice


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="packrt-compile", description="Compile a model to a library that packrt and TVM run."
    )
    add = parser.add_argument
    add("model", help="an ONNX, GGUF or torch.export file, or a Hugging Face model or adapter")
    add(
        "-o",
        "--output",
        metavar="PATH",
        help="the library, or a language model's folder [default: the model's name]",
    )
    add(
        "--kind",
        choices=["library", "folder"],
        help="what to write [default: a folder for a language model, unless PATH is named "
        "like a library]",
    )
    add("--revision", help="a branch, tag or commit of a model on the hub [default: main]")
    add(
        "--quantize",
        type=str.lower,
        choices=ENCODINGS,
        help="how to store the matrices of weights [default: exactly, in as few bits as the model]",
    )
    add(
        "--precision",
        type=str.lower,
        choices=PRECISIONS,
        help="the type in which matrices are multiplied; sums are in float32 [default: f32]",
    )
    add(
        "--target",
        help="x86_64-linux, aarch64-linux, x86_64-windows, aarch64-macos, native, opencl, cuda, "
        "rocm, metal, vulkan or a TVM target [default: this system, on every CPU of its kind]",
    )
    add(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="fix an axis (batch=1), bound it (length=1:512), or shape an input "
        "(image=1x3x224x224)",
    )
    add(
        "--constant",
        action="append",
        default=[],
        metavar="INPUT=VALUE",
        help="fix an input, as a number (sr=16000), a list ([1,2]) or a .npy file",
    )
    add(
        "--weights-apart",
        action="store_true",
        help="put the weights in a safetensors file beside the library",
    )
    add(
        "--example",
        action="append",
        default=[],
        metavar="INPUT=FILE.npy",
        help="an input to check the library with, in place of a made-up one",
    )
    add(
        "--tolerance",
        type=float,
        metavar="SHARE",
        help="how far a float may be from the source's, as a share of its size "
        "[default: as far as rounding moves the source's]",
    )
    add("--no-check", action="store_true", help="do not compare the library with the source")
    add(
        "--explain",
        action="store_true",
        help="print the model after each pass, and why any fusion or fast path was not taken",
    )
    add("-q", "--quiet", action="store_true", help="show no progress")
    return parser.parse_args()


def _example(text: str) -> tuple[str, np.ndarray]:
    name, _, path = text.partition("=")
    try:
        with Path(path).open("rb") as file:
            return name, np.lib.format.read_array(file)
    except (OSError, ValueError) as error:
        raise CompileError(f"expected INPUT=FILE.npy, got {text!r}: {error}") from error


def _constant(text: str) -> tuple[str, object]:
    name, _, value = (part.strip() for part in text.partition("="))
    if value.lower().endswith(".npy"):
        return _example(f"{name}={value}")
    # JSON lacks the forms .5 and 2., which people also type.
    value = re.sub(r"(?<!\d)\.", "0.", re.sub(r"(?<=\d)\.(?!\d)", ".0", value))
    try:
        return name, np.array(json.loads(value if value[:1] == "[" else f"[{value.lower()}]"))
    except ValueError as error:
        raise CompileError(
            f"expected INPUT=NUMBER, INPUT=[NUMBER,...] or INPUT=FILE.npy, got {text!r}"
        ) from error


def _default_output(model: str, revision: str | None, kind: Kind | None, target: str) -> str:
    repository = Repository.of(model, revision)
    name = Path(repository.name).absolute().name if repository else Path(model).stem
    is_folder = (kind or usual_kind(model, repository, None)) == "folder"
    return name + ("-packrt" if is_folder else choice.resolve(target).system.ending)


def _run(options: argparse.Namespace) -> None:
    start = time.monotonic()

    def progress(text: str) -> None:
        print(f"[{time.monotonic() - start:5.1f} s] {text}", file=sys.stderr)

    report = compile(
        options.model,
        options.output
        or _default_output(options.model, options.revision, options.kind, options.target),
        kind=options.kind,
        target=options.target,
        shapes=dict(map(shapes.parse, options.shape)),
        constants=dict(map(_constant, options.constant)),
        weights_apart=options.weights_apart,
        quantize=options.quantize,
        precision=options.precision,
        check=not options.no_check,
        example_inputs=dict(map(_example, options.example)) or None,
        revision=options.revision,
        tolerance=options.tolerance,
        progress=None if options.quiet else progress,
        explain=print if options.explain else None,
    )
    if not options.quiet:
        progress(f"wrote {report.library}{f' and {report.weights}' if report.weights else ''}")


def _tell(message: object, *_: object) -> None:
    print(f"packrt-compile: {message}", file=sys.stderr)


def main() -> int:
    options = _options()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("always", module=__package__)
            warnings.showwarning = _tell  # type: ignore[assignment]
            _run(options)
    except (CompileError, OSError) as error:
        _tell(error)
        return 1
    except MemoryError:
        _tell("this machine has too little memory for the model")
        return 1
    except Exception as error:
        where = (
            error if isinstance(error, InternalError) else f"an unexpected {type(error).__name__}"
        )
        _tell(f"a fault of the compiler's own, and not of the model: {where}")
        return 70
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
