"""One number for a value, which changes with any byte of it and is the same for equal values in any process.

A digest that read samples, or skipped what looks like a cache, would take two different values for equal, and a worker
would silently keep the old one. So this reads everything. Where it cannot, it answers None, and callers count that as a
change. Equal values may still differ in their digests, as two sets of objects in another order do. That costs a copy.
"""

import copyreg
import importlib
import marshal
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import xxhash

from torchferry._compat.python_pickling import is_native
from torchferry._graph import code_refs, edges, ownership
from torchferry._util import objects
from torchferry._util.walk import Walk

#: In this version of marshal's format, the bytes do not depend on which equal values are also the same object.
_MARSHAL = 2
_MARSHALLED = objects.SCALARS - {range}


class _Unreadable(Exception):
    pass


def of(value: object) -> int | None:
    """Returns None for a value that holds native state which its class does not give out, such as an open file."""
    hashed = xxhash.xxh3_128()

    def children(obj: Any) -> Iterator[object]:
        own, waiting = _describe(obj)
        hashed.update(repr(own).encode(errors="backslashreplace"))
        while waiting:
            part = waiting.pop()
            if type(part) is range:
                hashed.update(repr(part).encode())
            elif type(part) in _MARSHALLED or (type(part) is tuple and _MARSHALLED.issuperset(map(type, part))):
                hashed.update(marshal.dumps(part, _MARSHAL))
            elif type(part) is tuple:  # nothing can tell two equal tuples apart by changing one
                hashed.update(b"tuple %d" % len(part))
                waiting += part
            else:
                yield part  # which gives it a number, by which a second reference to the same object is known
                hashed.update(b"object %d" % walk.numbers[id(part)])

    walk = Walk({"": [value]}, children)
    try:
        for _ in walk:
            pass
    except _Unreadable:
        return None
    finally:
        walk.objects.clear()  # `children` refers to the walk, and the cycle would keep the value alive
    return hashed.intdigest()


def of_array(array: Any) -> object:
    """Describes the shape and all the values of a NumPy array of numbers."""
    return array.shape, str(array.dtype), xxhash.xxh3_128_intdigest(array.ravel().view("uint8"))


def name_of(code: object) -> str:
    """The same for a class or a function in the caller and in a worker, whose main module has another name."""
    module = objects.module_of(code)
    return f"{'__main__' if module in ownership.MAIN_NAMES else module}.{getattr(code, '__qualname__', '')}"


@objects.cached_by_class
def has_native_state(cls: type) -> bool:
    """Whether its instances hold anything in C, apart from the elements of a built-in container."""
    readable = objects.container_of(cls) or types.SimpleNamespace
    bases = (base for base in cls.__mro__ if not issubclass(base, readable) and base not in readable.__mro__)
    return any(is_native(base) and base.__basicsize__ > object.__basicsize__ for base in bases)


@objects.cached_by_class
def has_mutable_native_state(cls: type) -> bool:
    """By Python's rules, what is hashed by its value never changes. Code and views show their state through `edges`."""
    is_mutable = getattr(cls, "__hash__", None) in (None, object.__hash__)
    return is_mutable and has_native_state(cls) and not (edges.is_code(cls) or cls in edges.VIEWS)


def _describe(obj: Any) -> tuple[object, list[Any]]:
    """Returns what there is to say about the object itself, and all its parts."""
    cls = type(obj)
    if issubclass(cls, (type, types.ModuleType)):
        return name_of(obj) if issubclass(cls, type) else objects.namespace(obj).get("__name__"), []
    if cls is types.CodeType:
        return (obj.co_name, obj.co_code, obj.co_names), [obj.co_consts]
    stored = edges.attributes(obj)
    parts: list[Any] = [tuple(stored), tuple(stored.values())]
    if cls in edges.FIELDS:
        parts += (getattr(obj, name, None) for name in edges.FIELDS[cls])
        if cls is types.FunctionType:
            return name_of(obj), [*parts, obj.__code__, *code_refs.cell_values(obj).values()]
    elif cls in edges.VIEWS:
        parts += (tuple(obj.keys() if cls is types.MappingProxyType else ()), tuple(edges.items(obj).items()))
    elif issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ())):
        tensors = importlib.import_module("torchferry._graph.tensors")
        if tensors.is_dense(obj):
            own = name_of(cls), obj.dtype, obj.device.type, obj.requires_grad, tensors.checksum(obj)
            return own, [*parts, obj.grad if obj.is_leaf else None]
        parts += _native_state(obj)
    elif issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())):
        plain = sys.modules["numpy"].asarray(obj)
        parts.append((plain.shape, plain.tolist()) if plain.dtype.hasobject else of_array(plain))
    elif cls is pickle.PickleBuffer:
        return xxhash.xxh3_128_intdigest(obj.raw()), []
    elif (base := objects.container_of(cls)) is not None:
        elements = objects.contents(obj)
        if base in (set, frozenset) and _MARSHALLED.issuperset(map(type, elements)):
            elements = sorted(marshal.dumps(each, _MARSHAL) for each in elements)
        parts += (tuple(base.keys(obj)) if issubclass(base, dict) else (), tuple(elements))
    elif has_native_state(cls):
        parts += _native_state(obj)
    return name_of(cls), parts


def _native_state(obj: Any) -> list[Any]:
    """Only the class's own pickling shows what C holds."""
    try:
        reduced = copyreg.dispatch_table.get(type(obj), lambda each: each.__reduce_ex__(5))(obj)
    except Exception:
        raise _Unreadable from None
    if isinstance(reduced, str):
        return [name_of(obj), reduced]
    return [*reduced[:3], *(tuple(items or ()) for items in reduced[3:5])]
