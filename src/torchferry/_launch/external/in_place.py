"""Runs a task on the caller's own objects, and leaves those as a local launch would.

A local rank works on copies. So all ranks start alike, and the caller's objects change only through the write-back.
Here nothing is copied, and each rank has built its own model from its own random state. So the ranks first take rank
0's seed and weights. After the call a snapshot undoes its changes, such as a move to the GPU or sharding, and the usual
write-back then applies rank 0's state in every rank.
"""

import contextlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from torchferry import _context
from torchferry._compat import sharding
from torchferry._devices import rng
from torchferry._graph.edges import LinkWalk
from torchferry._graph.tensors import is_dense
from torchferry._launch import failures, groups, rescue, stopper
from torchferry._launch.external import session, trials
from torchferry._launch.task import Observations, Outcome, Task
from torchferry._pickling.pack_context import Reduced, Route
from torchferry._sending import collectives
from torchferry._writeback import placement, transfer, weights
from torchferry._writeback.inventory import Inventory, Outline
from torchferry._writeback.links import Reader, Scope
from torchferry._writeback.snapshot import CallSnapshot


class _Offer(NamedTuple):
    """What a rank tells the others before the call."""

    seed: int
    #: A hash that is equal in ranks whose modules have the same shapes.
    shapes: int
    #: From rank 0, if there is to be a write-back: the links of its outline, by which the others number their objects.
    links: bytes
    #: From rank 0, for a default write-back: the digests of its weights before the call.
    digests: weights.Digests | None
    trials: list[trials.TrialOffer]


def run(task: Task, models: list[Any], here: _context.RankInfo, backend: str, limits: groups.TimeLimits) -> list[Any]:
    """Returns each rank's result, and writes back. `models` are those that the task moves to its device."""
    roots = {"<models>": models} if task.scope is None else task.roots()
    own = Inventory.take(roots, task.scope or Scope(follows_code=False))
    if task.scope is not None and not transfer.is_needed(own):
        task.scope = None
    # They are sorted because a set of modules has another order in each process.
    stateful = sorted(own.stateful(), key=own.walk.path)
    tensors = list(filter(is_dense, placement.tensors(stateful)))
    # What the script has sharded itself has no whole to return to, so each rank keeps what it has done to its part.
    if keeps_changes := task.scope is not None and any(map(sharding.is_dtensor, placement.tensors(stateful))):
        task.scope = task.advice = None
    running = trials.running()

    with contextlib.ExitStack() as undo:
        joined = session.Session(here, backend, limits, _offer(task, own, tensors, running), undo)
        task.seed, are_alike = joined.offers[0].seed, len({each.shapes for each in joined.offers}) == 1
        if task.scope is not None and not are_alike:
            if not task.scope.is_default:
                raise ValueError(
                    "write_back=True gives every rank the state of rank 0, but the ranks' models have different "
                    "shapes. Build the same model in every rank, or leave write_back out and return what you need."
                )
            task.scope = None
        trials.check([each.trials for each in joined.offers])
        snapshot, random_state, state = CallSnapshot(own, undoable=True), rng.GlobalState.capture(), b""
        sender, has_begun = transfer.Sender(roots, task.scope, snapshot if task.scope else None), False

        def pack(outcome: Outcome, substitutes: Mapping[int, Reduced]) -> tuple[bool, bytes, Observations | None]:
            nonlocal state
            state = joined.classes.pack(outcome.state, Route.EXTERNAL_RESULT, dict, substitutes)
            result = joined.classes.pack(outcome.result, Route.EXTERNAL_RESULT, outcome.roots, substitutes)
            return bool(outcome.state.shards), result, outcome.observations

        def call() -> tuple[bool, bytes, Observations | None]:
            nonlocal has_begun
            task.set_up()
            # Each rank has built its modules from its own random state. Modules of different shapes are meant to
            # differ.
            for tensor in tensors if are_alike else ():
                collectives.broadcast(tensor, 0)
            has_begun = True
            with trials.shared(running):
                return task.perform(sender, own.tracked(), pack)

        def rescued(is_source: bool) -> bytes:
            rescue.pack(task, sender, is_source, pack)
            return state

        try:
            has_shards, packed, observations = zip(*joined.run(call), strict=True)
        except BaseException as error:
            if task.scope is not None:
                _rescue(joined, snapshot, rescued if has_begun else None, error)
            elif not keeps_changes:
                snapshot.undo()
            raise
        finally:
            random_state.restore()
        if not keeps_changes:
            snapshot.undo()
        outline = None if task.scope is None else Outline(task.scope, joined.offers[0].links)
        receiver = transfer.Receiver(Inventory.match(outline, roots) if outline else None, joined.offers[0].digests)
        with receiver.receiving():
            states = list(map(joined.classes.unpack, joined.all_gather(state) if task.scope or any(has_shards) else ()))
            results = list(map(joined.classes.unpack, packed))
    task.review(observations, receiver.finish(states, results), in_place=True)
    return results


def _offer(task: Task, own: Inventory, tensors: list[torch.Tensor], running: list[Any]) -> _Offer:
    shapes = hash(tuple((*tensor.shape, tensor.element_size()) for tensor in tensors))
    scope = task.scope if _context.rank() == 0 else None
    digests = weights.digests(LinkWalk(own.roots, Reader(scope).searched)) if scope and scope.is_default else None
    return _Offer(task.seed, shapes, own.outline.links if scope else b"", digests, list(map(trials.offer, running)))


def _rescue(
    joined: session.Session, snapshot: CallSnapshot, rescued: Callable[[bool], bytes] | None, error: BaseException
) -> None:
    """Gives every rank the last whole step. If one has died, each of the others keeps its own."""
    own, rank, state = snapshot.inventory, _context.rank(), b""
    standing = stopper.here().standing()
    standings = joined.meet_again(standing._replace(is_sound=standing.is_sound and rescued is not None))
    source = rescue.choose_source(standings, own.outline.scope, error)
    try:
        if rescued is not None and source is not None and standings[rank].is_sound:
            state = pickle.dumps((own.outline.links if rank == source else b"", rescued(rank == source)))
    except Exception as problem:
        failures.add_note(error, f"This rank's state could not be packed. {type(problem).__name__}: {problem}")
    snapshot.undo()
    if source is not None:
        received = dict(enumerate(joined.all_gather(state))) if len(standings) > 1 else {rank: memoryview(state)}
        sent = {number: pickle.loads(data) for number, data in received.items() if data}
        outline = Outline(own.outline.scope, sent[source][0]) if source in sent else own.outline
        receiver = transfer.Receiver(Inventory.match(outline, own.roots), joined.offers[0].digests)
        states = ((number, joined.classes.unpack(data)) for number, (_, data) in sent.items())
        rescue.apply(receiver, states, standings, source, error)
