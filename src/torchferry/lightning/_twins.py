"""Pairs the caller's objects with their copies in a rank, so that a change to a copy can be repeated on its original.

The caller lists what it can reach, and sends only the links between those objects. The rank follows the same links
through what arrived. So the list adds nothing to the payload that a `__getstate__` has left out.
"""

from __future__ import annotations

import collections
import enum
import functools
import logging
import pickle
import random
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils import data

from torchferry._compat.lightning import Package
from torchferry._pickling import names, registry
from torchferry._util.objects import attribute_state

#: Values, whose identity means nothing.
SCALARS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size, type}
)
#: Inside a dataset, a longer container holds the samples, which would take long to list.
_SAMPLES = 256


class Kind(enum.Enum):
    OPAQUE = "only its identity is known"
    TENSOR = "its values can change"
    ARRAY = "so can an array's"
    GENERATOR = "it draws random numbers"
    LOADER = "Lightning sets it up for one rank, so only its dataset is followed"
    OBJECT = "its attributes can change, and its items if it is a container"


@functools.lru_cache(maxsize=1024)
def kind_of(cls: type) -> Kind:
    numpy: Any = sys.modules.get("numpy")
    if issubclass(cls, torch.Tensor):
        return Kind.TENSOR
    if numpy and cls is numpy.ndarray:
        return Kind.ARRAY
    if cls in (torch.Generator, random.Random) or registry.type_name(cls).startswith(_NUMPY_GENERATORS):
        return Kind.GENERATOR
    if issubclass(cls, data.DataLoader):
        return Kind.LOADER
    if issubclass(cls, _NEVER_ENTERED):
        return Kind.OPAQUE
    if issubclass(cls, _ALWAYS_ENTERED) or any(Package.named_in(str(base.__module__)) for base in cls.__mro__):
        return Kind.OBJECT
    # What an adapter renews, or a library rebuilds in its own way, holds what belongs to one process.
    if registry.find_registered(cls) or registry.find(cls):
        return Kind.OPAQUE
    if not names.is_users(cls.__module__):
        return Kind.OBJECT if registry.inherits(cls, object, "__reduce__", "__reduce_ex__") else Kind.OPAQUE
    return Kind.OBJECT


_NUMPY_GENERATORS = ("numpy.random._generator.Generator", "numpy.random.mtrand.RandomState")
_NEVER_ENTERED = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, logging.Logger)
SEQUENCES = (list, tuple, collections.deque)
_ALWAYS_ENTERED = (dict, set, *SEQUENCES, types.SimpleNamespace, torch.nn.Module, torch.optim.Optimizer)


def attributes_of(obj: object) -> dict[str, Any]:
    if type(obj) in (dict, list, tuple):
        return {}
    values, slots = attribute_state(obj)
    return {**(values if values is not None and values is not obj else {}), **slots}


def container_base(cls: type) -> Any:
    """The builtin container that `cls` is, whose methods reach the items without running any code of `cls`."""
    return next((base for base in (collections.OrderedDict, dict, set, *SEQUENCES) if issubclass(cls, base)), None)


#: The name of an attribute, or an item's key in a tuple: of one, or of two for a place where the key is no scalar.
Link = Any


def _parts(obj: Any, in_dataset: bool) -> Iterable[tuple[Link, Any]]:
    kind = kind_of(type(obj))
    if kind is Kind.LOADER:
        yield "dataset", attributes_of(obj).get("dataset")
    if kind is not Kind.OBJECT:
        return
    yield from attributes_of(obj).items()
    if issubclass(type(obj), torch.jit.ScriptModule):  # its tensors are kept in native code
        yield from (((name,), tensor) for name, tensor in (*obj.named_parameters(), *obj.named_buffers()))
    base = container_base(type(obj))
    if base in (None, set) or (in_dataset and base.__len__(obj) > _SAMPLES):
        return
    size = base.__len__(obj)
    if SCALARS.issuperset(map(type, base.__iter__(obj) if base in SEQUENCES else base.values(obj))):
        return
    if base in SEQUENCES:
        yield from (((place, size), item) for place, item in enumerate(base.__iter__(obj)))
    else:
        for place, (key, item) in enumerate(base.items(obj)):
            yield (key,) if type(key) in (str, int) else (place, size), item


@functools.lru_cache(maxsize=1024)
def _is_dataset(cls: type) -> bool:
    return issubclass(cls, (data.Dataset, data.DataLoader)) or cls.__name__.endswith("Dataset")


class Chart:
    """In the caller: every object that the roots lead to, by number."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.objects: list[Any] = [dict(roots)]
        numbers: dict[int, int] = {}
        in_dataset = [False]
        entries = []
        for number, obj in enumerate(self.objects):
            inside = in_dataset[number] or _is_dataset(type(obj))
            links = {}
            for link, part in _parts(obj, inside):
                if type(part) not in SCALARS:
                    if id(part) not in numbers:
                        numbers[id(part)] = len(self.objects)
                        self.objects.append(part)
                        in_dataset.append(inside)
                    links[link] = numbers[id(part)]
            entries.append((type(obj).__name__, inside, links))
        #: As bytes, so that a report on the payload does not have to walk through it.
        self.links = pickle.dumps(entries)


class Twins:
    """In a rank: the copies of the objects in a `Chart`, under the same numbers. Some may not have arrived."""

    def __init__(self, links: bytes, roots: Mapping[str, object]) -> None:
        entries = pickle.loads(links)
        self.objects: dict[int, Any] = {0: dict(roots)}
        self.numbers: dict[int, int] = {}
        self.in_dataset = [inside for _, inside, _ in entries]
        self._origins: dict[int, tuple[int, Link]] = {}
        waiting = collections.deque([0])
        while waiting:
            holder = waiting.popleft()
            _, inside, known = entries[holder]
            for link, part in _parts(self.objects[holder], inside) if known else ():
                number = known.get(link, 0)
                if number in self.objects or id(part) in self.numbers or type(part).__name__ != entries[number][0]:
                    continue
                self.objects[number], self.numbers[id(part)] = part, number
                self._origins[number] = holder, link
                waiting.append(number)

    def path(self, number: int, link: Link | None) -> str:
        """The expression for an object, or for its `link`."""
        links = [] if link is None else [link]
        while number:
            number, link = self._origins[number]
            links.append(link)
        text, is_member = str(links.pop()[0]), False
        for link in reversed(links):
            if link in ("_modules", "_parameters", "_buffers"):
                is_member = True
                continue
            name = link if isinstance(link, str) else link[0] if is_member else None
            text += f"[{link[0]!r}]" if name is None else f"[{name}]" if name.isdigit() else f".{name}"
            is_member = False
        return text
