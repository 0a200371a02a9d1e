"""Summarizes a long container of plain rows, such as a dataset's index, so that a search need not record each row.

A search remembers the id of each object, or it would meet shared objects twice and follow cycles forever. For half a
million rows that table takes longer than the rest of a launch. But an object with only one reference to it can be met
only once, so it needs no entry. This reads all such objects below a container, and hands back only the shared ones.
"""

import gc
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torchferry._graph import unchanging
from torchferry._util import objects

#: A shorter container is searched as usual.
LONG = 2000
#: So many rows are read together through all their levels, while they are in the processor's cache.
_BATCH = 1000
#: A row may be in so many other places, such as the lists of a split, and still be read as the container's own. It is
#: then read that many times at most. The objects inside a row get no such allowance, or a cycle would never end.
_OTHER_HOLDERS = 7


class RowSummary(NamedTuple):
    container: object
    #: The classes of the objects that only the rows lead to.
    classes: set[type]
    #: The objects in the rows that something else may lead to as well, or that are not to be entered, by id.
    shared: dict[int, object]


@unchanging.once
def summary(container: Any, is_entered: Callable[[type], bool]) -> RowSummary | None:
    """Returns None for a container that mostly holds shared objects, which a search has to record anyway."""
    found, owner = RowSummary(container, set(), {}), [[]]  # type: ignore[var-annotated]
    alone = max(map(sys.getrefcount, gc.get_referents(owner)))  # it depends on the version of Python
    rows = iter(container) if type(container) is not dict else itertools.chain(container, container.values())
    while level := list(itertools.islice(rows, _BATCH)):
        most = alone + _OTHER_HOLDERS
        while classes := (all_classes := _classes_of(level)) - objects.SCALARS:
            if len(classes) < len(all_classes):
                level = list(itertools.compress(level, map(classes.__contains__, map(type, level))))
            entered = set(filter(is_entered, classes))
            if entered != classes or sum(map(sys.getrefcount, level)) > alone * len(level):
                is_alone = list(map(most.__ge__, map(sys.getrefcount, level)))
                is_own = list(map(operator.and_, is_alone, map(entered.__contains__, map(type, level))))
                _note(found.shared, list(itertools.compress(level, map(operator.not_, is_own))))
                level = list(itertools.compress(level, is_own))
                entered = set(map(type, level))
            found.classes.update(entered)
            level, most = gc.get_referents(*level), alone
        if len(found.shared) > 100 * _BATCH:
            return None
    return found


def _classes_of(level: list[object]) -> set[type]:
    """Most levels have one class, and comparing classes is quicker than hashing them."""
    first_two = [cls for cls, _ in itertools.islice(itertools.groupby(level, type), 2)]
    return set(first_two if len(first_two) < 2 else map(type, level))


def _note(shared: dict[int, object], met: list[object]) -> None:
    shared.update(zip(map(id, met), met, strict=True))
