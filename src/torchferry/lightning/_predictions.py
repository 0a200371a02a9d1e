"""Brings the ranks' predictions together, as one device would have returned them."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.utils import data

from torchferry._compat import dataloader
from torchferry._data import is_share, track_indices
from torchferry._transport.bytes import dumps, loads
from torchferry._util import objects
from torchferry.lightning import _changes, _rebuilding
from torchferry.lightning._packages import Package
from torchferry.lightning._twins import SCALARS, Kind, kind_of

#: How many batches of an unsplit loader are compared among the ranks.
_COMPARED = 16


def says_it_splits(loader: Any) -> bool:
    """Whether the loader is known to give each rank its own items."""
    sampler = _rebuilding.sampler_of(loader) if isinstance(loader, data.DataLoader) else None
    if isinstance(sampler, data.DistributedSampler):
        return True
    parts = loader, getattr(loader, "dataset", None)
    return any(getattr(part, "splits_by_rank", False) is True or dataloader.splits_by_rank(part) for part in parts)


@dataclasses.dataclass(frozen=True)
class Part:
    """One rank's predictions, by loader."""

    outputs: list[list[Any]]
    #: What each loader's first batches held, or None where it is known to be split.
    inputs: list[list[object] | None]


class Predictions:
    """Follows one `predict` in a rank."""

    def __init__(self, trainer: Any) -> None:
        self._loop = trainer.predict_loop
        self._inputs: dict[int, list[object]] = {}
        self._indices: dict[int, list[Any] | None] = {}

    def unsplit(self, loader: Any, package: Package) -> Any:
        """`loader`, with the wrapper that tells a prediction writer its indices."""
        if not isinstance(loader, data.DataLoader) or not hasattr(loader.batch_sampler, "__dict__"):
            return loader
        wrapper = package["overrides.distributed:_IndexBatchSamplerWrapper"]
        return objects.duplicate(loader, batch_sampler=wrapper(loader.batch_sampler))

    def track(self, share: Any) -> Any:
        self._indices[id(share)] = track_indices(share)
        return share

    def indices(self, loader: Any) -> Any:
        found = self._indices.get(id(loader))
        return type(self._loop)._get_batch_indices(self._loop, loader) if found is None else found

    def noting(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def predict_step(batch: Any, *args: Any) -> Any:
            # Of several loaders, the index comes last. The loop's own iterator may be a batch ahead.
            index = args[-1] if self._loop.num_dataloaders > 1 and args else 0
            seen = self._inputs.setdefault(index, [])
            if len(seen) < _COMPARED and not self._is_split(self._loop._combined_loader.flattened[index]):
                seen.append(_digest(batch))
            return step(batch, *args)

        return predict_step

    def _is_split(self, loader: Any) -> bool:
        return is_share(loader) or says_it_splits(loader)

    def part(self) -> Part:
        loop = self._loop
        loaders = [] if loop._combined_loader is None else loop._combined_loader.flattened
        # A rank that has no batch skips the loop, and would still hold the predictions of an earlier call.
        outputs, loop._predictions = [[] for _ in loaders] if loop.skip else loop._predictions, []
        return Part(
            outputs, [None if self._is_split(each) else self._inputs.get(n, []) for n, each in enumerate(loaders)]
        )


def _digest(value: Any, depth: int = 6) -> object:
    """Equal for equal batches, in any process."""
    cls = type(value)
    if cls in SCALARS:
        return repr(value)
    if kind_of(cls) is Kind.TENSOR:
        return repr(_changes.checksum(value.cpu()))
    if hasattr(value, "__array_interface__"):
        return repr(value.tolist() if hasattr(value, "tolist") else value.tobytes())
    parts = (*objects.contents(value), *objects.attributes(value).values()) if depth else ()
    return [_digest(part, depth - 1) for part in parts]


def exchange(part: Part) -> list[Part]:
    """Every rank's part, in every rank."""
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, dumps(part))
    return [loads(each) for each in everyone]


def join(parts: list[Part]) -> list[list[Any]]:
    joined = []
    for index, inputs in enumerate(parts[0].inputs):
        by_rank = [part.outputs[index] for part in parts]
        if inputs is not None:
            if all(part.inputs[index] == inputs and len(part.outputs[index]) == len(by_rank[0]) for part in parts):
                by_rank = by_rank[:1]  # every rank has read all of it
            else:
                warnings.warn(
                    f"The ranks read different batches from prediction loader {index}, which torchferry did not split, "
                    "so the one-device order is not known. The predictions are listed by step, and by rank within a "
                    "step. If it splits itself by rank, say so with `splits_by_rank = True` on it or its dataset.",
                    stacklevel=2,
                )
        gap = object()
        steps = itertools.zip_longest(*by_rank, fillvalue=gap)
        joined.append([output for step in steps for output in step if output is not gap])
    return joined
