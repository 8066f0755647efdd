"""Libraries from packrt-compile against ONNX Runtime and OpenVINO. Writes rows as JSON.

Usage: onnx_peer.py WORK_FOLDER PACKRT_COMMAND
"""

import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from packrt_compile import passes, sources
from packrt_compile.emit.module import Module
from packrt_compile.importer import Model as Imported
from packrt_compile.importer import import_models
from packrt_compile.ir import dims
from packrt_compile.targets import choice

import onnx_engines as engines
import onnx_models as models
from onnx_models import Model, Shape

WORK, COMMAND = Path(sys.argv[1]), sys.argv[2]
Row = tuple[str, Sequence[float], Sequence[float], float | None, str]
Group = list[tuple[Model, list[Shape]]]
COMPILE_SECONDS: dict[Path, float] = {}


def library_of(model: Model, *options: tuple[str, str]) -> Path:
    return WORK / ("-".join([model.file(WORK).stem, *(value for _, value in options)]) + ".so")


@cache
def compiled(model: Model, *options: tuple[str, str]) -> engines.Engine:
    library, start = library_of(model, *options), time.perf_counter()
    engine = engines.ours(model.file(WORK), library, **dict(options))
    COMPILE_SECONDS[library] = time.perf_counter() - start
    return engine


def label(model: Model, shape: Shape) -> str:
    return f"{model.name}, {f'batch {shape[0]}' if shape[2:] else f'{shape[0]} x {shape[1]}'}"


def against_peers(
    group: Group,
    target: float,
    precisions: Sequence[str] = ("f32",),
    options: Sequence[tuple[str, str]] = (),
    is_padded: bool = False,
) -> Iterator[Row]:
    """Over the fastest of ONNX Runtime, and OpenVINO in each of the `precisions`."""
    for model, shapes in group:
        source = model.file(WORK)
        sides = {"ours": compiled(model, *options), "ONNX Runtime": engines.onnx_runtime(source)}
        for shape in shapes:
            inputs = models.inputs(source, shape, is_padded)
            fixed = dict.fromkeys(inputs, shape)
            for x in precisions if "QOperator" not in model.name else ():  # which it cannot read
                sides[f"OpenVINO {x}"] = engines.open_vino(source, x, fixed)
            times = engines.in_turn(sides, inputs)
            ours, peer = times.pop("ours"), min(times, key=lambda x: statistics.median(times[x]))
            name = "OpenVINO" if peer.startswith("OpenVINO") else peer
            yield f"{label(model, shape)} ({name})", ours, times[peer], target, "ns"


def with_mean(rows: Iterator[Row], target: float) -> list[Row]:
    found = list(rows)
    ours, theirs = (
        [statistics.geometric_mean(one_round) for one_round in zip(*side, strict=True)]
        for side in ([row[1] for row in found], [row[2] for row in found])
    )
    return [*found, ("geometric mean", ours, theirs, target, "ns")]


def narrowed(option: tuple[str, str], target: float) -> Iterator[Row]:
    for name, *rest in against_peers(models.NARROWED, target, (), [option]):
        yield f"`--{' '.join(option)}`: {name.rpartition(' (')[0]}", *rest  # type: ignore[misc]


def against_native(model: Model, shape: Shape) -> Row:
    sides = {"fleet": compiled(model), "native": compiled(model, ("target", "native"))}
    times = engines.in_turn(sides, models.inputs(model.file(WORK), shape))
    return label(model, shape), times["fleet"], times["native"], 1.03, "ns"


def input_files(model: Model, shape: Shape) -> list[Path]:
    arrays = models.inputs(model.file(WORK), shape)
    for name, array in arrays.items():
        np.save(WORK / f"{name}.npy", array)
    return [WORK / f"{name}.npy" for name in arrays]


def bench(model: Model, shape: Shape, *options: str) -> dict:
    words: list[str | Path] = [*options, library_of(model), *input_files(model, shape)]
    return json.loads(subprocess.check_output([COMMAND, "bench", "--json", *words]))


def first_result(model: Model, shape: Shape) -> Iterator[Row]:
    files, rounds = input_files(model, shape), []
    peer: list[str | Path] = [
        sys.executable,
        Path(__file__).with_name("onnx_first_result.py"),
        model.file(WORK),
    ]
    for _ in range(engines.ROUNDS):
        start = time.perf_counter_ns()
        subprocess.check_output([COMMAND, "run", library_of(model), *files])
        elapsed = time.perf_counter_ns() - start
        theirs = map(int, subprocess.check_output([*peer, *files]).split())
        rounds.append((elapsed, bench(model, shape, "--runs=1")["peak_memory_bytes"], *theirs))
    elapsed, peak, their_time, their_peak = zip(*rounds, strict=True)
    yield f"{model.name}: first result", elapsed, their_time, 0.5, "ns"
    yield f"{model.name}: peak memory", peak, their_peak, 0.7, "bytes"


def kernels(model: Model, shape: Shape, peak: float) -> str:
    """Prints each kernel's share of the peak rate, and gives a table's line for them all."""
    source = sources.load(model.file(WORK), None, None, None)["main"]
    program = import_models({"main": Imported(source.model, source.weights, source.inputs())})
    passes.lower(program, machine := choice.resolve("native"))
    axes, planned = program.functions["main"].inputs[0].shape, Module(program, machine, {}).kernels
    sizes = {n: size for n, size in zip(axes, shape, strict=True) if not dims.is_static(n)}
    times, work = Counter[str](), Counter[str]()
    for kernel in bench(model, shape, "--profile", "--runs=10")["kernels"]:
        name, count = kernel["name"], planned.work.get(kernel["name"], 0)
        count = count if dims.is_static(count) else dims.typical(count.xreplace(sizes))
        kind = name.split("_")[0].replace("winograd", "product") if count else "other"
        times[kind] += kernel["ms"]
        work[kind] += count
        if count:
            share = count / kernel["ms"] * 1e3 / peak
            print(f"{label(model, shape)}, {name}: {share:.0%} of the peak", file=sys.stderr)
    cells = [
        f"{times[kind] / times.total():.0%} at {work[kind] / times[kind] * 1e3 / peak:.0%}"
        if work[kind]
        else ""
        for kind in ("product", "attention")
    ]
    return f"| {label(model, shape)} | {' | '.join(cells)} | {times['other'] / times.total():.0%} |"


def peak_rate() -> float:
    """Multiply-adds a second on two cores at once, the best of five tries."""

    def once() -> float:
        both = [subprocess.Popen([WORK / "fma"], stdout=subprocess.PIPE) for _ in range(2)]
        return sum(float(process.communicate()[0]) for process in both)

    return max(once() for _ in range(5))


def main() -> None:
    WORK.mkdir(exist_ok=True)
    subprocess.check_call(
        ["cc", "-O2", "-march=native", Path(__file__).with_name("fma.c"), "-o", WORK / "fma"]
    )
    has_halves, bf16 = engines.has_bfloat16(), ("precision", "bf16")
    tables = {
        "padded": [*against_peers(models.PADDED, 0.4, is_padded=True)],
        "floats": with_mean(against_peers(models.FLOATS, 1), 0.8),
        "halves": with_mean(against_peers(models.HALVES, 1, ["bf16"], [bf16]), 0.85)
        if has_halves
        else [],
        "integers": with_mean(
            against_peers(models.INTEGERS, 1, ["f32", *["bf16"] * has_halves]), 0.9
        ),
        "narrowed": [
            *(narrowed(bf16, 0.5) if has_halves else ()),
            *narrowed(("quantize", "int8"), 0.35),
        ],
        "fleet": [against_native(model, shapes[1]) for model, shapes in models.FLEET],
        "starts": [
            row for model, shapes in models.STARTS for row in first_result(model, shapes[0])
        ],
    }
    peak = peak_rate()
    lines = [
        "| Model | Products and convolutions | Attention | The rest |",
        "|---|--:|--:|--:|",
        *(kernels(model, shapes[0], peak) for model, shapes in models.FLOATS),
        "",
        f"The peak is {peak / 1e9:.0f} x 10⁹ a second. Compiling MiniLM for every CPU takes "
        f"{COMPILE_SECONDS[library_of(models.MINILM)]:.0f} s with the check; the target is 30.",
    ]
    results = {"tables": tables, "texts": {"kernels": "\n".join(lines)}}
    (WORK / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
