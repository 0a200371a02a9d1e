"""Gives whole batches to the ranks in turn: batch `i` goes to rank `i % world_size`."""

import contextlib
import dataclasses
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils import data

from torchferry._compat import dataloader
from torchferry._data import randomness
from torchferry._devices import rng
from torchferry._util import objects


@dataclasses.dataclass(frozen=True)
class ShardSpec:
    """Says whose batches to keep, and what to do when the last round does not reach every rank."""

    rank: int = 0
    world_size: int = 1
    #: None lays the batches out as "pad" does. The pass then leaves the padding out unless it trains.
    uneven: str | None = "exact"

    @property
    def pads(self) -> bool:
        return self.uneven in ("pad", None)

    def steps(self, total: int) -> int:
        rounds, rest = divmod(total, self.world_size)
        is_in_last_round = rest > 0 if self.pads else self.uneven == "exact" and self.rank < rest
        return rounds + 1 if is_in_last_round else rounds

    def exact(self) -> "ShardSpec":
        return dataclasses.replace(self, uneven="exact")

    def positions(self, total: int, first_step: int = 0) -> Iterator[int]:
        """Yields the positions of this rank's batches in a pass of `total` batches. Padding repeats the first ones."""
        return ((step * self.world_size + self.rank) % total for step in range(first_step, self.steps(total)))


def start(loader: Iterable[Any]) -> Iterator[Any]:
    """Returns `iter(loader)`, guarded from a second `iter` and a `next` after the end. Either rewinds some loaders."""
    return itertools.chain(map(next, itertools.repeat(iter(loader))))


class Isolated:
    """While entered, the global generators follow a sequence of their own, which goes on at the next entry.

    So a lazy sampler draws the same numbers in every rank, whatever the training loop draws between two batches.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**32
        self._inside: rng.GlobalState | None = None
        self._outside: rng.GlobalState | None = None
        #: A sampler may also draw from a dataset's generator, which differs by rank during a pass. This holds each such
        #: generator, by id, with the state that it gets at the next entry or exit.
        self._others: dict[int, tuple[Any, Any]] = {}
        numpy = rng.numpy_random()
        self._entropy: dict[str, object] = dataloader.numpy_entropy(numpy) if numpy else {"randbits": None}

    def __enter__(self) -> None:
        self._outside = rng.GlobalState.capture()
        # `default_rng()` asks the system for its seed. It is sent to `random`, which every rank has seeded alike.
        self._randbits, self._entropy["randbits"] = self._entropy["randbits"], random.getrandbits
        if self._inside:
            self._inside.restore(seed_device=False)
        else:
            rng.seed_in_use(self._seed)
        for position, generator in enumerate(randomness.dataset_generators()):
            if id(generator) not in self._others:
                rng.reseed(spare := rng.clone(generator), rng.derive(self._seed, position))
                self._others[id(generator)] = generator, rng.state_of(spare)
        self._swap_others()

    def _swap_others(self) -> None:
        for key, (generator, state) in self._others.items():
            self._others[key] = generator, rng.state_of(generator)
            rng.set_state(generator, state)

    def __exit__(self, *_: object) -> None:
        """It may be called before the `with` block ends. The second call then does nothing."""
        outside, self._outside = self._outside, None
        if outside:
            self._inside, self._entropy["randbits"] = rng.GlobalState.capture(), self._randbits
            outside.restore(seed_device=False)
            self._swap_others()


class ShardedBatchSampler:
    """Takes the place of a loader's batch sampler, and passes on only this rank's batches of indices."""

    def __init__(self, source: Iterable[Any]) -> None:
        self.source = source
        self.spec = ShardSpec()
        #: When it is a list, it receives each batch that is yielded.
        self.yielded: list[Any] | None = None
        self.prepare(0)

    def prepare(self, seed: int | None) -> None:
        """Sets up the next pass. With no seed, the sampler draws from the generators as they are."""
        self.seed = seed
        self.skip = 0
        self.on_start: Callable[[], None] | None = None
        #: This is called with the first indices of the whole order, so that the ranks can check that theirs are equal.
        self.on_first: Callable[[list[Any]], None] | None = None
        self.iterations = 0
        self.rounds = 0
        self.left_over = 0
        #: The step whose batch is padding. It is set just before that batch is yielded.
        self.padded_step: int | None = None
        if self.yielded:
            self.yielded.clear()

    def __getattr__(self, name: str) -> Any:
        # torchdata would save the sampler's place in the whole order, and restore it as the place in this share.
        if name.startswith("__") or name in ("source", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def __len__(self) -> int:
        return self.spec.steps(self.total())

    def total(self) -> int:
        # A sampler may have to make its batches to count them, and keep them for the pass.
        with contextlib.nullcontext() if self.seed is None or self.is_standard() else Isolated(self.seed):
            return len(self.source)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        # This body runs at the first `next`. A loader with workers calls `iter` twice, and uses the second.
        if self.on_start:
            self.on_start()
        # A wrapper may go through its loader several times in one pass, and expects a new order each time.
        seed = None if self.seed is None else rng.derive(self.seed, self.iterations)
        self.iterations += 1
        skip, self.skip = self.skip, 0
        for batch in itertools.islice(self._select(seed), skip, None):
            if self.yielded is not None:
                self.yielded.append(batch)
            yield batch

    def leaf(self) -> Any:
        """Returns the sampler that decides the order, which may be inside a plain `BatchSampler`."""
        source: Any = self.source
        return source.sampler if type(source) is data.BatchSampler else source

    def is_standard(self) -> bool:
        return type(self.leaf()) in dataloader.STANDARD_SAMPLERS

    def _select(self, seed: int | None) -> Iterator[Any]:
        source, leaf = self.source, self.leaf()
        if seed is None or not self.is_standard():
            return self._in_rounds(source, seed)
        device = leaf.weights.device if type(leaf) is data.WeightedRandomSampler else "cpu"
        generator = torch.Generator(device).manual_seed(seed)
        is_shuffle = type(leaf) is data.RandomSampler and not leaf.replacement and len(leaf) == len(leaf.data_source)
        if is_shuffle and isinstance(source, data.BatchSampler):
            return self._in_slices(torch.randperm(len(leaf), generator=generator, device="cpu"), source)
        seeded = objects.duplicate(leaf, generator=generator)
        return self._in_rounds(seeded if leaf is source else objects.duplicate(source, sampler=seeded), None)

    def _in_slices(self, order: torch.Tensor, batching: data.BatchSampler) -> Iterator[list[int]]:
        """Yields the batches of torch's usual shuffle, and makes no Python number of other ranks' indices."""
        size, total, spec = batching.batch_size, len(batching), self.spec
        self.left_over = total % spec.world_size
        if self.on_first:
            self.on_first(order[:32].tolist())
        rounds = len(order) // (size * spec.world_size)
        mine = order[: rounds * spec.world_size * size].view(rounds, spec.world_size, size)[:, spec.rank]
        for chunk in mine.split(max(1, 4096 // size)):
            yield from chunk.tolist()
        self.padded_step = spec.exact().steps(total)
        for position in spec.positions(total, rounds):
            yield order[position * size : (position + 1) * size].tolist()

    def _in_rounds(self, source: Iterable[Any], seed: int | None) -> Iterator[Any]:
        """Reads a batch for every rank at once, so that all ranks leave the sampler at the same place."""
        rank, world_size, uneven = dataclasses.astuple(self.spec)
        isolated = contextlib.nullcontext() if seed is None else Isolated(seed)
        with isolated:
            # Some samplers yield one list again and again, refilled.
            batches = (batch.copy() if type(batch) is list else batch for batch in source)
            first = current = list(itertools.islice(batches, world_size))
        if self.on_first:
            self.on_first(first)
        self.rounds = 1
        while len(current) == world_size:
            yield current[rank]
            with isolated:
                current = list(itertools.islice(batches, world_size))
            self.rounds += 1
        self.left_over = len(current)
        if rank < len(current) and uneven != "drop":
            yield current[rank]
        elif current and self.spec.pads:
            self.padded_step = self.rounds - 1
            yield first[(rank - len(current)) % len(first)]


class StreamReader:
    """Reads every batch of a stream, and keeps this rank's."""

    def __init__(self, stream: Iterable[Any], spec: ShardSpec, seed: int, position: int = 0) -> None:
        self.spec = spec
        self.position = position
        self.is_spent = self.is_padding = False
        self.left_over = 0
        self.on_first: Callable[[list[Any]], None] | None = None
        self._isolated = Isolated(seed)
        with self._isolated:
            self._batches = start(stream)

    def _read(self, until: int) -> list[Any]:
        with self._isolated:
            batches = list(itertools.islice(self._batches, max(0, until - self.position)))
        if self.position == 0 and batches and self.on_first:
            self.on_first(batches[:1])
        self.position += len(batches)
        self.is_spent |= self.position < until
        return batches

    def finish_round(self) -> None:
        """Reads to the end of the round. A stream that goes on where it stopped would otherwise differ by rank."""
        self._read(self.position + -self.position % self.spec.world_size)

    def releasing(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yields `batches`, and then lets go of the stream and so of its workers, also if the pass is cut short."""
        try:
            yield from batches
        finally:
            self._batches = iter(())

    def batches(self, skip: int) -> Iterator[Any]:
        rank, world_size, uneven = dataclasses.astuple(self.spec)
        while self.position < skip * world_size:
            if not self._read(self.position + 1):
                self.left_over = self.position % world_size
                return
        # Reading no further than needed keeps a batch whole where the stream refills one buffer.
        needed = world_size if uneven == "drop" else rank + 1
        while len(current := self._read(self.position + needed)) == needed:
            yield current[rank]
            self.finish_round()
            if self.position % world_size:
                current = []
                break
        self.left_over = self.position % world_size
        if current and self.spec.pads:
            self.is_padding = True
            yield current[rank % len(current)]
