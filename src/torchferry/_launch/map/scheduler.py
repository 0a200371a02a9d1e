"""`map` in the caller: hands chunks of items to ranks as they come free, and puts the results in order.

Nothing runs in the caller between two results, so the loop that reads them may make other calls on the same ranks.
"""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import math
import reprlib
import time
from collections.abc import Iterator
from typing import Any

from torchferry._diagnosis import CrossingError
from torchferry._launch import failures, protocol, stacks
from torchferry._launch.keep import handles
from torchferry._launch.local.pool import LocalRanks
from torchferry._launch.map import item_copies, progress, runner
from torchferry._pickling import pickler, tensors
from torchferry._util import interrupts
from torchferry._util.objects import SCALARS
from torchferry._writeback import placement

#: A chunk should be large enough that its round trip does not count. These are the seconds that it should take, its
#: limits in bytes and in items, and the factor by which it may exceed the last chunk.
_CHUNK_SECONDS, _CHUNK_BYTES, _CHUNK_ITEMS, _GROWTH = 0.02, 4 << 20, 16_384, 16
#: How far the ranks may run ahead of an item that is slow: in chunks for each rank, and in bytes of results.
_CHUNKS_AHEAD, _BYTES_AHEAD = 256, 256 << 20
#: Items of these types need no packing, because plain `pickle` takes them.
_PLAIN = SCALARS | {pickler.Pickled}


@dataclasses.dataclass(order=True)
class _Chunk:
    """Items that go to one rank together. `first` is the index of the first one."""

    first: int
    items: list[Any] = dataclasses.field(compare=False)
    began: float = 0.0
    size: int = 0
    #: Whether the chunk's one item could not be copied. It must then be sent before the user's code can change it.
    is_live: bool = False


class Mapping:
    """One `map` in progress. A chunk moves from `_waiting` to `_running`, and its results to `_done`."""

    def __init__(self, ranks: LocalRanks, mapper: handles.Handle[Any], source: Iterator[Any], timeout: float | None):
        self._ranks, self._mapper, self._source, self._timeout = ranks, mapper, source, timeout
        self._record = handles.record_of(mapper)
        self._waiting: list[_Chunk] = []
        self._running: dict[int, _Chunk] = {}
        #: The results of each finished chunk and their size in bytes, by the index of the chunk's first item.
        self._done: dict[int, tuple[list[Any], int]] = {}
        #: The index and the error of the earliest item that has failed. The results before it are still delivered.
        self._failure: tuple[float, BaseException | None] = math.inf, None
        self._taken, self._has_all, self._chunk_items, self._reading_time = 0, False, 1, 0.0

    def chunks_of_results(self, total: int) -> Iterator[Any]:
        """Yields lists of results, in order. The ranks' lock is never held across a `yield`.

        Args:
            total: How many items the progress bar is to expect, or 0 if that is not known.
        """
        bar, index = progress.ProgressBar(total), 0
        try:
            while not (self._has_all and index == self._taken) or self._failure[1]:
                self._read()
                with self._ranks.access:
                    if self._failure[1] is not None and index >= self._failure[0]:
                        self._cancel()
                        raise self._failure[1]
                    self._work(wait=index not in self._done)
                    while any(chunk.is_live for chunk in self._waiting):
                        self._work(wait=True)
                bar.advance(0)
                while index in self._done and index < self._failure[0]:
                    results = self._done.pop(index)[0]
                    index += len(results)
                    bar.advance(len(results))
                    yield results
        finally:
            bar.close()
            self._failure = -1, None
            self._ranks.access.when_free(self._cancel)
            del self._mapper

    def _read(self) -> None:
        """Takes more chunks from the source. The lock must be free, since the source may call the same ranks."""
        while len(self._waiting) + len(self._running) < self._ranks.size and not self._has_all and self._has_room():
            # A call that the source makes takes in finished chunks, and so may change `_chunk_items` meanwhile.
            chunk, wanted, live, began = _Chunk(self._taken, []), self._chunk_items, [], time.monotonic()
            try:
                for item in itertools.islice(self._source, wanted):
                    chunk.items.append(item if type(item) in SCALARS else item_copies.private_copy(item))
                self._has_all = len(chunk.items) < wanted
            except item_copies.NotCopied:
                live = [item]
            except Exception as error:
                self._has_all = True
                self._fail(self._taken + len(chunk.items), error)
            if chunk.items:
                self._taken += len(chunk.items)
                self._reading_time = (time.monotonic() - began) / len(chunk.items)
                heapq.heappush(self._waiting, chunk)
            if live:
                heapq.heappush(self._waiting, _Chunk(self._taken, live, is_live=True))
                self._taken += 1
                return
            if self._reading_time > _CHUNK_SECONDS:  # The source is slow, so this chunk is sent before another is read.
                return

    def _has_room(self) -> bool:
        is_ahead = len(self._done) >= _CHUNKS_AHEAD * self._ranks.size
        return not (is_ahead or sum(size for _, size in self._done.values()) > _BYTES_AHEAD or self._failure[1])

    def _work(self, *, wait: bool) -> None:
        """Gives each idle rank a chunk, and takes in the chunks that have ended. With `wait`, it may wait for one."""
        ranks = self._ranks
        self._waiting = sorted(chunk for chunk in self._waiting if chunk.first < self._failure[0])
        if self._waiting and self._record.losses():
            try:
                self._record.check()
            except failures.RankError as error:
                self._fail(self._waiting[0].first, error)
            self._waiting.clear()
        for rank in ranks.idle():
            while self._waiting and rank not in self._running:
                self._send(rank, heapq.heappop(self._waiting))
        is_short = ranks.idle() and not self._has_all and self._has_room()
        if ranks.children.busy():
            ranks.collect(0 if is_short or not wait else self._time_left())

    def _time_left(self) -> float:
        """Returns the seconds to wait for the ranks. If an item's time is up, it fails the item and stops them."""
        clock = self._ranks.children.turns.clock
        if self._timeout is None or not self._running:
            return 1.0
        rank, chunk = min(self._running.items(), key=lambda pair: pair[1].began)
        if (left := chunk.began + self._timeout - clock()) > 0:
            return min(left, 1.0)
        where = stacks.render(self._ranks.children.stacks([rank]).get(rank, []))
        error = failures.RankTimeout(
            f"An item did not finish within {self._timeout:g} s. Rank {rank} is at:\n{where}".rstrip()
        )
        self._fail(chunk.first, _naming(error, chunk))
        self._ranks.stop_submitted()
        return 0.0

    def _send(self, rank: int, chunk: _Chunk) -> None:
        """Sends a chunk. One that cannot be packed is halved until the item at fault is alone, and can be named."""
        task = runner.ChunkTask(self._record.number, chunk.first, chunk.items)
        if _PLAIN.issuperset(map(type, chunk.items)):
            return self._submit(rank, chunk, task)
        task.models = placement.find(chunk.items) if chunk.is_live else []
        try:
            payload = self._ranks.pack(
                (task, None), lambda: {"item": chunk.items[0]} if len(chunk.items) == 1 else task.roots()
            )
        except (CrossingError, failures.RankError) as error:
            if len(chunk.items) > 1:
                return self._split(chunk, len(chunk.items) // 2)
            return self._fail(chunk.first, _naming(error, chunk))
        with contextlib.closing(payload):
            self._submit(rank, chunk, payload)

    def _submit(self, rank: int, chunk: _Chunk, work: Any) -> None:
        with interrupts.Postponed():  # Ctrl-C in here would leave a rank with a chunk that is not in `_running`.
            chunk.began, self._running[rank] = self._ranks.children.turns.clock(), chunk
            chunk.size = self._ranks.submit(rank, work, functools.partial(self._finish, rank))

    def _split(self, chunk: _Chunk, size: int) -> None:
        self._chunk_items = size
        for at in range(0, len(chunk.items), size):
            heapq.heappush(self._waiting, _Chunk(chunk.first + at, chunk.items[at : at + size]))

    def _finish(self, rank: int, event: protocol.Returned | failures.Failure) -> None:
        """Takes in the end of a rank's chunk, and chooses the size of the next chunks from what this one has cost."""
        chunk, child = self._running.pop(rank), self._ranks.children.by_rank[rank]
        if not isinstance(event, protocol.Returned):
            if child.was_stopped or (child.fate and self._failure[0] <= chunk.first):
                heapq.heappush(self._waiting, chunk)
            elif chunk.first < self._failure[0]:
                self._fail(chunk.first, _naming(self._ranks.blame(failures.Verdict(failures={rank: event})), chunk))
            return
        size = child.outcome.size() if child.outcome else 0
        try:
            with tensors.arriving_on(tensors.home(None, self._ranks.devices[0])):
                results, seconds, has_failed = self._ranks.children.unpack(rank).result
        except Exception as error:
            return self._fail(chunk.first, _naming(error, chunk))
        self._done[chunk.first] = results, size
        rest = _Chunk(chunk.first + len(results), chunk.items[len(results) :], chunk.began)
        if has_failed and not child.was_stopped:
            failed = dataclasses.replace(rest, items=rest.items[:1])
            return self._submit(rank, failed, runner.ChunkTask(self._record.number, rest.first, None))
        cost = max(
            (seconds / len(results) + self._reading_time) / _CHUNK_SECONDS,
            (size / len(results) + chunk.size / len(chunk.items)) / _CHUNK_BYTES,
        )
        self._chunk_items = max(
            1, int(min(1 / cost, _CHUNK_ITEMS, _GROWTH * max(len(results), self._chunk_items // _GROWTH)))
        )
        if rest.items:
            self._split(rest, min(self._chunk_items, -(-len(rest.items) // self._ranks.size)))

    def _fail(self, index: int, error: BaseException) -> None:
        if index < self._failure[0]:
            self._failure = index, error

    def _cancel(self) -> None:
        if self._running:
            self._ranks.stop_submitted()


def _naming(error: BaseException, chunk: _Chunk) -> BaseException:
    """Adds a note to `error` that says which item it was for, and returns it."""
    if len(chunk.items) == 1:
        which = f"item {chunk.first} of the map: {_SHORT.repr(item_copies.shown(chunk.items[0]))}"
    else:
        which = f"one of items {chunk.first} to {chunk.first + len(chunk.items) - 1} of the map."
    failures.add_note(error, f"It was for {which}")
    return error


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200
