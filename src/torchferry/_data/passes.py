"""The passes of one share: their seeds, their steps, and where to resume.

A rank that takes fewer training steps than the others leaves them hanging in a collective, but repeating a batch in
evaluation counts its items twice. Nothing tells a share beforehand which of the two a loop does. So by default a pass
is laid out with its padding, and decides only when it gets there, by what the loop has done so far.

`Passes.run` nests three generators. `_steps` makes the random numbers differ by rank, `_watched_steps` counts the steps
and watches the loop's body, and `_batches` reads the loader in the way that its layout calls for.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchferry import _context
from torchferry._data import gathering, randomness, streams
from torchferry._data.batch_sampler import Isolated, ShardSpec, StreamReader, start
from torchferry._data.layout import LoaderLayout, Split, length
from torchferry._data.loader_copy import LoaderCopy
from torchferry._data.order import Order
from torchferry._data.training import PassWatch
from torchferry._util.user_warnings import warn

_PADDED = (
    "shard() has repeated a batch of this {name} to give the ranks equal steps, as the pass looked like training. No "
    "optimizer has stepped in it, so if it evaluates, those items count twice. Evaluate under torch.no_grad(), or pass "
    "uneven='exact'. If it does need equal steps, pass uneven='pad'."
)
_SHORT_LENGTH = (
    "This share of a {name} has evaluated, and now trains. In between, len() has left out the batch that training "
    "repeats, so it differed by rank. If that number counts the training steps, the ranks fall out of step. Call "
    "shard() once for training and once for evaluating."
)


@dataclasses.dataclass
class PassPosition:
    """A point in a pass. A share's `state_dict` has these fields as keys, so saved states depend on their names."""

    epoch: int = 0
    steps: int = 0
    #: The state of a loader that has a `state_dict` of its own, and the batches that had been read from it by then.
    own_state: Any = None
    #: `read` is None if the loader had come to its end, so that its state leads into the next pass.
    read: int | None = 0
    #: The numbers from which the global generators are seeded after the pass. See `randomness`.
    tokens: list[int] | None = None
    #: Whether the steps before this point have trained. A rank that resumes at its padding could not tell.
    has_trained: bool = False


class Passes:
    def __init__(self, loader: Any, spec: ShardSpec, seed: int | None, *, by_library: bool = True) -> None:
        self.spec = spec
        self.layout = LoaderLayout(loader, spec, by_library=by_library)
        self.order = Order(self.layout, seed)
        #: Where the next pass starts, and where the latest stands until it ends.
        self.next = PassPosition()
        self.current: PassPosition | None = None
        #: The epoch of each earlier pass, and the rounds that it drew, for samplers that remember their passes.
        self.history: list[tuple[int, int]] = []
        self._latest_start: PassPosition | None = None
        self._only_peeked = False
        self.reader: StreamReader | None = None
        #: The first step of the latest pass that has repeated a batch. `padding` says whether the loader has run out
        #: and was started again for that.
        self.first_padding: int | None = None
        self.padding = self._was_exact = self._was_padded = False
        self._by_rank: randomness.PassSeeding | None = None
        self._generators = randomness.GeneratorFinder()
        self._watch: PassWatch | None = None
        self.has_ended = False
        self._has_been_read = self._has_given_short_length = False
        self._epoch_was_set = False
        self._callers_epochs: dict[int, int] = {}
        self._indices_are_used = False

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.next.epoch:  # a loop that sets the epoch that it resumes must not lose its place
            self.next = PassPosition(epoch)
        self.current, self._epoch_was_set = None, True

    def past(self) -> list[tuple[int, int]]:
        """Returns `history` together with the latest pass."""
        if self._latest_start and self.layout.has_custom_sampler():
            return [*self.history, (self._latest_start.epoch, self.layout.samplers[0].rounds)]
        return self.history

    def go_to(self, position: PassPosition, history: list[tuple[int, int]]) -> None:
        """Makes the next pass start at `position`, with the sampler as it was after `history`. It loads no items."""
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
        """Returns the samplers, streams and wrappers that have a `set_epoch`."""
        return [part for part in self.layout.members.values() if callable(getattr(type(part), "set_epoch", None))]

    def run(self, *, indices_only: bool = False) -> Iterator[Any]:
        """Returns the next pass. With `indices_only` it yields this rank's batches of indices, and loads nothing."""
        self.current = None
        return self._steps(indices_only)

    def length(self) -> int:
        """Returns `len(share)`.

        By default the padding counts only with gradients on, unless all passes so far evaluated.
        """
        has_only_evaluated = self._was_exact and not self._was_padded
        is_exact = self.spec.uneven is None and (has_only_evaluated or not torch.is_grad_enabled())
        is_short = is_exact and self.layout.padded_step() is not None
        self._has_given_short_length |= is_short and torch.is_grad_enabled()
        return len(self.layout) - 1 if is_short else len(self.layout)

    def _steps(self, indices_only: bool) -> Iterator[Any]:
        position = self._begin()
        first_step, has_ended, own_steps, watch = position.steps, False, None, None
        with contextlib.ExitStack() as stack:
            if self.spec.world_size > 1:
                watch = self._watch = stack.enter_context(contextlib.closing(PassWatch(self.layout.name)))
                total = self.layout.total()
                own_steps = total and self.spec.exact().steps(total)
            by_rank = self._differ_by_rank(position)
            try:
                yield from self._watched_steps(position, watch, indices_only)
                has_ended = True
            finally:
                is_whole = has_ended or position.steps == own_steps or position.steps > first_step + 1
                if by_rank is not None:
                    by_rank.end(counts=is_whole or bool(watch and watch.has_stepped))

    def _differ_by_rank(self, position: PassPosition) -> randomness.PassSeeding | None:
        if self._by_rank is not None:  # an iterator that was given up may still be alive
            self._by_rank.end(counts=False)
        if _context.current().world_size > 1 and self.spec.world_size > 1:
            layout, saved = self.layout, position.tokens if position.steps else None
            salt = position.epoch, self.order.seed if self.order.must_agree() else None
            generators = self._generators.find(layout.transforms())
            self._by_rank = randomness.PassSeeding(self.spec.rank, salt, generators, saved)
            position.tokens = self._by_rank.tokens
        return self._by_rank

    def _watched_steps(self, position: PassPosition, watch: PassWatch | None, indices_only: bool) -> Iterator[Any]:
        spec, layout, first_step = self.spec, self.layout, position.steps

        def pads() -> bool:
            if spec.uneven is None and watch is not None:
                return position.has_trained or watch.needs_equal_steps()
            return spec.uneven == "pad"

        if indices_only:
            batches = self._unpadded(itertools.islice(layout.samplers[0], first_step, None), first_step, pads)
        else:
            batches = self._batches(position, pads)
        # The ranks compare their epochs once in each whole pass. In a loop that stops after a fixed number of steps,
        # the rank with the fewest batches reaches its end, while the others leave by `break` one step later. So they
        # compare at that step, or they would count fewer passes.
        may_be_exact, total, is_compared = spec.uneven in ("exact", None), layout.total(), False
        shortest = total // spec.world_size if may_be_exact and total is not None else math.inf
        try:
            for batch in batches:
                if position.steps == first_step + 1:
                    self._note_peek(False)
                position.steps += 1
                if position.steps > shortest and not is_compared:
                    is_compared = True
                    self.order.compare_epochs()
                if may_be_exact and watch is not None:
                    idle_ranks = self._idle_ranks(position, total)
                    watch.refuse_collectives(None if idle_ranks is None or pads() else idle_ranks)
                    watch.before_step()
                yield batch
                if may_be_exact and watch is not None:
                    watch.after_step()
                    if self._has_given_short_length and watch.has_stepped:
                        self._has_given_short_length, self._was_padded = False, True
                        warn(_SHORT_LENGTH.format(name=layout.name))
        finally:
            if may_be_exact:  # a loop that counts its steps never asks for the end
                self._note_steps(position.steps)
            if spec.uneven is None and self.first_padding is not None:
                self._was_padded = True
                if not self.has_trained(position):
                    warn(_PADDED.format(name=layout.name))
        self._note_steps(position.steps)
        self._note_peek(False)
        self.reader = None
        if self.current is position:
            self.current, self.has_ended = None, True
        self.order.end()
        if not is_compared and not (may_be_exact and total is None and not pads()):
            self.order.compare_epochs()
        if spec.uneven is None and watch is not None:
            self._was_exact = self.first_padding is None and not pads()
            if layout.repeating and not self.has_trained(position):
                warn(layout.repeating)

    def has_trained(self, position: PassPosition) -> bool:
        watch = None if position is self.next else self._watch
        return position.has_trained or (watch is not None and watch.has_trained())

    def _note_steps(self, steps: int) -> None:
        if self.spec.world_size > 1:
            uneven = self.spec.uneven or ("exact" if self.first_padding is None else "pad")
            sort = uneven if uneven != "exact" and self._left_over() else self.layout.arrangement()
            _context.process.state(gathering.PassHistory).note(sort, steps)

    def _idle_ranks(self, position: PassPosition, total: int | None) -> Callable[[], list[int]] | None:
        """Returns a function that lists the ranks without a batch for this step, or None if all are sure to have one.

        Where the ranks cannot work out each other's steps, any step may be one that some of them lack.
        """
        layout, size, channel = self.layout, self.spec.world_size, self.order.channel
        if channel is None or not self._is_own_rank():
            return None
        if layout.may_be_uneven or not (layout.by_index or layout.split in (Split.LIST, Split.ALREADY)):
            return lambda: channel.ranks_without(position.steps - 1)
        if layout.split is Split.ALREADY or not (left_over := self._left_over()):
            return None
        is_last = position.steps == layout.samplers[0].rounds if total is None else position.steps * size > total
        return (lambda: list(range(left_over, size))) if is_last else None

    def _unpadded(self, batches: Iterator[Any], step: int, pads: Callable[[], bool]) -> Iterator[Any]:
        """Leaves out the padding unless the pass `pads`.

        It reads on, since a sampler may have work to do at its end.
        """
        for at, batch in enumerate(batches, step):
            if self.reader.is_padding if self.reader else at == self.layout.padded_step(is_running=True):
                if not pads():
                    continue
                self.first_padding = at
            yield batch

    def _is_own_rank(self) -> bool:
        return (self.spec.rank, self.spec.world_size) == (_context.current().rank, _context.current().world_size)

    def _note_peek(self, only_peeked: bool) -> None:
        """Notes whether the pass has yielded only one batch. Such a look must not leave one rank an epoch ahead."""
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
        self.reader, self.first_padding = None, None
        self.padding = self.has_ended = self._was_exact = False

        changed = self.layout.copies.follow()
        self._indices_are_used &= not changed  # a wrapper that the caller has used may now answer from a cache
        self._adopt_callers_epoch()
        position, self.next = self.next, PassPosition(self.next.epoch + 1)
        if self._epoch_was_set:
            for share in self.layout.copies.shares.values():
                share.set_epoch(position.epoch)
        # A sampler that the caller has just changed is not told the epoch. The caller may have set one that it keeps
        # under another name than `epoch`.
        unchanged = [part for part in self._counting_epochs() if position.epoch and id(part) not in map(id, changed)]
        unchanged = list(itertools.filterfalse(streams.selects_by_position, unchanged))
        self.order.begin(position.epoch, self._counting_epochs() if self._epoch_was_set else unchanged)
        self.current, self._latest_start, self._epoch_was_set = position, dataclasses.replace(position), False
        self._note_peek(True)
        _context.process.state(gathering.PassHistory).begun += 1

        if self.spec.world_size == (here := _context.current()).world_size > 1 and not self._is_own_rank():
            warn(
                f"Rank {here.rank} is reading the share of rank {self.spec.rank}. "
                "Leave out `rank` and `world_size` in shard(), and each rank gets its own."
            )
        return position

    def _adopt_callers_epoch(self) -> None:
        """Takes over an epoch that the caller has set on its own sampler, as one does with a `DistributedSampler`."""
        for part in self._counting_epochs():
            epoch = self.layout.copies.callers(part, "epoch")
            if isinstance(epoch, int) and epoch != self._callers_epochs.get(id(part), 0):
                self._callers_epochs[id(part)] = epoch
                if not self._epoch_was_set:
                    self.set_epoch(epoch)

    def _batches(self, position: PassPosition, pads: Callable[[], bool]) -> Iterator[Any]:
        layout, skip = self.layout, position.steps
        if layout.split is Split.LIST:
            return self._unpadded(itertools.islice(layout.listed(), skip, None), skip, pads)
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
            return self._unpadded(start(layout.loader), skip, pads)

        batches = self._open_indexed(position.epoch) if layout.split is Split.INDICES else None
        if layout.split is Split.STREAM:
            return self._in_step(self._open_stream(position), skip, pads)
        batches = start(layout.loader) if batches is None else batches
        had = _discard(batches, to_discard)
        if layout.by_index:
            had = min(skip, length(layout.samplers[0]) or skip)
        return self._in_step(batches, skip, pads, padded=skip - had if position.own_state is None else 0)

    def _open_stream(self, position: PassPosition) -> Iterator[Any]:
        loader = self.layout.loader
        self.reader = StreamReader(loader, self.spec, self.order.seed_for("stream"), position.read or 0)
        self.reader.on_first = self.order.check_first_batch
        batches = self.reader.batches(position.steps)
        # A pass that is cut short keeps its stream, to finish the round. Workers that start afresh need not be kept.
        has_fresh_workers = self.layout.plain and loader.num_workers and not loader.persistent_workers
        return self.reader.releasing(batches) if has_fresh_workers else batches

    def _open_indexed(self, epoch: int) -> Iterator[Any] | None:
        """Starts the loader. If it turns out not to use its sampler, this makes it a stream and returns None."""
        layout, sampler = self.layout, self.layout.samplers[0]
        # The loader's own `__iter__` may shuffle the dataset before it asks for indices. So until it asks, all ranks
        # draw the same numbers.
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

    def _in_step(self, batches: Iterator[Any], step: int, pads: Callable[[], bool], padded: int = 0) -> Iterator[Any]:
        """Keeps the ranks in step through the store, for a loader whose ranks cannot work out each other's steps.

        In a resumed pass, `padded` of the batches before `step` were padding.
        """
        if self.spec.world_size == 1:
            return batches
        layout, channel, batches = self.layout, self.order.channel, self._unpadded(batches, step, pads)
        if channel is None or not self._is_own_rank():
            if layout.may_be_uneven and not layout.samplers and self.spec.uneven in ("pad", "drop"):
                warn(
                    f"This {layout.name} splits itself by rank, and the ranks are not those of a process group, "
                    "so they cannot agree on when to stop. They may take different numbers of steps."
                )
            return batches
        latest: list[Any] = []

        def remembered() -> Iterator[Any]:
            nonlocal step
            for batch in batches:
                if layout.may_be_uneven and step < 2:
                    self.order.check_own_batches(batch, step)
                latest[:], step = [batch], step + 1
                yield batch

        def spare() -> Iterator[Any]:
            self.padding, self.first_padding = True, step
            while layout.split is Split.ALREADY:
                # A stream may count its passes and shuffle by that count, which must stay equal in all ranks.
                again = start(layout.loader if layout.samplers else LoaderCopy(layout.loader).copy)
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
        return channel.in_step(remembered(), padding, step, pads, wait_for_all=layout.may_be_uneven)

    def _left_over(self) -> int:
        """Returns the number of batches in the last round if that did not reach every rank, and otherwise 0."""
        if self.layout.split is Split.LIST:
            return len(self.layout.loader) % self.spec.world_size
        if self.layout.split is Split.INDICES:
            return self.layout.samplers[0].left_over
        return self.reader.left_over if self.reader else int(self.padding)


def _discard(batches: Iterator[Any], count: int) -> int:
    return sum(1 for _ in itertools.islice(batches, count))
