"""Sends a rank's changes with its result, and applies them in the caller.

A change may mention a copy of one of the caller's objects, and the caller must get its original there. A reducer cannot
do that, since pickle asks no reducer about lists and dictionaries. Only `persistent_id` sees every object, so the
changes are written by a pickler of their own, inside the result's.

A long run must not be lost because one attribute cannot cross. So the changes that make up the models are packed and
unpacked ahead of the rest, and a change that fails is left out with a warning.
"""

import contextlib
import contextvars
import dataclasses
import io
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
from torch.utils import data

from torchferry import _context
from torchferry._compat import sharding as compat
from torchferry._data import is_share
from torchferry._devices import accelerator
from torchferry._graph.edges import LinkWalk
from torchferry._graph.snapshot import Change
from torchferry._pickling import packing, pickler
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal, Route
from torchferry._pickling.registry import adapter
from torchferry._pickling.tensors import reserve_hook_ids
from torchferry._state.sender import attempt
from torchferry._util import objects
from torchferry._util.temporarily import setting
from torchferry._util.user_warnings import WriteBackWarning, listed, warn
from torchferry._writeback import placement, sharding, weights
from torchferry._writeback.inventory import Inventory
from torchferry._writeback.links import Reader, Scope
from torchferry._writeback.snapshot import CallSnapshot

T = TypeVar("T")

#: This text is sent in place of a rank's accelerator device, and arrives as the device of the caller's model.
_HOME = "the device of the caller's model"
_PARTLY_NATIVE = "It keeps state in native code, which cannot be set from another process. Return what you need of it."
_wrapped_attribute = objects.cached_by_class(compat.wrapped_attribute)


@dataclasses.dataclass
class _Sequence:
    """Arrives as a list of its parts, which ends with an exception if one of them could not be rebuilt."""

    parts: list[object]
    numbers: Mapping[int, int]


class _ReferencePickler(pickler.Pickler):
    """Writes a number for each numbered object, and for a wrapper such as DDP only what it wraps."""

    numbers: Mapping[int, int]

    def persistent_id(self, obj: Any) -> object:
        if (number := self.numbers.get(id(obj))) is not None:
            return number
        if (cls := type(obj)) is torch.device:
            return _HOME if accelerator.is_accelerator(obj) else None
        if data.DistributedSampler in cls.__mro__ or is_share(obj):
            # The next call would send it to every rank, and they would all read rank 0's share.
            raise Refusal("unsupported", "It is one rank's share of the data.", "")
        # Pickle does not call `persistent_id` on an id itself. Inside a list, the wrapped object can still become a
        # number.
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
    #: Only one rank sends this. It is two dictionaries of changes by position: first those that are sure to cross or
    #: that make up a model, and then the rest.
    changes: Any = None
    #: The paths of what could not be sent, each with the reason.
    left: tuple[str, ...] = ()
    #: Whether the models cannot come back whole. Then `changes` has each model's `state_dict`, or nothing.
    is_refused: bool = False
    #: The digests of the final weights. They are sent only for a default write-back on several ranks.
    digests: weights.Digests | None = None


class Withheld(NamedTuple):
    """What a default write-back has left as it was."""

    #: The models whose weights differ by rank.
    differing: set[str]
    #: Why no model could come back, if none could.
    reasons: list[str]


class Sender:
    """Packs a rank's changes with its result.

    It is made before the call, and is given a snapshot if this rank may have to send its changes.
    """

    def __init__(self, roots: Mapping[str, object], scope: Scope | None, snapshot: CallSnapshot | None = None) -> None:
        self._roots, self._scope, self._snapshot = roots, scope, snapshot
        self._reader = Reader(scope or Scope())

    def pack(self, result: object, pack: Callable[[FinalState, dict[int, Reduced]], T], *, is_source: bool) -> T:
        """Returns `pack(state, substitutes)`. The substitutes replace sharded values, in the state and in the result.

        If a default write-back cannot be packed, this tries again without it, so that the result still arrives.
        """
        try:
            with contextlib.ExitStack() as undo:
                return pack(*self._outgoing(result, undo, is_source, None))
        except Exception as error:
            if self._scope is None or not self._scope.is_default:
                raise
            refusal = f"{type(error).__name__}: {error}"
        with contextlib.ExitStack() as undo:  # if the result was at fault, this raises again
            return pack(*self._outgoing(result, undo, is_source, refusal))

    def releasing_sharded(self) -> contextlib.AbstractContextManager[None]:
        """Returns a block in which the snapshot lets go of each parameter that a shard replaces.

        Use it only for a call on copies, whose parameters need not be put back.
        """
        return compat.on_replaced_by_shard(self._snapshot.release) if self._snapshot else contextlib.nullcontext()

    def end_unfinished_step(self) -> None:
        """Resets FSDP's modules, which hold whole weights in place of shards after an exception in a step."""
        for obj in self._walk():
            if issubclass(type(obj), torch.nn.Module):
                compat.forget_unfinished_step(obj)

    def _walk(self) -> LinkWalk:
        return LinkWalk(self._roots if self._scope else {}, self._reader.searched)

    def _outgoing(
        self, result: object, undo: contextlib.ExitStack, is_source: bool, refusal: str | None
    ) -> tuple[FinalState, dict[int, Reduced]]:
        """Returns the state and the substitutes. `refusal` says why no model can be sent, if that is known already."""
        shards, digests = sharding.Shards(undo), None
        if self._scope is not None and refusal is None:
            # The weights need room twice: in the payload, and in the caller's own tensors.
            if self._scope.is_default and 2 * weights.size_of(self._walk()) > psutil.virtual_memory().available:
                refusal = "The machine's free memory would not hold it."
            else:
                shards.collect(walk := self._walk(), in_result=False)
                digests = weights.digests(walk) if self._scope.is_default and _context.world_size() > 1 else None
        if type(result) not in objects.SCALARS:
            shards.collect(LinkWalk({"result": result}, Reader(Scope(follows_code=False)).searched), in_result=True)
        substitutes = {key: whole.__reduce__() for key, whole in shards.wholes.items()}
        state = FinalState(shards.own, digests=digests)
        if shards.flattened:
            why = "FullyShardedDataParallel has flattened it. Shard with `fully_shard`, or save a checkpoint."
            refusal = f"{shards.flattened[0]}: {why}"
        if refusal is not None:
            state = state._replace(left=(refusal,), is_refused=True)
        elif is_source and self._snapshot is not None:
            state = self._with_changes(state, self._snapshot, shards, substitutes)
        return state, substitutes

    def _with_changes(
        self, state: FinalState, snapshot: CallSnapshot, shards: sharding.Shards, substitutes: dict[int, Reduced]
    ) -> FinalState:
        """Returns `state` with the snapshot's changes. One that cannot cross is left out, and named in `left`."""
        found, native_owners = snapshot.changes(shards.wholes)
        inventory, changes = snapshot.inventory, dict(enumerate(found))
        failed: dict[int, Exception] = {}

        def sift(positions: list[int]) -> None:
            """Adds the changes that cannot be packed to `failed`. It halves the list, since few of them fail."""
            plan = attempt(Route.RESULT if _context.process.parent else Route.EXTERNAL_RESULT)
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
        left += tuple(f"{path}: {_PARTLY_NATIVE}" for path in sorted(native_owners))
        if not inventory.outline.scope.everything and any(snapshot.is_part_of_model(changes[at]) for at in failed):
            owners = placement.find(self._roots.values())
            states = [
                obj.state_dict(keep_vars=True) if isinstance(obj, torch.nn.Module) else obj.state_dict()
                for obj in owners
            ]
            return state._replace(changes=_Sequence([states], {}), left=left, is_refused=True)
        essential: dict[int, Change] = {}
        rest: dict[int, Change] = {}
        for at in sorted(changes.keys() - failed.keys()):
            (rest if at in doubtful and not snapshot.is_part_of_model(changes[at]) else essential)[at] = changes[at]
        return state._replace(changes=_Sequence([essential, rest], snapshot.numbers), left=left)


class Receiver:
    """Applies the changes in the caller. Unpack the states and results inside `receiving`, and then call `finish`.

    Args:
        starting: The digests of the weights that the ranks started from, if those are not the inventory's.
    """

    def __init__(self, inventory: Inventory | None, starting: weights.Digests | None = None) -> None:
        self._inventory, self._starting, self._wholes = inventory, starting, sharding.Wholes()
        self.objects = {} if inventory is None else inventory.objects
        self._homes = [] if inventory is None else placement.homes(inventory.stateful())
        self.device = next((device for _, device in self._homes), torch.device("cpu"))

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        with setting(_RECEIVER, self), setting(sharding.RECEIVING, self._wholes):
            yield

    def finish(self, states: Sequence[FinalState], results: list[Any]) -> Withheld:
        """Joins the shards and applies the changes, which are in the first state.

        The other states come from the ranks whose weights must agree with those of the first.
        """
        broken, withheld = self._wholes.fill(), Withheld(set(), [])
        if self._inventory is not None:
            paths = [key.path for key in broken if not key.in_result]
            withheld = self._write_back(self._inventory, states, paths, results)
        if path := next((key.path for key in broken if key.in_result), None):
            raise RuntimeError(
                f"`{path}` is sharded, and the results do not make it whole. Return it from every rank "
                "under the same path, or call its `full_tensor()` in every rank and return that."
            )
        return withheld

    def _write_back(
        self, inventory: Inventory, states: Sequence[FinalState], broken: list[str], results: list[Any]
    ) -> Withheld:
        state, scope = states[0], inventory.outline.scope
        essential, rest, *_ = [*list(state.changes or ()), None, None]
        cause = next((part for part in (essential, rest) if isinstance(part, Exception)), None)
        if state.is_refused or broken or essential is cause:
            why = [*state.left, *(f"{path}: The ranks' shards do not make it whole." for path in broken)]
            if scope.is_default:
                return Withheld(set(), why or [f"{type(cause).__name__}: {cause}"])
            error = RuntimeError(
                "Rank 0's model cannot come back whole, so the caller's objects are as they were. This error's "
                f"`results` has what the ranks returned, and `states` any `state_dict` that could cross.{listed(why)}"
            )
            vars(error).update(results=results, states=essential if isinstance(essential, list) and not broken else [])
            raise error from cause
        differing, skipped = self._compare(inventory, states)
        changes = [change for _, change in sorted((essential | ({} if cause else rest)).items())]
        self._apply(inventory, [each for each in changes if id(self.objects.get(each.number)) not in skipped])
        if cause is not None:
            text = (
                "The ranks have finished and the model has their weights, but the rest of their state could not be "
                "rebuilt in this process. Have the ranks delete the attribute at fault, or `__getstate__` leave it out."
            )
            if scope.everything:  # a trainer is of no use without the rest
                raise RuntimeError(text) from cause
            warn(f"{text}\n  {type(cause).__name__}: {cause}", WriteBackWarning)
        if state.left:
            text = "What rank 0 put here cannot be sent back, so these are as they were:"
            warn(text + listed(state.left), WriteBackWarning)
        return Withheld(differing, [])

    def _compare(self, inventory: Inventory, states: Sequence[FinalState]) -> tuple[set[str], set[int]]:
        """Returns the paths of the models that differ by rank, and the ids of their parts."""
        first, *others = (state.digests or {} for state in states)
        if not weights.differing(others, first):
            return set(), set()
        walk = LinkWalk(inventory.roots, Reader(inventory.outline.scope).searched)
        # A rank that has left a weight alone does not contradict the first, which may keep an average by itself.
        paths = weights.differing(others, first | (self._starting or weights.digests(walk)))
        return paths, weights.parts_of(paths, walk, inventory)

    def _apply(self, inventory: Inventory, changes: list[Change]) -> None:
        for change in changes:
            if change.number in self.objects:
                change.how(self.objects[change.number], change.key, change.value)
        for module, device in self._homes:
            if any(tensor.device != device and not tensor.is_meta for tensor in placement.tensors([module])):
                accelerator.move(module, device)
        placement.follow_parameters(inventory.stateful())


def is_needed(inventory: Inventory) -> bool:
    """Returns False for a default write-back that has no model to write to. An explicit one gets a warning."""
    if inventory.stateful():
        return True
    if not inventory.outline.scope.is_default:
        warn("write_back=True restores modules, optimizers and schedulers, and there are none. Return other state.")
    return not inventory.outline.scope.is_default


_RECEIVER: contextvars.ContextVar[Receiver] = contextvars.ContextVar("receiver")
