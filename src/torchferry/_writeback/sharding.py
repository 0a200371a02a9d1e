"""Brings back sharded state. Each rank sends its own part, and the receiver joins them into plain tensors.

No collective is needed. So it does not matter whether the function has destroyed its group, and no device ever has
to hold the whole. The parts of one value are known by its path, such as `model.head.weight`.
"""

import collections
import contextlib
import contextvars
import dataclasses
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from torchferry import _context
from torchferry._compat import sharding
from torchferry._data import to_device
from torchferry._graph.edges import LinkWalk
from torchferry._pickling.pack_context import Call, identity
from torchferry._util import objects


class Key(NamedTuple):
    """Identifies a sharded value. It is equal for that value's shards in all ranks."""

    path: str
    in_result: bool
    #: How many values have had this path so far, and the ranks that this one is spread over.
    repeat: int
    ranks: tuple[int, ...]


@dataclasses.dataclass
class TensorShard:
    """One rank's part of a `DTensor`, and where that part lies in the whole."""

    key: Key
    shape: torch.Size
    is_parameter: bool
    requires_grad: bool
    #: The index is equal in ranks that hold the same shard. The whole is made of `count` different shards.
    index: tuple[int, ...]
    count: int
    offsets: tuple[int, ...]
    values: torch.Tensor
    #: Shards that overlap are added up, and then divided by this. It is None if a sum would not give the whole.
    divisor: int | None

    @classmethod
    def of(cls, dtensor: Any, key: Key) -> "TensorShard":
        mesh, places = dtensor.device_mesh, dtensor.placements
        split = [dim for dim, place in enumerate(places) if not place.is_replicate()]
        partial = {dim: place for dim, place in enumerate(places) if place.is_partial()}
        adds_up = all(type(p).__name__ == "Partial" and p.reduce_op in ("sum", "avg") for p in partial.values())
        return cls(
            key,
            dtensor.shape,
            isinstance(dtensor, torch.nn.Parameter),
            dtensor.requires_grad and dtensor.is_leaf,
            tuple(mesh.get_coordinate()[dim] for dim in split),
            math.prod(map(mesh.size, split)),
            sharding.offsets_of(dtensor),
            dtensor.detach().to_local().cpu(),
            math.prod(mesh.size(dim) for dim, p in partial.items() if p.reduce_op == "avg") if adds_up else None,
        )

    def empty(self) -> torch.Tensor:
        whole = torch.empty(self.shape, dtype=self.values.dtype, device="cpu", requires_grad=self.requires_grad)
        return torch.nn.Parameter(whole, self.requires_grad) if self.is_parameter else whole

    def fill(self, whole: torch.Tensor, shards: list["TensorShard"]) -> bool:
        """Writes `shards` into `whole`, and returns whether they have given every element its value."""
        filled = torch.zeros(self.shape, dtype=torch.bool, device="cpu")
        for shard in (shard for shard in shards if shard.values.numel()):
            region = tuple(slice(at, at + size) for at, size in zip(shard.offsets, shard.values.shape, strict=True))
            whole.data[region] = whole.data[region] + shard.values if filled[region].any() else shard.values
            filled[region] = True
        if self.divisor not in (None, 1):
            whole.data.div_(self.divisor)
        return self.divisor is not None and bool(filled.all())


@dataclasses.dataclass
class OptimizerShard:
    """One rank's states of a `ZeroRedundancyOptimizer`, with an empty one for each parameter of another rank."""

    key: Key
    index: int
    count: int
    values: list[dict[str, Any]]

    def empty(self) -> list[dict[str, Any]]:
        return [{} for _ in self.values]

    def fill(self, whole: list[dict[str, Any]], shards: list["OptimizerShard"]) -> bool:
        for shard in shards:
            for state, values in zip(whole, shard.values, strict=True):
                state.update(values)
        return True


class Shards:
    """Collects a rank's shards after the call. Until `undo` is closed, the modules look as if never sharded."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        self._paths: collections.Counter[str] = collections.Counter()
        #: Each of these calls hands one shard to the receiver, as it is unpacked.
        self.own: list[Call] = []
        #: For the id of each sharded value, the call that arrives as the whole value.
        self.wholes: dict[int, Call] = {}
        #: The paths of parameters whose shards cannot be told apart without a collective.
        self.flattened: list[str] = []

    def collect(self, walk: LinkWalk, *, in_result: bool) -> None:
        def key(ranks: Iterable[int] = ()) -> Key:
            self._paths[path := walk.path(obj)] += 1
            return Key(path, in_result, self._paths[path], tuple(ranks))

        for obj in walk:
            if id(obj) in self.wholes:
                continue
            if issubclass(type(obj), torch.nn.Module):
                sharding.strip(obj, self._undo)
            elif sharding.is_dtensor(obj) and obj.device_mesh.get_coordinate() is not None:
                self.wholes[id(obj)] = self._send(TensorShard.of(obj, key(obj.device_mesh.mesh.flatten().tolist())))
            elif sharding.is_zero(obj):
                self.wholes[id(obj)] = self._plain_optimizer(obj, key())
            elif sharding.is_flattened(obj) and not in_result:
                self.flattened.append(walk.path(obj))

    def _send(self, shard: TensorShard | OptimizerShard) -> Call:
        self.own.append(Call(_add, _context.rank(), shard))
        return Call(_whole, shard.key)

    def _plain_optimizer(self, zero: Any, key: Key) -> Call:
        """Returns a call that arrives as the optimizer inside a `ZeroRedundancyOptimizer`, with all ranks' states."""
        weights = [weight for group in zero.param_groups for weight in group["params"]]
        own = to_device([zero.optim.state.get(weight, {}) for weight in weights], "cpu")
        whole = self._send(OptimizerShard(key, zero.rank, zero.world_size, own))
        states = collections.defaultdict(dict, {w: Call(operator.getitem, whole, at) for at, w in enumerate(weights)})
        return Call(identity, objects.duplicate(zero.optim, param_groups=zero.param_groups, state=states))


class Wholes:
    """Holds the sharded values of one call in the receiver.

    A value is made empty when a rank first mentions it, so that others can refer to it. It is filled once all ranks
    have sent their shards.
    """

    def __init__(self) -> None:
        self.shards: dict[Key, dict[Any, tuple[int, Any]]] = collections.defaultdict(dict)
        self.values: dict[Key, Any] = {}

    def fill(self) -> list[Key]:
        """Fills each value from its shards, and returns the keys of the values that stay incomplete."""
        broken = []
        for key, whole in self.values.items():
            first, *_ = shards = [shard for _, (_, shard) in sorted(self.shards.pop(key).items())]
            if len(shards) != first.count or not first.fill(whole, shards):
                broken.append(key)
        return broken


RECEIVING: contextvars.ContextVar[Wholes] = contextvars.ContextVar("wholes")


def _add(rank: int, shard: TensorShard | OptimizerShard) -> None:
    """Runs in the receiver, and stores a shard. If several ranks hold the same shard, the lowest rank's is kept."""
    known = RECEIVING.get().shards[shard.key]
    if rank <= known.get(shard.index, (rank,))[0]:
        known[shard.index] = rank, shard


def _whole(key: Key) -> Any:
    """Runs in the receiver, and returns the one object for this key, which may still be empty."""
    wholes = RECEIVING.get()
    if key not in wholes.values:
        wholes.values[key] = next(iter(wholes.shards[key].values()))[1].empty()
    return wholes.values[key]
