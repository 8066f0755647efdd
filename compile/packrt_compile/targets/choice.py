"""From what the user names, or from this CPU, to a machine."""

import json
from dataclasses import replace

import tvm
from tvm.target import Target, codegen

from ..errors import CompileError
from .hardware import DEVICES, FEATURES
from .levels import LEVELS, Level
from .machine import Machine
from .systems import LINUX, MACOS, WINDOWS, System, this_architecture, this_system, this_triple

_X86 = {"kind": "llvm", "mtriple": f"x86_64-{this_system().triple}"}
_HERE = {"kind": "llvm", "mtriple": this_triple()}
_GPUS = {
    "opencl": {"kind": "opencl"},
    "cuda": {"kind": "cuda", "arch": "sm_75"},
    # TVM's own kind prints a warning unless ROCm is installed.
    "rocm": {"kind": "ext_dev", "device": "rocm", "target_device_type": 10},
    "metal": {"kind": "metal"},
    "vulkan": {"kind": "vulkan"},
}
_NAMED = {
    **{name: {**_X86, "mcpu": name} for name in ("x86-64-v2", "x86-64-v3", "x86-64-v4")},
    **_GPUS,
}
_FLEETS = {
    "x86_64": ("x86_64", this_system()),
    "aarch64": ("aarch64", this_system()),
    "x86_64-linux": ("x86_64", LINUX),
    "aarch64-linux": ("aarch64", LINUX),
    "x86_64-windows": ("x86_64", WINDOWS),
    "aarch64-macos": ("aarch64", MACOS),
}


def _features(target: Target) -> tuple[str, tuple[str, ...]]:
    architecture = (
        str(target.attrs.get("mtriple", codegen.llvm_get_system_triple()))
        .split("-")[0]
        .replace("arm64", "aarch64")
    )
    present = set(codegen.llvm_get_cpu_features(target))
    return architecture, tuple(f for f in FEATURES.get(architecture, "").split() if f in present)


def at_level(architecture: str, level: Level, system: System | None = None) -> Machine:
    features = [f"+{name}" for name in level.features]
    triple = f"{architecture}-{(system or this_system()).triple}"
    machine = _machine({"kind": "llvm", "mtriple": triple, "mcpu": level.cpu, "mattr": features})
    return replace(machine, name=level.name, level=level)


def fleet(architecture: str, system: System | None = None) -> Machine:
    """Every processor of the architecture."""
    first, *later = (at_level(architecture, level, system) for level in LEVELS[architecture])
    return replace(first, later=tuple(later))


def this_host() -> Machine:
    """The oldest processor of this machine's architecture."""
    return at_level(this_architecture(), LEVELS[this_architecture()][0])


def this_machine() -> Machine:
    """The highest level that this CPU has."""
    present = present_features()
    had = [x for x in fleet(this_architecture()).levels if present.issuperset(x.features)]
    # The system may still refuse a process AMX.
    is_in_doubt = "amx-tile" in had[-1].features
    return replace(had[-1 - is_in_doubt], later=tuple(had[-1:] * is_in_doubt))


def present_features() -> set[str]:
    """What this CPU has.

    LLVM goes by the model's name. It may not know that, and a virtual machine may hide some of what
    the name implies. So the CPU's own answer counts, for each feature that LLVM has asked about.
    """
    answers = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    architecture, implied = _features(
        Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()})
    )
    names = FEATURES.get(architecture, "").split()
    return {name for name in names if answers.get(name, name in implied)}


def runs_here(machine: Machine) -> bool:
    """Whether this CPU can run the library's host code."""
    if machine.is_emulated:
        return True
    is_here = (machine.architecture, machine.system) == (this_architecture(), this_system())
    return is_here and present_features().issuperset(machine.features)


def _machine(description: str | dict[str, object] | Target) -> Machine:
    target = Target(description)
    host = target if target.kind.name == "llvm" else target.host or Target(_HERE)
    architecture, features = _features(host)
    kind = target.attrs.get("device") if target.kind.name == "ext_dev" else target.kind.name
    if (device := DEVICES.get(kind)) is None:
        raise CompileError(
            f"expected one of the kinds {', '.join(DEVICES)}, got one of the kind {kind}"
        )
    name = str(host.attrs.get("mcpu", architecture)) if host is target else device.name
    return Machine(name, target.with_host(host), device, architecture, features)


def resolve(wanted: str | Target | Machine | None) -> Machine:
    if isinstance(wanted, Machine):
        return wanted
    if wanted is None:
        return fleet(this_architecture())
    try:
        if isinstance(wanted, str):
            name = wanted.strip().lower().replace("_", "-").replace("arm64", "aarch64")
            if name == "native":
                return this_machine()
            if named := _FLEETS.get(name.replace("x86-64", "x86_64")):
                return fleet(*named)
            is_json = name.startswith("{")
            machine = _machine(json.loads(wanted) if is_json else _NAMED.get(name, wanted))
        else:
            machine = _machine(wanted)
    except (ValueError, TypeError, RuntimeError) as error:
        raise CompileError(
            f"expected one of native, {', '.join([*_FLEETS, *_NAMED])} or a TVM target, "
            f"got {wanted!r}: {str(error).splitlines()[0]}"
        ) from error
    cpu = machine.target.host.attrs.get("mcpu")
    if cpu and cpu not in codegen.llvm_get_cpu_archlist(machine.target.host):
        raise CompileError(f"expected a CPU that LLVM knows, got {cpu!r}")
    return machine
