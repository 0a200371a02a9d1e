"""Brings the ranks' outputs together, in the order that one device would give.

`gather` gets plain lists, which do not say whether their pass repeated batches or how it dealt them out. So each pass
notes its number of steps and its *sort* here, and `gather` matches the length of its list against those. The sort is
"pad" or "drop" if the pass repeated or left out batches, and otherwise its `Arrangement`.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch

from torchferry import _context
from torchferry._data.batch_sampler import ShardSpec
from torchferry._sending import collectives
from torchferry._util.user_warnings import warn

Output = TypeVar("Output")
#: Where the ranks' batches stand in the order of one device. That is "unknown" if the loader splits itself.
Arrangement = Literal["in turn", "by rank", "unknown"]


class PassHistory(_context.CallState):
    """The passes of this process, by which `gather` tells what its outputs came from."""

    def __init__(self) -> None:
        #: The steps of the latest pass of each sort, oldest first.
        self.latest: dict[str, int] = {}
        #: The steps of every exact pass so far.
        self.exact_steps: set[int] = set()
        #: How many passes have been begun.
        self.begun = 0
        #: Whether a share has indices, so that a loader may have batched its items.
        self.has_indexed_share = False

    def note(self, sort: str, steps: int) -> None:
        self.latest.pop(sort, None)
        self.latest[sort] = steps
        if sort == "in turn":
            self.exact_steps.add(steps)

    def sort_of(self, count: int) -> str | None:
        """Returns the sort of pass that gave this rank `count` outputs, or "surplus" if none had that many steps."""
        for sort, steps in reversed(self.latest.items()):
            if steps == count:
                return sort
        if self.has_indexed_share and "in turn" not in self.latest and count > 1:
            return "unknown"
        # One output from each rank, such as a total, has no order to lose.
        is_surplus = count > max(self.latest.get("in turn", count), 1) and count not in self.exact_steps
        return "surplus" if is_surplus else None


def passes_begun() -> int:
    """Returns how many passes over shares this process has begun."""
    return _context.process.state(PassHistory).begun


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
    own_sort = _context.process.state(PassHistory).sort_of(len(mine))
    by_rank, sorts = zip(*collectives.all_gather((mine, own_sort), {"outputs": mine}), strict=True)
    counts = [len(theirs) for theirs in by_rank]
    for sort, harm in (("pad", "repeated"), ("drop", "left out")):
        if sort in sorts and len(set(counts)) == 1:
            raise ValueError(
                f"These outputs come from a pass with uneven={sort!r}, which {harm} some batches. "
                "Evaluate on shard(loader, uneven='exact')."
            )
    if set(sorts) - {None} == {"by rank"}:
        return list(itertools.chain(*by_rank))
    if set(sorts) - {None} == {"unknown"}:
        warn(
            "These outputs come from a loader that splits itself by rank, so the one-device order is not known. "
            "They are listed by step, and by rank within a step, with whatever that loader has repeated."
        )
    elif counts != [ShardSpec(rank, len(counts)).steps(sum(counts)) for rank in range(len(counts))]:
        raise ValueError(
            f"The ranks have {counts} outputs, which no exact pass gives, so their order is not known. "
            "Keep one output for each batch, not for each item, and None for a batch that has none."
        )
    if not any(sorts) and not passes_begun() and min(counts) > 1 and _are_equal_tensors(by_rank):
        warn(
            "Every rank has given the same outputs, so each is here several times. If every rank went through the "
            "whole loader, loop over shard(loader)."
        )
    if "surplus" in sorts:
        warn(
            f"A rank has more outputs than its last exact pass had batches, so these {sum(counts)} may not be in the "
            "one-device order. Keep one output for each batch, not for each item: `append`, and not `extend`."
        )
    return by_step(by_rank)


def _are_equal_tensors(by_rank: Sequence[Sequence[Any]]) -> bool:
    """Compares only each rank's first and last output, since the answer decides no more than a warning."""
    ends = [(outputs[0], outputs[-1]) for outputs in by_rank]
    return all(
        type(ours) is type(theirs) is torch.Tensor and ours.layout is torch.strided and ours.cpu().equal(theirs.cpu())
        for pair in ends[1:]
        for ours, theirs in zip(ends[0], pair, strict=True)
    )


def by_step(by_rank: Sequence[Sequence[Output]]) -> list[Output]:
    """Lists the ranks' outputs by step, and by rank within a step. For an exact pass that is the one-device order."""
    gap: Any = object()
    return [output for step in itertools.zip_longest(*by_rank, fillvalue=gap) for output in step if output is not gap]
