"""The replicas' copies of the caller's whole tensors, such as weights and inputs.

The script may write to such a tensor at any time and in any way, and torch's version counter misses `.data`, NumPy and
fused optimizers. So each time that an operator uses a copy, the caller compares a stamp of the memory with the one that
it had when the copy was sent. On the CPU the stamp is a digest of every byte.

Copies are kept by storage, so that `weight.t()` finds the copy of `weight`, and they go when the storage does.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from torchferry._compat import dispatch
from torchferry._parallel import group, placement, protocol
from torchferry._parallel.placement import Chunks, Geometry, Rows
from torchferry._parallel.replicas import Replicas

#: As DDP's. It is large enough to hide a collective's latency, and small enough to overlap with the computation.
BUCKET_BYTES = 25 << 20
#: The copies of one storage may add up to this many times its size. A scattered one counts as a quarter of it at least.
_MOST_COPIES = 2


class CopyKind(NamedTuple):
    """What the replicas need of some stretch of memory."""

    group: int
    nbytes: int
    dtype: torch.dtype
    #: None if each needs all of it.
    chunks: Chunks | None


class Needed(NamedTuple):
    """What they need of a tensor of one geometry."""

    kind: CopyKind
    #: That of the tensor within its copy, and whether the tensor has that geometry itself, but for the offset.
    geometry: Geometry
    is_packed: bool

    @staticmethod
    def of(tensor: torch.Tensor, rows: Rows | None, replicas: Replicas) -> Needed:
        geometry = Geometry.of(tensor)._replace(offset=0)
        if not (is_packed := geometry.is_packed()):
            geometry = geometry.packed()
        can_scatter = rows is not None and geometry.nbytes and tensor.device == replicas.device
        chunks = placement.chunks_for(geometry, rows) if rows is not None and can_scatter else None
        return Needed(CopyKind(replicas.number, geometry.nbytes, geometry.dtype, chunks), geometry, is_packed)


class Copy:
    __slots__ = ("__weakref__", "is_used", "kind", "number", "source", "stamp", "start")

    def __init__(self, replicas: Replicas, source: torch.UntypedStorage, start: int, kind: CopyKind) -> None:
        self.source, self.start, self.kind = weakref.ref(source), start, kind
        self.number = replicas.number_for(self)
        #: That of what was last sent, and whether an operator has used that.
        self.stamp: object = None
        self.is_used = False


class _OfStorage(dict[tuple[int, CopyKind], Copy]):
    """The copies of one storage, by their first byte and their kind, the oldest first."""

    cost = 0

    def add(self, copy: Copy, size: int) -> None:
        """Without a limit, the replicas would collect every batch that is cut from one large tensor."""

        def cost_of(kind: CopyKind) -> int:
            return max(kind.nbytes, size // 4 if kind.chunks else 0)

        self[copy.start, copy.kind] = copy
        self.cost += cost_of(copy.kind)
        while self.cost > _MOST_COPIES * size and len(self) > 1:
            self.cost -= cost_of(self.pop(next(iter(self))).kind)


class _Refreshing:
    """Whether the next changed weight is to be sent together with all the others that have changed."""

    is_due = True


def expect_changes(replicas: Replicas) -> None:
    """A call begins, and an optimizer may have run since the last."""
    replicas.state(_Refreshing).is_due = True


def _stamp(source: torch.UntypedStorage, start: int, nbytes: int) -> object:
    """Equal stamps mean equal bytes."""
    if source.device.type != "cpu":
        return object()
    return xxhash.xxh3_128_intdigest((ctypes.c_char * nbytes).from_address(source.data_ptr() + start))


def current_copy(replicas: Replicas, tensor: torch.Tensor, needed: Needed) -> Copy:
    """Sends the tensor unless the replicas have it as it is now. The caller must hold the result while it needs it."""
    if not needed.is_packed or tensor.is_conj() or tensor.is_neg():
        tensor = placement.copy_as(tensor, needed.geometry)
    source: Any = tensor.untyped_storage()
    kind, start = needed.kind, int(tensor.storage_offset()) * needed.kind.dtype.itemsize
    if (known := vars(source).get("_ferry_copies")) is None:
        known = source._ferry_copies = _OfStorage()
    copy: Copy | None = known.get((start, kind))
    if copy is None:
        known.add(copy := Copy(replicas, source, start, kind), source.nbytes())
    if (stamp := _stamp(source, start, kind.nbytes)) != copy.stamp:
        _send(replicas, copy, source, stamp)
    copy.is_used = True
    return copy


class _StaleCopy(NamedTuple):
    copy: Copy
    data: torch.Tensor
    stamp: object


def _change(copy: Copy, source: torch.UntypedStorage, stamp: object) -> _StaleCopy:
    empty = torch.empty(0, dtype=torch.uint8, device=source.device)
    return _StaleCopy(copy, empty.set_(source, copy.start, (copy.kind.nbytes,), (1,)), stamp)


@dispatch.on_kernels
def _send(replicas: Replicas, copy: Copy, source: torch.UntypedStorage, stamp: object) -> None:
    _, nbytes, dtype, chunks = copy.kind
    is_on_host = source.device.type == "cpu"
    if not nbytes or source.device != replicas.device:
        data = ctypes.string_at(source.data_ptr() + copy.start, nbytes) if nbytes else b""
        replicas.queue.append(protocol.Put(copy.number, data, dtype, is_on_host))
        copy.stamp = stamp
    elif chunks is not None:
        table = group.to_table(_change(copy, source, stamp).data, chunks, replicas.size)
        instruction = protocol.Scatter(copy.number, nbytes, chunks, dtype)
        copy.stamp = None
        replicas.enter(instruction, lambda: replicas.group.scatter(torch.empty_like(table[0]), table))
        copy.stamp = stamp
    else:
        changes = [_change(copy, source, stamp)]
        if copy.stamp is not None and (refreshing := replicas.state(_Refreshing)).is_due:
            refreshing.is_due = False
            changes += (each for each in _changes(replicas) if each.copy is not copy)
        for bucket in _buckets(changes):
            _broadcast(replicas, bucket)


def _changes(replicas: Replicas) -> Iterator[_StaleCopy]:
    """Of the whole copies that have been used since they were sent, in the order of their first use."""
    for copy in reversed([each for each in replicas.numbered() if type(each) is Copy and each.is_used]):
        source, (_, nbytes, _, chunks) = copy.source(), copy.kind
        if source is None or chunks or source.device != replicas.device:
            continue
        if 0 < nbytes <= source.nbytes() - copy.start and (stamp := _stamp(source, copy.start, nbytes)) != copy.stamp:
            yield _change(copy, source, stamp)


def _buckets(changes: Sequence[_StaleCopy]) -> Iterator[list[_StaleCopy]]:
    bucket: list[_StaleCopy] = []
    size = 0
    for each in changes:
        if bucket and size + len(each.data) > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(each)
        size += len(each.data)
    yield bucket


def _broadcast(replicas: Replicas, bucket: list[_StaleCopy]) -> None:
    # A snapshot even of one tensor, since the script goes on, and may write to it while the collective reads.
    data = torch.cat([each.data for each in bucket])
    entries = [(each.copy.number, each.copy.kind.nbytes, each.copy.kind.dtype) for each in bucket]
    with replicas.atomically():
        replicas.enter(protocol.Broadcast(entries), lambda: replicas.group.broadcast(data))
        for copy, _, stamp in bucket:
            copy.stamp, copy.is_used = stamp, False
