"""Decides where a loader is split, and sets up its private copy for that.

Splitting the indices is best, since each rank then loads only its own batches. But that is right only if each batch of
the sampler becomes one batch of the loader, which a wrapper or a subclass need not keep to. Where that is not sure,
every rank reads everything and keeps each Nth batch. A loader that splits itself is not split again.
"""

import enum
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from torchferry._compat import dataloader
from torchferry._data import streams
from torchferry._data.batch_sampler import ShardedBatchSampler, ShardSpec
from torchferry._data.gathering import Arrangement
from torchferry._data.loader_copy import AlreadySharded, LoaderCopy
from torchferry._util import objects
from torchferry._util.user_warnings import warn


class Split(enum.Enum):
    INDICES = "a rank loads only its own batches"
    LIST = "the batches exist already"
    STREAM = "every rank reads all the batches, and keeps each Nth"
    ALREADY = "the loader gives each rank its own batches"


def is_list(loader: object) -> bool:
    return isinstance(loader, (list, tuple)) and type(loader).__iter__ in (list.__iter__, tuple.__iter__)


def is_table(loader: object) -> bool:
    """Whether it is a Hugging Face dataset, which yields by iteration the rows that it has by index."""
    return objects.comes_from(loader, "datasets", "Dataset")


class LoaderLayout:
    """The copy of a loader that a share iterates, and how it is split."""

    def __init__(self, loader: Any, spec: ShardSpec, *, by_library: bool = True) -> None:
        """With `by_library`, a stream whose library can read only this rank's part is told to."""
        self.spec = spec
        self.name = type(loader).__name__
        self.plain = dataloader.iterates_plainly(loader)
        is_stored = is_list(loader) or is_table(loader)
        self.copies = LoaderCopy(None if is_stored else loader)
        self.loader = loader if is_stored else self.copies.copy
        self.members = self.copies.members()
        #: Whether each batch is one of the sampler's, so that all can be worked out from the indices.
        self.by_index = self.plain and not isinstance(loader.dataset, data.IterableDataset)
        found = {"loader": self.loader} if self.by_index else self.members
        self.loaders = {path: each for path, each in found.items() if isinstance(each, data.DataLoader)}
        #: Whether the loader splits itself in a way that may give the ranks different numbers of batches.
        self.may_be_uneven = False
        #: The warning to give if the loader's own `DistributedSampler` repeats or drops items.
        self.repeating: str | None = None
        self.samplers: list[ShardedBatchSampler] = []
        #: The library's stream that has been told to read only this rank's part, if any.
        self.divided = streams.divide(self.loader, self.members, spec, is_wanted=by_library)
        for each in self.loaders.values():
            self._replace_sampler(each)

        if is_stored:
            self.split = Split.LIST
        elif self._is_distributed():
            self.split = Split.ALREADY
            for sampler in self.samplers:
                sampler.prepare(None)
        elif reason := self._obstacle():
            self.read_whole(reason)
        else:
            self.split = Split.INDICES

    def _replace_sampler(self, loader: data.DataLoader[Any]) -> None:
        objects.put(loader, "in_order", True)  # `gather`, padding and a saved place all know a batch only by its step
        if not isinstance(loader.dataset, data.IterableDataset):
            name = dataloader.index_source(loader)
            self.samplers.append(ShardedBatchSampler(getattr(loader, name)))
            objects.put(loader, name, self.samplers[-1])
        for name, value in objects.attributes(loader).items():
            # That iterator is the caller's, and may have drawn its order from a generator that differs by rank.
            if isinstance(value, dataloader.LoaderIterator):
                objects.put(loader, name, dataloader.restarted(loader))

    def read_whole(self, reason: str) -> None:
        self.split = Split.STREAM
        for sampler in self.samplers:
            sampler.spec = ShardSpec()
        if self.spec.world_size > 1:
            warn(
                f"Every rank reads all of this {self.name} and keeps one batch in {self.spec.world_size}, because "
                f"{reason}. If it gives each rank its own items already, say so with `splits_by_rank = True` on "
                "the loader or its dataset."
            )

    def _obstacle(self) -> str | None:
        """Returns why the indices cannot be split.

        If they can, it gives the sampler this rank's spec and returns None.
        """
        if isinstance(self.loader, data.DataLoader) and isinstance(self.loader.dataset, data.IterableDataset):
            return "its dataset is a stream"
        if len(self.loaders) != 1:
            return f"it holds {len(self.loaders)} DataLoaders" if self.loaders else "no DataLoader was found in it"
        if not self.samplers:
            return "the dataset of its DataLoader is a stream"
        sampler = self.samplers[0]
        if self.by_index:
            sampler.spec = self.spec
            return None
        for path, in_sampler in self.copies.iterators.items():
            if not in_sampler:
                return f"{path} is an iterator that has already begun"
        # The loader's own code stands between the sampler and the caller. If the loader's length follows the sampler's,
        # it yields one batch for each of the sampler's.
        before = length(self.loader), length(sampler)
        sampler.spec = self.spec
        if before[0] != before[1] or length(self.loader) != length(sampler):
            return "its length does not follow that of its sampler"
        if before[0] is None and not isinstance(self.loader, data.DataLoader):
            return "it has no length to show that it yields one batch for each of its DataLoader's"
        return None

    def _is_distributed(self) -> bool:
        """Whether the loader splits itself by rank. It raises if only some of the DataLoaders in it do."""
        parts = self.members | {f"{path}.dataset": each.dataset for path, each in self.loaders.items()}
        found = [*self.copies.shares, *(path for path, part in parts.items() if self._splits(path, part))]
        if not found:
            return False
        for path in self.loaders:
            if not any(_within(path, other) or _within(other, path) for other in found):
                raise ValueError(
                    f"Cannot shard this {self.name}: {found[0]} is split by rank already, and {path} is not. "
                    "Call shard() on each DataLoader before you combine them."
                )
        self.may_be_uneven = any(
            path in parts and not isinstance(parts[path], data.DistributedSampler) for path in found
        )
        return True

    def _splits(self, path: str, part: Any) -> bool:
        if part is self.divided:
            return True
        said = objects.attributes(part).get("splits_by_rank")
        if said is None and hasattr(type(part), "splits_by_rank"):
            said = part.splits_by_rank
        if said is not None:  # a library's stream that was built for one device would split itself into one part
            return bool(said) and not streams.is_for_one_device(part)
        if issubclass(type(part), AlreadySharded) or streams.splits_by_rank(part):
            return True
        rank, size = dataloader.stored_rank(part)
        if rank is None or size is None or size < 2:
            return False
        what = f"{path} ({type(part).__name__})"
        if (rank, size) != (self.spec.rank, self.spec.world_size):
            warn(
                f"{what} was made for rank {rank} of {size}, and this is rank {self.spec.rank} of "
                f"{self.spec.world_size}. It is not split again. Make it in the rank, or let shard() do the splitting."
            )
        elif not isinstance(part, data.DistributedSampler):
            warn(
                f"{what} has a rank and a world size, so it is taken to split by rank, and is not split again. "
                "Set `splits_by_rank` on it to True to confirm that, or to False to have it split."
            )
        elif (length(getattr(part, "dataset", None)) or 0) % size:
            self.repeating = (
                f"{what} repeats or drops items to give the ranks equal shares, so this pass cannot be exact. "
                "Leave it out, and let shard() split the loader."
            )
            if self.spec.uneven == "exact":
                warn(self.repeating)
        return True

    def __len__(self) -> int:
        if self.split is Split.ALREADY or (self.split is Split.INDICES and not self.by_index):
            return len(self.loader)
        if self.by_index:
            # A subclass's own `__len__` may know nothing of the sharded sampler.
            steps = length(self.samplers[0])
            return self.spec.steps(len(self.copies.original)) if steps is None else steps
        return self.spec.steps(len(self.loader))

    def total(self) -> int | None:
        """Returns the number of batches of all ranks together, or None if the loader has no length."""
        # Counting may make a custom sampler draw its order, which must happen under the pass's seed.
        if self.has_custom_sampler() and self.split is not Split.ALREADY:
            return None if length(self.samplers[0]) is None else self.samplers[0].total()
        return length(self.loader if self.split is Split.LIST else self.copies.original)

    def padded_step(self, *, is_running: bool = False) -> int | None:
        """Returns the step in which this rank repeats a batch, if any. A running sampler knows it without a length."""
        if not self.spec.pads or self.split is Split.ALREADY:
            return None
        if is_running and self.split is Split.INDICES:
            return self.samplers[0].padded_step
        own = self.spec.exact().steps(total := self.total() or 0)
        return own if own < self.spec.steps(total) else None

    def arrangement(self) -> Arrangement:
        if self.split is not Split.ALREADY:
            return "in turn"
        has_one_reader = all(each.num_workers <= 1 for each in self.loaders.values())
        return "by rank" if self.divided is not None and has_one_reader else "unknown"

    def transforms(self) -> list[Any]:
        """Returns the objects whose generators augment, and so must differ by rank.

        A stream is left out. Its generators make its order, which must be the same in all ranks.
        """
        loaders = self.loaders.values() if self.split is not Split.STREAM and not self.may_be_uneven else ()
        return [part for each in loaders for part in (each.dataset, each.collate_fn)]

    def has_custom_sampler(self) -> bool:
        return self.by_index and not self.samplers[0].is_standard()

    def may_shuffle(self) -> bool:
        if self.by_index:
            return type(self.samplers[0].leaf()) is not data.SequentialSampler
        return self.split is not Split.LIST

    def listed(self) -> Iterator[Any]:
        return (self.loader[position] for position in self.spec.positions(len(self.loader)))

    def kind(self) -> tuple[object, ...]:
        """Returns values that tell this loader from the program's others, and that are the same in every rank."""
        kind: list[object] = [self.name, *(type(sampler.leaf()).__name__ for sampler in self.samplers)]
        for loader in self.loaders.values():
            kind += [type(loader.dataset).__name__, loader.batch_size]
            if self.samplers and self.split is not Split.ALREADY:
                kind.append(length(loader.dataset))
        return tuple(kind)


def _within(path: str, outer: str) -> bool:
    return path == outer or path.startswith((f"{outer}.", f"{outer}["))


def length(obj: Any) -> int | None:
    try:
        return len(obj)
    except (TypeError, ValueError, NotImplementedError):  # PyG's DynamicBatchSampler raises ValueError
        return None
