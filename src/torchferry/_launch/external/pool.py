"""`Ranks` under torchrun or `srun`, where every rank is its own caller and keeps its own values."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import os
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchferry import _context
from torchferry._graph import edges, replacing, search
from torchferry._launch import failures, groups, regrouping, table
from torchferry._launch.access import Access
from torchferry._launch.external import in_place
from torchferry._launch.keep import handles, kept
from torchferry._launch.map import item_copies, items
from torchferry._launch.task import Task
from torchferry._pickling import pickler
from torchferry._pickling.pack_context import Route
from torchferry._sending import checked
from torchferry._state.destination import Destination
from torchferry._workers.errors import CapturedError

#: How many items of a `map` each rank takes between two exchanges of results.
_ITEMS_AT_ONCE = 256


class RanksInPlace:
    """Has the methods of `LocalRanks` that `Ranks` uses. Every rank must make the same calls on it."""

    def __init__(self, here: _context.RankInfo, devices: Sequence[torch.device], backend: str) -> None:
        groups.check_backend(backend)
        self._here, self._backend = dataclasses.replace(here, device=str(devices[here.local_rank])), backend
        self.size, self.destination, self.access = here.world_size, Destination(), Access(self.close)
        self.records: dict[int, handles.KeptRecord] = {}
        #: The process groups of the last call, which kept values may hold. Each call makes new ones.
        self._groups: dict[str, regrouping.KnownGroup] = {}

    def call(self, task: Task, names: checked.Roots, limits: groups.TimeLimits, *, is_last: bool) -> list[Any]:
        if not is_last:
            vars(task)["run"] = functools.partial(self._run, task, task.run)
        try:
            return in_place.run(task, getattr(task, "models", []), self._here, self._backend, limits)
        finally:
            vars(task).pop("run", None)
            for number, description in ({} if is_last else kept.here().finish_call()).items():
                self.records[number].type_name = description.type_name

    def _run(self, task: Task, run: Callable[[], object]) -> object:
        """Runs a task of ranks that keep values, which must first be given this call's process groups."""
        if self._groups and all(each.group is not dist.group.WORLD for each in self._groups.values()):
            regrouping.restore(self._groups)
        try:
            with contextlib.ExitStack() as undo:
                self._replace_handles(task, undo)
                return run()
        finally:
            self._groups = regrouping.describe() if self.records else {}

    def _replace_handles(self, task: Task, undo: contextlib.ExitStack) -> None:
        """Puts each handle's value in the handle's place until `undo` is closed. Locally, pickling does that."""
        reached = search.Search(edges.with_code).add([vars(task)] if self.records else []).objects.values()
        values: dict[int, object] = {}
        for obj in reached:
            if isinstance(obj, handles.Handle):
                if (record := handles.record_of(obj)).destination is not self.destination:
                    raise ValueError(f"{obj} stands for its value only in the calls of the Ranks that keeps it.")
                values[id(obj)] = kept.find(record.number)
        replacing.replace(reached, values, undo)

    def map(self, run: Callable[..., Any], fn: Any, source: Iterator[Any], args: tuple[object, ...]) -> Iterator[Any]:
        """Yields the results. Every rank reads all items, runs every n-th one, and gets all results, block by block."""
        for first in itertools.count(0, step := _ITEMS_AT_ONCE * self.size):
            block, failure = self._read(itertools.islice(source, step))
            by_rank = run(_map_block, fn, args, first, block.copy, write_back=False) if block else []
            for at in range(len(block)):
                if type(result := by_rank[at % self.size][at // self.size]) is _FailedItem:
                    error = result.raised.rebuild()
                    failures.add_note(error, f"It was for item {first + at} of the map: {result.item}")
                    raise error
                yield result
            if failure is not None:
                raise failure
            if not block:
                return

    def _read(self, source: Iterator[Any]) -> tuple[list[Any], Exception | None]:
        """Returns copies of this rank's items, with None for the others', and what the source raised after them."""
        block = []
        try:
            for at, item in enumerate(source):
                block.append(_own_copy(item) if at % self.size == self._here.rank else None)
        except Exception as error:
            return block, error
        return block, None

    def catch_up(self) -> None:
        """A rank that dies takes its caller with it, so there is never any news."""

    def release(self, numbers: list[int]) -> None:
        kept.here().release(number for number in numbers if self.records.pop(number, None))

    def rows(self) -> list[table.Row]:
        return [table.row(self._here.rank, self._here.device, os.getpid(), self.records.values())]

    def close(self) -> None:
        self._groups = {}
        if self.records:
            self.release(list(self.records))


class _FailedItem(NamedTuple):
    raised: CapturedError
    item: str


def _own_copy(item: Any) -> Any:
    with contextlib.suppress(item_copies.NotCopied):
        return item_copies.shown(item_copies.private_copy(item))
    with contextlib.suppress(Exception):
        return copy.deepcopy(item)
    return item


def _map_block(fn: Any, args: tuple[object, ...], first: int, block: Callable[[], list[Any]]) -> list[Any]:
    """Returns the results of this rank's items, up to the first that fails.

    The items come through the function `block`, so that the search for models among the arguments skips them.
    """
    loop, results = items.ItemLoop((fn, args), torch.initial_seed()), []
    try:
        for index, item in itertools.islice(enumerate(block(), first), _context.rank(), None, _context.world_size()):
            try:
                result, is_detached = loop.run(index, item)
                if pickler.dumps_plain(result) is None:
                    checked.pack_bytes(result, Route.EXTERNAL_RESULT, functools.partial(dict, result=result))
                results.append(result if is_detached else _own_copy(result))
            except Exception as error:
                return [*results, _FailedItem(CapturedError.capture(error), reprlib.repr(item))]
    finally:
        loop.restore()  # `fn` and `args` are the caller's own objects.
    return results
