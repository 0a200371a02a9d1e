"""What `share.sampler` and `share.batch_sampler` return.

Scripts for DDP call `loader.sampler.set_epoch(epoch)`. The real sampler may lack that method, and the share, not the
sampler, keeps the epoch. So they get a stand-in that passes the epoch to the share and all else to the sampler.
"""

import operator
from collections.abc import Iterator
from typing import Any

from torchferry._data.batch_sampler import ShardedBatchSampler
from torchferry._data.layout import Split
from torchferry._data.loader_copy import AlreadySharded
from torchferry._data.passes import Passes


def handle(passes: Passes, sampler: Any) -> Any:
    if not isinstance(sampler, ShardedBatchSampler):
        return _SamplerHandle(passes, sampler)
    # A stream is split after its batches are loaded, so its sampler yields the whole loader's indices.
    is_whole = passes.layout.split is Split.STREAM
    return _SamplerHandle(passes, sampler.source) if is_whole else _IndexHandle(passes, sampler)


class _SamplerHandle:
    """Stands in for a sampler of the private copy. It has that sampler's class, and the share's `set_epoch`."""

    _passes: Passes
    _sampler: Any

    def __init__(self, passes: Passes, sampler: Any) -> None:
        vars(self).update(_passes=passes, _sampler=sampler)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _SamplerHandle if self._sampler is None else type(self._sampler)

    def set_epoch(self, epoch: int) -> None:
        self._passes.set_epoch(operator.index(epoch))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._sampler, name)
        return handle(self._passes, value) if name == "sampler" else value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._sampler, name, value)

    def __iter__(self) -> Iterator[Any]:
        yield from self._sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __bool__(self) -> bool:
        return self._sampler is not None


class _IndexHandle(_SamplerHandle, AlreadySharded):
    """Stands in for the sampler that feeds the loader. It yields this rank's indices, so a loader on it is split."""

    _sharded: ShardedBatchSampler

    def __init__(self, passes: Passes, sharded: ShardedBatchSampler) -> None:
        vars(self).update(_passes=passes, _sampler=sharded.source, _sharded=sharded)

    def __iter__(self) -> Iterator[Any]:
        yield from self._passes.run(indices_only=True)

    def __len__(self) -> int:
        return len(self._sharded) - (len(self._passes.layout) - self._passes.length())
