"""Brings back the state that a model's objects keep in native code, or else leaves those objects as a whole.

A `bytearray`, a tokenizer or a physics engine changes without any attribute changing. Only its own pickling shows that,
and only its own `__setstate__` can repeat it, which many bindings ignore for an object that exists already. So a rank
first tries the change on a copy of the object as it was.

A simulator also keeps its step count and its generator in Python. If only those came back, the caller would go on with
half of each state. So where the native part cannot come back, or cannot even be read, nothing of its owner does.
"""

import contextlib
import pickle
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchferry._graph import digest, snapshot
from torchferry._graph.edges import LinkWalk
from torchferry._graph.snapshot import Change
from torchferry._pickling import registry
from torchferry._util import objects
from torchferry._util.walk import Walk, named
from torchferry._writeback.inventory import Inventory, Tracking
from torchferry._writeback.links import Kind, Reader, is_stateful


class NativeChanges(NamedTuple):
    """What a call has done to native state. Objects are given by their numbers."""

    changes: list[Change]
    #: Maps each object whose changes must all stay behind to its owner.
    left: dict[int, int]
    #: The objects whose native state is known to have changed, and cannot come back.
    lost: set[int]


class NativeSnapshot:
    """Making one records the native state of an inventory's objects as it is now."""

    def __init__(self, inventory: Inventory, reader: Reader) -> None:
        self._objects = inventory.objects
        tracked = {n: obj for n, obj in inventory.objects.items() if inventory.tracking[n] is Tracking.WHOLE}
        states = {n: _pickled(obj) for n, obj in tracked.items() if _is_native(obj, reader)}
        self._before = {n: state for n, state in states.items() if state or not _is_handle(tracked[n], reader)}
        self._owners = dict(_owners(tracked, [tracked[n] for n in self._before], reader)) if self._before else {}

    def compare(self) -> NativeChanges:
        found, unknown = NativeChanges([], {}, set()), set()
        for number, before in self._before.items():
            if before is None or (after := _pickled(obj := self._objects[number])) is None:
                unknown.add(number)
            elif after != before:
                if (changes := _repeatable(number, obj, before, after)) is None:
                    found.lost.add(number)
                found.changes.extend(changes or ())
        for owner, parts in self._owners.items():
            if parts & (unknown | found.lost):
                found.left.update(dict.fromkeys(parts, owner))
        return found


def _is_native(obj: Any, reader: Reader) -> bool:
    """Tensors, generators and arrays of numbers are compared elsewhere. What is tied to one process stays there."""
    if not digest.has_mutable_native_state(cls := type(obj)) or reader.is_of_framework(obj):
        return False
    if cls in weakref.ProxyTypes:  # It would be pickled as its target.
        return False
    if (kind := reader.kind(obj)) in (Kind.TENSOR, Kind.GENERATOR, Kind.ARRAY):
        return kind is Kind.ARRAY and bool(obj.dtype.hasobject)
    adapter = registry.find_adapter(cls)
    is_tied = registry.find_registered(cls) or (adapter and adapter.in_forks and adapter.in_forks(obj))
    return not is_tied and objects.package_of(cls) != "torch"


def _is_handle(obj: object, reader: Reader) -> bool:
    """Whether an object that cannot be pickled is known to be a means to work, as a module or a ctypes pointer is."""
    return reader.kind(obj) is Kind.OPAQUE or registry.find(type(obj)) is not None


def _pickled(obj: object) -> bytes | None:
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has deprecated the pickling of itertools' objects.
        return pickle.dumps(obj, 5)
    return None


def _repeatable(number: int, obj: object, before: bytes, after: bytes) -> list[Change] | None:
    """Returns the changes that give the caller's object the native state of `obj`, or None if there are no such."""
    with contextlib.suppress(Exception):
        changes, trial = list(snapshot.changes_to_values(number, obj)), pickle.loads(before)
        for change in changes:
            change.how(trial, change.key, change.value)
        objects.set_attributes(trial, objects.attribute_state(obj))
        if digest.of(pickle.loads(pickle.dumps(trial, 5))) == (digest.of(pickle.loads(after)) or -1):
            return changes
    return None


def _owners(tracked: dict[int, Any], natives: list[object], reader: Reader) -> Iterator[tuple[int, set[int]]]:
    """Yields each outermost object that holds native state and no model, with all that is held only through it."""
    numbers = {id(obj): number for number, obj in tracked.items()}
    models = [obj for obj in tracked.values() if is_stateful(obj) or reader.is_of_framework(obj)]
    held = LinkWalk(named(models), reader.stored)
    around_natives = (held.leading_to(natives) - held.leading_to(models)) & numbers.keys()

    def is_owner(obj: object) -> bool:
        # A plain container is not one: a model's dictionary may hold a simulator beside its best score.
        return id(obj) in around_natives and objects.container_of(type(obj)) is None

    outside = Walk(named(models), lambda obj: () if is_owner(obj) else held.parts[id(obj)].values())
    for owner in list(filter(is_owner, outside)):
        inside = Walk({"": owner}, lambda obj: held.parts[id(obj)].values())
        own = [obj for obj in inside if id(obj) not in outside.numbers or is_owner(obj)]
        yield numbers[id(owner)], {numbers[id(obj)] for obj in own if id(obj) in numbers}
