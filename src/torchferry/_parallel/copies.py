"""The replicas' copies of the caller's whole tensors, such as weights and inputs.

The script may write to such a tensor at any time and in any way. So each time that an operator uses a copy, the caller
compares a stamp of the memory (see `_graph.writes`) with the one that it had when the copy was sent. The first weight
that is found changed in a call takes all the other changed ones with it, in buckets, which arrive while the call goes
on.

Copies are kept by storage, so that `weight.t()` finds the copy of `weight`, and they go when the storage does.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchferry._compat import dispatch
from torchferry._graph import writes
from torchferry._parallel import group, placement, protocol
from torchferry._parallel.placement import Chunks, Geometry, Rows
from torchferry._parallel.replicas import Replicas

#: DDP's bucket size. It is large enough to hide a collective's latency, and small enough to overlap with computing.
BUCKET_BYTES = 25 << 20
#: The copies of one storage may add up to this many times its size. A scattered one counts as a quarter of it at least.
_MOST_COPIES = 2


class CopyKind(NamedTuple):
    """What the replicas need of some stretch of memory."""

    group: int
    nbytes: int
    dtype: torch.dtype
    #: How the memory is cut among the replicas, or None if each needs all of it.
    chunks: Chunks | None


class Needed(NamedTuple):
    """What the replicas need of a tensor of one geometry."""

    kind: CopyKind
    #: The tensor's geometry within its copy. `is_packed` says that the tensor itself has it, but for the offset.
    geometry: Geometry
    is_packed: bool

    @staticmethod
    def of(tensor: torch.Tensor, rows: Rows | None, replicas: Replicas) -> Needed:
        geometry = Geometry.of(tensor)._replace(offset=0)
        if not (is_packed := geometry.is_packed()):
            geometry = geometry.packed()
        nbytes = geometry.nbytes
        can_scatter = nbytes and tensor.device == replicas.device
        chunks = placement.chunks_for(geometry, rows) if rows is not None and can_scatter else None
        return Needed(CopyKind(replicas.number, nbytes, geometry.dtype, chunks), geometry, is_packed)


class Copy:
    __slots__ = ("__weakref__", "is_used", "kind", "number", "source", "stamp", "start")

    def __init__(self, replicas: Replicas, source: torch.UntypedStorage, start: int, kind: CopyKind) -> None:
        self.source, self.start, self.kind = weakref.ref(source), start, kind
        self.number = replicas.number_for(self)
        #: The stamp of the memory when it was last sent, and whether an operator has used the copy since.
        self.stamp: object = None
        self.is_used = False


class _OfStorage(dict[tuple[int, CopyKind], Copy]):
    """The copies of one storage, by their first byte and their kind, the oldest first."""

    cost = 0

    def add(self, copy: Copy, size: int) -> None:
        """Adds a copy, and drops the oldest. Or the replicas would keep every batch cut from one large tensor."""

        def cost_of(kind: CopyKind) -> int:
            return max(kind.nbytes, size // 4 if kind.chunks else 0)

        self[copy.start, copy.kind] = copy
        self.cost += cost_of(copy.kind)
        while self.cost > _MOST_COPIES * size and len(self) > 1:
            self.cost -= cost_of(self.pop(next(iter(self))).kind)


class _Weights:
    """The copies of whole tensors, in the order of their first use.

    While `is_due`, the first that is found changed is sent together with all other changed ones.
    """

    def __init__(self) -> None:
        self.copies = weakref.WeakKeyDictionary[Copy, None]()
        self.is_due = True


def expect_changes(replicas: Replicas) -> None:
    """Notes that a call begins. An optimizer may have changed all the weights since the last."""
    replicas.state(_Weights).is_due = True


def current_copy(replicas: Replicas, tensor: torch.Tensor, needed: Needed) -> Copy:
    """Sends the tensor unless the replicas have it as it is now. The caller must hold the result while it needs it."""
    kind, geometry, is_packed = needed
    if not is_packed or tensor.is_conj() or tensor.is_neg():
        tensor = placement.copy_as(tensor, geometry)
    source: Any = tensor.untyped_storage()
    start: Any = tensor.storage_offset() * tensor.itemsize
    try:
        copy: Copy = source._ferry_copies[start, kind]
    except (AttributeError, KeyError):
        known = vars(source).setdefault("_ferry_copies", _OfStorage())
        known.add(copy := Copy(replicas, source, start, kind), source.nbytes())
    if (stamp := writes.stamp(tensor, source, start, kind[1])) != copy.stamp:
        _send(replicas, copy, tensor, stamp)
    copy.is_used = True
    return copy


class _NotedCast(NamedTuple):
    """Records that a storage holds a weight in another dtype. That is true while neither stamp has changed."""

    weight: torch.Tensor
    stamps: tuple[object, object]

    @staticmethod
    def of(weight: torch.Tensor, cast: torch.Tensor) -> _NotedCast:
        stamps = (
            writes.stamp(each, each.untyped_storage(), int(each.storage_offset()) * each.itemsize, each.nbytes)
            for each in (weight, cast)
        )
        return _NotedCast(weight, (next(stamps), next(stamps)))


def note_cast(weight: torch.Tensor, cast: torch.Tensor) -> None:
    """Notes a weight's cast, which autocast makes in every pass. The replicas cast their own copy, so none is sent."""
    if cast.device == weight.device and cast.layout is weight.layout is torch.strided and cast.numel():
        geometry = Geometry.of(weight)
        if geometry.has_strides(cast.stride()) and geometry.nbytes == weight.nbytes and not weight.is_complex():
            vars(cast.untyped_storage())["_ferry_cast"] = _NotedCast.of(weight, cast)


def is_cast(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and "_ferry_cast" in vars(tensor.untyped_storage())


class _StaleCopy(NamedTuple):
    copy: Copy
    #: The copy's memory in the caller, as a flat tensor.
    data: torch.Tensor
    stamp: object


@dispatch.on_kernels
def _send(replicas: Replicas, copy: Copy, tensor: torch.Tensor, stamp: object) -> None:
    _, nbytes, dtype, chunks = copy.kind
    data = tensor.as_strided((nbytes // dtype.itemsize,), (1,))
    cast: _NotedCast | None = vars(data.untyped_storage()).get("_ferry_cast")
    if not nbytes or data.device != replicas.device:
        content = ctypes.string_at(data.data_ptr(), nbytes) if nbytes else b""
        replicas.queue.append(protocol.Put(copy.number, content, dtype, data.is_cpu))
    elif chunks is not None:
        table = group.to_table(placement.bytes_of(data, nbytes), chunks, replicas.size)
        instruction, copy.stamp = protocol.Scatter(copy.number, nbytes, chunks, dtype), None
        replicas.enter(instruction, lambda: replicas.group.scatter(torch.empty_like(table[0]), table), only_sends=True)
    elif (
        cast is not None and len(data) == cast.weight.numel() and cast.stamps == _NotedCast.of(cast.weight, data).stamps
    ):
        weight = current_copy(replicas, cast.weight, Needed.of(cast.weight, None, replicas))
        replicas.queue.append(protocol.Cast(copy.number, weight.number, dtype))
    else:
        stale, weights = [_StaleCopy(copy, data, stamp)], replicas.state(_Weights)
        if copy.stamp is None:
            weights.copies[copy] = None
        elif weights.is_due:
            weights.is_due = False
            stale += _stale_copies([each for each in weights.copies if each.is_used and each is not copy], data)
        for bucket in _buckets(stale):
            _broadcast(replicas, bucket)
    copy.stamp = stamp


def _stale_copies(copies: list[Copy], like: torch.Tensor) -> Iterator[_StaleCopy]:
    for copy in copies:
        source, (_, nbytes, dtype, _) = copy.source(), copy.kind
        if source is not None and source.nbytes() >= copy.start + nbytes:
            data = like.new_empty(0, dtype=dtype)
            data.set_(source, copy.start // dtype.itemsize, (nbytes // dtype.itemsize,), (1,))
            if (stamp := writes.stamp(data, source, copy.start, nbytes)) != copy.stamp:
                yield _StaleCopy(copy, data, stamp)


def _buckets(stale: Sequence[_StaleCopy]) -> Iterator[list[_StaleCopy]]:
    """Groups the copies into buckets of one dtype. A large tensor goes by itself, which saves a copy at both ends."""
    open_buckets: dict[torch.dtype, tuple[list[_StaleCopy], int]] = {}
    for each in stale:
        _, nbytes, dtype, _ = each.copy.kind
        bucket, size = open_buckets.pop(dtype, ([], 0))
        if bucket and (size + nbytes > BUCKET_BYTES or is_large(nbytes)):
            yield bucket
            bucket, size = [], 0
        bucket.append(each)
        if is_large(nbytes):
            yield bucket
        else:
            open_buckets[dtype] = bucket, size + nbytes
    yield from (bucket for bucket, _ in open_buckets.values())


def is_large(nbytes: int) -> bool:
    return nbytes >= BUCKET_BYTES // 4


def _broadcast(replicas: Replicas, bucket: list[_StaleCopy]) -> None:
    # The script goes on, and may write to a tensor while the collective reads it. So the collective gets a snapshot.
    is_safe = len(bucket) == 1 and replicas.group.copies_at_once
    data = bucket[0].data if is_safe else torch.cat([each.data for each in bucket])
    instruction = protocol.Broadcast(
        [each.copy.number for each in bucket], [len(each.data) for each in bucket], data.dtype
    )
    for each in bucket:
        # If an interrupt comes before the end, this stamp matches none, and the tensor is sent again.
        each.copy.stamp = False
    replicas.enter(instruction, lambda: replicas.group.broadcast(data), only_sends=True)
    for copy, memory, stamp in bucket:
        writes.after_reading(memory)
        copy.stamp, copy.is_used = stamp, False
