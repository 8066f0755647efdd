"""Python classes for the classes that libraries register."""

from functools import partial
from typing import Any

from . import _native
from ._containers import Dict, List
from ._native import Object

_classes: dict[str, type[Any]] = {"ffi.Object": Object, "ffi.List": List, "ffi.Dict": Dict}


def get_class(key: str) -> type[Any]:
    """The class that a loaded library has registered under `key`. Raises `KeyError` if none has.

    Calling it makes an object. Its fields and methods are ordinary attributes.
    """
    return _classes.get(key) or _classes.setdefault(key, _build(key))


def _build(key: str) -> type[Any]:
    doc, parent, members = _native._describe_class(key)

    def construct(cls: type[Object], /, *args: Any, **fields: Any) -> Object:
        made = _native._constructor(key, list(fields))(*args, *fields.values())
        return made if isinstance(made, cls) else Object.__new__(cls, made)

    module, _, class_name = key.rpartition(".")
    body: dict[str, Any] = {"__slots__": (), "__module__": module, "__new__": construct}
    for name, kind, member_doc in members:
        if kind == "constructor":
            doc = f"{doc}\n\n{member_doc}".strip()
        elif kind == "field":
            getter, setter = partial(_native._read_field, name), partial(_native._write_field, name)
            body[name] = property(getter, setter, doc=member_doc)
        elif name not in ("__init__", "__new__"):
            method = _method(key, name, member_doc)
            body[name] = method if kind == "method" else staticmethod(method)
    return type(class_name, (get_class(parent or "ffi.Object"),), {**body, "__doc__": doc})


def _method(key: str, name: str, doc: str) -> Any:
    function = _native._method(key, name)

    def method(*args: Any) -> Any:
        return function(*args)

    method.__name__, method.__qualname__, method.__doc__ = name, f"{key}.{name}", doc
    return method
