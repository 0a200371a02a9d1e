"""The table of adapters: which function takes apart the objects of which type."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from torchferry._pickling.pack_context import Call, PackContext, Reduced, Route

Reducer = Callable[[Any, PackContext], Reduced]
R = TypeVar("R", bound=Reducer)

_OWN_WAYS = ("__reduce_ex__", "__reduce__", "__getstate__")


@dataclasses.dataclass(frozen=True)
class Adapter:
    reduce: Reducer
    #: Whether it also takes subclasses that have a `__reduce__` or `__getstate__` of their own.
    always: bool = False


#: Built-in adapters, by `type_name`, so that none has to import its library.
adapters: dict[str, Adapter] = {}
#: What users have registered, by class or by name. It comes before all else.
registered: dict[type | str, Adapter] = {}
#: Asked about `size` bytes at `address` that an array or a storage does not own, such as those of a mapped file.
#: The answer arrives as a memoryview of them.
lenders: list[Callable[[object, int, int, PackContext], Call | None]] = []
#: Asked at each start for what code reaches without being handed it, such as a tracker's active run.
ambient: list[Callable[[Route], list[Any]]] = []
_deferred: dict[str, tuple[str, ...]] = {}


def type_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def adapter(*names: str, always: bool = False) -> Callable[[R], R]:
    """Makes the decorated function the reducer of the named types and of their subclasses."""

    def add(reduce: R) -> R:
        adapters.update(dict.fromkeys(names, Adapter(reduce, always)))
        return reduce

    return add


def defer(package: str, *modules: str) -> None:
    """Has `modules`, which add adapters, imported when the first type from `package` is looked up."""
    _deferred[package] = (*_deferred.get(package, ()), *modules)


def lent(owner: object, address: int, size: int, ctx: PackContext) -> Call | None:
    return next(filter(None, (ask(owner, address, size, ctx) for ask in lenders)), None)


def register(cls: type | str, reducer: Callable[[Any], Reduced]) -> None:
    """Has objects of `cls`, and of its subclasses, cross as `reducer` says.

    `reducer(obj)` returns what `__reduce__` would, such as `(function, arguments)`. `cls` may be given as
    `"module.ClassName"`, which saves importing it. Workers inherit what is registered when they start.
    """
    if not isinstance(cls, (type, str)):
        raise TypeError(f"register() takes a class or its dotted name, not an instance of {type(cls).__name__}")
    if not callable(reducer):
        raise TypeError(f"the reducer must be callable, not an instance of {type(reducer).__name__}")
    registered[cls] = Adapter(_Registered(reducer), always=True)


@dataclasses.dataclass(frozen=True)
class _Registered:
    reducer: Callable[[Any], Reduced]

    def __call__(self, obj: object, ctx: PackContext) -> Reduced:
        return self.reducer(obj)


def _registrations(route: Route) -> list[Call]:
    return [Call(register, cls, found.reduce.reducer) for cls, found in registered.items()]  # type: ignore[attr-defined]


ambient.append(_registrations)


def find_registered(cls: type) -> Reducer | None:
    for base in cls.__mro__ if registered else ():
        if found := registered.get(base) or registered.get(type_name(base)):
            return found.reduce
    return None


def find(cls: type) -> Reducer | None:
    """The adapter of the nearest base that has one, unless a nearer class has its own way to be pickled."""
    has_own_way = False
    for base in cls.__mro__:
        name = type_name(base)
        for module in _deferred.get(name.partition(".")[0], ()):
            importlib.import_module(module)
        found = adapters.get(name)
        if found is not None and (found.always or not has_own_way):
            return found.reduce
        has_own_way = has_own_way or any(way in vars(base) for way in _OWN_WAYS)
    return None


def inherits(cls: type, base: type, *ways: str) -> bool:
    """Whether `cls` is pickled as `base` is, in all of `ways` or else in every way."""
    return all(getattr(cls, way, None) is getattr(base, way, None) for way in ways or _OWN_WAYS)
