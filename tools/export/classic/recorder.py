"""Compiles for the Relay VM, AOT and classic Relax, and records what TVM's own runtime gives."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax, relay

from cases import Case, leaves, prepare
from common import HOST

Calls = Sequence[Sequence[np.ndarray]]


class Recorder:
    """Exports libraries into a folder, each with its cases."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.cases: list[Case] = []

    def relay_vm(self, name: str, module: tvm.IRModule, calls: Calls, **options: Any) -> None:
        """With `apart`, the bytecode and the larger constants get files of their own."""
        apart = options.pop("apart", False)
        with tvm.transform.PassContext(opt_level=3):
            executable = relay.vm.compile(module, target=HOST, **options)
        case = {"executor": "relay", "library": f"{name}.so"}
        if apart:
            case |= {"bytecode": f"{name}.ro", "weights": f"{name}.consts"}
            executable.move_late_bound_consts(str(self.out / case["weights"]), byte_limit=apart)
        bytecode, library = executable.save()
        (self.out / f"{name}.ro").write_bytes(bytecode)
        (library if apart else executable.mod).export_library(str(self.out / case["library"]))
        self.record(name, case, calls)

    def aot(self, name: str, module: tvm.IRModule, calls: Calls, **options: Any) -> None:
        """With `pools`, memory is planned statically and the model takes its pools as arguments."""
        config = {"tir.usmp.enable": options.pop("pools", False)}
        executor = relay.backend.Executor("aot", options.pop("executor", {}))
        with tvm.transform.PassContext(opt_level=3, config=config):
            factory = relay.build(module, target=HOST, executor=executor, **options)
        factory.export_library(str(self.out / f"{name}.so"))
        names = [it.name_hint for it in module["main"].params]
        names = [it for it in names if it not in options.get("params", {})]
        self.record(name, {"executor": "aot", "library": f"{name}.so", "names": names}, calls)

    def relax(self, name: str, module: tvm.IRModule, calls: Calls, *modes: str) -> None:
        for mode in modes or ("bytecode", "compiled"):
            library = f"{name}_{mode}.so"
            relax.build(module, target=HOST, exec_mode=mode).export_library(str(self.out / library))
            self.record(f"{name}_{mode}", {"executor": "relax", "library": library}, calls)

    def record(self, name: str, case: Case, calls: Calls) -> None:
        def save(label: str, arrays: Sequence[np.ndarray]) -> list[str]:
            files = [f"{name}.{label}{at}.npy" for at in range(len(arrays))]
            for file, array in zip(files, arrays, strict=True):
                np.save(self.out / file, array)
            return files

        function = prepare(self.out, case)
        for number, inputs in enumerate(calls):
            outputs = list(leaves(function(*map(tvm.nd.array, inputs))))
            files = {
                "inputs": save(f"{number}.in", inputs),
                "outputs": save(f"{number}.out", outputs),
            }
            self.cases.append({"name": f"{name}.{number}", **case, **files})
        (self.out / "cases.json").write_text(json.dumps(self.cases, indent=1))
