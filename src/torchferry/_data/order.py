"""The seed that the ranks share, and the check that it gave them one order.

Each rank runs the whole sampler and keeps its own batches, so all ranks must get the same order. Their generators
differ during a pass, and a collective to agree on the order would hang if only some ranks iterate. So the ranks agree
once on a seed, through the store, and derive from it and the epoch all that a pass draws. Randomness that no seed
reaches cannot be fixed, so the ranks compare samples of their data and order, and report a difference.
"""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import data
from torch.utils.weak import WeakIdKeyDictionary

from torchferry import _context
from torchferry._compat import distributed
from torchferry._data import contents, streams
from torchferry._data.agreement import StoreChannel
from torchferry._data.batch_sampler import Isolated
from torchferry._data.layout import LoaderLayout, Split
from torchferry._devices import rng
from torchferry._state.inference import sources
from torchferry._util import objects
from torchferry._util.user_warnings import warn

_HOW_TO_DRAW = "draw in `__iter__`, from a global generator or from one that it keeps as an attribute."
_SAMPLER_DIFFERS = (
    f"its sampler does not give them one order. Pass the same `seed` in all ranks, or none, and let it {_HOW_TO_DRAW}"
)
_STREAM_DIFFERS = (
    "they read different first batches. If it splits itself by rank, set `splits_by_rank = True` on it. "
    f"If it shuffles, let it {_HOW_TO_DRAW}"
)
_DATA_DIFFERS = (
    "they hold different data, or the same in another order. Their random states differ during a pass, and after you "
    "seed them by rank. Split or shuffle outside a pass, or with a generator that has one seed in all ranks."
)
_DATASETS_DIFFER = (
    "The ranks hold different data in this {name}, so they would repeat some items, miss others, and train on each "
    "other's held-out rows. Under torchrun and srun every rank runs the whole script: set a seed, with "
    "torch.manual_seed(0) and its like for NumPy and `random`, before you make, split or shuffle the data. If each "
    "rank is meant to have its own, set `splits_by_rank = True` on the dataset."
)
_EPOCH_DIFFERS = (
    "they were at different epochs or seeds. That happens after a pass that only some ranks made. Make such a pass "
    "over the loader itself, or give shard() a `seed` and call `set_epoch` before each epoch."
)


class _EarlierShares(_context.CallState):
    """What the earlier shares of each of the caller's loaders did. `shard` may be called anew for each epoch."""

    def __init__(self) -> None:
        #: By loader: how many shares of it have been begun in a lone process. Each must get another order.
        self.begun = WeakIdKeyDictionary()
        #: By loader and spec: the path of a count of passes that a sampler kept in a share's copy, and so has lost.
        self.lost_counts = WeakIdKeyDictionary()
        self.descriptions = WeakIdKeyDictionary()


def _first_description(dataset: object) -> object:
    """Describes a dataset as it was before its first pass. Later, each rank may have cached its own items in it."""
    if not isinstance(dataset, data.Dataset):
        return contents.describe(dataset)
    if dataset not in (known := _context.process.state(_EarlierShares).descriptions):
        known[dataset] = contents.describe(dataset)
    return known[dataset]


class Order:
    """Seeds the passes of one share, and checks that the ranks agree on them."""

    def __init__(self, layout: LoaderLayout, seed: int | None) -> None:
        self._layout = layout
        self.chosen = seed
        self._epoch = 0
        self._store: Any = None
        self._channel: StoreChannel | None = None
        self._has_warned = False
        self._is_checked = False
        self._own_batches: list[int] = []
        #: For a stream: the digest of this pass's first batch. `expected_first` has the epoch and the digest from a
        #: loaded state, until the resumed pass has been checked against them.
        self.first_batch: int | None = None
        self.expected_first: tuple[int, int] | None = None
        self._own_draws = [rng.peek(each) for each in layout.copies.generators.values()]

    @property
    def channel(self) -> StoreChannel | None:
        store, spec = distributed.default_store(), self._layout.spec
        if store is None or spec.world_size == 1:
            return None
        if store is not self._store:  # a share may outlive its process group
            self._store, self._channel = store, StoreChannel(store, f"{rng.derive(*self._layout.kind()):x}"[:10], spec)
        return self._channel

    @property
    def seed(self) -> int:
        """The seed is chosen on first use, since a share may be made before the ranks exist."""
        if self.chosen is None:
            self.chosen = self._choose()
        return self.chosen

    def _choose(self) -> int:
        layout = self._layout
        # The user who seeded a generator for the loader expects it to decide the order.
        proposal = rng.derive(self._own_draws or torch.initial_seed())
        if self.channel:
            agreed = self.channel.seed(proposal) if layout.may_shuffle() else proposal
            return rng.derive(agreed, layout.kind(), self.channel.number)
        if layout.spec.world_size > 1:
            return 0  # the only seed that ranks with no way to talk are sure to share
        if not self._own_draws:
            return int(torch.randint(2**62, (), device="cpu"))  # as the loader itself draws one for each pass
        original = layout.copies.original
        if hasattr(type(original), "__weakref__"):
            begun = _context.process.state(_EarlierShares).begun
            begun[original] = begun.get(original, 0) + 1
            return rng.derive(proposal, begun[original])
        return proposal

    def must_agree(self) -> bool:
        layout = self._layout
        return layout.spec.world_size > 1 and layout.split is not Split.ALREADY and layout.may_shuffle()

    def seed_for(self, *purpose: object) -> int:
        return rng.derive(self.seed, self._epoch, *purpose)

    def begin(self, epoch: int, to_tell: Iterable[Any]) -> None:
        """Seeds all that the pass draws from, and calls `set_epoch` on the samplers and streams in `to_tell`."""
        layout, self._epoch = self._layout, epoch
        if not self._is_checked:
            self._is_checked = True
            self._check_repeatable()
            self._compare_data()
            lost_counts = _context.process.state(_EarlierShares).lost_counts
            if layout.by_index and (path := lost_counts.get(layout.copies.original, {}).get(layout.spec)):
                warn(
                    f"{path} counts passes, and starts again with each call of shard(), which copies the sampler. "
                    "Call shard() once, before the loop over epochs."
                )
        # A loader that splits itself may count on generators that differ by rank.
        ours = layout.split is not Split.ALREADY
        if ours and not any(map(streams.selects_by_position, layout.members.values())):
            for path, generator in layout.copies.generators.items():
                rng.reseed(generator, self.seed_for(path))
        # Some shuffle inside `set_epoch`, and must draw the same numbers in all ranks.
        for part in to_tell:
            with Isolated(self.seed_for("set_epoch")) if ours else contextlib.nullcontext():
                part.set_epoch(epoch)
        for index, sampler in enumerate(layout.samplers):
            sampler.prepare(self.seed_for("indices", index) if ours else None)
            if self.must_agree() and self.channel:
                sampler.on_first = functools.partial(self.compare_first, index)
        for index, loader in enumerate(layout.loaders.values()):
            # This generator seeds the loader's workers. A stream's workers make its order, so their seeds must be the
            # same in all ranks.
            seed = self.seed_for("workers", index, None if layout.split is Split.STREAM else layout.spec.rank)
            objects.put(loader, "generator", torch.Generator(torch.get_default_device()).manual_seed(seed))

    def seed_augmentation(self) -> None:
        """Makes the generators outside the sampler differ by rank. Once the order is drawn, they only augment."""
        for path, generator in self._layout.copies.generators_outside_samplers().items():
            rng.reseed(generator, self.seed_for(path, self._layout.spec.rank))

    def _check_repeatable(self) -> None:
        """Checks that the seed decides the sampler's order, on two more copies. It is for ranks with no store."""
        layout = self._layout
        if self.channel or not (self.must_agree() and layout.has_custom_sampler()) or layout.copies.iterators:
            return
        firsts = []
        for _ in range(2):
            spare = LoaderLayout(layout.copies.original, layout.spec)
            for generator in spare.copies.generators.values():
                rng.reseed(generator, 0)
            spare.samplers[0].prepare(0)
            spare.samplers[0].on_first = lambda batches: firsts.append(contents.sample(batches))
            next(iter(spare.samplers[0]), None)
        if firsts[0] != firsts[1]:
            self._warn(_SAMPLER_DIFFERS)

    def _compare_data(self) -> None:
        """Checks that the ranks hold the same data. A random split or a shuffle before `shard` may have differed."""
        layout, store = self._layout, distributed.default_store()
        if store is None or layout.spec.world_size == 1 or (layout.may_be_uneven and layout.divided is None):
            return
        # The copy of a stream may hold only this rank's shards by now.
        datasets = [layout.copies.callers(each, "dataset") for each in layout.loaders.values()]
        datasets = [layout.loader] if layout.split is Split.LIST else datasets
        leaves = (each.leaf() for each in layout.samplers)
        datasets += [each.indices for each in leaves if type(each) is data.SubsetRandomSampler]
        # Datasets of different lengths would get different channels, so the ranks match passes by where they begin.
        place = rng.derive([(each.f_code.co_name, each.f_lineno) for each in sources.user_frames()], layout.name)
        rows = rng.derive(list(map(_first_description, datasets)))
        if not StoreChannel(store, f"data/{place}", layout.spec).is_unanimous("rows", rows):
            if _context.is_external():
                raise ValueError(_DATASETS_DIFFER.format(name=layout.name))
            self._warn(_DATA_DIFFERS)

    def check_own_batches(self, batch: object, step: int) -> None:
        """Raises if a stream that claims to split itself gives two ranks the same first batches.

        A stream that has noted its rank in the caller does that, since it takes itself for the only rank.
        """
        self._own_batches[step:] = [contents.digest(batch)]
        # Equal batches prove nothing if the stream yields one constant, so its first two must differ.
        is_telling = len(set(self._own_batches)) == 2
        name = f"own/{self.channel and self.channel.number}/{self._epoch}"
        if is_telling and self.channel and self.channel.is_repeated(name, rng.derive(self._own_batches)):
            raise ValueError(
                f"This {self._layout.name} is taken to split itself by rank, but it gives the ranks the same batches. "
                "If it has noted its rank before the launch, make it inside the launched function, or look the rank up "
                "in `__iter__`. Or set `splits_by_rank = False` on it, and shard() does the splitting."
            )

    def check_first_batch(self, batches: list[Any]) -> None:
        """Checks a stream's first batch against the other ranks', and against the one in a loaded state.

        A stream is resumed by reading it again, which is right only if it repeats itself.
        """
        self.first_batch = contents.digest(batches, as_saved=True)
        expected, self.expected_first = self.expected_first, None
        if expected is not None and expected[0] == self._epoch and expected[1] != self.first_batch:
            raise ValueError(
                f"This {self._layout.name} does not begin as it did when the state was saved, so the resumed pass "
                "would repeat some items and miss others. A stream that remembers earlier epochs, as in persistent "
                "workers, needs a StatefulDataLoader and its own `state_dict`. Or go to the next with `set_epoch`."
            )
        self.compare_first(None, batches)

    def compare_first(self, sampler: int | None, batches: list[Any]) -> None:
        """Warns if the first indices of a sampler, or the first batch of a stream, differ from another rank's."""
        if sampler is not None:
            self._layout.samplers[sampler].on_first = None
        if channel := self.channel:
            name = f"first/{channel.number}/{self._epoch}/{sampler}"
            if not channel.is_unanimous(name, rng.derive(contents.sample(batches))):
                self._warn(_STREAM_DIFFERS if sampler is None else _SAMPLER_DIFFERS)

    def end(self) -> None:
        layout = self._layout
        if layout.by_index and (path := layout.copies.pass_counter()):
            lost_counts = _context.process.state(_EarlierShares).lost_counts
            lost_counts.setdefault(layout.copies.original, {})[layout.spec] = path

    def compare_epochs(self) -> None:
        """Checks that the ranks' Nth whole passes are of one epoch. Each rank must count the same passes as whole."""
        if self.must_agree() and self.channel and not self.channel.is_unanimous("end", self.seed_for("end")):
            self._warn(_EPOCH_DIFFERS)

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"The ranks repeat some items of this {self._layout.name} and miss others, because {cause}")
