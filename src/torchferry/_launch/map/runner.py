"""`map` in a rank: the function and its arguments stay there as a kept value, and the items come in chunks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Container
from typing import Any, NamedTuple, cast

import torch

from torchferry import _context
from torchferry._launch import calls, stopper
from torchferry._launch.keep import kept
from torchferry._launch.map import items
from torchferry._launch.task import Outcome, Packed, Packer, Task
from torchferry._pickling import pickler, unpacking
from torchferry._sending import checked
from torchferry._writeback import placement
from torchferry._writeback.transfer import FinalState, Sender

#: A rank hands back the rest of a chunk after this many seconds, so that slow items are spread over the ranks.
_LONGEST_CHUNK = 0.1


@dataclasses.dataclass
class MapTask(calls.KeepTask):
    """Leaves a `Mapper` for the function and its arguments in each rank."""

    unpacks_again = True

    def run(self) -> Mapper:
        return Mapper(self, vars(self).pop("payload"))


class ChunkResult(NamedTuple):
    #: The results of the chunk's first items. The caller sends the rest of the chunk again.
    results: list[Any]
    seconds: float
    #: Whether the next item has raised. The caller then asks the rank to raise that exception again.
    has_failed: bool


class Mapper:
    """What a rank keeps for one `map`."""

    #: `KeptValues.release` skips its garbage collection for this value. That would take longer than a small `map`.
    is_freed_at_once = True

    def __init__(self, task: MapTask, received: checked.Received) -> None:
        self._received, self._modes = received, task.modes
        self.error: BaseException | None = None
        # What a fork has inherited is not in the payload, so only a copy can give it its values again.
        has_inherited = bool(_context.process.state(unpacking.InheritedObjects))
        load = functools.partial(_load_again, received)
        self._items = items.ItemLoop((task.fn, task.args), task.seed, load, copies_values=has_inherited)

    def run(self, first: int, chunk: list[Any]) -> ChunkResult:
        results: list[Any] = []
        began = time.monotonic()
        try:
            with self._modes.entered():
                for index, item in enumerate(chunk, first):
                    result, is_detached = self._items.run(index, item)
                    results.append(result)
                    if not is_detached or time.monotonic() > began + _LONGEST_CHUNK:
                        break
        except BaseException as error:
            if not results:
                raise
            self.error = error
        return ChunkResult(results, time.monotonic() - began, self.error is not None)

    def __del__(self) -> None:
        self._received.close()


def _load_again(received: checked.Received) -> tuple[Any, tuple[object, ...]]:
    with received.duplicate() as again, torch.inference_mode(False), torch.device("cpu"):
        (task := again.unpack()[0]).set_up()
    return task.fn, task.args


@dataclasses.dataclass
class ChunkTask(Task):
    """Runs a chunk of items, the first of which has the index `first`, in the `Mapper` that is kept as `number`."""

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

    def perform(self, sender: Sender, tracked: Container[int], pack: Packer[Packed]) -> Packed:
        """Runs the chunk without the usual checks. The ranks work apart, so nothing is compared or written back."""
        with stopper.here():
            result = self.run()

        def packed(sent: object) -> Packed:
            return pack(Outcome(FinalState([]), sent, None), {})

        if (plain := pickler.dumps_plain(tuple(result))) is not None:
            return packed(pickler.Pickled(plain))
        with contextlib.suppress(Exception):
            return packed(tuple(result))
        # A result cannot be sent. The results before it are still delivered.
        for count, each in enumerate(result.results):
            try:
                cast(Any, packed(each)).close()
            except Exception as error:
                if not count:
                    raise
                kept.here().values[self.number].error = error
                return packed((result.results[:count], result.seconds, True))
        return packed(tuple(result))
