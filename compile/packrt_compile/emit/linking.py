"""Writes the library, with the assembler and the linkers in Zig's package."""

import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import tvm_ffi

from ..errors import CompileError, InternalError
from ..targets.choice import this_host
from ..targets.machine import Machine
from ..targets.systems import LINUX, MACOS, WINDOWS, System
from . import codegen, device_module
from .module import Module

EMBEDDED_SYMBOL = "__tvm_ffi__library_bin"
# The modules have a section to themselves, which packrt leaves unmapped.
_EMBEDDINGS = {
    LINUX: """.section {large}, %progbits
        .balign 64; .globl {symbol}; .type {symbol}, %object
        {symbol}: .incbin "modules"
        .size {symbol}, . - {symbol}
        .section .note.GNU-stack, "", %progbits""",
    WINDOWS: """.section .modules, "dr"
        .balign 64; .globl {symbol}
        {symbol}: .incbin "modules"
        .section .drectve, "yn"; .ascii " /EXPORT:{symbol},DATA" """,
    MACOS: """.section __DATA_CONST, __modules
        .balign 64
        .globl _{symbol}
        _{symbol}: .incbin "modules" """,
}
_LARGE_SECTION = '.lrodata, "al"'  # only on x86-64 Linux may it pass 2 GiB
_MOST_BYTES = 2**31 - 2**27
_ZIG_NAMES = {LINUX: "linux-gnu.2.28", MACOS: "macos.11.0"}
_MATH = """acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp exp2 floor fma fmax fmin
    fmod log log10 log1p log2 nearbyint pow rint round sin sinh sqrt tan tanh trunc""".split()
_OTHERS = "ldexp memcmp memcpy memmove memset rand_s strlen".split()
# All are part of Windows 10.
_WINDOWS_IMPORTS = {
    "ucrtbase": [*_MATH, *(f"{name}f" for name in _MATH), *_OTHERS],
    "ntdll": ["__chkstk"],
}


def link(executable: Any, module: Module, library: Path) -> None:
    (folder := library.with_name("objects")).mkdir()
    machine, kernels = module.machine, module.kernels
    objects = codegen.write_objects(executable, kernels, machine, folder)
    modules = packed_modules(executable)
    if kernels.launched:
        modules = device_module.added(modules, machine.device.language, kernels.launched)
    module.embedded.write(modules, folder / "modules")
    join(folder, objects, this_host() if machine.is_emulated else machine).replace(library)
    shutil.rmtree(folder)


def packed_modules(executable: Any) -> bytes:
    modules = tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(executable.mod)
    return bytes(modules.numpy().tobytes())


def join(folder: Path, objects: Sequence[str], machine: Machine) -> Path:
    """Links the files `objects` and `modules` of a folder, in that folder."""
    system, architecture = machine.system, machine.architecture
    may_be_large = (architecture, system) == ("x86_64", LINUX)
    if not may_be_large and (size := (folder / "modules").stat().st_size) > _MOST_BYTES:
        raise CompileError(
            f"a library for {architecture}-{system.name} holds at most {_MOST_BYTES:,} bytes of "
            f"weights, and this model has {size:,}; give --weights-apart"
        )

    def zig(*words: str) -> None:
        _run_zig(folder, words)

    large = _LARGE_SECTION if may_be_large else '.rodata, "a"'
    embedding = _EMBEDDINGS[system].format(large=large, symbol=EMBEDDED_SYMBOL)
    (folder / "modules.s").write_text(embedding + "\n")
    shutil.copyfile(str(files(__package__) / "support.c"), folder / "support.c")
    flags = "-c -Os -w -ffreestanding -fno-stack-protector -fvisibility=hidden".split()
    flags += ["-fPIC"] * (system != WINDOWS)
    zig("clang", "-target", f"{architecture}-{system.triple}", *flags, "support.c", "modules.s")
    (folder / "modules").unlink()
    everything = *objects, "support.o", "modules.o"
    if system == WINDOWS:
        _link_for_windows(zig, folder, everything, architecture)
    else:
        _link_for_unix(zig, everything, architecture, system)
    return folder / "library"


def _link_for_unix(
    zig: Callable[..., None], objects: Sequence[str], architecture: str, system: System
) -> None:
    """Zig has lists of the symbols of glibc and macOS, and signs a library for Apple silicon."""
    flags = "-dynamic -lc -OReleaseFast -fno-strip -fno-compiler-rt -fno-ubsan-rt".split()
    flags += "-fno-soname -z defs".split() * (system == LINUX)
    target = f"{architecture}-{_ZIG_NAMES[system]}"
    zig("build-lib", "--name", "model", "-target", target, *flags, *objects, "-femit-bin=library")


def _link_for_windows(
    zig: Callable[..., None], folder: Path, objects: Sequence[str], architecture: str
) -> None:
    """It has no entry point, which lets packrt map it without a temporary file."""
    machine = f"/machine:{'x64' if architecture == 'x86_64' else 'arm64'}"
    for name, functions in _WINDOWS_IMPORTS.items():
        (folder / f"{name}.def").write_text("\n".join([f"LIBRARY {name}.dll EXPORTS", *functions]))
        zig("lib", machine, f"/def:{name}.def", f"/out:{name}.lib")
    # TVM defines its helpers in every object.
    flags = "/dll /noentry /nodefaultlib /noimplib /force:multiple /brepro /out:library".split()
    zig("lld-link", machine, *flags, *objects, *(f"{name}.lib" for name in _WINDOWS_IMPORTS))


def _run_zig(folder: Path, words: Sequence[str]) -> None:
    """Its files stay in the folder, since the temporary one may be in memory."""
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), "cache")
    done = subprocess.run(
        [str(files("ziglang") / "zig"), *words],
        cwd=folder,
        env={**caches, **os.environ},
        capture_output=True,
        text=True,
        errors="replace",
    )
    said = " ".join(done.stderr.split())
    if "undefined symbol" in said:
        raise InternalError(f"linking the library: {said}")
    if done.returncode:
        raise OSError(said or "the process that links it was killed")
