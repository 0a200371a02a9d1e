"""The seed that the ranks share, and the check that it gave them one order."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch.utils import data
from torch.utils.weak import WeakIdKeyDictionary

from torchferry._data import caution, objects, randomness, upstream
from torchferry._data.agreement import Channel
from torchferry._data.layout import Layout, Split

#: For each of the caller's loaders, the shares begun in a lone process. `shard` may be called anew for each epoch.
_shares_begun = WeakIdKeyDictionary()


class Order:
    def __init__(self, layout: Layout, seed: int | None) -> None:
        self._layout = layout
        self.chosen = seed
        self._epoch = 0
        self._shuffles = False
        self._has_warned = False
        self._own_draws = [randomness.peek(each) for each in layout.mirror.generators.values()]

    @functools.cached_property
    def channel(self) -> Channel | None:
        store = upstream.store()
        if store is None or self._layout.seat.world_size == 1:
            return None
        return Channel(store, str(randomness.derive(*self._layout.kind())), self._layout.seat)

    @property
    def seed(self) -> int:
        """Chosen on first use, since a share may be made before the ranks exist."""
        if self.chosen is None:
            self.chosen = self._choose()
        return self.chosen

    def _choose(self) -> int:
        layout = self._layout
        # The user who seeded a generator for the loader expects it to decide the order.
        proposal = randomness.derive(self._own_draws or torch.initial_seed())
        if self.channel:
            agreed = self.channel.seed(proposal) if self._may_shuffle() else proposal
            return randomness.derive(agreed, layout.kind(), self.channel.number)
        if layout.seat.world_size > 1:
            return 0  # the only seed that ranks with no way to talk are sure to share
        if not self._own_draws:
            return int(torch.randint(2**62, (), device="cpu"))  # as the loader itself draws one for each pass
        original = layout.mirror.original
        if hasattr(type(original), "__weakref__"):
            _shares_begun[original] = _shares_begun.get(original, 0) + 1
            return randomness.derive(proposal, _shares_begun[original])
        return proposal

    def _may_shuffle(self) -> bool:
        layout = self._layout
        if layout.split is Split.INDICES and layout.plain:
            return type(layout.dealers[0].leaf()) is not data.SequentialSampler
        return layout.split in (Split.INDICES, Split.STREAM)

    def seed_for(self, *purpose: object) -> int:
        return randomness.derive(self.seed, self._epoch, *purpose)

    def begin(self, epoch: int) -> None:
        """Seed all that the pass draws from."""
        layout, self._epoch = self._layout, epoch
        self._shuffles = self._may_shuffle()
        # A loader that splits itself may count on generators that differ by rank.
        ours = layout.split is not Split.ALREADY
        if ours:
            for path, generator in layout.mirror.generators.items():
                # Outside the sampler, a loader that is dealt indices draws only to augment.
                by_rank = layout.split is Split.INDICES and not layout.mirror.is_in_sampler(generator)
                randomness.reseed(generator, self.seed_for(path, layout.seat.rank if by_rank else None))
        for index, dealer in enumerate(layout.dealers):
            dealer.prepare(self.seed_for("indices", index) if ours else None)
            if ours and self._shuffles and self.channel:
                dealer.on_opening = functools.partial(self._compare_opening, index)
        for index, loader in enumerate(layout.loaders.values()):
            # This seeds the workers. Those of a stream make its order, so they must be alike in all ranks.
            seed = self.seed_for("workers", index, None if layout.split is Split.STREAM else layout.seat.rank)
            objects.put(loader, "generator", torch.Generator(torch.get_default_device()).manual_seed(seed))

    def _compare_opening(self, index: int, batches: list[Any]) -> None:
        self._layout.dealers[index].on_opening = None
        assert self.channel
        self._compare(
            f"opening/{self.channel.number}/{self._epoch}/{index}",
            randomness.derive(_plain(batches)),
            "its sampler gave them different orders. Pass the same `seed` in all ranks, or none, and let the sampler "
            "draw in `__iter__`, from a global generator or from one that it keeps as an attribute",
        )

    def end(self) -> None:
        if self._shuffles and self.channel:
            self._compare(
                f"end/{self.channel.count('ends')}",
                self.seed_for("end"),
                "they were at different epochs or seeds. That happens after a pass that only some ranks began, such "
                "as a look at one batch: take that from the loader itself, or pass `seed` and call `set_epoch`",
            )

    def _compare(self, name: str, mine: int, cause: str) -> None:
        assert self.channel
        if self.channel.first_word(name, mine) != mine and not self._has_warned:
            self._has_warned = True
            caution.warn(f"The ranks repeat some items of this {self._layout.name} and miss others, because {cause}.")


def _plain(indices: Any) -> Any:
    """The start of some indices, in a form whose `repr` holds no address."""
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    if isinstance(indices, (list, tuple)):
        return [_plain(each) for each in itertools.islice(indices, 256)]
    return indices if type(indices) in objects.SCALARS else None
