"""Pairs the caller's objects with their copies in a rank, so that a change to a copy can be repeated on its original.

Sending a list of the objects beside the arguments would pair them, but it would also send what a `__getstate__` has
left out on purpose. So the caller sends only the links between its objects, such as attribute names and keys, and the
rank follows the same links through what has arrived.
"""

import collections
import dataclasses
import enum
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from torchferry._graph.edges import LinkWalk, Parts
from torchferry._util.walk import named
from torchferry._writeback.links import Kind, Reader, Scope, is_stateful

_DATA = (Kind.LOADER, Kind.DATASET)


class Tracking(enum.IntEnum):
    """How closely an object is compared after the call."""

    #: The object only leads to a model. The one change that comes back is that it holds another model in that place.
    HOLDER = enum.auto()
    #: Every change to the object comes back.
    WHOLE = enum.auto()
    #: The object is part of a dataset, whose values are too many to compare. Only a tensor's version is compared.
    SAMPLES = enum.auto()


@dataclasses.dataclass(frozen=True)
class Outline:
    """What a rank needs to find the copies of an inventory's objects."""

    scope: Scope
    #: The roots' numbers by name, and for each object the name of its class, its tracking and the numbers of its parts.
    #: They are pickled already, so that a report on the payload does not have to walk through them.
    links: bytes


@dataclasses.dataclass
class Inventory:
    """The objects whose changes come back, and those that lead to them, by number."""

    outline: Outline
    roots: Mapping[str, object]
    #: In a rank, the numbers of objects that have not arrived are missing.
    objects: dict[int, Any]
    tracking: dict[int, Tracking]
    #: The walk that has met all the objects, and can print their paths.
    walk: LinkWalk

    @classmethod
    def take(cls, roots: Mapping[str, object], scope: Scope) -> "Inventory":
        """In the caller: numbers the models that `roots` lead to, all that they hold, and the objects on the way."""
        reader = Reader(scope)
        search = LinkWalk(roots, reader.searched)
        stateful = list(filter(is_stateful, search))
        state, tracking = _track([*stateful, *(roots.values() if scope.everything else ())], reader)
        leading = search.leading_to(stateful)

        def read(obj: object) -> Parts:
            # Objects whose changes never come back get numbers too. A rank may store one in a model, and the caller's
            # model must then hold the original.
            kept = {
                link: part
                for link, part in (search.parts[id(obj)] if id(obj) in leading else {}).items()
                if id(part) in leading or reader.kind(part) in (Kind.OPAQUE, Kind.REBUILT, *_DATA)
            }
            return kept | state.parts.get(id(obj), {})

        walk, entries = LinkWalk(roots, read), []
        for obj in list(walk):
            parts = walk.parts[id(obj)]
            how = Tracking.HOLDER if parts and reader.kind(obj) is Kind.CODE else tracking.get(id(obj), Tracking.HOLDER)
            entries.append((_class_name(obj), int(how), {link: walk.numbers[id(parts[link])] for link in parts}))
        numbers = {name: walk.numbers[id(root)] for name, root in roots.items()}
        outline = Outline(scope, pickle.dumps((numbers, entries)))
        by_number = {number: Tracking(entry[1]) for number, entry in enumerate(entries)}
        return cls(outline, roots, dict(enumerate(walk.objects)), by_number, walk)

    @classmethod
    def match(cls, outline: Outline, roots: Mapping[str, object]) -> "Inventory":
        """In a rank: follows the links of `outline` from the copies of the roots, and numbers what it finds."""
        reader, (of_roots, entries) = Reader(outline.scope), pickle.loads(outline.links)
        objects: dict[int, Any] = {}
        numbers: dict[int, int] = {}

        def paired(parts: Mapping[Any, Any], known: dict[Any, int]) -> Parts:
            found = {}
            for link, number in known.items():
                is_new = link in parts and number not in objects and id(parts[link]) not in numbers
                if is_new and _class_name(parts[link]) == entries[number][0]:
                    objects[number] = found[link] = parts[link]
                    numbers[id(parts[link])] = number
            return found

        def read(obj: object) -> Parts:
            if not (known := entries[numbers[id(obj)]][2]):
                return {}
            return paired(reader.stored(obj) if reader.kind(obj) in _DATA else reader.searched(obj, bool), known)

        walk = LinkWalk(paired(roots, of_roots), read)
        collections.deque(walk, 0)
        return cls(outline, roots, objects, {number: Tracking(entries[number][1]) for number in objects}, walk)

    def tracked(self) -> set[int]:
        """Returns the ids of the objects whose own changes come back."""
        return {id(obj) for number, obj in self.objects.items() if self.tracking[number] is not Tracking.HOLDER}

    def stateful(self) -> list[Any]:
        return list(filter(is_stateful, self.objects.values()))


def _class_name(obj: object) -> str:
    """Returns a name that is equal for an object and its copy.

    A module may arrive as an instance of another class, as a traced one and the layers of an fx graph do.
    """
    return "Module" if issubclass(type(obj), torch.nn.Module) else type(obj).__name__


def _track(seeds: list[Any], reader: Reader) -> tuple[LinkWalk, dict[int, Tracking]]:
    """Walks all that `seeds` hold, and returns the walk with each object's tracking, by id.

    Datasets are entered last, so that an object which the seeds also hold in another way is compared in full.
    """
    walk = LinkWalk(named(seeds), lambda obj: {} if reader.kind(obj) in _DATA else reader.stored(obj))
    tracking = {id(obj): Tracking.WHOLE for obj in walk}
    datasets = [obj for obj in walk.objects if reader.kind(obj) in _DATA]

    def read(obj: object) -> Parts:
        return {} if id(obj) in tracking and reader.kind(obj) not in _DATA else reader.stored(obj, lambda _: False)

    samples = LinkWalk(named(datasets), read)
    for obj in list(samples):
        tracking.setdefault(id(obj), Tracking.SAMPLES)
        walk.parts[id(obj)] = samples.parts[id(obj)] or walk.parts.get(id(obj), {})
    return walk, tracking
