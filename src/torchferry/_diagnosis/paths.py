"""Turns the pickler's way to an object into the expression that a user would type.

The pickler's way leads through states, argument tuples and copies that exist only while it runs. From each object
that has a name, this looks for real steps to the nearest one further along that way.

A path also leads back up to the object that its user knows. A raw pointer is of no use without the class that uses it.
"""

import dataclasses
import io
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator

from torchferry._diagnosis.steps import Step, own_dict, steps_from
from torchferry._diagnosis.walk import ATOMS, REST
from torchferry._graph import ownership
from torchferry._pickling.lossy import STANDARD_PACKAGES
from torchferry._pickling.registry import type_name
from torchferry._util.objects import comes_from, module_of, package_of
from torchferry._util.walk import NOWHERE, Walk

#: The most objects in a row on the pickler's way that may have no expression, such as states and argument tuples.
_LOOK_AHEAD = 16
#: How many steps to try through objects that the pickler never met, such as the originals of copies.
_SEARCHED = 20_000
_RAW = ("_ctypes._CData", "builtins.PyCapsule", "_cffi_backend._CDataBase")
_OPERATORS = ("__call__", "__getitem__", "__iter__", "__next__")
_CODE = (type, types.FunctionType, types.ModuleType)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Path:
    """The expression for `step.value`. It is a root, or one step from another path."""

    step: Step
    parent: "Path | None" = None
    #: The distinct kinds of step taken. They are equal for siblings and for the links of a chain, which a report
    #: groups.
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

    def downwards(self, is_entered: Callable[[object], bool]) -> Iterator[tuple["Path", Step]]:
        """Yields each step from here, and then from the objects that are entered, with the path that it starts from."""
        holders, entered = [self], {id(self.value)}
        for holder in holders:
            for step in steps_from(holder.value, bool):
                yield holder, step
                if id(step.value) not in entered and type(step.value) not in ATOMS and is_entered(step.value):
                    entered.add(id(step.value))
                    holders.append(holder.then(step))

    def __str__(self) -> str:
        steps = [path.step for path in self.upwards()]
        return "".join([*(step.before for step in steps), *(step.after for step in reversed(steps))])

    def must_cross(self) -> bool:
        """Whether leaving the value in the parent would defeat the launch.

        The root "self" is the object whose method is launched.
        """
        launched = self.parent is None and self.step.after in ("self", "fn", REST)
        if launched or _is_workload(self.value) or issubclass(type(self.value), _CODE):
            return True
        # An object that holds a model must cross too, unless it only refers back to a model that holds it.
        held = [value for value in own_dict(self.value).values() if _is_workload(value)]
        return any(all(value is not above.value for above in self.upwards()) for value in held)

    def whole_file(self) -> "Path":
        """Returns `job.log` for `job.log.buffer.raw`, since to its user the layers of an open file are one object."""
        return next(path for path in self.upwards() if not (path.parent and path._is_layer_of(path.parent)))

    def outermost(self) -> "Path":
        """Returns the library's public object, if this value is a private part of one. Otherwise returns this path."""
        return next(path for path in self.upwards() if not (path.parent and path._is_internal_to(path.parent)))

    def library_object(self) -> "Path":
        """Returns the outermost object of the library that this value belongs to: `doc` for `doc.this.this`."""
        # A class without a module file, such as SWIG's pointer, is of no library that a user knows.
        is_known = is_third_party(self.value) and ownership.source_file(sys.modules.get(module_of(type(self.value))))
        found, packages = self, _packages(self.value) if is_known and not is_raw(self.value) else None
        for inner, holder in itertools.pairwise(self.upwards()):
            if ownership.is_user_code(holder.value) or _is_workload(holder.value):
                break
            if not is_third_party(holder.value) or inner.step.after.startswith("["):  # a container, or a closure
                continue
            is_part = packages is None or packages & _packages(holder.value) or inner.step.after.startswith("._")
            # torch's datasets and loaders only hold what they are given.
            if not is_part or package_of(type(holder.value)) == "torch" or holder.must_cross():
                break
            found, packages = holder, _packages(holder.value)
        return found

    def owner(self) -> "Path | None":
        """Returns the nearest object, from this native handle upwards, that has methods to call, or None."""
        movable = itertools.takewhile(lambda path: not path.must_cross(), self.upwards())
        return next((path.outermost() for path in movable if _has_methods(path.value, itself=path is self)), None)

    def _is_layer_of(self, holder: "Path") -> bool:
        outer = type(holder.value)
        is_file = issubclass(type(self.value), io.IOBase) and self.step.after.startswith(".")
        return is_file and package_of(outer) in sys.stdlib_module_names and hasattr(outer, "__exit__")

    def _is_internal_to(self, holder: "Path") -> bool:
        inner, outer = type(self.value), type(holder.value)
        is_private = self.step.after.startswith("._") and is_installed(outer)
        return is_private and package_of(inner) in map(package_of, outer.__mro__[:-1]) and not holder.must_cross()


class Paths:
    """Finds the paths of the objects of `walk` that have these `numbers`."""

    def __init__(self, walk: Walk, numbers: Iterable[int]) -> None:
        self._walk = walk
        self._on_the_way: set[int] = set()
        for number in numbers:
            while number != NOWHERE and id(walk.objects[number]) not in self._on_the_way:
                self._on_the_way.add(id(walk.objects[number]))
                number = walk.parents[number]
        self._named = {number: Path.root(name, walk.objects[number]) for number, name in walk.roots.items()}
        #: The paths from a holder to each object, by the name of the method that found them and the holder.
        self._ways: dict[tuple[str, Path], dict[int, list[Path]]] = {}

    def of(self, number: int) -> Path:
        """Returns the object's path. If no expression gives it, returns that of its nearest holder that has one."""
        chain = []
        while number not in self._named:
            chain.append(number)
            number = self._walk.parents[number]
        path, at = self._named[number], 0
        chain.reverse()
        while at < len(chain) and (found := self._advance(path, chain[at : at + _LOOK_AHEAD])):
            passed, path = found
            self._named[chain[at + passed]] = path
            at += passed + 1
        return path

    def _advance(self, holder: Path, numbers: list[int]) -> tuple[int, Path] | None:
        """Returns how many of the objects `numbers` are skipped, and the path from `holder` to the next one."""
        ahead = [self._walk.objects[number] for number in numbers]
        found = None
        for find in (self._direct_ways, self._searched_ways):
            if (known := self._ways.get(key := (find.__name__, holder))) is None:
                known = self._ways[key] = {}
                for path in find(holder):
                    known.setdefault(id(path.value), []).append(path)
            for passed, obj in enumerate(ahead):
                for path in known.get(id(obj), ()):
                    # One object may be under two attributes, of which `__getstate__` drops one.
                    first = next(link.step for link in path.upwards() if link.parent is holder)
                    states = [state for state in ahead[:passed] if type(state) is dict]
                    if not states or any(first.key in state for state in states):
                        return passed, path
                    found = found or (passed, path)
        return found

    def _direct_ways(self, holder: Path) -> Iterator[Path]:
        """Yields the paths that lead in one step from `holder` to objects on the pickler's way."""
        return map(holder.then, steps_from(holder.value, self._on_the_way.__contains__))

    def _searched_ways(self, holder: Path) -> Iterator[Path]:
        """Yields the longer ones, which lead through objects that the pickler has not met."""
        search, wanted = holder.downwards(self._is_bypassed), self._on_the_way
        steps = ((path, step) for path, step in search if type(step.value) not in ATOMS or id(step.value) in wanted)
        return (path.then(step) for path, step in itertools.islice(steps, _SEARCHED) if id(step.value) in wanted)

    def _is_bypassed(self, obj: object) -> bool:
        """Whether the pickler may have got at the parts of `obj` without passing through it."""
        if issubclass(type(obj), (type, types.FunctionType)):
            return getattr(obj, "__module__", None) in ("__main__", "__mp_main__")
        return id(obj) not in self._walk.numbers and not issubclass(type(obj), types.ModuleType)


def _is_workload(obj: object) -> bool:
    """The worker exists to run these objects. Behind a proxy they would run in the parent, and no rank would train."""
    return comes_from(obj, "torch", "Module", "Optimizer") or comes_from(obj, "multiprocessing", "BaseProcess")


def is_raw(obj: object) -> bool:
    """Whether `obj` is a bare value of ctypes or cffi, or a capsule."""
    return any(type_name(base) in _RAW for base in type(obj).__mro__)


def _packages(obj: object) -> set[str]:
    """Returns the packages of the object's class and its bases, without the standard library.

    An extension module is often named like `_lib` or `lib_pybind`, and both count as `lib`.
    """
    return {package_of(base).strip("_").partition("_")[0] for base in type(obj).__mro__} - sys.stdlib_module_names


def is_third_party(obj: object) -> bool:
    """Whether it is an instance of a class that is neither the user's, nor Python's, nor torchferry's."""
    cls = type(obj)
    return package_of(cls) not in STANDARD_PACKAGES and not issubclass(cls, _CODE) and not ownership.is_user_code(obj)


def _has_methods(obj: object, *, itself: bool) -> bool:
    """Whether a proxy of `obj` would have anything to call. `itself` says that `obj` is the culprit, not a holder."""
    # The standard library's containers and wrappers only hold what they are given.
    bases = [base for base in type(obj).__mro__ if package_of(base) not in sys.stdlib_module_names]
    if itself and not is_raw(obj):
        bases = list(type(obj).__mro__[:-1])
    return any(
        (callable(member) or type(member) is property) and (not name.startswith("_") or name in _OPERATORS)
        for base in bases
        for name, member in vars(base).items()
    )


def is_installed(cls: type) -> bool:
    """Whether `cls` is a library's, which the user cannot edit."""
    return sys.modules.get(module_of(cls)) is not None and not ownership.is_users(module_of(cls))
