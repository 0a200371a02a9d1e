"""Turns the pickler's way to an object into the expression that a user would type.

The pickler's way leads through states, argument tuples and copies that exist only while it runs. From each object
that has a name, this looks for real steps to the nearest one further along that way.
"""

import dataclasses
import itertools
import types
from collections.abc import Iterable, Iterator

from torchferry._diagnosis.steps import Step, StepWalk, steps_from
from torchferry._diagnosis.walk import ATOMS
from torchferry._util.walk import NOWHERE, Walk

#: How many objects in a row the pickler may pass that have no name.
_LOOK_AHEAD = 16
#: How many steps to try through objects that the pickler never met, such as the originals of copies.
_SEARCHED = 20_000

Way = tuple[Step, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Path:
    """The name of `step.value`: a root, or one step from another path."""

    step: Step
    parent: "Path | None" = None
    #: The different kinds of step taken. Siblings have the same, and so have the links of a chain.
    shape: tuple[str, ...] = ()

    @classmethod
    def root(cls, name: str, value: object) -> "Path":
        return cls(Step(value, name, name, settable=name.isidentifier()), None, (name,))

    def then(self, step: Step) -> "Path":
        return Path(step, self, self.shape if step.shape in self.shape else (*self.shape, step.shape))

    @property
    def value(self) -> object:
        return self.step.value

    def upwards(self) -> Iterator["Path"]:
        path: Path | None = self
        while path is not None:
            yield path
            path = path.parent

    def __str__(self) -> str:
        steps = [path.step for path in self.upwards()]
        return "".join([*(step.before for step in steps), *(step.after for step in reversed(steps))])


class Paths:
    """Names the objects of any walk that have these `numbers`."""

    def __init__(self, walk: Walk, numbers: Iterable[int]) -> None:
        self._walk = walk
        self._on_the_way: set[int] = set()
        for number in numbers:
            while number != NOWHERE and id(walk.objects[number]) not in self._on_the_way:
                self._on_the_way.add(id(walk.objects[number]))
                number = walk.parents[number]
        self._named = {number: Path.root(name, walk.objects[number]) for number, name in walk.roots.items()}
        self._direct: dict[int, dict[int, list[Way]]] = {}
        self._searched: dict[int, dict[int, list[Way]]] = {}

    def of(self, number: int) -> Path:
        """The object's path. If no expression gives it, that of the nearest holder that has one."""
        chain = []
        while number not in self._named:
            chain.append(number)
            number = self._walk.parents[number]
        path, at = self._named[number], 0
        chain.reverse()
        while at < len(chain) and (found := self._advance(path.value, chain[at : at + _LOOK_AHEAD])):
            passed, way = found
            for step in way:
                path = path.then(step)
            at += passed + 1
            self._named[chain[at - 1]] = path
        return path

    def _advance(self, holder: object, numbers: list[int]) -> tuple[int, Way] | None:
        """A way from `holder` to one of the objects ahead, and how many of them it passes by."""
        ahead = [self._walk.objects[number] for number in numbers]
        found = None
        for ways in (self._direct_ways, self._searched_ways):
            known = ways(holder)
            for passed, obj in enumerate(ahead):
                for way in known.get(id(obj), ()):
                    # One object may be under two attributes, of which `__getstate__` drops one.
                    states = [state for state in ahead[:passed] if type(state) is dict]
                    if not states or any(way[0].key in state for state in states):
                        return passed, way
                    found = found or (passed, way)
        return found

    def _direct_ways(self, holder: object) -> dict[int, list[Way]]:
        if id(holder) not in self._direct:
            ways = self._direct[id(holder)] = {}
            for step in steps_from(holder, self._on_the_way.__contains__):
                ways.setdefault(id(step.value), []).append((step,))
        return self._direct[id(holder)]

    def _searched_ways(self, holder: object) -> dict[int, list[Way]]:
        if id(holder) not in self._searched:
            ways = self._searched[id(holder)] = {}
            search, wanted = StepWalk(holder), self._on_the_way
            steps = ((n, to) for n, to in search.steps() if type(to.value) not in ATOMS or id(to.value) in wanted)
            for number, step in itertools.islice(steps, _SEARCHED):
                if id(step.value) in wanted:
                    ways.setdefault(id(step.value), []).append((*search.way_to(number), step))
                if self._is_bypassed(step.value):
                    search.take(number, step)
        return self._searched[id(holder)]

    def _is_bypassed(self, obj: object) -> bool:
        """Whether the pickler may have got at the parts of `obj` without passing through it."""
        if issubclass(type(obj), (type, types.FunctionType)):
            return getattr(obj, "__module__", None) in ("__main__", "__mp_main__")
        return id(obj) not in self._walk.numbers and not issubclass(type(obj), types.ModuleType)
