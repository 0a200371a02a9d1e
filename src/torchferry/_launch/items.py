"""`map` in a rank: the function and its arguments stay there as a kept value, and the items come in chunks."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Container
from typing import Any, NamedTuple, cast

from torchferry import _context
from torchferry._devices import rng
from torchferry._launch import calls, item_copies, kept, stopping
from torchferry._launch.starting_state import StartingState
from torchferry._launch.task import Outcome, Packed, Task
from torchferry._pickling import pickler
from torchferry._pickling.pack_context import Reduced
from torchferry._transport import checked
from torchferry._util.objects import SCALARS
from torchferry._writeback import placement
from torchferry._writeback.transfer import FinalState, Sender

#: A rank hands back the rest of a chunk after this many seconds, so that slow items are spread over the ranks.
_LONGEST_CHUNK = 0.1


@dataclasses.dataclass
class MapTask(calls.KeepTask):
    unpacks_again = True

    def run(self) -> Mapper:
        return Mapper(self, vars(self).pop("payload"))


class ChunkResult(NamedTuple):
    #: For the first few items, or all.
    results: list[Any]
    seconds: float
    #: Whether the item after those has raised. The rank raises that again when it is asked to.
    has_failed: bool


class Mapper:
    #: A collection after each `map` would take longer than a small one.
    is_freed_at_once = True

    def __init__(self, task: MapTask, received: checked.Received) -> None:
        self._received, self._draws = received, False
        self.error: BaseException | None = None
        self._take(task)

    def _take(self, task: MapTask) -> None:
        self._task: MapTask | None = task
        self._modes, self._seed = task.modes, task.seed
        self._start = StartingState((task.fn, task.args), in_use := kept.ids_in_use())
        self._uses_kept = bool(in_use)

    def _load_again(self) -> MapTask:
        del self._start  # the changed tensors go before their copies come
        with self._received.duplicate() as received:
            task: MapTask = received.unpack()[0]
        task.set_up()
        self._take(task)
        return task

    def run(self, first: int, items: list[Any]) -> ChunkResult:
        """Each item has a seed of its own once any has drawn a number. Seeding takes longer than a small item."""
        results: list[Any] = []
        self._seed_for(first)
        before, began = _random_state(), time.monotonic()
        deadline = began + _LONGEST_CHUNK
        try:
            if self._task is not None and self._start.is_constant and not (self._draws or self._uses_kept):
                with self._modes.entered():
                    _run_plainly(self._task, items, results, deadline)
            else:
                for index, item in enumerate(items, first):
                    results.append(self._run_one(index, item))
                    if time.monotonic() > deadline or self._may_hold_state(results[-1]) or not self._detach(results):
                        break
        except BaseException as error:
            if not results:
                raise
            self.error = error
        self._draws = self._draws or _random_state() != before
        return ChunkResult(results, time.monotonic() - began, self.error is not None)

    def _run_one(self, index: int, item: object) -> object:
        if self._task is not None and not self._start.restore():
            self._task = None
        task = self._task or self._load_again()
        if self._draws:
            self._seed_for(index)
        with self._modes.entered():
            return task.fn(item, *task.args)

    def _may_hold_state(self, result: object) -> bool:
        """Such a result must be packed before the state is put back."""
        return type(result) not in (int, float, str, bool) and self._start.would_alter(result)

    def _detach(self, results: list[Any]) -> bool:
        """The last result may be a kept buffer, which the next item refills. False if only packing can copy it."""
        if self._uses_kept and type(results[-1]) not in SCALARS:
            try:
                results[-1] = item_copies.shown(item_copies.private_copy(results[-1]))
            except item_copies.NotCopied:
                return False
        return True

    def _seed_for(self, index: int) -> None:
        rng.seed_in_use(rng.derive(self._seed, index) % 2**32)

    def __del__(self) -> None:
        self._received.close()


def _run_plainly(task: MapTask, items: list[Any], results: list[Any], deadline: float) -> None:
    """A long chunk has quick items, for which a loop in Python and a look at the clock would cost most."""
    size = len(items) // 512 + 1
    for first in range(0, len(items), size):
        block = items[first : first + size]
        results.extend(map(task.fn, block, *map(itertools.repeat, task.args)))
        if len(results) < first + len(block):
            raise RuntimeError("The function raised StopIteration")
        if time.monotonic() > deadline:
            return


def _random_state() -> object:
    state = rng.GlobalState.capture()
    tensors = [each.tolist() for each in (state.device,) if each is not None]
    return state.cpu[:32].tolist(), state.python, state.numpy and state.numpy[2:], tensors


@dataclasses.dataclass
class ChunkTask(Task):
    number: int
    first: int
    #: None asks for the exception that ended the last chunk.
    items: list[Any] | None
    models: list[Any] = dataclasses.field(default_factory=list)

    def roots(self) -> dict[str, object]:
        return {"items": self.items}

    def set_up(self) -> None:
        placement.move(self.models, _context.device())

    def run(self) -> ChunkResult:
        mapper: Mapper = kept.here().values[self.number]
        error, mapper.error = mapper.error, None
        if self.items is None:
            assert error is not None
            raise error
        return mapper.run(self.first, self.items)

    def perform(
        self, sender: Sender, tracked: Container[int], pack: Callable[[Outcome, dict[int, Reduced]], Packed]
    ) -> Packed:
        """The ranks work apart, so there is nothing to compare or to write back."""
        with stopping.stopper():
            result = self.run()

        def packed(sent: object) -> Packed:
            return pack(Outcome(FinalState([]), sent, None), {})

        if (plain := pickler.dumps_plain(tuple(result))) is not None:
            return packed(pickler.Pickled(plain))
        with contextlib.suppress(Exception):
            return packed(tuple(result))
        for count, each in enumerate(result.results):  # those before the one that cannot be sent are still delivered
            try:
                cast(Any, packed(each)).close()
            except Exception as error:
                if not count:
                    raise
                kept.here().values[self.number].error = error
                return packed((result.results[:count], result.seconds, True))
        return packed(tuple(result))
