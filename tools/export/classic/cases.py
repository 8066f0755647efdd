"""Runs recorded cases of the Relay VM, AOT and classic Relax. It needs no compiler.

`cases.json` lists, for each call, the library and the files of its inputs and outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.runtime import container, relax_vm
from tvm.runtime.executor import AotModule
from tvm.runtime.vm import Executable, VirtualMachine

Case = dict[str, Any]


def leaves(value: Any) -> Iterator[np.ndarray]:
    """The tensors in a result, depth first. Algebraic data also gives its tag."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, tvm.nd.NDArray):
            yield value.numpy()
        elif isinstance(value, container.ShapeTuple):
            yield np.array(list(value), "int64")
        else:
            if isinstance(value, container.ADT) and value.tag:
                yield np.array(value.tag, "int64")
            pending += reversed(list(value))


def prepare(folder: Path, case: Case) -> Callable[..., Any]:
    """The case's function, through the Python classes of classic TVM. It takes its NDArrays."""
    library = tvm.runtime.load_module(str(folder / case["library"]))
    if case["executor"] == "relax":
        return relax_vm.VirtualMachine(library, tvm.cpu())["main"]
    if case["executor"] == "aot":
        module = AotModule(library["default"](tvm.cpu()))

        def run(*inputs: Any) -> list[Any]:
            module.run(**dict(zip(case["names"], inputs, strict=True)))
            return [module.get_output(at) for at in range(module.get_num_outputs())]

        return run
    if "bytecode" in case:
        executable = Executable.load_exec(
            bytearray((folder / case["bytecode"]).read_bytes()), library
        )
    else:
        executable = Executable(library)
    if "weights" in case:
        executable.load_late_bound_consts(str(folder / case["weights"]))
    return VirtualMachine(executable, tvm.cpu()).run
