"""Bulk data: long lists, tuples and dictionaries of plain values, such as a dataset's index of samples.

Making such a container runs nobody's code. So it is encoded apart from the pickle, which is several times quicker.
"""

import collections
import dataclasses
import gc
import itertools
import marshal
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchferry._compat.raw_memory import address_of
from torchferry._pickling import registry, unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced, filled
from torchferry._util.collection import gc_paused
from torchferry._util.objects import SCALARS

SHORTEST = 20_000
CONTAINERS = frozenset({list, tuple, dict})
_HOOKS = ("__setstate__", "__getnewargs_ex__", "__getattr__", "__del__")

#: How instances hold their values: as a "namespace", a "tuple", a "dict" or in "slots", and under which names.
Layout = tuple[str, tuple[str, ...]]


class NotPlain(Exception):
    """Is raised when data that looked plain is not, so that the payload has to be pickled as a whole."""


class Table:
    """One container, encoded. A list of instances of one class is stored as a column for each attribute."""

    def __init__(self, container: Any, is_plain_class: Callable[[type], bool]) -> None:
        self.container = container
        cls = type(container[0]) if type(container) is list else list
        self.cls = None if cls in SCALARS or cls in CONTAINERS else cls
        with gc_paused():
            if self.cls is None:
                layout, values = None, container
                #: The ids of all its containers and instances.
                self.ids = _containers_in([container])
            else:
                if set(map(type, container)) != {cls} or not is_plain_class(cls):
                    raise NotPlain
                layout, values = _columns(container, cls)
                self.ids = _containers_in(list(itertools.chain.from_iterable(values)))
                expected = len(self.ids) + len(container) + 1
                self.ids.update(map(id, container), [id(container)])
                if len(self.ids) < expected:  # an instance is in it twice
                    raise NotPlain
            try:
                self.data = marshal.dumps((layout, len(container), values))
            except ValueError:  # it is nested too deep, or holds a range
                raise NotPlain from None


def _containers_in(values: list[Any]) -> set[int]:
    """Goes level by level, since a loop in Python over each value would cost more than pickling it."""
    found: set[int] = set()
    while not (kinds := set(map(type, values))) <= SCALARS:
        if not kinds <= SCALARS | CONTAINERS:
            raise NotPlain
        level = list(itertools.compress(values, map(CONTAINERS.__contains__, map(type, values))))
        new = dict(zip(map(id, level), level, strict=True))
        for key in found.intersection(new):
            del new[key]
        found.update(new)
        values = gc.get_referents(*new.values())
    return found - {id(())}


def _columns(instances: list[Any], cls: Any) -> tuple[Layout, list[list[Any]]]:
    is_record = issubclass(cls, tuple) and hasattr(cls, "_fields")
    is_ordinary = cls.__new__ is object.__new__ and not hasattr(cls, "__getnewargs__")
    has_hooks = not registry.inherits(cls, object) or any(hasattr(cls, name) for name in _HOOKS)
    has_hooks |= not registry.inherits(cls, tuple if is_record else object, "__getattribute__")
    if cls is not types.SimpleNamespace and (has_hooks or not (is_record or is_ordinary)):
        raise NotPlain
    names: tuple[str, ...]
    try:
        if is_record:
            kind, names = "tuple", ()
            places = range(_only(map(tuple.__len__, instances)))  # a subclass may count and index in its own way
            columns = [list(map(tuple.__getitem__, instances, itertools.repeat(at))) for at in places]
        elif "__slots__" in vars(cls):
            kind, names = "slots", tuple(cls.__slots__)
            columns = [list(map(vars(cls)[name].__get__, instances)) for name in names]
        else:
            rows = list(map(vars, instances))
            kind, names = "namespace" if cls is types.SimpleNamespace else "dict", _only(map(tuple, rows))
            columns = [list(map(operator.itemgetter(name), rows)) for name in names]
        if not columns or any(type(name) is not str or name.startswith("__") for name in names):
            raise NotPlain
        _set_class(_instances((kind, names), 1, [column[:1] for column in columns]), cls)
    except (AttributeError, KeyError, TypeError):  # a slot is empty, or a base class has more of them
        raise NotPlain from None
    return (kind, names), columns


def _only(values: Iterable[Any]) -> Any:
    if len(different := set(values)) > 1:
        raise NotPlain
    return different.pop()


def _instances(layout: Layout, count: int, columns: list[list[Any]]) -> list[Any]:
    """Of a class with that layout and nothing else. The real one's descriptors and hooks would run the user's code."""
    kind, names = layout
    members = {} if kind == "dict" else {"__slots__": names}
    cls = (
        types.SimpleNamespace if kind == "namespace" else type("Row", (tuple if kind == "tuple" else object,), members)
    )
    if kind == "tuple":
        return list(map(cls, zip(*columns, strict=True)))
    made = list(itertools.starmap(cls, itertools.repeat((), count)))
    for name, column in zip(names, columns, strict=True):
        _exhaust(map(setattr, made, itertools.repeat(name), column))
    return made


def _set_class(instances: list[Any], cls: type) -> None:
    if cls is not types.SimpleNamespace:
        _exhaust(map(setattr, instances, itertools.repeat("__class__"), itertools.repeat(cls)))


def _exhaust(calls: Iterator[object]) -> None:
    collections.deque(calls, maxlen=0)


@dataclasses.dataclass(eq=False)
class Reference:
    """Stands for a table in one payload's pickle."""

    table: Table
    region: int

    def __reduce__(self) -> Reduced:
        arguments = self.region, len(self.table.data)
        return filled(_take, arguments, _set_class, self.table.cls) if self.table.cls else (_take, arguments)


class References(dict[int, Reference]):
    """Holds the references to the bulk data of one payload, by the container's id."""

    def __init__(self, ctx: PackContext) -> None:
        super().__init__()

    def add(self, table: Table, ctx: PackContext) -> None:
        self[id(table.container)] = Reference(table, ctx.arena.add(table, address_of(table.data), len(table.data)))

    def check_apart(self, *others: Iterable[int]) -> None:
        """An object that the rest of the payload holds as well would arrive twice."""
        parts = [set(itertools.chain(*others)), *sorted((each.table.ids for each in self.values()), key=len)]
        for part in parts[1:]:
            if not parts[0].isdisjoint(part):
                raise NotPlain
            if part is not parts[-1]:
                parts[0] |= part


def _take(region: int, size: int) -> Any:
    layout, count, values = marshal.loads(unpack_context.current().region(region, size)[0])
    return values if layout is None else _instances(layout, count, values)
