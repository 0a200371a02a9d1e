"""Gives a task that runs in place what a local one gets from copying: an even start, and a caller untouched."""

import datetime
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from torchferry import _context
from torchferry._compat import sharding
from torchferry._devices import rng
from torchferry._launch.external import session
from torchferry._launch.task import Observations, Outcome, Task
from torchferry._pickling.pack_context import Reduced, Route
from torchferry._transport import collectives
from torchferry._writeback import placement
from torchferry._writeback.inventory import Inventory, Outline
from torchferry._writeback.links import Scope
from torchferry._writeback.snapshot import Snapshot
from torchferry._writeback.transfer import Receiver


class _Offer(NamedTuple):
    seed: int
    #: Equal in ranks whose modules have the same shapes.
    shapes: int
    #: Those of rank 0's outline, if there is to be a write-back.
    links: bytes


def run(
    task: Task,
    models: list[Any],
    here: _context.RankInfo,
    device: torch.device,
    backend: str,
    timeout: float | None,
    group_timeout: datetime.timedelta | None,
) -> list[Any]:
    """Returns each rank's result, and writes back. `models` are those that the task moves to its device."""
    roots = {"<models>": models} if task.scope is None else task.roots()
    own = Inventory.take(roots, task.scope or Scope(follows_code=False))
    stateful = sorted(own.stateful(), key=own.walk.path)  # a set of modules has another order in each process
    weights = list(filter(placement.is_dense, placement.tensors(stateful)))
    # What the script has sharded itself has no whole to return to, so each rank keeps what it has done to its part.
    if keeps_changes := task.scope is not None and any(map(sharding.is_dtensor, placement.tensors(stateful))):
        task.scope = task.advice = None
    shapes = hash(tuple((*weight.shape, weight.element_size()) for weight in weights))
    offer = _Offer(task.seed, shapes, own.outline.links if task.scope and here.rank == 0 else b"")

    with session.join(here, device, backend, offer, timeout, group_timeout) as joined:
        task.seed, are_alike = joined.offers[0].seed, len({each.shapes for each in joined.offers}) == 1
        if task.scope is not None and not are_alike:
            raise ValueError(
                "write_back=True gives every rank the state of rank 0, but the ranks' models have different shapes. "
                "Build the same model in every rank, or leave write_back out and return what you need."
            )
        snapshot, random_state, state = Snapshot(own, undoable=True), rng.GlobalState.capture(), b""

        def pack(outcome: Outcome, substitutes: Mapping[int, Reduced]) -> tuple[bool, bytes, Observations]:
            nonlocal state
            state = joined.classes.pack(outcome.state, Route.EXTERNAL_RESULT, dict, substitutes)
            result = joined.classes.pack(outcome.result, Route.EXTERNAL_RESULT, outcome.roots, substitutes)
            assert outcome.observations is not None
            return bool(outcome.state.shards), result, outcome.observations

        def call() -> tuple[bool, bytes, Observations]:
            task.set_up()
            # Each rank has built its own modules, from its own random state. Different shapes are on purpose.
            for weight in weights if are_alike else ():
                collectives.broadcast(weight, 0)
            return task.perform(snapshot if task.scope and here.rank == 0 else None, own.tracked(), pack)

        try:
            has_shards, packed, observations = zip(*joined.run(call), strict=True)
        except BaseException:
            snapshot.undo()
            raise
        finally:
            random_state.restore()
        if not keeps_changes:
            snapshot.undo()
        outline = None if task.scope is None else Outline(task.scope, joined.offers[0].links)
        receiver = Receiver(None if outline is None else Inventory.match(outline, roots))
        with receiver.receiving():
            states = list(map(joined.classes.unpack, joined.all_gather(state) if task.scope or any(has_shards) else ()))
            results = list(map(joined.classes.unpack, packed))
    receiver.finish(states, results)
    task.review(observations, in_place=True)
    return results
