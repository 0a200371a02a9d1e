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

from torchferry._graph import rows
from torchferry._util import objects

#: Gives the objects that a search goes on to from one object.
Parts = Callable[[Any], Iterable[object]]
#: Says how to read the instances of a class. None stands for all that they hold.
Rule = Callable[[type], Parts | None]
_LONG = {list, tuple, dict}


def nothing(obj: object) -> tuple[()]:
    return ()


class Search:
    """Meets each object once, however often it is asked. It enters modules and code only if `rule` says how."""

    def __init__(self, rule: Rule, skipped: Mapping[int, object] = {}, *, records_rows: bool = True) -> None:
        """`skipped` has objects that are not to be met, by id.

        Without `records_rows`, `objects` may lack what is inside a long container and has no rule. That is much faster.
        """
        #: All that has been met, by id. Scalars are left out.
        self.objects: dict[int, Any] = {}
        self._rule, self._skipped = rule, skipped
        self._parts: dict[type, Parts | None] = {}
        self._records_rows = records_rows
        self._summarized: list[rows.RowSummary] = []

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
            level, special = list(new.values()), set(filter(self._parts_of, classes))
            summaries = [] if self._records_rows else self._summarize(_of_classes(level, (classes & _LONG) - special))
            if summarized := {id(each.container) for each in summaries}:
                level = [obj for obj in level if id(obj) not in summarized]
                self._summarized += summaries
                yield set().union(*(each.classes for each in summaries))
            entered = _of_classes(level, {cls for cls in special if self._parts[cls] is not nothing})
            level = gc.get_referents(*(_of_classes(level, classes - special) if special else level))
            for obj in entered:
                level += self._parts[type(obj)](obj)  # type: ignore[misc]
            level += (obj for each in summaries for obj in each.shared.values())

    def _parts_of(self, cls: type) -> Parts | None:
        if cls not in self._parts:
            self._parts[cls] = self._rule(cls) or _usual_parts(cls)
        return self._parts[cls]

    def _summarize(self, containers: list[Any]) -> list[rows.RowSummary]:
        """Returns a summary for each long container whose rows have nothing that the rule needs to see."""
        long = itertools.compress(containers, map(rows.LONG.__le__, map(len, containers)))
        found = filter(None, (rows.summary(each, lambda cls: _usual_parts(cls) is None) for each in long))
        return [each for each in found if not any(map(self._parts_of, each.classes))]

    def add(self, roots: Iterable[object]) -> "Search":
        for _ in self.levels(roots):
            pass
        return self

    def record_rows(self, is_wanted: Callable[[object], bool]) -> None:
        """Records after all the rows of each long container in which a row holds a wanted object."""
        self._records_rows = True
        self.add(gc.get_referents(*(s.container for s in self._summarized if any(map(is_wanted, s.shared.values())))))

    def of_classes(self, is_wanted: Callable[[type], bool]) -> list[Any]:
        """Returns the objects that have been met and whose class is wanted."""
        classes = set(filter(is_wanted, self._parts))
        return _of_classes(list(self.objects.values()), classes) if classes else []


def find(root: object, is_wanted: Callable[[type], bool], rule: Rule = lambda cls: None) -> list[Any]:
    """Returns all the instances of the wanted classes that `root` leads to. It does not go on from those."""
    found = Search(lambda cls: nothing if is_wanted(cls) else rule(cls), records_rows=False)
    return found.add([root]).of_classes(is_wanted)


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
