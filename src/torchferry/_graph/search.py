"""Finds all that some objects lead to, at the speed of C.

A dataset's index has millions of small objects, and a loop in Python over them would take longer than a whole launch.
Looking at only some of them would miss the one model or open file among them. So the search takes a whole level of the
graph at once: one call asks the garbage collector what all its objects hold, and Python only looks at their classes.
"""

import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torchferry._util import objects

#: Gives the objects that a search goes on to from one object.
Parts = Callable[[Any], Iterable[object]]
#: Says how to read the instances of a class. None stands for all that they hold.
Rule = Callable[[type], Parts | None]


def nothing(obj: object) -> tuple[()]:
    return ()


class Search:
    """Meets each object once, however often it is asked. It enters modules and code only if `rule` says how."""

    def __init__(self, rule: Rule, skipped: Mapping[int, object] = {}) -> None:
        """`skipped` has objects that are not to be met, by id."""
        #: All that has been met, by id. Scalars are left out.
        self.objects: dict[int, Any] = {}
        self._rule, self._skipped = rule, skipped
        self._parts: dict[type, Parts | None] = {}

    def levels(self, roots: Iterable[object]) -> Iterator[set[type]]:
        """Goes on from `roots`, and yields the classes of each level before it enters that level."""
        level = list(roots)
        while classes := (all_classes := set(map(type, level))) - objects.SCALARS:
            if len(classes) < len(all_classes):
                level = _of_classes(level, classes)
            new = dict(zip(map(id, level), level, strict=True))
            for key in (new.keys() & self.objects.keys()) | (new.keys() & self._skipped.keys()):
                del new[key]
            self.objects.update(new)
            yield classes
            self._parts.update({cls: self._rule(cls) or _usual_parts(cls) for cls in classes - self._parts.keys()})
            level, special = list(new.values()), {cls for cls in classes if self._parts[cls]}
            entered = _of_classes(level, {cls for cls in special if self._parts[cls] is not nothing})
            level = gc.get_referents(*(_of_classes(level, classes - special) if special else level))
            for obj in entered:
                level += self._parts[type(obj)](obj)  # type: ignore[misc]

    def add(self, roots: Iterable[object]) -> "Search":
        for _ in self.levels(roots):
            pass
        return self

    def of_classes(self, is_wanted: Callable[[type], bool]) -> list[Any]:
        """Returns the objects that have been met and whose class is wanted."""
        classes = set(filter(is_wanted, self._parts))
        return _of_classes(list(self.objects.values()), classes) if classes else []


def _of_classes(candidates: list[Any], classes: set[type]) -> list[Any]:
    return list(itertools.compress(candidates, map(classes.__contains__, map(type, candidates)))) if classes else []


def _usual_parts(cls: type) -> Parts | None:
    """The collector would lead from code to whole modules, and does not know what a NumPy array holds."""
    if issubclass(cls, (type, types.ModuleType, types.FunctionType, types.CodeType)):
        return nothing
    if cls is types.FrameType:
        return _variables_of_frame
    return _parts_of_array if issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())) else None


def _variables_of_frame(frame: types.FrameType) -> list[object]:
    outside = {id(frame.f_back), id(frame.f_globals), id(frame.f_builtins)}
    return [each for each in gc.get_referents(frame) if id(each) not in outside]


def _parts_of_array(array: Any) -> list[object]:
    elements = sys.modules["numpy"].ndarray.ravel(array).tolist() if array.dtype.hasobject else []
    return [*gc.get_referents(array), *elements]
