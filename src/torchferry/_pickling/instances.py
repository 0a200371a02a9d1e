"""Ordinary instances that pickle takes apart, and then fails to put together, because it runs their class's code."""

from __future__ import annotations

import collections
import copyreg
import inspect
from typing import Any

from torchferry._pickling import callables
from torchferry._pickling.pack_context import PackContext, Reduced
from torchferry._pickling.registry import Reducer, inherits
from torchferry._util.objects import attribute_state, set_attributes

# Their `__reduce__` calls the subclass with the arguments of the base's constructor.
_CALL_THEIR_CLASS = (BaseException, collections.OrderedDict, collections.defaultdict, collections.deque, set, frozenset)


def reducer_for(cls: type) -> Reducer | None:
    if cls is object:
        return callables.reduce_sentinel
    if issubclass(cls, _CALL_THEIR_CLASS):
        written_in_python = inspect.isfunction(cls.__init__) or inspect.isfunction(cls.__new__)
        if written_in_python and inherits(cls, _native_base(cls), "__reduce__", "__reduce_ex__"):
            return _reduce_without_constructor
    elif inherits(cls, object) and not hasattr(cls, "__setstate__"):
        forwards = any("__getattr__" in vars(base) for base in cls.__mro__)
        if forwards or (issubclass(cls, dict) and cls is not dict):
            return _reduce_without_lookups
    return None


def _native_base(cls: type) -> Any:
    return next(
        b for b in cls.__mro__ if issubclass(b, _CALL_THEIR_CLASS) and b.__module__ in ("builtins", "collections")
    )


def _reduce_without_constructor(obj: Any, ctx: PackContext) -> Reduced:
    make, arguments, state, *items = (*obj.__reduce_ex__(5), None, None, None)[:5]
    if make is not type(obj):
        return NotImplemented
    if isinstance(obj, collections.defaultdict):  # its `__reduce__` leaves the attributes to the constructor
        state = attribute_state(obj)
    has_setter = inspect.isfunction(getattr(make, "__setstate__", None))
    return _construct_base, (make, arguments), state, *items, None if has_setter else set_attributes


def _construct_base(cls: type, arguments: tuple[object, ...]) -> object:
    base = _native_base(cls)
    obj = base.__new__(cls, *arguments)
    base.__init__(obj, *arguments)
    return obj


def _reduce_without_lookups(obj: Any, ctx: PackContext) -> Reduced:
    """pickle asks the empty instance for `__setstate__`, which sends a forwarding `__getattr__` round in circles."""
    cls = type(obj)
    if hasattr(object, "__getstate__") or not _is_plain(cls):
        reduced: Reduced = object.__reduce_ex__(obj, 5)
        make, arguments, state, items, pairs = reduced
    else:  # Python 3.10 asks the instance for `__getstate__` too, and gets that of the wrapped object
        make, arguments, state = copyreg.__newobj__, (cls,), attribute_state(obj)  # type: ignore[attr-defined]
        items, pairs = (
            iter(obj) if isinstance(obj, list) else None,
            iter(obj.items()) if isinstance(obj, dict) else None,
        )
    if isinstance(obj, dict) and cls.__dictoffset__ and object.__getattribute__(obj, "__dict__") is obj:
        return make, arguments, (), items, pairs, _be_own_attributes
    return make, arguments, state, items, pairs, set_attributes


def _is_plain(cls: type) -> bool:
    return all(base in (object, dict, list) or base.__flags__ & (1 << 9) for base in cls.__mro__) and not hasattr(
        cls, "__getnewargs__"
    )


def _be_own_attributes(obj: dict[str, object], state: object) -> None:
    object.__setattr__(obj, "__dict__", obj)
