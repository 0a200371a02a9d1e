"""The passes of one share: their seeds, their steps, and where to resume."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from torchferry import _place
from torchferry._data import caution, gathering, randomness
from torchferry._data.dealing import Reader, Seat, start
from torchferry._data.layout import Layout, Split
from torchferry._data.order import Order


@dataclasses.dataclass
class Position:
    """A point in a pass."""

    epoch: int = 0
    steps: int = 0
    #: The state of a loader that has a `state_dict` of its own, and the batches that had been read from it by then.
    own_state: Any = None
    read: int = 0


class Passes:
    def __init__(self, loader: Any, seat: Seat, seed: int | None) -> None:
        self.seat = seat
        self.layout = Layout(loader, seat)
        self.order = Order(self.layout, seed)
        #: Where the next pass starts, and where the latest stands until it ends.
        self.next = Position()
        self.current: Position | None = None
        #: The epoch of each pass, and the rounds that it drew, for samplers that remember their earlier passes.
        self.history: list[tuple[int, int]] = []
        self.reader: Reader | None = None
        self.padding = False
        self.has_ended = False
        self._epoch_was_set = False
        self._callers_epochs: dict[int, int] = {}
        self._indices_are_used = self.layout.plain

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.next.epoch:  # a loop that sets the epoch that it resumes must not lose its place
            self.next = Position(epoch)
        self.current, self._epoch_was_set = None, True

    def counting_epochs(self) -> list[Any]:
        """The samplers, streams and wrappers that want to be told the epoch."""
        return [part for part in self.layout.members.values() if callable(getattr(type(part), "set_epoch", None))]

    def __iter__(self) -> Iterator[Any]:
        self.current = None
        return self._run()

    def _run(self) -> Generator[Any, None, None]:
        position = self._begin()
        batches = self._batches(position)
        try:
            for batch in batches:
                position.steps += 1
                yield batch
        finally:
            batches.close()
            if self.layout.plain and self.layout.dealers and not self.layout.dealers[0].is_stock():
                self.history.append((position.epoch, self.layout.dealers[0].rounds))
        left_over = self._left_over()
        self.reader = None
        if self.current is position:
            self.current, self.has_ended = None, True
        self.order.end()
        gathering.note_pass(position.steps, self.seat, left_over, in_turn=self.layout.split is not Split.ALREADY)

    def _begin(self) -> Position:
        layout = self.layout
        if self.reader:
            self.reader.finish_round()
        self.reader, self.padding, self.has_ended = None, False, False
        changed = layout.mirror.follow()
        self._indices_are_used &= layout.plain or not changed
        counting = self.counting_epochs()
        for part in counting:
            # The caller has set an epoch on its own sampler, as one does with a DistributedSampler.
            epoch = layout.mirror.callers(part, "epoch")
            if isinstance(epoch, int) and epoch != self._callers_epochs.get(id(part), 0):
                self._callers_epochs[id(part)] = epoch
                if not self._epoch_was_set:
                    self.set_epoch(epoch)
        position, self.next = self.next, Position(self.next.epoch + 1)
        for part in counting:
            if self._epoch_was_set or (position.epoch and not any(part is each for each in changed)):
                part.set_epoch(position.epoch)
        self.current, self._epoch_was_set = position, False
        self.order.begin(position.epoch)
        if _place.world_size() > 1:
            randomness.part_ways(self.seat.rank)
            if self.seat.world_size == _place.world_size() and self.seat.rank != _place.rank():
                caution.warn(
                    f"Rank {_place.rank()} is reading the share of rank {self.seat.rank}. "
                    "Leave out `rank` and `world_size` in shard(), and each rank gets its own."
                )
        return position

    def _batches(self, position: Position) -> Generator[Any, None, None]:
        layout = self.layout
        skip = position.steps
        if layout.split is Split.LIST:
            yield from itertools.islice(layout.listed(), skip, None)
            return
        resumes_itself = position.own_state is not None
        if resumes_itself:
            layout.loader.load_state_dict(position.own_state)
        # Where each batch is one of the sampler's, a resumed pass skips indices, and loads nothing twice.
        by_index = layout.plain and bool(layout.dealers)
        if by_index and not resumes_itself:
            layout.dealers[0].skip = skip
        discard = 0 if by_index or resumes_itself else skip

        batches = self._open_dealt(position.epoch) if layout.split is Split.INDICES else None
        if layout.split is Split.STREAM:
            self.reader = Reader(layout.loader, self.seat, self.order.seed_for("stream"), position.read)
            batches, discard = self.reader.batches(skip), 0
            if layout.plain and layout.loader.num_workers and not layout.loader.persistent_workers:
                batches = self._releasing_workers(batches)
        elif batches is None:
            batches = start(layout.loader)
        collections.deque(itertools.islice(batches, discard), maxlen=0)
        yield from batches if by_index and layout.split is Split.INDICES else self._in_step(batches, skip)

    def _releasing_workers(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A pass that is cut short keeps its reader, to finish the round. These workers start afresh, so need not."""
        try:
            yield from batches
        finally:
            if self.reader:
                self.reader.release()

    def _open_dealt(self, epoch: int) -> Iterator[Any] | None:
        """Start the loader. Returns None, and makes it a stream, if it turns out not to use the indices it is dealt."""
        layout, dealer = self.layout, self.layout.dealers[0]
        if layout.plain:
            return start(layout.loader)
        # What its own `__iter__` draws before it asks for indices may reorder the dataset, so must be alike in all ranks.
        isolated = randomness.Isolated(self.order.seed_for("stream"))
        dealer.on_start = isolated.__exit__
        with isolated:
            batches = start(layout.loader)
            first = list(itertools.islice(batches, 1))
        if dealer.laps or self._indices_are_used:
            self._indices_are_used = True
            with contextlib.suppress(TypeError, ValueError, NotImplementedError):
                if not len(dealer):  # a prefetcher that is given no batch may still yield one, such as None
                    return iter(())
            return itertools.chain(first, batches)
        layout.read_whole("its batches do not come from its sampler")
        self.order.begin(epoch)
        return None

    def _in_step(self, batches: Iterator[Any], step: int) -> Iterator[Any]:
        """For loaders whose ranks cannot work out each other's number of steps."""
        if self.seat.uneven == "exact" or self.seat.world_size == 1:
            return batches
        layout, channel = self.layout, self.order.channel
        is_own_stream = layout.split is Split.ALREADY and not layout.dealers and not layout.mirror.shares
        if channel is None or (self.seat.rank, self.seat.world_size) != (_place.rank(), _place.world_size()):
            if is_own_stream:
                caution.warn(
                    f"This {layout.name} splits itself by rank, and the ranks are not those of a process group, "
                    "so they cannot agree on when to stop. They may take different numbers of steps."
                )
            return batches
        latest: list[Any] = []

        def remembered() -> Iterator[Any]:
            for batch in batches:
                latest[:] = [batch]
                yield batch

        def spare() -> Iterator[Any]:
            self.padding = True
            while layout.split is Split.ALREADY:
                again = start(layout.loader)
                if not (first := list(itertools.islice(again, 1))):
                    break
                yield from itertools.chain(first, again)
            if not latest:
                raise RuntimeError(
                    f"Rank {self.seat.rank} got no batch from this {layout.name}, so it has none to repeat while the "
                    "other ranks go on. Give every rank some data, or use uneven='drop' or 'exact'."
                )
            yield from itertools.repeat(latest[0])

        return channel.in_step(remembered(), spare, step, wait_for_all=is_own_stream)

    def _left_over(self) -> int:
        """The batches of the last round, where it did not reach every rank."""
        if self.layout.split is Split.LIST:
            return len(self.layout.loader) % self.seat.world_size
        if self.layout.split is Split.INDICES:
            return self.layout.dealers[0].left_over
        return self.reader.left_over if self.reader else int(self.padding)
