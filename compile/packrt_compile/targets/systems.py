"""The operating systems that a library can be for."""

import platform
from dataclasses import dataclass


@dataclass(frozen=True)
class System:
    name: str
    triple: str  # LLVM's, less the architecture
    ending: str  # of a library's name, by custom
    start: bytes  # of a library's file


LINUX = System("linux", "linux-gnu", ".so", b"\x7fELF")
WINDOWS = System("windows", "pc-windows-msvc", ".dll", b"MZ")
MACOS = System("macos", "apple-macosx11.0.0", ".dylib", b"\xcf\xfa\xed\xfe")
SYSTEMS = LINUX, WINDOWS, MACOS


def system_of(triple: str) -> System:
    words = triple.lower()
    if "windows" in words or "mingw" in words:
        return WINDOWS
    return MACOS if "darwin" in words or "macos" in words else LINUX


def this_system() -> System:
    return system_of(platform.system())


def this_architecture() -> str:
    return platform.machine().lower().replace("arm64", "aarch64").replace("amd64", "x86_64")


def this_triple() -> str:
    return f"{this_architecture()}-{this_system().triple}"
