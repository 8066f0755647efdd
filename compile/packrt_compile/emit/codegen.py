"""Has TVM generate the bytecode and the host's machine code."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from ..errors import CompileError, InternalError
from ..targets.machine import Machine
from . import children, dispatch
from .kernels import Kernels

_FAILURES = RuntimeError, TypeError, ValueError
_TOGETHER = 4  # kernels in one object file


def bytecode(module: tvm.IRModule, machine: Machine) -> Any:
    """It imports the functions that compute sizes.

    Memory is not planned ahead: a runtime's pool hands the block that was just freed back.
    """
    steps = relax.transform
    passes = [
        steps.RemovePurityChecking(),
        steps.CallTIRRewrite(),
        steps.LowerAllocTensor(),
        steps.KillAfterLastUse(),
        steps.LowerRuntimeBuiltin(),
        steps.ComputePrimValue(),
        steps.VMShapeLower(),
        steps.AttachGlobalSymbol(),
    ]
    pipeline = tvm.transform.Sequential(passes)
    try:
        return relax.build(
            module, machine.compiled_for, relax_pipeline=pipeline, tir_pipeline="packrt"
        )
    except _FAILURES as error:
        raise InternalError(f"joining the kernels for {machine.name}") from error


def write_objects(executable: Any, kernels: Kernels, machine: Machine, folder: Path) -> list[str]:
    """Gives the files' names. The first is for the oldest processor, since of the helpers that
    they all define, a linker keeps the first.
    """
    by_level: dict[int, list[str]] = defaultdict(list)
    for name, versions in kernels.versions.items():
        for level in versions.functions:
            by_level[level].append(name)
    groups = [
        (level, names[first : first + _TOGETHER])
        for level, names in sorted(by_level.items())
        for first in range(0, len(names), _TOGETHER)
    ]

    def build(level: int, names: list[str]) -> Any:
        own = {name: kernels.versions[name].functions[level] for name in names}
        module = tvm.IRModule({name: f.with_attr("global_symbol", name) for name, f in own.items()})
        return tirx.build(module, machine.levels[level].compiled_for, pipeline="packrt")

    def write_group(level: int, names: list[str], path: Path) -> None:
        build(level, names).write_to_file(str(path))
        chosen = "|".join(name for name in names if len(kernels.versions[name].functions) > 1)
        # The messages in each version keep the plain name, by which packrt knows generated code.
        symbols, prefix = f"{dispatch.PREFIX}(?=({chosen})\0)", dispatch.version_prefix(level)
        path.write_bytes(re.sub(symbols.encode(), prefix.encode(), path.read_bytes()))

    writers: list[Callable[[Path], object]] = [partial(write_group, *group) for group in groups]
    writers += [
        partial(_write, module) for module in executable.mod.imports if module.kind == "llvm"
    ]
    served = {name: x.served for name, x in kernels.versions.items() if len(x.functions) > 1}
    if served:
        writers.append(partial(_write_dispatch, machine, served))
    files = [f"{number}.o" for number in range(len(writers))]
    try:
        children.run_all([partial(w, folder / f) for w, f in zip(writers, files, strict=True)])
    except children.Failed as failure:
        if not failure.has_raised:
            raise OSError(str(failure)) from None
        # TVM does not say which kernel it failed on, so each is tried alone.
        level, names = [*groups, *[(0, [])] * 2][failure.number]
        for name in names:
            try:
                build(level, [name])
            except _FAILURES as error:
                operation, target = kernels.versions[name].operation, machine.levels[level].name
                raise CompileError(f"{operation}: cannot generate code for {target}") from error
        raise InternalError(f"generating code for {machine.name}") from failure
    return files


def _write(module: Any, path: Path) -> None:
    module.write_to_file(str(path))


def _write_dispatch(machine: Machine, served: dict[str, list[int]], path: Path) -> None:
    triple, text = machine.triple, path.with_suffix(".ll")
    levels = [level.level for level in machine.levels if level.level]
    text.write_text(dispatch.source(triple, machine.architecture, levels, served))
    _write(tvm_ffi.get_global_func("ffi.Module.load_from_file.ll")(str(text), "ll"), path)


def _lowering() -> tuple[Any, Any, Any]:
    """Only the last of TVM's usual passes. The others would spend minutes on simplifying sizes."""
    _, finish_host, finish_device = tirx.get_tir_pipeline("s_tir")
    steps = tirx.transform
    passes = [steps.UnrollLoop(), steps.ConvertSSA(), steps.MakePackedAPI()]
    return tvm.transform.Sequential(passes), finish_host, finish_device


tirx.register_tir_pipeline("packrt", _lowering)
