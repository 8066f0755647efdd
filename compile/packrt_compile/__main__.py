"""The `packrt-compile` command."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

from . import CompileError, compile, shapes, sources
from .llm.families import FAMILIES


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="packrt-compile", description="Compile a model to a library that packrt and TVM run."
    )
    add = parser.add_argument
    add("model", help="an ONNX file, a torch.export archive, or a Hugging Face name or folder")
    add(
        "-o",
        "--output",
        metavar="PATH",
        help="a library that ends in .so, or a language model's folder [default: the model's name]",
    )
    add(
        "--quantize",
        type=str.lower,
        choices=["f16", "int8", "int4"],
        help="store a language model's weights in fewer bits [default: float32]",
    )
    add(
        "--target",
        help="x86-64-v3, x86-64-v4, aarch64, opencl, cuda, rocm, metal, vulkan or a TVM target "
        "[default: this machine's CPU]",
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
    add("--no-check", action="store_true", help="do not compare the library with the source")
    add("-q", "--quiet", action="store_true", help="show no progress")
    return parser.parse_args()


def _example(text: str) -> tuple[str, np.ndarray]:
    name, _, path = text.partition("=")
    try:
        with Path(path).open("rb") as file:
            return name, np.lib.format.read_array(file)
    except (OSError, ValueError) as error:
        raise CompileError(f"expected INPUT=FILE.npy, got {text!r}: {error}") from error


def _default_output(model: str) -> str:
    path = Path(sources.model_folder(model)).absolute()
    if sources.family_of(model) in FAMILIES:
        return f"{path.name}-packrt"
    return f"{path.stem if path.is_file() else path.name}.so"


def main() -> int:
    options, start = _options(), time.monotonic()

    def progress(text: str) -> None:
        if not options.quiet:
            print(f"[{time.monotonic() - start:5.1f} s] {text}", file=sys.stderr)

    try:
        report = compile(
            options.model,
            options.output or _default_output(options.model),
            target=options.target,
            shapes=dict(map(shapes.parse, options.shape)),
            weights_apart=options.weights_apart,
            quantize=options.quantize,
            check=not options.no_check,
            example_inputs=dict(map(_example, options.example)) or None,
            progress=progress,
        )
    except (CompileError, OSError) as error:
        print(f"packrt-compile: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    progress(f"wrote {report.library}{f' and {report.weights}' if report.weights else ''}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
