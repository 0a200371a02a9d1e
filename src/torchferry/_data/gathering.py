"""Brings the ranks' outputs together, in the order that one device would give.

`gather` gets plain lists, which do not say whether their pass repeated batches or how it dealt them out. So each pass
notes its number of steps and its *sort* here, and `gather` matches the length of its list against those. The sorts are
"exact", "pad", "drop", "by rank" (each rank read one run) and "own" (the loader split itself).
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch

from torchferry import _context
from torchferry._data.batch_sampler import ShardSpec
from torchferry._sending import collectives
from torchferry._util.user_warnings import warn

Output = TypeVar("Output")
#: Where the ranks' batches stand in the order of one device.
Arrangement = Literal["in turn", "by rank", "unknown"]
_SORTS = {"in turn": "exact", "by rank": "by rank", "unknown": "own"}


@dataclasses.dataclass
class _PassHistory(_context.CallState):
    """The passes of this process, by which `gather` tells what its outputs came from."""

    #: The steps of the latest pass of each sort, oldest first.
    latest: dict[str, int] = dataclasses.field(default_factory=dict)
    #: The steps of every exact pass so far.
    exact_steps: set[int] = dataclasses.field(default_factory=set)
    #: How many passes have been begun.
    begun: int = 0
    #: Whether a share has indices, so that a loader may have batched its items.
    has_indexed_share: bool = False


def note_start() -> None:
    _context.process.state(_PassHistory).begun += 1


def note_indexed_share() -> None:
    _context.process.state(_PassHistory).has_indexed_share = True


def passes_begun() -> int:
    """Returns how many passes over shares this process has begun."""
    return _context.process.state(_PassHistory).begun


def note_pass(steps: int, spec: ShardSpec, left_over: int, arrangement: Arrangement) -> None:
    if spec.world_size > 1:
        passes = _context.process.state(_PassHistory)
        sort = str(spec.uneven) if left_over and spec.uneven != "exact" else _SORTS[arrangement]
        passes.latest.pop(sort, None)
        passes.latest[sort] = steps
        if sort == "exact":
            passes.exact_steps.add(steps)


def gather(outputs: Iterable[Output]) -> list[Output]:
    """Returns the outputs of all ranks, in every rank, in the order that one device would have made them.

    `outputs` holds one object for each batch of an exact pass over `shard(loader)`. Every rank must call this.
    Tensors that were on another rank's accelerator arrive on this rank's.
    """
    if isinstance(outputs, (torch.Tensor, Mapping, str, bytes, int, float)):
        raise TypeError(
            f"gather() takes a list with one output for each batch, not a {type(outputs).__name__}. "
            "Join the outputs after gathering them."
        )
    mine = list(outputs)
    if _context.current().world_size == 1:
        return mine
    by_rank, sorts = zip(*collectives.all_gather((mine, _sort_of(len(mine))), {"outputs": mine}), strict=True)
    for sort, harm in (("pad", "repeated"), ("drop", "left out")):
        if sort in sorts and len({len(theirs) for theirs in by_rank}) == 1:
            raise ValueError(
                f"These outputs come from a pass with uneven={sort!r}, which {harm} some batches. "
                "Evaluate on shard(loader, uneven='exact')."
            )
    if set(sorts) - {None} == {"by rank"}:
        return list(itertools.chain(*by_rank))
    if set(sorts) - {None} == {"own"}:
        warn(
            "These outputs come from a loader that splits itself by rank, so the one-device order is not known. "
            "They are listed by step, and by rank within a step, with whatever that loader has repeated."
        )
        return by_step(by_rank)
    ordered = interleave(by_rank)
    if not any(sorts) and not passes_begun() and min(map(len, by_rank)) > 1 and _are_equal_tensors(by_rank):
        warn(
            "Every rank has given the same outputs, so each is here several times. If every rank went through the "
            "whole loader, loop over shard(loader)."
        )
    if "surplus" in sorts:
        warn(
            f"A rank has more outputs than its last exact pass had batches, so these {len(ordered)} may not be in the "
            "one-device order. Keep one output for each batch, not for each item: `append`, and not `extend`."
        )
    return ordered


def _are_equal_tensors(by_rank: Sequence[Sequence[Any]]) -> bool:
    """Compares only each rank's first and last output, since the answer decides no more than a warning."""
    ends = [(outputs[0], outputs[-1]) for outputs in by_rank]
    return all(
        type(ours) is type(theirs) is torch.Tensor and ours.layout is torch.strided and ours.cpu().equal(theirs.cpu())
        for pair in ends[1:]
        for ours, theirs in zip(ends[0], pair, strict=True)
    )


def _sort_of(count: int) -> str | None:
    """Returns the sort of pass that gave this rank `count` outputs, or "surplus" if no pass had that many steps."""
    passes = _context.process.state(_PassHistory)
    for sort, steps in reversed(passes.latest.items()):
        if steps == count:
            return sort
    if passes.has_indexed_share and "exact" not in passes.latest and count > 1:
        return "own"
    # One output from each rank, such as a total, has no order to lose.
    return "surplus" if count > max(passes.latest.get("exact", count), 1) and count not in passes.exact_steps else None


def interleave(by_rank: Sequence[Sequence[Output]]) -> list[Output]:
    """Puts the outputs of an exact pass, one for each batch and listed by rank, in the one-device order."""
    counts = [len(outputs) for outputs in by_rank]
    if counts != [ShardSpec(rank, len(counts)).steps(sum(counts)) for rank in range(len(counts))]:
        raise ValueError(
            f"The ranks have {counts} outputs, which no exact pass gives, so their order is not known. "
            "Keep one output for each batch, not for each item, and None for a batch that has none."
        )
    return by_step(by_rank)


def by_step(by_rank: Sequence[Sequence[Output]]) -> list[Output]:
    gap: Any = object()
    return [output for step in itertools.zip_longest(*by_rank, fillvalue=gap) for output in step if output is not gap]
