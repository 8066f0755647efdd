"""tvm-ffi's two containers that change in place. Python and native code see the same items."""

from collections.abc import (
    ItemsView,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    MutableSequence,
    Sequence,
    ValuesView,
)
from operator import index as as_index
from typing import Any, TypeVar

from ._native import Function, Object, get_global_func

_List = TypeVar("_List", bound="List")
_Dict = TypeVar("_Dict", bound="Dict")


def _ffi(name: str) -> Function:
    return get_global_func(f"ffi.{name}")


class List(Object, MutableSequence[Any]):
    """An `ffi::List`. It is passed without a copy, so a callee can change it."""

    __slots__ = ()

    def __new__(cls: type[_List], items: Iterable[Any] = (), /) -> _List:
        return Object.__new__(cls, _ffi("List")(*items))

    def _position(self, index: int) -> int:
        index, size = as_index(index), len(self)
        if not -size <= index < size:
            raise IndexError(f"expected an index into a list of {size}, got {index}")
        return index % size

    def __len__(self) -> int:
        return int(_ffi("ListSize")(self))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        return _ffi("ListGetItem")(self, self._position(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        if not isinstance(index, slice):
            _ffi("ListSetItem")(self, self._position(index), value)
            return
        span, values = range(len(self))[index], list(value)
        if span.step == 1:
            _ffi("ListReplaceSlice")(self, span.start, max(span.start, span.stop), values)
        elif len(span) == len(values):
            for at, item in zip(span, List(values), strict=True):
                self[at] = item
        else:
            raise ValueError(f"expected {len(span)} items for the slice, got {len(values)}")

    def __delitem__(self, index: Any) -> None:
        if not isinstance(index, slice):
            _ffi("ListErase")(self, self._position(index))
        elif index.step in (None, 1):
            self[index] = []
        else:
            for at in sorted(range(len(self))[index], reverse=True):
                _ffi("ListErase")(self, at)

    def reverse(self) -> None:
        """Reverse the items in place."""
        _ffi("ListReverse")(self)

    def insert(self, index: int, value: Any) -> None:
        """Insert `value` before `index`."""
        self[index:index] = [value]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence) or isinstance(other, str | bytes):
            return NotImplemented
        return Object.__eq__(self, other) is True or list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = Object.__hash__

    def __repr__(self) -> str:
        return _describe(self)


class Dict(Object, MutableMapping[Any, Any]):
    """An `ffi::Dict`. It is passed without a copy, so a callee can change it."""

    __slots__ = ()

    def __new__(
        cls: type[_Dict], items: Mapping[Any, Any] | Iterable[tuple[Any, Any]] = (), /
    ) -> _Dict:
        pairs = items.items() if isinstance(items, Mapping) else items
        flat = (part for key, value in pairs for part in (_lasting(key), value))
        return Object.__new__(cls, _ffi("Dict")(*flat))

    def __len__(self) -> int:
        return int(_ffi("DictSize")(self))

    def _entries(self) -> Iterator[Function]:
        """A cursor at each entry in turn, which gives the key for 0 and the value for 1."""
        cursor, has_more = _ffi("DictForwardIterFunctor")(self), len(self) > 0
        while has_more:
            yield cursor
            has_more = cursor(2)

    def __iter__(self) -> Iterator[Any]:
        return (cursor(0) for cursor in self._entries())

    def items(self) -> ItemsView[Any, Any]:
        """A view of the keys and their values."""
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        """A view of the values."""
        return _Values(self)

    def popitem(self) -> tuple[Any, Any]:
        """Remove the first entry, and return it."""
        if not self:
            raise KeyError("popitem: the dictionary is empty")
        key = _ffi("DictForwardIterFunctor")(self, 1)(0)
        return key, self.pop(key)

    def __contains__(self, key: object) -> bool:
        return bool(_ffi("DictCount")(self, key))

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            raise KeyError(key)
        return _ffi("DictGetItem")(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _ffi("DictSetItem")(self, _lasting(key), value)

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        _ffi("DictErase")(self, key)

    def clear(self) -> None:
        """Remove every entry."""
        _ffi("DictClear")(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        return Object.__eq__(self, other) is True or dict(self.items()) == dict(other.items())

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = Object.__hash__

    def __repr__(self) -> str:
        return _describe(self)


# These look nothing up, because a key that was a C++ array is no longer the same key as a tuple.
class _Items(ItemsView[Any, Any]):
    _mapping: Dict

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return ((cursor(0), cursor(1)) for cursor in self._mapping._entries())


class _Values(ValuesView[Any]):
    _mapping: Dict

    def __iter__(self) -> Iterator[Any]:
        return (cursor(1) for cursor in self._mapping._entries())

    def __contains__(self, value: object) -> bool:
        return value in iter(self)


def _lasting(key: Any) -> Any:
    """A container becomes a new object in each call, and objects are keys by identity."""
    if isinstance(key, tuple | list | dict):
        raise TypeError(f"expected a number, a string or an object as a key, got {key!r}")
    return key


def _describe(container: List | Dict) -> str:
    """The containers inside it only show their size, since one may hold itself."""

    def show(item: Any) -> str:
        is_nested = isinstance(item, List | Dict | tuple | dict)
        return f"<{type(item).__name__} of {len(item)}>" if is_nested else repr(item)

    if isinstance(container, List):
        return f"packrt.List([{', '.join(map(show, container))}])"
    pairs = (f"{show(key)}: {show(value)}" for key, value in container.items())
    return f"packrt.Dict({{{', '.join(pairs)}}})"
