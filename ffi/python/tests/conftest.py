from collections.abc import Callable, Iterator
from typing import Any

import pytest

import packrt

from support import MODERN

Register = Callable[[str, Callable[..., Any]], packrt.Function]


@pytest.fixture
def kernels() -> packrt.Module:
    # A kernel remembers its callbacks, so each test gets its own copy of the library.
    return packrt.load_module(MODERN / "kernels.so")


@pytest.fixture
def register() -> Iterator[Register]:
    """Registers functions for one test, and gives the runtime's handle to each."""
    names = set()

    def add(name: str, function: Callable[..., Any]) -> packrt.Function:
        packrt.register_global_func(name, function, override=True)
        names.add(name)
        return packrt.get_global_func(name)

    yield add
    for name in names:
        packrt.remove_global_func(name)


@pytest.fixture
def echo(register: Register) -> packrt.Function:
    """Takes a value through the runtime to Python, and back."""
    return register("test.echo", lambda value: value)
