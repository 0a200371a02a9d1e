"""Takes a payload apart as the pickler does, but writes nothing, and goes on past each failure.

The real pickler stops at the first failure. It also goes depth first, so it often reaches an object by a long way. This
walk asks the same reducers, but goes breadth first, so that each object is met by its shortest way.
"""

import collections
import contextlib
import copyreg
import functools
import io
import itertools
import pickle
import sys
import types
from collections.abc import Collection, Mapping
from typing import Any

from torchferry._compat.python_pickling import new_object
from torchferry._pickling import packing, pickler
from torchferry._pickling.pack_context import PackContext, Refusal
from torchferry._pickling.registry import Reducer, type_name
from torchferry._util.objects import cached_by_class
from torchferry._util.walk import Walk

NUMBERS = frozenset({type(None), bool, int, float})
#: Values that have no parts, and no identity worth following.
ATOMS = NUMBERS | {str, bytes}
SEQUENCES = frozenset({list, tuple, set, frozenset})
#: The root name of the payload itself, through which the walk reaches what the named roots do not hold.
REST = "<payload>"

_BUFFERS = frozenset({str, bytes, bytearray, pickle.PickleBuffer})
#: Text of this length is followed like an object, since it may be what makes a payload large.
_LONG = 256
#: What an object, or a reference to one, adds to a pickle on average.
_OVERHEAD = 4
_DEFERRED = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType)


class PickleWalk(Walk):
    """The objects of a payload, numbered in the order they were met. A parent's number is less than its child's."""

    def __init__(self, ctx: PackContext, plain: Reducer | None = None) -> None:
        """It takes objects apart as torchferry does. With `plain`, it follows that reducer and then plain `pickle`."""
        super().__init__({}, lambda _: ())  # `visit` finds the children, in a loop that is several times quicker
        self.ctx = ctx
        #: The bytes of each object, without those of the objects that have numbers of their own.
        self.sizes: list[int] = []
        self.failures: dict[int, Exception] = {}
        #: For each note of `ctx`, the number of the object whose reducer has made the note.
        self.noted_by: list[int] = []
        #: Whether the walk gave up on something that is nested too deep, or has no end.
        self.cut_short = False
        self._override = (lambda obj: plain(obj, ctx)) if plain else pickler.overrider(ctx)
        self._protocol = pickle.DEFAULT_PROTOCOL if plain else pickler.PROTOCOL
        self._storage: Any = getattr(sys.modules.get("torch"), "UntypedStorage", None)
        self._deferred: collections.deque[int] = collections.deque()

    def visit(self, roots: Mapping[str, object]) -> None:
        """Walks all that `roots` lead to, and that has not been met yet."""
        start = len(self.objects)
        self.add_roots(roots)
        self.sizes += [0] * (len(self.objects) - start)
        self._spread(start)
        while self._deferred:
            start = len(self.objects)
            for _ in range(len(self._deferred)):
                self._expand((self._deferred.popleft(),), may_defer=False)
            self._spread(start)

    def _spread(self, start: int) -> None:
        """Expands the objects from number `start` on, and then what they hold, level by level."""
        for _ in range(pickler.MAX_DEPTH):
            level = range(start, start := len(self.objects))
            if not level:
                return
            self._expand(level, may_defer=True)
        self.cut_short = True

    def _expand(self, level: Collection[int], *, may_defer: bool) -> None:
        """Numbers the parts of each object in `level`, and counts its size."""
        objects, numbers, parents, sizes = self.objects, self.numbers, self.parents, self.sizes
        parts: Collection[Any]
        for number in level:
            obj = objects[number]
            cls = type(obj)
            if cls is dict:
                parts = [*obj, *obj.values()]
            elif cls in SEQUENCES:
                parts = tuple(obj)  # another thread may change it
            elif cls in _BUFFERS:
                sizes[number] = len(obj) if cls is str else memoryview(obj).nbytes
                continue
            elif cls in NUMBERS:
                continue
            elif may_defer and _is_deferred(cls):
                self._deferred.append(number)
                continue
            else:
                parts = self._take_apart(number)

            size = _OVERHEAD * len(parts)
            for part in parts:
                kind = type(part)
                if kind in NUMBERS:
                    continue
                if (kind is str or kind is bytes) and len(part) < _LONG:
                    size += len(part)
                elif id(part) not in numbers:
                    numbers[id(part)] = len(objects)
                    objects.append(part)
                    parents.append(number)
                    sizes.append(0)
            sizes[number] += size

    def _take_apart(self, number: int) -> list[Any]:
        """Returns the parts of one object, and records its failure, its notes and the memory that it adds."""
        obj, regions, notes = self.objects[number], self.ctx.arena, self.ctx.notes
        before = len(regions)
        try:
            parts = self._parts(obj)
        except MemoryError:
            raise
        except Exception as error:
            self.failures[number], parts = error, []
        if len(regions) > before:
            self.sizes[number] = sum(region.size for region in regions[before:])
        # A storage in shared memory adds nothing to the arena.
        elif self._storage and issubclass(type(obj), self._storage) and obj.device.type != "meta":
            self.sizes[number] = obj.nbytes()
        if len(notes) > len(self.noted_by):
            self.noted_by += [number] * (len(notes) - len(self.noted_by))
        return parts

    def _parts(self, obj: Any) -> list[object]:
        """Returns the objects that the pickler would go on to after `obj`."""
        reduced = self._override(obj)
        if reduced is NotImplemented:
            cls = type(obj)
            if cls in copyreg.dispatch_table:
                reduced = copyreg.dispatch_table[cls](obj)
            elif cls is not types.FunctionType and not issubclass(cls, type):
                reduced = obj.__reduce_ex__(self._protocol)
        if type(reduced) is not tuple or not _is_well_formed(obj, reduced):
            # The real pickler looks up a name, or finds fault with what the reducer has returned.
            writer: Any = pickler.Pickler(io.BytesIO(), self.ctx)
            writer.reducer_override = lambda each: reduced if each is obj else NotImplemented
            writer.dump(obj)
            if not isinstance(reduced, tuple):
                return []  # it goes by name
        parts = [reduced[0], *reduced[1], *reduced[2:3], *reduced[5:]]
        if len(reduced) > 3 and reduced[3] is not None:
            parts += reduced[3]
        if len(reduced) > 4 and reduced[4] is not None:
            parts += itertools.chain.from_iterable(reduced[4])
        return parts


@cached_by_class
def _is_deferred(cls: type) -> bool:
    """Whether instances of `cls` are entered last, so that their parts are named by any other path that reaches them.

    A user knows a weight as `model.weight`, and not as `optimizer.param_groups[0]["params"][0]`.
    """
    return issubclass(cls, _DEFERRED) or "torch.optim.optimizer.Optimizer" in map(type_name, cls.__mro__)


def _is_well_formed(obj: object, reduced: tuple[Any, ...]) -> bool:
    if not (2 <= len(reduced) <= 6 and callable(reduced[0]) and isinstance(reduced[1], tuple)):
        return False
    return reduced[0] is not new_object or (len(reduced[1]) > 0 and reduced[1][0] is obj.__class__)


def find_fault(obj: object, plan: packing.Attempt, walk: PickleWalk) -> tuple[int, Exception] | None:
    """Returns the number of the object at fault and its error, if pickling fails even without the walk's culprits.

    It watches the real pickler fail, for the faults that lie in no one object: depth, and cycles through constructors.
    """
    with contextlib.closing(plan.begin()) as ctx, packing.reducing(ctx):
        writer = pickler.DeepPickler(io.BytesIO(), ctx, functools.partial(packing.reducing, ctx))
        writer.persistent_id = lambda each: "skipped" if walk.numbers.get(id(each)) in walk.failures else None
        try:
            writer.dump(obj)
        except Exception as error:
            known = [inside for inside in writer.stack if id(inside) in walk.numbers]
            if not (isinstance(error, Refusal) and error.code == "too-deep"):
                return walk.numbers[id(known[-1])], error
            first, fault = _start_of_descent(known, writer.stack, error)
            return walk.numbers[id(first)], fault
    return None


def _start_of_descent(known: list[object], stack: list[object], error: Refusal) -> tuple[object, Refusal]:
    """Returns the object at which an endless or too deep descent begins, and the refusal for it."""
    # A pickler that gets out of a cycle passes an object twice at most.
    passes = collections.Counter(map(id, stack))
    if circling := [obj for obj in known if passes[id(obj)] > 2 and type(obj) not in SEQUENCES]:
        return circling[0], Refusal(
            "too-deep",
            "It is rebuilt from arguments that lead back to it, so pickling never ends.",
            "have `__reduce__` return the link as state, its third item, instead of as an argument",
        )
    # The links of a long chain are of a class that makes up much of the stack.
    kinds = collections.Counter(map(type, stack))
    links = [obj for obj in known if kinds[type(obj)] > len(stack) // 100]
    return next((obj for obj in links if type(obj) not in (dict, *SEQUENCES)), (links or known)[0]), error
