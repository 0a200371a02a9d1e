"""Ordinary instances that pickle takes apart, and then fails to put together, because it runs their class's code."""

import collections
import inspect
from typing import Any

from torchferry._compat.python_pickling import HEAP_TYPE, new_object
from torchferry._pickling import names
from torchferry._pickling.pack_context import PackContext, Reduced
from torchferry._pickling.registry import Reducer, adapter, inherits
from torchferry._util.objects import attribute_state, module_of, namespace, set_attributes

# Their `__reduce__` calls the subclass with the arguments of the base's constructor.
_CALL_THEIR_CLASS = (BaseException, collections.OrderedDict, collections.defaultdict, collections.deque, set, frozenset)


def reducer_for(cls: type) -> Reducer | None:
    if cls is object:
        return reduce_sentinel
    if inherits(cls, object) and any("__class__" in vars(base) for base in cls.__mro__[:-1]):
        return _reduce_disguised
    if issubclass(cls, _CALL_THEIR_CLASS):
        written_in_python = inspect.isfunction(cls.__init__) or inspect.isfunction(cls.__new__)
        if written_in_python and inherits(cls, _native_base(cls), "__reduce__", "__reduce_ex__"):
            return _reduce_without_constructor
    elif inherits(cls, object) and not hasattr(cls, "__setstate__"):
        forwards = any("__getattr__" in vars(base) for base in cls.__mro__)
        if forwards or (issubclass(cls, dict) and cls is not dict):
            return _reduce_without_lookups
    return None


@adapter(
    *(f"dataclasses._{n}" for n in ("MISSING_TYPE", "KW_ONLY_TYPE", "FIELD_BASE", "HAS_DEFAULT_FACTORY_CLASS")),
    in_forks=None,
)
def reduce_sentinel(sentinel: object, ctx: PackContext) -> Reduced:
    """A sentinel means nothing but its identity, so one that a module holds must arrive as that module's."""
    modules = () if type(sentinel) is object else (module_of(type(sentinel)),)
    place = ctx.state(names.Names).as_global(sentinel, *modules)
    return NotImplemented if place is None else (names.load, place)


def _reduce_disguised(obj: object, ctx: PackContext) -> Reduced:
    """Its `__class__` is a property. pickle would refuse it for naming another class than its own."""
    make, *rest = _reduce_without_lookups(obj, ctx)
    return _new if make is new_object else make, *rest


def _new(cls: Any, *args: object) -> object:
    return cls.__new__(cls, *args)


def _native_base(cls: type) -> Any:
    native = (base for base in cls.__mro__ if module_of(base) in ("builtins", "collections"))
    return next(base for base in native if issubclass(base, _CALL_THEIR_CLASS))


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
        make, arguments, state = new_object, (cls,), attribute_state(obj)
        items = iter(obj) if issubclass(cls, list) else None
        pairs = iter(obj.items()) if issubclass(cls, dict) else None
    if namespace(obj) is obj:
        return make, arguments, (), items, pairs, _be_own_attributes
    return make, arguments, state, items, pairs, set_attributes


def _is_plain(cls: type) -> bool:
    in_python = all(base in (object, dict, list) or base.__flags__ & HEAP_TYPE for base in cls.__mro__)
    return in_python and not hasattr(cls, "__getnewargs__")


def _be_own_attributes(obj: dict[str, object], state: object) -> None:
    object.__setattr__(obj, "__dict__", obj)
