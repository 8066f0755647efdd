"""The call and decorator forms of registering a function."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from ._native import _register

_F = TypeVar("_F", bound=Callable[..., Any])


@overload
def register_global_func(
    func_name: str, f: None = None, override: bool = False
) -> Callable[[_F], _F]: ...
@overload
def register_global_func(func_name: str, f: _F, override: bool = False) -> _F: ...
@overload
def register_global_func(func_name: _F, f: None = None, override: bool = False) -> _F: ...
def register_global_func(func_name: Any, f: Any = None, override: bool = False) -> Any:
    """Make a callable available by name to kernels and models, and return it unchanged.

    Without `f` this is a decorator, and a bare `@register_global_func` uses the function's own
    name. A name that is taken raises `ValueError`, unless `override` is set.
    """
    if callable(func_name):
        return register_global_func(func_name.__name__, func_name, override)

    def register(function: _F) -> _F:
        _register(func_name, function, override)
        return function

    return register if f is None else register(f)
