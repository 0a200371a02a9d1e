"""The one walk over a graph of objects. What counts as an object's children is the caller's to say."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torchferry._util import objects

#: The parent of a root.
NOWHERE = -1


def children(obj: object) -> list[Any]:
    """Returns what an object stores: its elements or a dictionary's values, and its attributes."""
    return [*objects.contents(obj), *objects.attributes(obj).values()]


def named(roots: Iterable[object]) -> dict[str, object]:
    """Returns the objects as roots for a walk, which needs a name for each."""
    return {str(position): obj for position, obj in enumerate(roots)}


class Walk:
    """The objects that some roots lead to, numbered as they are met. Iterating takes the walk as far as is asked.

    It goes breadth first, so each object is met by the shortest way, and no depth can overflow a stack.
    Scalars have no identity worth following, and are left out.
    """

    def __init__(self, roots: Mapping[str, object], children: Callable[[Any], Iterable[Any]] = children) -> None:
        #: The objects by number. Holding them keeps temporary ones alive, so that no id is used twice.
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}
        self.parents: list[int] = []
        self.roots: dict[int, str] = {}
        self._children, self._expanded = children, 0
        self.add_roots(roots)

    def add_roots(self, roots: Mapping[str, object]) -> None:
        for name, root in roots.items():
            if id(root) not in self.numbers:
                self.roots[self.add(root, NOWHERE)] = name

    def add(self, obj: object, parent: int) -> int:
        number = self.numbers.setdefault(id(obj), len(self.objects))
        if number == len(self.objects):
            self.objects.append(obj)
            self.parents.append(parent)
        return number

    def __iter__(self) -> Iterator[Any]:
        for number, obj in enumerate(self.objects):
            yield obj
            if number == self._expanded:
                self._expanded += 1
                for child in self._children(obj):
                    if type(child) not in objects.SCALARS:
                        self.add(child, number)

    def chain(self, number: int) -> list[int]:
        """Returns the numbers of the objects on the way from a root down to `number`."""
        chain = []
        while number != NOWHERE:
            chain.append(number)
            number = self.parents[number]
        return chain[::-1]
