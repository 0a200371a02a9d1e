"""Watches the real pickler fail, for the faults that lie in no one object: depth, and cycles through constructors."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
from collections.abc import Collection

from torchferry._diagnosis.walk import SEQUENCES, PickleWalk
from torchferry._pickling import packing, pickler
from torchferry._pickling.pack_context import PackContext, Refusal


class _Watched(pickler.DeepPickler):
    """After a failure, `stack` holds the objects that it was inside."""

    def __init__(self, ctx: PackContext, skipped: Collection[int]) -> None:
        super().__init__(io.BytesIO(), ctx, functools.partial(packing.reducing, ctx))
        self.stack: list[object] = []
        self._skipped = skipped

    def save(self, obj: object, save_persistent_id: bool = True) -> None:
        self.stack.append(obj)
        super().save(None if id(obj) in self._skipped else obj)
        self.stack.pop()


def find_fault(obj: object, plan: packing.Attempt, walk: PickleWalk) -> tuple[int, Exception] | None:
    """The number of the object at fault and its error, if pickling fails even without the culprits of `walk`."""
    with contextlib.closing(plan.begin()) as ctx, packing.reducing(ctx):
        watched = _Watched(ctx, {id(walk.objects[number]) for number in walk.failures})
        try:
            watched.dump(obj)
        except Exception as error:
            known = [inside for inside in watched.stack if id(inside) in walk.numbers]
            if not (isinstance(error, Refusal) and error.code == "too-deep"):
                return walk.numbers[id(known[-1])], error
            first, fault = _start_of_descent(known, watched.stack, error)
            return walk.numbers[id(first)], fault
    return None


def _start_of_descent(known: list[object], stack: list[object], error: Refusal) -> tuple[object, Refusal]:
    # A pickler that gets out of a cycle passes an object twice at most.
    passes = collections.Counter(map(id, stack))
    if circling := [obj for obj in known if passes[id(obj)] > 2 and type(obj) not in SEQUENCES]:
        return circling[0], Refusal(
            "too-deep",
            "It is rebuilt from arguments that lead back to it, so pickling never ends.",
            "have `__reduce__` return the link as state, its third item, instead of as an argument",
        )
    kinds = collections.Counter(map(type, stack))
    links = [obj for obj in known if kinds[type(obj)] > len(stack) // 100]
    return next((obj for obj in links if type(obj) not in (dict, *SEQUENCES)), (links or known)[0]), error
