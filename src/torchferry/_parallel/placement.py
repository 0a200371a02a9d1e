"""Which process holds which elements of a tensor.

The unit is the storage, and not the tensor. A storage is cut into chunks by a pattern that repeats. For a contiguous
tensor of shape (time, batch, features) whose batch is split, that looks like this:

    whole storage    | caller | replica 1 | caller | replica 1 | ...      one period for each time step
    caller's part    | caller | caller | ...

A view needs no rule, and nothing has to be computed or sent for it. Its shape, strides and offset say whether one of
its dimensions still runs across the chunks (`rows_of`), and which view of its part each process takes (`local_view`).
Aliases therefore stay aliases in every process.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchferry._compat import dispatch


class Geometry(NamedTuple):
    """Where a tensor's elements are in its storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @staticmethod
    def flat(count: int, dtype: torch.dtype = torch.uint8, offset: int = 0) -> Geometry:
        return Geometry((count,), (1,), offset, dtype)

    @property
    def nbytes(self) -> int:
        """The bytes from its first element to its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0

    def packed(self) -> Geometry:
        """Returns the geometry of a copy without gaps or overlaps, in the same order. Broadcast dimensions stay so."""
        stride, step = list(self.stride), 1
        for dim in _innermost_first(self.shape, self.stride):
            if stride[dim]:
                stride[dim], step = step, step * max(self.shape[dim], 1)
        return Geometry(self.shape, tuple(stride), 0, self.dtype)

    def is_packed(self) -> bool:
        return self.has_strides(self.packed().stride)

    def is_broadcast(self) -> bool:
        return any(size > 1 and step == 0 for size, step in zip(self.shape, self.stride, strict=True))

    def has_strides(self, stride: Sequence[int]) -> bool:
        """Compares the strides. That of a dimension of size 1 does not count, since it moves no element."""
        return all(size <= 1 or a == b for size, a, b in zip(self.shape, self.stride, stride, strict=True))


def _innermost_first(shape: Sequence[int], stride: Sequence[int]) -> list[int]:
    return sorted(range(len(shape)), key=lambda dim: (stride[dim], shape[dim] > 1, -dim))


def view_of(memory: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Returns a tensor with this geometry over the storage of `memory`."""
    shape, stride, offset, dtype = geometry
    if memory.dtype is dtype:
        return memory.as_strided(shape, stride, offset)
    return memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), offset, shape, stride)


def copy_as(tensor: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Returns a copy with the given geometry, which must be a packed one."""
    copy = tensor.new_empty_strided(geometry.shape, geometry.stride, dtype=geometry.dtype)
    if not geometry.is_broadcast():
        return copy.copy_(tensor)
    distinct = [size if step else 1 for size, step in zip(geometry.shape, geometry.stride, strict=True)]
    copy.as_strided(distinct, geometry.stride).copy_(tensor.as_strided(distinct, tensor.stride()))
    return copy


def bytes_of(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Returns a view of `count` bytes of a tensor's memory, from its first element on."""
    return view_of(tensor, Geometry.flat(count, offset=int(tensor.storage_offset()) * tensor.itemsize))


class Rows(NamedTuple):
    """Each process has some of dimension `dim`. That may be `outer` batches in a row, as in a flat (time, batch)."""

    dim: int
    #: How much of one batch each process has. The caller is first. Processes beyond the last count have nothing.
    counts: tuple[int, ...]
    outer: int = 1

    @staticmethod
    def even(dim: int, batch: int, processes: int, *, outer: int = 1, inner: int = 1) -> Rows:
        """Shares out a batch as evenly as can be. Each of its rows takes `inner` positions of the dimension."""
        shares = min(batch, processes)
        return Rows(dim, tuple((batch // shares + (at < batch % shares)) * inner for at in range(shares)), outer)

    @property
    def processes(self) -> int:
        return len(self.counts)

    @property
    def size(self) -> int:
        return self.outer * sum(self.counts)

    def at(self, dim: int) -> Rows:
        return Rows(dim, self.counts, self.outer)

    def local_shape(self, shape: Sequence[int], rank: int) -> list[int]:
        return [*shape[: self.dim], self.outer * self.counts[rank], *shape[self.dim + 1 :]]

    def within(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        """Returns a view of a process's rows, in which `outer` is a dimension of its own."""
        batches = torch.unflatten(whole, self.dim, (self.outer, sum(self.counts)))
        return batches.narrow(self.dim + 1, sum(self.counts[:rank]), self.counts[rank])

    def cut(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        """Returns a process's rows without gaps. Some kernels assume that a tensor which torch has saved has none."""
        if self.dim == 0 and self.outer == 1 and whole.is_contiguous():
            return whole.narrow(0, sum(self.counts[:rank]), self.counts[rank])
        if not whole.stride(self.dim):
            return whole.as_strided(self.local_shape(whole.shape, rank), whole.stride())
        own, packed = self.within(whole, rank), Geometry.of(whole).packed()
        part = local_view(packed, chunks_for(packed, self), rank, self)
        if Geometry.of(own).is_packed():
            return own.as_strided(part.shape, part.stride)
        return view_of(copy_as(own, Geometry.of(own).packed()), part)


class Chunks(NamedTuple):
    """How a storage with rows is cut: the bytes that each process has of one period."""

    sizes: tuple[int, ...]


class Partial(NamedTuple):
    """The tensor is the sum of the first `processes` processes' terms, which are of a dtype wide enough to add up."""

    processes: int
    dtype: torch.dtype
    #: What one device would have rounded the sum to, before any cast to `dtype`. An overflow must not go unnoticed.
    precision: torch.dtype


class Replicated(NamedTuple):
    """Each of the first `processes` processes has computed all of it."""

    processes: int


class Private(NamedTuple):
    """A kernel's workspace for these rows. Only the backward kernel in the same process can read it."""

    rows: Rows

    @property
    def processes(self) -> int:
        return self.rows.processes


#: A `Layout` says how a storage is shared out, and a `Placement` how a tensor over it is.
Layout = Chunks | Partial | Replicated | Private
Placement = Rows | Partial | Replicated | Private


def accumulating(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which sums of `dtype` are kept until they are complete."""
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return torch.promote_types(dtype, torch.float32) if is_inexact else torch.int64


def chunks_for(geometry: Geometry, rows: Rows) -> Chunks | None:
    """Returns how to cut the storage of a packed tensor, or None if the tensor is broadcast along those rows."""
    step = geometry.stride[rows.dim] * geometry.dtype.itemsize
    return Chunks(tuple(count * step for count in rows.counts)) if step else None


def rows_of(geometry: Geometry, chunks: Chunks) -> Rows | None:
    """Returns where a view's rows are, given its storage's `chunks`.

    Returns None if it takes only some, or mixes them.
    """
    shape, stride, offset, dtype = geometry
    if any(size % dtype.itemsize for size in chunks.sizes) or not all(shape):
        return None
    sizes = [size // dtype.itemsize for size in chunks.sizes]
    period, unit = sum(sizes), math.gcd(*sizes)
    reach = [(size - 1) * (step % period) for size, step in zip(shape, stride, strict=True)]
    for dim, (size, step) in enumerate(zip(shape, stride, strict=True)):
        # The dimension must cover whole periods, and all the others together must stay between two of its steps.
        if step and unit % step == 0 and size * step % period == 0 and offset % period + sum(reach) - reach[dim] < step:
            return Rows(dim, tuple(each // step for each in sizes), size * step // period)
    return None


def local_view(geometry: Geometry, chunks: Chunks | None, rank: int, rows: Rows | None) -> Geometry:
    """Returns the view of a process's part of the storage that corresponds to a view of the whole storage."""
    shape, stride, offset, dtype = geometry
    if rows is not None:
        shape = tuple(rows.local_shape(shape, rank))
    if chunks is None:
        return Geometry(shape, stride, offset, dtype)
    period, own = sum(chunks.sizes) // dtype.itemsize, chunks.sizes[rank] // dtype.itemsize
    offset, *steps = (step // period * own + step % period for step in (offset, *stride))
    return Geometry(shape, tuple(steps), offset, dtype)


def whole_geometry(part: torch.Tensor, rows: Rows) -> Geometry:
    """Returns the geometry that a kernel would give all the rows: that of this part's order, without gaps."""
    shape = [*part.shape[: rows.dim], rows.size, *part.shape[rows.dim + 1 :]]
    order = _innermost_first(part.shape, part.stride())
    if 0 in part.stride():
        order = list(reversed(range(part.dim())))
    elif part.shape[rows.dim] == 1:  # among the dimensions of size 1 with its stride, it keeps its logical place
        order = sorted(order, key=lambda dim: (part.stride(dim), part.shape[dim] > 1 and dim < rows.dim, -dim))
    stride, step = [0] * len(shape), 1
    for dim in order:
        stride[dim], step = step, step * shape[dim]
    return Geometry(tuple(shape), tuple(stride), 0, part.dtype)


#: Equal layouts are one object, so that the hot path can compare them with `is`.
_LAYOUTS: dict[tuple[type, Layout], Any] = {}


class Form:
    """All that a rule may know about a split tensor. `form_of` makes equal forms one object, which hashes quickly."""

    __slots__ = (
        "arguments",
        "base",
        "device",
        "geometry",
        "group",
        "is_base",
        "layout",
        "nbytes",
        "placement",
        "views",
    )

    def __init__(self, geometry: Geometry, layout: Layout, base: Geometry, device: torch.device, group: int) -> None:
        self.geometry, self.layout, self.device = geometry, _LAYOUTS.setdefault((type(layout), layout), layout), device
        self.arguments = dispatch.wrapper_arguments(*geometry, device)
        #: The geometry of the tensor that covers the storage, which is the one that an operator has returned.
        self.base, self.is_base, self.nbytes = base, geometry == base, base.nbytes
        #: The forms of its views, by the operator and its other arguments.
        self.views: dict[tuple[Any, ...], Any] = {}
        #: The number of the `Replicas` that have the other parts.
        self.group = group
        #: None for a view that the processes cannot take of their own parts.
        self.placement: Placement | None
        if isinstance(layout, Chunks):
            self.placement = rows_of(geometry, layout)
        elif isinstance(layout, Partial):
            self.placement = layout if geometry.dtype is layout.dtype else None
        else:
            self.placement = layout if self.is_base or isinstance(layout, Replicated) else None

    def viewed(self, geometry: Geometry) -> Form:
        if geometry == self.geometry:
            return self
        return form_of(geometry, self.layout, self.base, self.device, self.group)

    def with_layout(self, layout: Layout) -> Form:
        return form_of(self.geometry, layout, self.base, self.device, self.group)


form_of = functools.lru_cache(1 << 16)(Form)
