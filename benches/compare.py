"""Measures packrt and its peers in turn. `benches/run` prepares everything and starts this."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from headlines import publish_headlines

from report import Row, fill, machine, table

ROOT = Path(__file__).resolve().parent.parent
WORK, MODELS, TVM, CLASSIC = (
    Path(os.environ[f"BENCH_{name}"]) for name in ("WORK", "MODELS", "TVM", "CLASSIC")
)
TARGET = Path(os.environ["CARGO_TARGET_DIR"])
PACKAGES = next(TVM.glob("lib/python3*/site-packages"))
FIXTURES = ROOT / "tests/fixtures/modern"
OURS = WORK / "lib/libpackrt_c.so"
ROUNDS = 7

Figures = dict[str, list[float]]  # each case's figure from each round
Pairs = dict[str, tuple[list[float], list[float]]]
Command = list[str | Path]


def output(command: Command, threads: str = "2", **variables: str) -> str:
    environment = {**os.environ, **variables, "TVM_NUM_THREADS": threads}
    if not threads:
        del environment["TVM_NUM_THREADS"]
    return subprocess.check_output(command, env=environment, text=True, cwd=ROOT)


def parse(text: str) -> dict[str, float]:
    lines = (line.split() for line in text.splitlines())
    return {name: float.fromhex(text) if "x" in text else float(text) for name, text in lines}


def in_turn(ours: Callable[[], str], theirs: Callable[[], str]) -> tuple[Figures, Figures]:
    """The figures of each side, from several rounds in each of which both run."""
    rounds = [(parse(ours()), parse(theirs())) for _ in range(ROUNDS)]
    first, second = (
        {name: [run[name] for run in runs] for name in runs[0]}
        for runs in zip(*rounds, strict=True)
    )
    if first.get("checksum") != second.get("checksum"):
        raise RuntimeError(f"the runtimes disagree: {first} and {second}")
    return first, second


def model(case: str, *args: str | Path, threads: str = "2") -> tuple[Figures, Figures]:
    return in_turn(
        lambda: output([WORK / "models-packrt", case, *args], threads),
        lambda: output([WORK / "models-tvm", case, *args], threads),
    )


def row(label: str, both: tuple[Figures, Figures], name: str, target: float | None) -> Row:
    unit = "bytes" if name in ("peak", "growth") else "ns"
    return Row(label, both[0][name], both[1][name], target, unit)


def calls() -> Iterator[Row]:
    """The C-level cases."""
    yardstick = WORK / "yardstick"
    libraries = [PACKAGES / "tvm_ffi/lib/libtvm_ffi.so", PACKAGES / "tvm/lib/libtvm_runtime.so"]
    ffi = in_turn(
        lambda: output([yardstick, "ffi", OURS]),
        lambda: output([yardstick, "ffi", *libraries]),
    )
    classic = in_turn(
        lambda: output([yardstick, "classic", OURS]),
        lambda: output(
            [yardstick, "classic", CLASSIC / "tvm/build/libtvm_runtime.so"],
            LD_LIBRARY_PATH=str(CLASSIC / "stubs"),
        ),
    )
    yield row("call, tvm-ffi", ffi, "call", 1.0)
    yield row("call, classic", classic, "call", 1.0)
    yield row("look-up by name, tvm-ffi", ffi, "lookup", 0.35)
    yield row("look-up by name, classic", classic, "lookup", 0.6)
    yield row("look-up, two threads on one name", ffi, "lookup_2_threads", 0.5)
    yield row("1 KiB tensor", classic, "tensor_1KiB", 0.35)
    yield row("64 MiB tensor, touched", classic, "tensor_64MiB_touched", 0.1)
    yield row("DLPack round trip", classic, "dlpack_round_trip", 0.7)
    yield row("three nested workspaces", ffi, "three_workspaces", 0.5)
    yield row("empty launch", ffi, "launch_empty", 0.5)
    yield row("launch with ten barriers", ffi, "launch_10_barriers", 0.5)
    yield row("launch with even work", ffi, "launch_even", 1.0)
    yield row("launches from two callers", ffi, "launch_even_2_callers", 0.1)
    yield row("CPU burnt in the 250 ms after a launch", ffi, "idle_cpu_after_launch", 0.02)
    yield row("one launch each millisecond: CPU time", ffi, "periodic_cpu", None)
    yield row("one launch each millisecond: latency", ffi, "periodic_latency", None)


def models() -> Iterator[Row]:
    """Whole models and compiled kernels."""
    minilm = MODELS / "minilm.so"
    yield row("small MLP", model("mlp", FIXTURES / "mlp.so"), "time", 0.4)
    alone = model("minilm", minilm)
    yield row("MiniLM, 3 x 11 tokens", alone, "time", 1.0)
    resnet = model("resnet", MODELS / "resnet18.so", MODELS / "resnet18-cache")
    yield row("ResNet-18", resnet, "time", 1.0)
    script = f". {CLASSIC}/env.sh; python benches/classic_resnet.py $0"
    command: Command = ["sh", "-c", script, MODELS / "classic/resnet18_factory.so"]
    classic = in_turn(
        lambda: output(command, TVM_USE_RUNTIME_LIB="1", TVM_LIBRARY_PATH=str(OURS.parent)),
        lambda: output(command, TVM_USE_RUNTIME_LIB="1"),
    )
    yield row("ResNet-18, classic graph executor", classic, "time", 1.0)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            crowded = model("minilm", minilm)
        finally:
            hog.kill()
    yield row("MiniLM beside a process that hogs a core", crowded, "time", 0.8)
    triangular = model("triangular", FIXTURES / "kernels_no_barrier.so")
    yield row("kernel with a triangular loop", triangular, "time", 0.75)
    yield row("MiniLM load time", alone, "load", 0.5)
    yield row("peak memory while loading MiniLM", alone, "peak", 0.4)
    yield row("memory growth over 64 sequence lengths", model("growth", minilm), "growth", 0.35)


def front_ends() -> Iterator[Row]:
    """The command, the Rust API and Python."""
    output(["cargo", "build", "-q", "--release", "-p", "packrt-cli"])
    inputs = sorted((MODELS / "cases/minilm").glob("three.in*.npy"))
    bench: Command = [TARGET / "release/packrt", "bench", "--json", MODELS / "minilm.so", *inputs]
    ours, theirs = in_turn(
        lambda: f"time {json.loads(output(bench))['median_ms'] * 1e6}",
        lambda: output([WORK / "models-tvm", "minilm", MODELS / "minilm.so"]).splitlines()[-1],
    )
    yield Row("MiniLM through `packrt bench`", ours["time"], theirs["time"], 1.0)

    criterion: Command = ["cargo", "bench", "-q", "-p", "packrt-benches"]
    criterion += ["--bench", "rust_api", "--", "--warm-up-time", "0.3", "--measurement-time", "0.5"]

    def typed_call() -> str:
        output([*criterion, "typed_call"])
        estimates = json.loads((TARGET / "criterion/typed_call/new/estimates.json").read_text())
        return f"call {estimates['median']['point_estimate']}"

    both = in_turn(typed_call, lambda: output([WORK / "yardstick", "ffi", OURS]))
    yield row("typed Rust call, against our C call", both, "call", 1.0)

    output(
        [TVM / "bin/pip", "install", "-q", "--upgrade", "--target", WORK / "python", "./ffi/python"]
    )
    script: Command = [TVM / "bin/python", "benches/python_calls.py"]
    pairs = paired(output(script, PYTHONPATH=str(WORK / "python")))
    yield Row("Python call, own tensors", *pairs["python_own_tensors"], 1.0)
    yield Row("Python call, NumPy arrays", *pairs["python_numpy"], 0.7)


def throughput() -> Iterator[Row]:
    """Time for each MiniLM call, with several callers and with default settings."""
    minilm = MODELS / "minilm.so"
    for callers in "28":
        ours = partial(output, [WORK / "models-packrt", "shared", minilm, callers])
        theirs: Command = [WORK / "models-tvm", "separate", minilm, callers]
        both = in_turn(ours, partial(output, theirs, "1", TVM_BIND_THREADS="0"))
        yield row(f"MiniLM, {callers} calling", both, "time", None)
    yield row("MiniLM, default settings", model("minilm", minilm, threads=""), "time", None)


def paired(text: str) -> Pairs:
    """Reads a line of `case ours theirs` for each round."""
    pairs: Pairs = {}
    for name, *figures in map(str.split, text.splitlines()):
        for side, figure in zip(pairs.setdefault(name, ([], [])), figures, strict=True):
            side.append(float(figure))
    return pairs


def program(name: str, *args: Path) -> Pairs:
    run: Command = ["cargo", "run", "-q", "--release", "-p", "packrt-benches"]
    return paired(output([*run, "--bin", name, *args]))


def devices() -> Iterator[Row]:
    """Against a hand-written loop on the same software driver."""
    for back_end in ("opencl", "vulkan"):
        for name, times in program(f"{back_end}_overhead").items():
            yield Row(name.replace("_", " "), *times, 1.2)


def launches() -> Iterator[Row]:
    """The host's time for a CUDA launch, on a driver that does nothing."""
    start: Command = [WORK / "launches", "runtime", "cuda:0"]
    start.append(ROOT / "tests/fixtures/gpu/cuda-ptx/vadd.so")
    theirs = [PACKAGES / "tvm_ffi/lib/libtvm_ffi.so", PACKAGES / "tvm/lib/libtvm_runtime.so"]
    theirs.append(PACKAGES / "tvm/lib/libtvm_runtime_cuda.so")
    both = in_turn(
        lambda: output([*start, OURS], LD_LIBRARY_PATH=str(WORK / "idle")),
        lambda: output([*start, *theirs], LD_LIBRARY_PATH=str(WORK / "idle")),
    )
    yield row("launch with tensor objects", both, "launch", 1.0)
    yield row("launch with lent `DLTensor`s", both, "launch_lent", 1.0)
    yield row("import, set a stream, launch, restore, release", both, "launch_borrowed", 1.0)


def executors() -> Iterator[Row]:
    """Classic TVM's other executors, against its own runtime."""
    small = {
        "vm_mlp.0": "Relay VM, small MLP",
        "vm_attention.1": "Relay VM, small attention block",
        "vm_loop.2": "Relay VM, loop of 2,000 rounds",
        "aot_mlp.0": "AOT, small MLP",
        "relax_mlp_bytecode.1": "classic Relax bytecode, small MLP",
        "relax_mlp_compiled.1": "classic Relax compiled, small MLP",
    }
    real = {
        "vm_minilm.1": "Relay VM, MiniLM on 40 tokens",
        "aot_resnet18.0": "AOT, ResNet-18",
        "relax_minilm_bytecode.0": "classic Relax, MiniLM on 9 tokens",
    }
    start: Command = ["bash", "-c", '. "$0/env.sh"; exec python "$@" 2>/dev/null', CLASSIC]
    for folder, labels, target in (("executors", small, 0.5), ("real", real, 1.0)):
        script = [*start, "benches/executors.py", MODELS / "classic" / folder, *labels]
        run = partial(output, script, TVM_USE_RUNTIME_LIB="1")
        both = in_turn(partial(run, TVM_LIBRARY_PATH=str(WORK / "lib")), run)
        yield from (row(label, both, name, target) for name, label in labels.items())


def rpc() -> Iterator[Row]:
    """`packrt serve` against TVM's own server, under TVM's client on loopback."""
    output(["cargo", "build", "-q", "--release", "-p", "packrt-cli"])
    command: Command = [TVM / "bin/python", "benches/rpc.py", TARGET / "release/packrt"]
    times = paired(output(command, PYTHONPATH=os.environ["BENCH_RPC_TOOLS"]))
    yield Row("opening a session", *times["open"], 0.5)
    yield Row("a call's round trip", *times["call"], 1.0)
    yield Row("64 MiB to the server", *times["copy_in"], 1.0)
    yield Row("64 MiB from the server", *times["copy_out"], 1.0)
    yield Row("what `time_evaluator` reports for one kernel", *times["evaluator"], None)


def exports() -> Iterator[Row]:
    """A kernel from packrt-export, against the same one in C++."""
    output(["cargo", "build", "-q", "--release", "-p", "example-kernels"])
    libraries = [TARGET / "release/libexample_kernels.so", WORK / "scale.so"]
    build = "c++ -std=c++17 -O3 -funroll-loops -DNDEBUG -shared -fPIC benches/scale.cc".split()
    output([*build, f"-I{PACKAGES}/tvm_ffi/include", "-o", libraries[1]])
    for length, times in program("exports", *libraries).items():
        yield Row(f"`scale` of {length} floats", *times, 1.2)


def growth() -> Iterator[Row]:
    """Load time at ten times the size, against the base size."""
    for name, times in program("growth").items():
        yield Row(f"ten times the {name.replace('_', ' ')}", *times, 10)


def with_compiler(script: str, *args: str | Path) -> None:
    """Runs a script that uses both Python packages and the command."""
    prefix, site = Path(os.environ["BENCH_PYTORCH"]), WORK / "site"
    python, path = prefix / "bin/python", f"{prefix}/bin:{os.environ['PATH']}"
    install = ["--quiet", "install", "--upgrade", "--no-build-isolation", "--no-deps", "--target"]
    output(
        [python, "-m", "pip", *install, site, "./ffi/python", "./compile"],
        PATH=path,
        PYO3_PYTHON=str(python),
    )
    output(["cargo", "build", "-q", "--release", "-p", "packrt-cli"])
    packages = f"{site}:{os.environ['BENCH_PACKAGES']}"
    output([python, f"benches/{script}", *args, TARGET / "release/packrt"], PYTHONPATH=packages)


def services() -> Iterator[Row]:
    """Each interface for calling a model, against the same call of ONNX Runtime."""
    folder, python = WORK / "sessions", Path(os.environ["BENCH_PYTORCH"], "bin/python")
    with_compiler("sessions.py", "compile", folder)
    output(["cargo", "build", "-q", "--release", "-p", "packrt-benches", "--bin", "service"])
    service = TARGET / "release/service"

    def in_python(runtime: str) -> str:
        return output([python, "benches/sessions.py", runtime, folder], PYTHONPATH=f"{WORK}/site")

    their_c = partial(output, [WORK / "sessions-onnxruntime", folder])
    rust = in_turn(partial(output, [service, "calls", folder]), their_c)
    c = in_turn(partial(output, [WORK / "sessions-packrt", folder]), their_c)
    both = in_turn(partial(in_python, "packrt"), partial(in_python, "onnxruntime"))
    ways = (
        ("Rust, `run`", rust, "", 0.5),
        ("Rust, `run_into`", rust, "_into", 0.5),
        ("Rust, `run_async`", rust, "_async", None),
        ("C, `packrt_run`", c, "", 0.5),
        ("Python, `InferenceSession`", both, "", 0.5),
        ("Python, `Model.run`", both, "_run", 0.5),
        ("PyTorch's module", both, "_torch", None),
        ("JAX's function", both, "_jax", None),
    )
    for case, name in (("tiny", "one node"), ("large", "MiniLM")):
        for label, (ours, theirs), way, target in ways:
            yield Row(
                f"{name}: {label}",
                ours[case + way],
                theirs[case],
                target if case == "tiny" else None,
            )
    pairs = paired("".join(output([service, "sharing", folder]) for _ in range(ROUNDS)))
    yield Row("a small request beside a bulk model, against alone", *pairs["beside"], 1.1)
    yield Row("the time past a deadline, against 10 ms", *pairs["deadline"], 1.0)


def onnx() -> Iterator[Row]:
    """Libraries from packrt-compile, against ONNX Runtime and OpenVINO."""
    with_compiler("onnx_peer.py", WORK / "onnx")
    yield from (Row(*fields) for rows in stored("onnx")["tables"].values() for fields in rows)


def brought() -> Iterator[Row]:
    """Models as users bring them, against ONNX Runtime."""
    with_compiler("brought_peer.py", WORK / "onnx")
    yield from (Row(*x) for x in json.loads((WORK / "onnx/brought.json").read_text()))


def language() -> Iterator[Row]:
    """SmolLM2 from packrt-compile, against llama.cpp and TVM's runtime."""
    output(["cargo", "build", "-q", "--release", "-p", "packrt-benches", "--bins"])
    with_compiler("language_peer.py", WORK / "language", os.environ["BENCH_LLAMA_CPP"])
    yield from (Row(*fields) for fields in stored("language")["rows"])


def large() -> Iterator[Row]:
    """A billion weights, against llama.cpp on the same GGUF files."""
    output(["cargo", "build", "-q", "--release", "-p", "packrt-benches", "--bins"])
    with_compiler("language_large.py", WORK / "language", os.environ["BENCH_LLAMA_CPP"])
    yield from (Row(*x) for x in json.loads((WORK / "language/large.json").read_text()))


def stored(section: str) -> Any:
    return json.loads((WORK / section / "results.json").read_text())


def footprint() -> str:
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        output(["cargo", "build", "-q", "--release", "-p", "packrt"], CARGO_TARGET_DIR=folder)
        seconds = time.monotonic() - start
        output(["strip", OURS, "-o", f"{folder}/stripped"])
        size = Path(folder, "stripped").stat().st_size / 2**20
    tree = output(["cargo", "tree", "-p", "packrt", "-e", "normal", "--prefix", "none"])
    crates = len({tuple(line.split()[:2]) for line in tree.splitlines()}) - 1
    return (
        f"With every back end, the stripped `libpackrt_c.so` is {size:.1f} MiB. The crate has "
        f"{crates} dependencies, direct or not, and a clean release build takes {seconds:.0f} s."
    )


def main() -> None:
    sections = {
        f.__name__: f
        for f in (
            onnx,
            brought,
            language,
            large,
            services,
            calls,
            models,
            executors,
            front_ends,
            throughput,
            devices,
            launches,
            rpc,
            exports,
            growth,
        )
    }
    page, own_page = ROOT / "docs/performance.md", ROOT / "benches/README.md"
    for name in sys.argv[1:] or sections:
        measured = table(list(sections[name]()))
        print(measured, flush=True)
        if not sys.argv[1:] or os.environ.get("BENCH_PUBLISH"):
            more = stored(name) if name in ("onnx", "language") else {}
            tables = {
                k: table([Row(*x) for x in rows]) for k, rows in more.get("tables", {}).items()
            }
            parts = {name: measured, "machine": machine(), **tables, **more.get("texts", {})}
            fill(page, parts)
            fill(own_page, parts)
            publish_headlines(page, ROOT / "README.md")
    if not sys.argv[1:]:
        fill(own_page, {"footprint": footprint()})


if __name__ == "__main__":
    main()
