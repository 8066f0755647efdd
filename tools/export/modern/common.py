"""Shared by the export scripts: output folder, target and test-case recording.

Environment: EXPORT_DIR (default ./out) and EXPORT_MCPU (an LLVM CPU name such as
x86-64-v3; default is the architecture's baseline, which runs everywhere). EXPORT_TRIPLE names
another system for TVM, and EXPORT_TARGET one for packrt-compile.
"""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm

OUT = Path(os.environ.get("EXPORT_DIR", "out")).resolve()
OUT.mkdir(parents=True, exist_ok=True)
TARGET = os.environ.get("EXPORT_TARGET", "x86_64-linux")


def cpu_target() -> tvm.target.Target:
    """The LLVM target that every script compiles for."""
    given = {"mcpu": os.environ.get("EXPORT_MCPU"), "mtriple": os.environ.get("EXPORT_TRIPLE")}
    return tvm.target.Target({"kind": "llvm", **{key: x for key, x in given.items() if x}})


def strip(path: Path, tool_prefix: str = "") -> None:
    """Drop what neither the loader nor, for an object file, the linker needs."""
    if TARGET.endswith("windows"):
        return
    level = "--strip-debug" if path.suffix == ".o" else "--strip-all"
    subprocess.run([f"{tool_prefix}strip", level, path], check=True)


def export(built: Any, library: str, tool_prefix: str = "") -> Path:
    """Link and strip <library>.so. Checks run afterwards, so they see the committed bytes."""
    path = OUT / f"{library}.so"
    built.export_library(str(path), **({"cc": f"{tool_prefix}gcc"} if tool_prefix else {}))
    strip(path, tool_prefix)
    return path


def to_tvm(value: object) -> Any:
    """Copy a NumPy array into a TVM tensor; pass anything else through."""
    return tvm.runtime.tensor(value) if isinstance(value, np.ndarray) else value


def flatten(value: Any) -> list[np.ndarray]:
    """The leaves of a (possibly nested) VM result as NumPy arrays."""
    if value is None:
        return []
    if hasattr(value, "numpy"):
        return [value.numpy()]
    if isinstance(value, (bool, int, float)):
        return [np.asarray(value)]
    return [leaf for item in value for leaf in flatten(item)]


def record(
    library: str, case: str, function: str, inputs: Sequence[object], outputs: Sequence[np.ndarray]
) -> None:
    """Write cases/<library>/<case>.{in,out}<i>.npy and <case>.json, which lists them."""
    folder = OUT / "cases" / library
    folder.mkdir(parents=True, exist_ok=True)

    def store(role: str, index: int, value: object) -> object:
        if not isinstance(value, np.ndarray):
            return value
        name, dtype = f"{case}.{role}{index}.npy", str(value.dtype)
        # .npy cannot name bfloat16, so its bits are stored as uint16.
        np.save(folder / name, value.view("uint16") if dtype == "bfloat16" else value)
        return {"file": name, "dtype": dtype}

    manifest = {
        "function": function,
        "inputs": [store("in", i, v) for i, v in enumerate(inputs)],
        "outputs": [store("out", i, v) for i, v in enumerate(outputs)],
    }
    (folder / f"{case}.json").write_text(json.dumps(manifest, indent=1) + "\n")


def load_vm(library: str) -> "tvm.relax.VirtualMachine":
    """Load an exported Relax library on TVM's own runtime."""
    return tvm.relax.VirtualMachine(tvm.runtime.load_module(str(OUT / f"{library}.so")), tvm.cpu())


def run_vm(
    vm: "tvm.relax.VirtualMachine", library: str, case: str, function: str, *inputs: object
) -> list[np.ndarray]:
    """Call a VM function, record the call as a test case and return its outputs."""
    outputs = flatten(vm[function](*map(to_tvm, inputs)))
    record(library, case, function, inputs, outputs)
    return outputs
