"""The passes of one share: their seeds, their steps, and where to resume."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from torchferry import _context
from torchferry._data import gathering
from torchferry._data.batch_sampler import Isolated, ShardSpec, StreamReader, start
from torchferry._data.layout import LoaderLayout, Split, length
from torchferry._data.order import Order
from torchferry._devices import rng
from torchferry._util.user_warnings import warn


@dataclasses.dataclass
class PassPosition:
    """A point in a pass."""

    epoch: int = 0
    steps: int = 0
    #: The state of a loader that has a `state_dict` of its own, and the batches that had been read from it by then.
    own_state: Any = None
    #: None where it had come to its end, so that its state leads into the next pass.
    read: int | None = 0


class Passes:
    def __init__(self, loader: Any, spec: ShardSpec, seed: int | None) -> None:
        self.spec = spec
        self.layout = LoaderLayout(loader, spec)
        self.order = Order(self.layout, seed)
        #: Where the next pass starts, and where the latest stands until it ends.
        self.next = PassPosition()
        self.current: PassPosition | None = None
        #: The epoch of each earlier pass, and the rounds that it drew, for samplers that remember their passes.
        self.history: list[tuple[int, int]] = []
        self._latest_start: PassPosition | None = None
        self._only_peeked = False
        self.reader: StreamReader | None = None
        self.padding = False
        self.has_ended = False
        self._has_been_read = False
        self._epoch_was_set = False
        self._callers_epochs: dict[int, int] = {}
        self._indices_are_used = False

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.next.epoch:  # a loop that sets the epoch that it resumes must not lose its place
            self.next = PassPosition(epoch)
        self.current, self._epoch_was_set = None, True

    def past(self) -> list[tuple[int, int]]:
        """The history, with the latest pass."""
        if self._latest_start and self.layout.has_custom_sampler():
            return [*self.history, (self._latest_start.epoch, self.layout.samplers[0].rounds)]
        return self.history

    def go_to(self, position: PassPosition, history: list[tuple[int, int]]) -> None:
        """Make the next pass start at `position`, with the sampler as it was after `history`. Loads no items."""
        layout = self.layout
        if self._latest_start or self.history:
            layout.copies.follow(reset=True)
        self.next, self.history = dataclasses.replace(position), list(history)
        self.current = self.reader = self._latest_start = None
        self._only_peeked = self.has_ended = False
        for epoch, rounds in self.history if layout.by_index else ():
            self.order.begin(epoch, self._counting_epochs())
            layout.samplers[0].on_first = None
            _discard(iter(layout.samplers[0]), rounds)
            if not layout.copies.sampler_changed_itself():
                break

    def _counting_epochs(self) -> list[Any]:
        """The samplers, streams and wrappers that want to be told the epoch."""
        return [part for part in self.layout.members.values() if callable(getattr(type(part), "set_epoch", None))]

    def run(self, *, indices_only: bool = False) -> Iterator[Any]:
        """The next pass. With `indices_only` it yields what the loader's sharded sampler does, and loads nothing."""
        self.current = None
        return self._steps(indices_only)

    def _steps(self, indices_only: bool) -> Iterator[Any]:
        position, layout = self._begin(), self.layout
        in_turn, first_step = layout.split is not Split.ALREADY, position.steps
        batches = itertools.islice(layout.samplers[0], first_step, None) if indices_only else self._batches(position)
        # The shortest exact share comes to its end in a loop that the other ranks leave by `break` one step later.
        # So that step makes the pass whole for them.
        is_exact, total, is_compared = self.spec.uneven == "exact", layout.total(), False
        shortest = total // self.spec.world_size if is_exact and total is not None else math.inf
        try:
            for batch in batches:
                if position.steps == first_step + 1:
                    self._note_peek(False)
                position.steps += 1
                if position.steps > shortest and not is_compared:
                    is_compared = True
                    self.order.compare_epochs()
                yield batch
        finally:
            if is_exact:  # a loop that counts its steps never asks for the end
                gathering.note_pass(position.steps, self.spec, 0, in_turn=in_turn)
        gathering.note_pass(position.steps, self.spec, self._left_over(), in_turn=in_turn)
        self._note_peek(False)
        self.reader = None
        if self.current is position:
            self.current, self.has_ended = None, True
        self.order.end()
        if not is_compared and not (is_exact and total is None):
            self.order.compare_epochs()

    def _is_own_rank(self) -> bool:
        return (self.spec.rank, self.spec.world_size) == (_context.current().rank, _context.current().world_size)

    def _note_peek(self, only_peeked: bool) -> None:
        """`next(iter(share))` in one rank must not leave that rank an epoch ahead."""
        if self.order.channel and self._is_own_rank() and self.layout.may_shuffle():
            self._only_peeked = only_peeked
            self.order.channel.note_peek(only_peeked and not self._has_been_read)
            self._has_been_read |= not only_peeked

    def _begin(self) -> PassPosition:
        if self.reader:
            self.reader.finish_round()
        latest, channel = self._latest_start, self.order.channel
        if latest and channel and self._only_peeked and not self._epoch_was_set and channel.peeked_alone(latest.epoch):
            self.go_to(latest, self.history)
        self.history = self.past()
        self.reader, self.padding, self.has_ended = None, False, False

        changed = self.layout.copies.follow()
        self._indices_are_used &= not changed  # a wrapper that the caller has used may now answer from a cache
        self._adopt_callers_epoch()
        position, self.next = self.next, PassPosition(self.next.epoch + 1)
        if self._epoch_was_set:
            for share in self.layout.copies.shares.values():
                share.set_epoch(position.epoch)
        # One that the caller has just changed may have been told an epoch, and keep it under another name.
        unchanged = [part for part in self._counting_epochs() if position.epoch and id(part) not in map(id, changed)]
        self.order.begin(position.epoch, self._counting_epochs() if self._epoch_was_set else unchanged)
        self.current, self._latest_start, self._epoch_was_set = position, dataclasses.replace(position), False
        self._note_peek(True)
        gathering.note_start()

        if (here := _context.current()).world_size > 1:
            rng.seed_by_rank(self.spec.rank)
            if self.spec.world_size == here.world_size and not self._is_own_rank():
                warn(
                    f"Rank {here.rank} is reading the share of rank {self.spec.rank}. "
                    "Leave out `rank` and `world_size` in shard(), and each rank gets its own."
                )
        return position

    def _adopt_callers_epoch(self) -> None:
        """The caller may set the epoch on its own sampler, as one does with a DistributedSampler."""
        for part in self._counting_epochs():
            epoch = self.layout.copies.callers(part, "epoch")
            if isinstance(epoch, int) and epoch != self._callers_epochs.get(id(part), 0):
                self._callers_epochs[id(part)] = epoch
                if not self._epoch_was_set:
                    self.set_epoch(epoch)

    def _batches(self, position: PassPosition) -> Iterator[Any]:
        layout, skip = self.layout, position.steps
        if layout.split is Split.LIST:
            return itertools.islice(layout.listed(), skip, None)
        to_discard = 0
        if position.own_state is not None:
            layout.loader.load_state_dict(position.own_state)
            if position.read is None:
                return iter(())
        elif layout.by_index:
            layout.samplers[0].skip = skip  # so that nothing is loaded twice
        else:
            to_discard = skip
        if layout.by_index and not layout.may_be_uneven:
            return start(layout.loader)

        batches = self._open_indexed(position.epoch) if layout.split is Split.INDICES else None
        if layout.split is Split.STREAM:
            return self._in_step(self._open_stream(position), skip)
        batches = start(layout.loader) if batches is None else batches
        had = _discard(batches, to_discard)
        if layout.by_index:
            had = min(skip, length(layout.samplers[0]) or skip)
        return self._in_step(batches, skip, padded=skip - had if position.own_state is None else 0)

    def _open_stream(self, position: PassPosition) -> Iterator[Any]:
        loader = self.layout.loader
        self.reader = StreamReader(loader, self.spec, self.order.seed_for("stream"), position.read or 0)
        if self.order.channel:
            self.reader.on_first = functools.partial(self.order.compare_first, None)
        batches = self.reader.batches(position.steps)
        # A pass that is cut short keeps its stream, to finish the round. Workers that start afresh need not be kept.
        has_fresh_workers = self.layout.plain and loader.num_workers and not loader.persistent_workers
        return self.reader.releasing(batches) if has_fresh_workers else batches

    def _open_indexed(self, epoch: int) -> Iterator[Any] | None:
        """Start the loader. Returns None, and makes it a stream, if it turns out not to use the indices it is given."""
        layout, sampler = self.layout, self.layout.samplers[0]
        # Its own `__iter__` may shuffle the dataset before it asks for indices. Until then, all ranks draw alike.
        isolated = Isolated(self.order.seed_for("stream"))

        def end_isolation() -> None:
            sampler.on_start = None
            isolated.__exit__()
            self.order.seed_augmentation()

        sampler.on_start = end_isolation
        with isolated:
            batches = start(layout.loader)
            first = list(itertools.islice(batches, 1))
        if sampler.iterations or self._indices_are_used:
            self._indices_are_used = True
            # A prefetcher that is given no batch may still yield one, such as None.
            return iter(()) if length(sampler) == 0 else itertools.chain(first, batches)
        layout.read_whole("its batches do not come from its sampler")
        self.order.begin(epoch, ())
        return None

    def _in_step(self, batches: Iterator[Any], step: int, padded: int = 0) -> Iterator[Any]:
        """For loaders whose ranks cannot work out each other's steps. `padded` of those before `step` were padding."""
        if self.spec.uneven == "exact" or self.spec.world_size == 1:
            return batches
        layout, channel = self.layout, self.order.channel
        if channel is None or not self._is_own_rank():
            if layout.may_be_uneven and not layout.samplers:
                warn(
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
                    f"Rank {self.spec.rank} got no batch from this {layout.name}, so it has none to repeat while the "
                    "other ranks go on. Give every rank some data, or use uneven='drop' or 'exact'."
                )
            yield from itertools.repeat(latest[0])

        padding = itertools.islice(spare(), padded, None)
        return channel.in_step(remembered(), padding, step, wait_for_all=layout.may_be_uneven)

    def _left_over(self) -> int:
        """The batches of the last round, where it did not reach every rank."""
        if self.layout.split is Split.LIST:
            return len(self.layout.loader) % self.spec.world_size
        if self.layout.split is Split.INDICES:
            return self.layout.samplers[0].left_over
        return self.reader.left_over if self.reader else int(self.padding)


def _discard(batches: Iterator[Any], count: int) -> int:
    return sum(1 for _ in itertools.islice(batches, count))
