"""Follows what the steps of one epoch add to one object, and replaces that with what the steps of all ranks have added.

A step can add in three ways: it appends to a container, it concatenates rows to an array, or it adds to a total.
"""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchferry._compat import sharding
from torchferry._util import objects
from torchferry.lightning._hook_code import Usage

#: The name of an attribute, and the keys that lead into it.
Place = tuple[Any, ...]
#: The key of one step. Sorting by it puts the steps of all ranks in the order of one device.
Step = tuple[int, ...]
#: By place, the elements, rows or amounts that one rank has added. It is None if a value changed in any other way.
Additions = dict[Place, list[tuple[Step, list[Any]]] | None]

_SEQUENCES = (list, collections.deque)
#: A longer container is taken to hold results, and not further containers that collect them. Following each of its
#: elements would slow every step down. If steps do fill those, `_outputs` or the write-back warns of it.
_LONG = 64


class _Amounts(list[Any]):
    """What has been added to a total. A plain list holds the elements that have been appended to a sequence."""


class _Arrays(list[Any]):
    """The arrays that have been concatenated to an array."""


class _Items(list[Any]):
    """The keys and values that have been added to a dictionary."""


class _Mark(NamedTuple):
    """A value as it is before a step. A total is copied, since `+=` changes a tensor in place."""

    value: Any
    size: int
    version: int | None


_ABSENT = _Mark(None, 0, None)


@dataclasses.dataclass
class _Growth:
    start: _Mark
    #: How many elements or rows each step has added.
    counts: dict[Step, int] = dataclasses.field(default_factory=dict)
    is_understood: bool = True


class GrowingState:
    """Follows the attributes in `names` of one object, or all if that is None.

    Make it before the epoch's first step.
    """

    def __init__(self, owner: object, usage: Usage, names: Collection[str] | None) -> None:
        self._owner, self._usage, self._names = owner, usage, names
        # `Counter.update` adds to the counts, which the steps' own code does not show.
        self._totals = usage.totals | {name for name, each in vars(owner).items() if type(each) is collections.Counter}
        self._grown: dict[Place, _Growth] = {}
        #: For each container that was there from the start, the keys of the containers and totals in it.
        self._keys: dict[Place, list[Any]] = {}
        for place, value in self._attributes():
            self._note_keys(place, value)

    def _attributes(self) -> Iterator[tuple[Place, Any]]:
        """Yields the attributes to follow. It skips a module's dozens of private tables, which would slow each step."""
        for name, value in vars(self._owner).items():
            is_wanted = self._names is None or name in self._names
            if is_wanted and (name in self._usage.read_in_steps or not name.startswith("_")):
                yield (name,), value

    def _note_keys(self, place: Place, value: Any) -> None:
        is_total = place[0] in self._totals
        is_nested = place[0] in self._usage.read_in_steps and isinstance(value, (dict, list)) and len(place) < 8
        if is_nested and (is_total or len(value) <= _LONG):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            self._keys[place] = [key for key, each in items if _is_container(each) or _is_number(each)]
            for key in self._keys[place]:
                self._note_keys((*place, key), value[key])

    def _values(self) -> dict[Place, Any]:
        found, waiting = {}, list(self._attributes())
        for place, value in waiting:
            first = next(iter(value.values()), None) if isinstance(value, dict) else None
            if type(first) in _SEQUENCES or (place[0] in self._totals and _is_number(first)):
                waiting += [((*place, key), each) for key, each in value.items()]  # any rank may add any of its keys
            elif _is_container(value) or place[0] in self._usage.read_in_steps:
                found[place] = value
                keys = range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
                waiting += [((*place, key), value[key]) for key in self._keys.get(place, ()) if key in keys]
        return found

    def _is_total(self, place: Place, value: object) -> bool:
        return place[0] in self._totals and _is_number(value)

    def marks(self) -> dict[Place, _Mark]:
        return {
            place: _mark(_copy(value) if self._is_total(place, value) else value)
            for place, value in self._values().items()
        }

    def note_step(self, step: Step, before: dict[Place, _Mark]) -> None:
        for place, value in self._values().items():
            old, new = before.get(place, _ABSENT), _mark(value)
            if self._is_total(place, value):
                self._grown.setdefault(place, _Growth(old)).counts.setdefault(step, 0)
            elif _has_changed(old, new):
                growth = self._grown.setdefault(place, _Growth(old))
                growth.counts[step] = new.size - old.size
                growth.is_understood &= _has_only_grown(old, new)

    def go_back(self, before: dict[Place, _Mark]) -> None:
        """Takes back what has been added since those marks."""
        for place, value in self._values().items():
            old, new = before.get(place, _ABSENT), _mark(value)
            if self._is_total(place, value) or (_has_changed(old, new) and _has_only_grown(old, new)):
                self._rewind(place, old)

    def _rewind(self, place: Place, start: _Mark) -> None:
        holder, value = self._holder(place), self._holder(place)[place[-1]]
        if start is _ABSENT and isinstance(holder, dict) and len(place) > 1:
            del holder[place[-1]]
        elif _is_container(value):
            while len(value) > start.size:
                value.popitem() if isinstance(value, dict) else value.pop()
        else:
            holder[place[-1]] = 0 if start is _ABSENT and self._is_total(place, value) else start.value

    def _holder(self, place: Place) -> Any:
        holder = vars(self._owner)
        for key in place[:-1]:
            if isinstance(holder, dict) and holder.get(key) is None:  # another rank's steps have made it
                holder[key] = {}
            holder = holder[key]
        return holder

    def additions(self) -> Additions:
        values = self._values()
        return {place: self._added(place, values.get(place), growth) for place, growth in self._grown.items()}

    def _added(self, place: Place, value: Any, growth: _Growth) -> list[tuple[Step, list[Any]]] | None:
        start = growth.start
        if self._is_total(place, value):
            before = 0 if start.value is None else start.value
            is_alike = _is_number(before) and getattr(before, "shape", ()) in ((), getattr(value, "shape", ()))
            return [(min(growth.counts), _Amounts([value - before]))] if is_alike else None
        if not growth.is_understood or value is None or _mark(value).size != start.size + sum(growth.counts.values()):
            return None
        bounds = itertools.pairwise(itertools.accumulate(growth.counts.values(), initial=start.size))
        if _is_number(value):
            parts: list[list[Any]] = [_Arrays([_copy(value[first:end])]) for first, end in bounds]
        else:
            kind, elements = (_Items, list(value.items())) if isinstance(value, dict) else (list, list(value))
            parts = [kind(elements[first:end]) for first, end in bounds]
        return list(zip(growth.counts, parts, strict=True))

    def _unmergeable(self, by_rank: Sequence[Additions]) -> set[str]:
        """Returns the attributes that a rank has changed in another way, or in which two have made the same key."""
        names = {place[0] for own in by_rank for place, added in own.items() if added is None}
        for place, value in self._values().items():
            if isinstance(value, dict):
                items = [each for own in by_rank for _, new in own.get(place) or () for each in new]
                names |= {place[0]} if len(dict(items)) < len(items) else set()
        return names

    def merge(self, by_rank: Sequence[Additions]) -> set[str]:
        """Undoes this rank's additions, and repeats those of all ranks. Returns the names of the attributes.

        It merges nothing if a hook at the epoch's end uses an attribute that cannot be merged.
        """
        but_not = self._unmergeable(by_rank)
        if but_not & self._usage.used_at_end:
            return set()
        for place, growth in reversed(self._grown.items()):
            if place[0] not in but_not:
                self._rewind(place, growth.start)
        added = [(step, place, new) for own in by_rank for place, parts in own.items() for step, new in parts or ()]
        in_order: dict[Place, list[Any]] = {}
        for _, place, new in sorted(added, key=operator.itemgetter(0)):
            if place[0] not in but_not:
                in_order.setdefault(place, type(new)()).extend(new)
        for place, new in in_order.items():
            self._add(place, new)
        return {place[0] for place in in_order}

    def _add(self, place: Place, new: list[Any]) -> None:
        holder, key = self._holder(place), place[-1]
        value = holder.get(key) if isinstance(holder, dict) else holder[key]
        if isinstance(new, _Amounts):
            holder[key] = sum(new, 0 if value is None else value)
        elif isinstance(new, _Arrays):
            holder[key] = _concatenated([value, *new] if _mark(value).size else new)
        elif value is None:  # this rank has had no step that makes it
            holder[key] = dict(new) if isinstance(new, _Items) else new
        else:
            value.update(new) if isinstance(new, _Items) else value.extend(new)


def _is_container(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, _SEQUENCES) and getattr(value, "maxlen", None) is None)


def _is_number(value: object) -> bool:
    return type(value) in (int, float, torch.Tensor) or objects.comes_from(value, "numpy", "number", "ndarray")


def _mark(value: Any) -> _Mark:
    has_length = isinstance(value, (dict, set, *_SEQUENCES)) or (_is_number(value) and getattr(value, "ndim", 0) > 0)
    return _Mark(value, len(value) if has_length else 0, sharding.version(value) if torch.is_tensor(value) else None)


def _has_changed(old: _Mark, new: _Mark) -> bool:
    return old.size != new.size or (
        _is_number(new.value) and (old.value is not new.value or old.version != new.version)
    )


def _has_only_grown(old: _Mark, new: _Mark) -> bool:
    if new.size <= old.size or _is_container(new.value):
        return new.size > old.size
    if not _is_number(new.value) or not old.size:
        return _is_number(new.value)
    kept = new.value[: old.size]
    return kept.shape == old.value.shape and bool(((kept == old.value) | (kept != kept)).all())


def _copy(number: Any) -> Any:
    return number.detach().clone() if torch.is_tensor(number) else number.copy() if hasattr(number, "copy") else number


def _concatenated(parts: list[Any]) -> Any:
    if torch.is_tensor(parts[0]):
        return torch.cat(parts)
    import numpy

    return numpy.concatenate(parts)
