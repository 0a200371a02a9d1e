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
from collections.abc import Iterable, Iterator

from torchferry._diagnosis.steps import Step, StepWalk, own_dict, steps_from
from torchferry._diagnosis.walk import ATOMS, REST
from torchferry._graph import ownership
from torchferry._pickling.registry import type_name
from torchferry._util.objects import module_of, package_of
from torchferry._util.walk import NOWHERE, Walk

#: The most objects in a row on the pickler's way that may have no expression, such as states and argument tuples.
_LOOK_AHEAD = 16
#: How many steps to try through objects that the pickler never met, such as the originals of copies.
_SEARCHED = 20_000
_RAW = ("_ctypes._CData", "builtins.PyCapsule", "_cffi_backend._CDataBase")
#: The worker exists to run these objects. Behind a proxy they would run in the parent, and no rank would train.
_MUST_CROSS = (
    "torch.nn.modules.module.Module",
    "torch.optim.optimizer.Optimizer",
    "multiprocessing.process.BaseProcess",
)
_OPERATORS = ("__call__", "__getitem__", "__iter__", "__next__")
_CODE = (type, types.FunctionType, types.ModuleType)

Way = tuple[Step, ...]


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

    def __str__(self) -> str:
        steps = [path.step for path in self.upwards()]
        return "".join([*(step.before for step in steps), *(step.after for step in reversed(steps))])

    def must_cross(self) -> bool:
        """Whether leaving the value in the parent would defeat the launch.

        The root "self" is the object whose method is launched.
        """
        launched = self.parent is None and self.step.after in ("self", "fn", REST)
        if launched or _is_one_of(self.value, _MUST_CROSS) or issubclass(type(self.value), _CODE):
            return True
        # An object that holds a model must cross too, unless it only refers back to a model that holds it.
        held = [value for value in own_dict(self.value).values() if _is_one_of(value, _MUST_CROSS)]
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
            if ownership.is_user_code(holder.value) or _is_one_of(holder.value, _MUST_CROSS):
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
        #: The ways from a holder to each object, by the name of the method that found them and the holder's id.
        self._ways: dict[tuple[str, int], dict[int, list[Way]]] = {}

    def of(self, number: int) -> Path:
        """Returns the object's path. If no expression gives it, returns that of its nearest holder that has one."""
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
        """Returns how many of the objects `numbers` are skipped, and the steps from `holder` to the next one."""
        ahead = [self._walk.objects[number] for number in numbers]
        found = None
        for find in (self._direct_ways, self._searched_ways):
            if (known := self._ways.get(key := (find.__name__, id(holder)))) is None:
                known = self._ways[key] = {}
                for way in find(holder):
                    known.setdefault(id(way[-1].value), []).append(way)
            for passed, obj in enumerate(ahead):
                for way in known.get(id(obj), ()):
                    # One object may be under two attributes, of which `__getstate__` drops one.
                    states = [state for state in ahead[:passed] if type(state) is dict]
                    if not states or any(way[0].key in state for state in states):
                        return passed, way
                    found = found or (passed, way)
        return found

    def _direct_ways(self, holder: object) -> Iterator[Way]:
        """Yields the single steps from `holder` to objects on the pickler's way."""
        return ((step,) for step in steps_from(holder, self._on_the_way.__contains__))

    def _searched_ways(self, holder: object) -> Iterator[Way]:
        """Yields the longer ways, which lead through objects that the pickler has not met."""
        search, wanted = StepWalk(holder), self._on_the_way
        steps = ((n, to) for n, to in search.steps() if type(to.value) not in ATOMS or id(to.value) in wanted)
        for number, step in itertools.islice(steps, _SEARCHED):
            if id(step.value) in wanted:
                yield (*search.way_to(number), step)
            if self._is_bypassed(step.value):
                search.take(number, step)

    def _is_bypassed(self, obj: object) -> bool:
        """Whether the pickler may have got at the parts of `obj` without passing through it."""
        if issubclass(type(obj), (type, types.FunctionType)):
            return getattr(obj, "__module__", None) in ("__main__", "__mp_main__")
        return id(obj) not in self._walk.numbers and not issubclass(type(obj), types.ModuleType)


def _is_one_of(obj: object, type_names: tuple[str, ...]) -> bool:
    return any(type_name(base) in type_names for base in type(obj).__mro__)


def is_raw(obj: object) -> bool:
    """Whether `obj` is a bare value of ctypes or cffi, or a capsule."""
    return _is_one_of(obj, _RAW)


def _packages(obj: object) -> set[str]:
    """Returns the packages of the object's class and its bases, without the standard library.

    An extension module is often named like `_lib` or `lib_pybind`, and both count as `lib`.
    """
    return {package_of(base).strip("_").partition("_")[0] for base in type(obj).__mro__} - sys.stdlib_module_names


def is_third_party(obj: object) -> bool:
    """Whether it is an instance of a class that is neither the user's, nor Python's, nor torchferry's."""
    cls = type(obj)
    is_ours = package_of(cls) in (*sys.stdlib_module_names, "torchferry")
    return not is_ours and not issubclass(cls, _CODE) and not ownership.is_user_code(obj)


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
