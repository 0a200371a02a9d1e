"""Bring the ranks' outputs together, in the order that one device would give."""

from __future__ import annotations

import io
import itertools
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from torchferry import _context
from torchferry._data.batch_sampler import ShardSpec
from torchferry._util.user_warnings import warn

Output = TypeVar("Output")

#: The steps of the latest pass of each sort, oldest first, so that `gather` can tell what its outputs came from.
_latest: dict[str, int] = {}
#: The steps of every exact pass so far.
_exact_steps: set[int] = set()


def note_pass(steps: int, seat: ShardSpec, left_over: int, *, in_turn: bool) -> None:
    if seat.world_size > 1:
        sort = seat.uneven if left_over and seat.uneven != "exact" else "exact" if in_turn else "own"
        _latest.pop(sort, None)
        _latest[sort] = steps
        if sort == "exact":
            _exact_steps.add(steps)


def gather(outputs: Iterable[Output]) -> list[Output]:
    """Return the outputs of all ranks, in every rank, in the order that one device would have made them.

    `outputs` holds one object for each batch of a pass over `shard(loader, uneven="exact")`. Every rank must call this.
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
    sort = _sort_of(len(mine))
    # A rank that raised here alone would leave the others waiting.
    try:
        packed, failure = _pack((mine, sort, None)), None
    except Exception as error:
        packed, failure = _pack(([], None, f"{type(error).__name__}: {error}")), error
    received = [
        torch.load(io.BytesIO(each), map_location=_to_own_device, weights_only=False) for each in _exchange(packed)
    ]
    for rank, (_, _, problem) in enumerate(received):
        if problem:
            raise pickle.PicklingError(f"gather() cannot send the outputs of rank {rank}. {problem}") from failure
    by_rank = [theirs for theirs, _, _ in received]
    by_rank[_context.current().rank] = mine

    sorts = {theirs for _, theirs, _ in received}
    for sort, harm in (("pad", "repeated"), ("drop", "left out")):
        if sort in sorts and len({len(theirs) for theirs in by_rank}) == 1:
            raise ValueError(
                f"These outputs come from a pass with uneven={sort!r}, which {harm} some batches. "
                "Evaluate on shard(loader, uneven='exact')."
            )
    if sorts == {"own"}:
        warn(
            "These outputs come from a loader that splits itself by rank, so the one-device order is not known. "
            "They are listed by step, and by rank within a step."
        )
        return _in_turn(by_rank)
    ordered = interleave(by_rank)
    if "surplus" in sorts:
        warn(
            f"A rank has more outputs than its last exact pass had batches, so these {len(ordered)} may not be in the "
            "one-device order. Keep one output for each batch, not for each item: `append`, and not `extend`."
        )
    return ordered


def _sort_of(count: int) -> str | None:
    """The sort of pass that gave this rank so many outputs."""
    for sort, steps in reversed(_latest.items()):
        if steps == count:
            return sort
    # One output from each rank, such as a total, has no order to lose.
    return "surplus" if count > max(_latest.get("exact", count), 1) and count not in _exact_steps else None


def interleave(by_rank: Sequence[Sequence[Output]]) -> list[Output]:
    """Put the outputs of an exact pass, one for each batch and listed by rank, in the one-device order."""
    counts = [len(outputs) for outputs in by_rank]
    if counts != [ShardSpec(rank, len(counts)).steps(sum(counts)) for rank in range(len(counts))]:
        raise ValueError(
            f"The ranks have {counts} outputs, which no exact pass gives, so their order is not known. "
            "Keep one output for each batch, not for each item, and None for a batch that has none."
        )
    return _in_turn(by_rank)


def _in_turn(by_rank: Sequence[Sequence[Output]]) -> list[Output]:
    gap: Any = object()
    return [output for step in itertools.zip_longest(*by_rank, fillvalue=gap) for output in step if output is not gap]


def _pack(message: object) -> bytearray:
    # Unlike plain pickle, torch.save keeps every dtype, and lets the receiver choose the device.
    try:
        torch.save(message, buffer := io.BytesIO())
    except (pickle.PicklingError, AttributeError):  # a local class or function
        torch.save(message, buffer := io.BytesIO(), pickle_module=cloudpickle)
    return bytearray(buffer.getbuffer())


def _accelerator() -> torch.device:
    device = _context.device()
    return torch.device("cuda", torch.cuda.current_device()) if device.type == "cpu" else device


def _to_own_device(storage: Any, location: str) -> Any:
    return storage.to(device=_accelerator()) if location.startswith("cuda") else None


def _exchange(mine: bytearray) -> list[bytearray]:
    """Every rank's bytes. `all_gather_object` would do, but needs numpy."""
    device = torch.device("cpu") if "cpu" in dist.get_backend_config() else _accelerator()
    sizes = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=device)
    sizes[dist.get_rank()] = len(mine)
    dist.all_reduce(sizes)
    everyone = [mine if rank == dist.get_rank() else bytearray(size) for rank, size in enumerate(sizes.tolist())]
    for rank, buffer in enumerate(everyone):
        view = torch.frombuffer(buffer, dtype=torch.uint8)
        dist.broadcast(carrier := view.to(device), rank)
        view.copy_(carrier)
    return everyone
