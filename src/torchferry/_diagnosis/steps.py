"""The steps that a user can type to get from one object to another. Finding them runs no code of the object's.

`_graph.edges` also lists what an object holds, but its paths are only for reading. A report's path must be an
expression that gives the object, so it also needs dictionary keys, set members, closure cells, and forms such as
`vars(obj)['name']` for an attribute that a property hides.
"""

import collections
import contextlib
import gc
import itertools
import keyword
import math
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchferry._compat import diagnosis as compat
from torchferry._graph import code_refs
from torchferry._pickling.registry import inherits
from torchferry._util import credentials, objects

#: Says from an object's id whether a step to it is wanted. A list may hold a million objects that are not.
Wanted = Callable[[int], bool]

#: The shape of the step from a dictionary to one of its keys.
KEY = "key"
_ITEM = "[*]"
#: Attributes that C code computes, and that are known only to read a field.
_FIELDS = {"args", "cell_contents", "__defaults__", "__kwdefaults__", "__self__", "__bases__", "grad", compat.HOOKS}


class Step(NamedTuple):
    """One step from an object. If `path` is that object's expression, then `before + path + after` gives `value`."""

    value: object
    after: str
    #: The step without its index or key, which is the same for the steps to the object's siblings.
    shape: str
    #: The name or key under which the pickler would usually meet the value.
    key: object = None
    before: str = ""
    #: Whether a user can assign to the expression.
    settable: bool = False
    #: This is "closure" or "global" if the step leads to a function's variable.
    variable: str = ""


def steps_from(obj: Any, wanted: Wanted) -> Iterator[Step]:
    """Yields the steps from `obj` to wanted objects, the most natural first."""
    cls = type(obj)
    if cls not in (dict, list, tuple):
        found = itertools.chain(_of_module(obj), _of_function(obj), _attributes(obj), _calls(obj))
        yield from (step for step in found if wanted(id(step.value)))
    yield from _items(obj, wanted)


def _attribute(name: str, value: object, *, settable: bool = True) -> Step:
    shape = "." + re.sub(r"\d+", "*", name)
    if name.isidentifier() and not keyword.iskeyword(name):
        return Step(value, f".{name}", shape, name, settable=settable)
    return Step(value, f", {name!r})", _ITEM, name, "getattr(")


def own_dict(obj: object) -> dict[Any, Any]:
    """Returns a copy of `vars(obj)`. Unlike `objects.namespace`, it does not run a property named `__dict__`."""
    for base in type(obj).__mro__:
        member = vars(base).get("__dict__")
        if type(member) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            values = member.__get__(obj)  # type: ignore[union-attr]
            return dict(dict.items(values) if isinstance(values, dict) else values)
    return {}


def _attributes(obj: Any) -> Iterator[Step]:
    cls = type(obj)
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    hidden = compat.MODULE_TABLES if _is_module(obj) else ("data",) if _is_user_container(cls) else ()
    for name, value in own_dict(obj).items():
        if type(name) is not str or name in hidden:
            continue
        if hasattr(type(members.get(name)), "__set__") and not issubclass(cls, type):  # a property hides it
            yield Step(value, f")[{name!r}]", f".{name}", name, "vars(", settable=True)
        else:
            yield _attribute(name, value)
    for name, member in members.items():
        kind = type(member)
        if kind is types.MemberDescriptorType or (kind is types.GetSetDescriptorType and name in _FIELDS):
            if name in ("__dict__", "__globals__", "__builtins__", "__closure__", "__mro__"):
                continue
            if name == "grad" and getattr(obj, "grad_fn", None) is not None:  # torch would warn
                continue
            with contextlib.suppress(Exception):
                yield _attribute(name, member.__get__(obj), settable="__slots__" in vars(member.__objclass__))
    if issubclass(cls, tuple) and type(fields := members.get("_fields")) is tuple:
        for name, value in zip(fields, objects.contents(obj), strict=False):
            yield _attribute(name, value, settable=False)


def _is_module(obj: object) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get("torch.nn"), "Module", ()))


def _is_user_container(cls: type) -> bool:
    wrappers = collections.UserDict, collections.UserList
    return any(wrapper in cls.__mro__ and inherits(cls, wrapper, "__getitem__") for wrapper in wrappers)


def _of_module(module: Any) -> Iterator[Step]:
    """Yields the steps to a torch module's children, parameters and buffers, as attributes or as items."""
    if not _is_module(module):
        return
    nn, cls = sys.modules["torch.nn"], type(module)

    def is_a(*bases: type) -> bool:
        return any(issubclass(cls, base) and inherits(cls, base, "__getitem__") for base in bases)

    values = own_dict(module)
    for table in compat.MODULE_TABLES:
        members = values.get(table)
        for position, (name, value) in enumerate(list(members.items()) if isinstance(members, dict) else ()):
            if name.isdigit() and is_a(nn.Sequential) and table == compat.SUBMODULES:
                yield Step(value, f"[{position}]", _ITEM, name, settable=True)
            elif name.isdigit() and is_a(nn.ModuleList, nn.ParameterList):
                yield Step(value, f"[{name}]", _ITEM, name, settable=True)
            elif is_a(nn.ModuleDict, nn.ParameterDict):
                yield Step(value, f"[{name!r}]", _ITEM, name, settable=True)
            elif name in values or any(name in vars(base) for base in cls.__mro__):
                yield Step(value, f".{table}[{name!r}]", _ITEM, name, settable=True)
            else:
                yield _attribute(name, value)


def _of_function(function: Any) -> Iterator[Step]:
    if type(function) is not types.FunctionType:
        return
    code, captured = function.__code__, code_refs.cell_values(function)
    for position, name in enumerate(code.co_freevars):
        if name in captured:
            after = f".__closure__[{position}].cell_contents"
            yield Step(captured[name], after, f"closure {name}", name, variable="closure")
    for name in code_refs.global_names(code):
        if name in function.__globals__:
            yield Step(function.__globals__[name], f".__globals__[{name!r}]", f"global {name}", name, variable="global")


def _calls(obj: Any) -> Iterator[Step]:
    yield Step(type(obj), ")", "type", before="type(")
    if type(obj) in (weakref.ref, weakref.KeyedRef):
        yield Step(obj(), "()", "()")


def _chosen(values: list[object], wanted: Wanted) -> Iterator[tuple[int, object]]:
    return itertools.compress(enumerate(values), map(wanted, map(id, values)))


def _items(obj: Any, wanted: Wanted) -> Iterator[Step]:
    cls: Any = type(obj)
    if _is_user_container(cls):
        yield from _items(own_dict(obj).get("data"), wanted)
    if issubclass(cls, dict):
        yield from _of_dict(obj, wanted)
    elif cls is types.MappingProxyType:
        yield from _items(gc.get_referents(obj)[0], wanted)
    elif issubclass(cls, (list, tuple, collections.deque)):
        base = objects.container_of(cls)
        for position, value in _chosen(objects.contents(obj), wanted):
            if inherits(cls, base, "__getitem__"):
                yield Step(value, f"[{position}]", _ITEM, settable=base is not tuple)
            else:
                yield Step(value, f", {position})", _ITEM, before=f"{base.__name__}.__getitem__(")
    elif issubclass(cls, (set, frozenset)):
        yield from _listed(objects.contents(obj), wanted)
    elif (numpy := sys.modules.get("numpy")) is not None and cls is numpy.ndarray and obj.dtype == object:
        for position, value in _chosen(list(obj.flat), wanted):
            index = ", ".join(map(str, numpy.unravel_index(position, obj.shape))) or "()"
            yield Step(value, f"[{index}]", _ITEM, settable=True)


def _of_dict(obj: Any, wanted: Wanted) -> Iterator[Step]:
    cls: Any = type(obj)
    keys, plain = list(objects.container_of(cls).keys(obj)), inherits(cls, dict, "__getitem__")
    for position, value in _chosen(objects.contents(obj), wanted):
        # The repr of any other key is user code, and may show a value.
        if not _is_literal(key := keys[position]) or credentials.hidden(repr(key)) != repr(key):
            yield Step(value, f".values())[{position}]", _ITEM, before="list(")
        elif plain:
            yield Step(value, f"[{key!r}]", _ITEM, key, settable=True)
        else:
            yield Step(value, f", {key!r})", _ITEM, key, "dict.__getitem__(")
    yield from _listed(keys, wanted, KEY)


def _listed(values: list[object], wanted: Wanted, shape: str = _ITEM) -> Iterator[Step]:
    """Yields steps of the form `list(path)[3]`, for values that no index or key leads to."""
    return (Step(value, f")[{position}]", shape, before="list(") for position, value in _chosen(values, wanted))


def _is_literal(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_literal, key))
    return type(key) in (str, bytes, int, bool, type(None)) or (type(key) is float and math.isfinite(key))
