"""Sends what a call has left in a rank, and applies it. Wherever it mentions a copy, the caller gets its original.

That takes a pickler of its own within the result's, since only `persistent_id` is asked about lists and dictionaries.
"""

import contextlib
import contextvars
import dataclasses
import io
import pickle
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import data

from torchferry import _context
from torchferry._compat import sharding as compat
from torchferry._data import is_share
from torchferry._devices import accelerator
from torchferry._pickling import packing, pickler
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal, Route
from torchferry._pickling.registry import adapter
from torchferry._pickling.tensors import reserve_hook_ids
from torchferry._util import objects
from torchferry._util.user_warnings import WriteBackWarning, listed, warn
from torchferry._writeback import placement, sharding
from torchferry._writeback.inventory import Inventory
from torchferry._writeback.links import LinkWalk, Reader, Scope
from torchferry._writeback.snapshot import Change, Snapshot

_HOME = "the device of the caller's model"
_wrapped_attribute = objects.cached_by_class(compat.wrapped_attribute)


@dataclasses.dataclass
class _Sequence:
    """Arrives as a list of its parts, which ends with an exception if one of them could not be rebuilt."""

    parts: list[object]
    numbers: Mapping[int, int]


class _ReferencePickler(pickler.Pickler):
    numbers: Mapping[int, int]

    def persistent_id(self, obj: Any) -> object:
        if (number := self.numbers.get(id(obj))) is not None:
            return number
        if (cls := type(obj)) is torch.device:
            return _HOME if accelerator.is_accelerator(obj) else None
        if data.DistributedSampler in cls.__mro__ or is_share(obj):
            # The next call would send it to every rank, and they would all read rank 0's share.
            raise Refusal("unsupported", "It is one rank's share of the data.", "")
        return (name := _wrapped_attribute(cls)) and [getattr(obj, name)]


class _ReferenceUnpickler(pickle.Unpickler):
    def persistent_load(self, reference: Any) -> Any:
        receiver = _RECEIVER.get()
        if isinstance(reference, int):
            return receiver.objects[reference]
        return receiver.device if reference == _HOME else reference[0]


@adapter(f"{__name__}._Sequence")
def _reduce_sequence(sequence: _Sequence, ctx: PackContext) -> Reduced:
    reserve_hook_ids(ctx)
    writer = _ReferencePickler(stream := io.BytesIO(), ctx)
    writer.numbers = sequence.numbers
    for part in sequence.parts:
        writer.dump(part)
    return _load_sequence, (stream.getvalue(), len(sequence.parts))


def _load_sequence(stream: bytes, count: int) -> list[Any]:
    reader, parts = _ReferenceUnpickler(io.BytesIO(stream)), []
    try:
        with warnings.catch_warnings():  # torch has deprecated a class that each of Lightning's loops holds
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            for _ in range(count):
                parts.append(reader.load())
    except Exception as error:  # the parts before it, and the results, must not be lost with this one
        parts.append(error)
    return parts


class FinalState(NamedTuple):
    """What a rank sends ahead of its result."""

    shards: list[Call]
    #: From rank 0: the changes that are sure to cross or make up a model, and the others, each by its position.
    changes: Any = None
    #: The paths of what could not be sent, each with the reason.
    left: tuple[str, ...] = ()
    #: Whether a model would not be whole without those. Then `changes` has each model's `state_dict` instead.
    is_refused: bool = False


class Sender:
    """In a rank. It is made before the call, and rank 0's gets the snapshot."""

    def __init__(self, roots: Mapping[str, object], scope: Scope | None, snapshot: Snapshot | None = None) -> None:
        self._roots, self._scope, self._snapshot = roots, scope, snapshot

    @contextlib.contextmanager
    def outgoing(self, result: object) -> Iterator[tuple[FinalState, dict[int, Reduced]]]:
        """The state to pack inside the block, and the substitutes to pack it and the result with."""
        with contextlib.ExitStack() as undo:
            shards = sharding.Shards(undo)
            if self._scope is not None:
                shards.collect(LinkWalk(self._roots, Reader(self._scope).searched), in_result=False)
            if type(result) not in objects.SCALARS:
                walk = LinkWalk({"result": result}, Reader(Scope(follows_code=False)).searched)
                shards.collect(walk, in_result=True)
            substitutes = {key: whole.__reduce__() for key, whole in shards.wholes.items()}
            state = FinalState(shards.own)
            if shards.flattened:
                why = "FullyShardedDataParallel has flattened it. Shard with `fully_shard`, or save a checkpoint."
                state = state._replace(left=(f"{shards.flattened[0]}: {why}",), is_refused=True)
            elif self._snapshot is not None:
                state = self._with_changes(state, self._snapshot, shards, substitutes)
            yield state, substitutes

    def _with_changes(
        self, state: FinalState, snapshot: Snapshot, shards: sharding.Shards, substitutes: dict[int, Reduced]
    ) -> FinalState:
        """A finished run must not fail for an attribute that cannot cross, so such a one is left out."""
        inventory, changes = snapshot.inventory, dict(enumerate(snapshot.changes(shards.wholes)))
        failed: dict[int, Exception] = {}

        def sift(positions: list[int]) -> None:
            plan = packing.attempt(Route.RESULT if _context.process.parent else Route.EXTERNAL_RESULT)
            plan.substitutes = substitutes
            try:
                packing.trace(_Sequence([[changes[at] for at in positions]], snapshot.numbers), plan)[0].close()
            except Exception as error:
                if len(positions) == 1:
                    failed[positions[0]] = error
                else:
                    sift(positions[: len(positions) // 2])
                    sift(positions[len(positions) // 2 :])

        doubtful = {at for at, change in changes.items() if not snapshot.is_plain(change.value)}
        if doubtful:
            sift(sorted(doubtful))
        left = tuple(
            f"{inventory.walk.path(inventory.objects[changes[at].number], changes[at].link)}: "
            + (error.reason if isinstance(error, Refusal) else f"{type(error).__name__}: {error}")
            for at, error in failed.items()
            if changes[at].link not in inventory.outline.scope.optional
        )
        if not inventory.outline.scope.everything and any(snapshot.is_part_of_model(changes[at]) for at in failed):
            owners = placement.find(self._roots.values())
            states = [
                obj.state_dict(**{"keep_vars": True} if isinstance(obj, torch.nn.Module) else {}) for obj in owners
            ]
            return state._replace(changes=_Sequence([states], {}), left=left, is_refused=True)
        essential: dict[int, Change] = {}
        rest: dict[int, Change] = {}
        for at in sorted(changes.keys() - failed.keys()):
            (rest if at in doubtful and not snapshot.is_part_of_model(changes[at]) else essential)[at] = changes[at]
        return state._replace(changes=_Sequence([essential, rest], snapshot.numbers), left=left)


class Receiver:
    """In the caller. The ranks' states and results are unpacked inside `receiving`, and then handed to `finish`."""

    def __init__(self, inventory: Inventory | None) -> None:
        self._inventory, self._wholes = inventory, sharding.Wholes()
        if inventory is not None and not inventory.stateful():
            warn("write_back=True restores modules, optimizers and schedulers, and there are none. Return other state.")
        self.objects = {} if inventory is None else inventory.objects
        self._homes = [] if inventory is None else placement.homes(inventory.stateful())
        self.device = next((device for _, device in self._homes), torch.device("cpu"))

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        tokens = _RECEIVER.set(self), sharding.RECEIVING.set(self._wholes)
        try:
            yield
        finally:
            _RECEIVER.reset(tokens[0])
            sharding.RECEIVING.reset(tokens[1])

    def finish(self, states: list[FinalState], results: list[Any]) -> None:
        broken = self._wholes.fill()
        if self._inventory is not None:
            self._apply(self._inventory, states[0], [key.path for key in broken if not key.in_result], results)
        if broken:
            raise RuntimeError(
                f"`{broken[0].path}` is sharded, and the results do not make it whole. Return it from every rank "
                "under the same path, or call its `full_tensor()` in every rank and return that."
            )

    def _apply(self, inventory: Inventory, state: FinalState, broken: list[str], results: list[Any]) -> None:
        essential, rest, *_ = [*list(state.changes or ()), None, None]
        cause = next((part for part in (essential, rest) if isinstance(part, Exception)), None)
        if state.is_refused or broken or essential is cause:
            why = [*state.left, *(f"{path}: The ranks' shards do not make it whole." for path in broken)]
            error = RuntimeError(
                "Rank 0's model cannot come back whole, so the caller's objects are as they were. This error's "
                f"`results` has what the ranks returned, and `states` any `state_dict` that could cross.{listed(why)}"
            )
            vars(error).update(results=results, states=essential if isinstance(essential, list) and not broken else [])
            raise error from cause
        for _, change in sorted((essential | ({} if cause else rest)).items()):
            if change.number in self.objects:
                change.how(self.objects[change.number], change.key, change.value)
        for module, device in self._homes:
            if any(tensor.device != device and not tensor.is_meta for tensor in placement.tensors([module])):
                accelerator.move(module, device)
        placement.follow_parameters(inventory.stateful())
        if cause is not None:
            text = (
                "The ranks have finished and the model has their weights, but the rest of their state could not be "
                "rebuilt in this process. Have the ranks delete the attribute at fault, or `__getstate__` leave it out."
            )
            if inventory.outline.scope.everything:  # a trainer is of no use without the rest
                raise RuntimeError(text) from cause
            warn(f"{text}\n  {type(cause).__name__}: {cause}", WriteBackWarning)
        if state.left:
            text = "What rank 0 put here cannot be sent back, so these are as they were:"
            warn(text + listed(state.left), WriteBackWarning)


_RECEIVER: contextvars.ContextVar[Receiver] = contextvars.ContextVar("receiver")
