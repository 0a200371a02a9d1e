"""Bulk data: long lists, tuples and dictionaries of plain values, such as a dataset's index of samples.

Making such a container runs nobody's code. So it is encoded apart from the pickle, which is several times quicker.
"""

import collections
import contextlib
import gc
import inspect
import itertools
import marshal
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

from torchferry._compat.raw_memory import address_of
from torchferry._graph import digest
from torchferry._pickling import registry, unpack_context
from torchferry._pickling.pack_context import Call, PackContext
from torchferry._util.collection import gc_paused
from torchferry._util.objects import SCALARS

SHORTEST = 20_000
CONTAINERS = frozenset({list, tuple, dict})
_HOOKS = ("__setstate__", "__getnewargs_ex__", "__getattr__", "__del__")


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
                values = container
                #: The ids of all its containers and instances.
                self.ids = _containers_in([container])
            else:
                if set(map(type, container)) != {cls} or not is_plain_class(cls):
                    raise NotPlain
                values = _columns(container, cls)
                self.ids = _containers_in(list(itertools.chain.from_iterable(values.values())))
                expected = len(self.ids) + len(container) + 1
                self.ids.update(map(id, container), [id(container)])
                if not values or len(self.ids) < expected:  # they hold nothing, or one is in the list twice
                    raise NotPlain
            try:
                self.data = marshal.dumps(values)
            except ValueError:  # it is nested too deep, or holds a range
                raise NotPlain from None

    def add_to(self, ctx: PackContext) -> Call:
        """Puts the encoding in a payload's arena, and returns what arrives as the container."""
        return Call(_decode, ctx.arena.add(self, address_of(self.data), len(self.data)), len(self.data), self.cls)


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


def _columns(instances: list[Any], cls: Any) -> dict[Any, list[Any]]:
    """Returns the values of all the instances by the attribute's name, or for named tuples by position."""
    is_record = issubclass(cls, tuple) and hasattr(cls, "_fields") and not cls.__dictoffset__
    is_ordinary = cls.__new__ is object.__new__ and not (hasattr(cls, "__getnewargs__") or digest.has_native_state(cls))
    has_hooks = not registry.inherits(cls, object) or any(hasattr(cls, name) for name in _HOOKS)
    has_hooks |= not registry.inherits(cls, tuple if is_record else object, "__getattribute__")
    if cls is not types.SimpleNamespace and (has_hooks or not (is_record or is_ordinary)):
        raise NotPlain
    if is_record:
        places = range(_only(map(tuple.__len__, instances)))  # a subclass may count and index in its own way
        return {at: list(map(tuple.__getitem__, instances, itertools.repeat(at))) for at in places}
    with_slots = [base for base in cls.__mro__ if vars(base).get("__slots__")]
    if with_slots == [cls] and not cls.__dictoffset__:
        slots = {name: slot for name, slot in vars(cls).items() if type(slot) is types.MemberDescriptorType}
        if len(slots) == len(cls.__slots__):  # A slot that a property has replaced would be left out.
            with contextlib.suppress(AttributeError):  # a slot is empty
                return {name: list(map(slot.__get__, instances)) for name, slot in slots.items()}
    elif cls.__dictoffset__ and not with_slots:
        names = _only(map(tuple, rows := list(map(vars, instances))))
        # Setting an attribute that has a property's name would run the user's code.
        properties = {name for base in cls.__mro__ for name, v in vars(base).items() if inspect.isdatadescriptor(v)}
        if all(type(name) is str and name not in properties for name in names):
            return {name: list(map(operator.itemgetter(name), rows)) for name in names}
    raise NotPlain


def _only(values: Iterable[Any]) -> Any:
    if len(different := set(values)) > 1:
        raise NotPlain
    return different.pop()


def check_apart(tables: Iterable[Table], *others: Iterable[int]) -> None:
    """An object that the rest of the payload holds as well would arrive twice. `others` has the ids of that rest."""
    parts = [set(itertools.chain(*others)), *sorted((table.ids for table in tables), key=len)]
    for part in parts[1:]:
        if not parts[0].isdisjoint(part):
            raise NotPlain
        if part is not parts[-1]:
            parts[0] |= part


def _decode(region: int, size: int, cls: Any) -> Any:
    values = marshal.loads(unpack_context.current().region(region, size)[0])
    if cls is None:
        return values
    if issubclass(cls, tuple):
        return list(map(tuple.__new__, itertools.repeat(cls), zip(*values.values(), strict=True)))
    made = list(map(cls.__new__, itertools.repeat(cls, len(next(iter(values.values()))))))
    for name, column in values.items():  # The class's own `__setattr__` may refuse the values, or change them.
        collections.deque(map(object.__setattr__, made, itertools.repeat(name), column), maxlen=0)
    return made
