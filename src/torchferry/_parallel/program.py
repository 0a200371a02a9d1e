"""One operator, as each process runs it on its own parts.

The caller describes that once, as a `KernelCall`, for all operands of the same form. Each process then turns the
description into a `Program` for its rank, which does as little as possible each time that it runs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchferry._compat import dispatch
from torchferry._parallel import placement
from torchferry._parallel.placement import Chunks, Form, Geometry, Layout, Partial, Placement, Rows


class OperandSlot(NamedTuple):
    """Among a step's arguments, it stands for the operand with this index."""

    position: int


class ByRank(NamedTuple):
    """Among a step's arguments, it stands for a value that differs by process, such as a size."""

    values: tuple[Any, ...]


class OwnRank:
    """Among a step's arguments, it stands for each process's own rank."""


class MemoryFormat(NamedTuple):
    """Among a step's arguments, it stands for `torch.<name>`. pickle would look for that in the user's modules too."""

    name: str


class Operand(NamedTuple):
    """How a process gets what the operator needs from the tensor that it has stored."""

    geometry: Geometry
    #: How the stored tensor is shared out. None if each process has all of it.
    layout: Layout | None
    #: The share of the tensor that the operator needs. None means all of it.
    wanted: Placement | None
    #: Whether the stored tensor has the right geometry already.
    is_base: bool = False
    #: Whether the stored tensor has another dtype, as under `view_as_real`.
    is_retyped: bool = False

    @staticmethod
    def of(form: Form, wanted: Placement | None) -> Operand:
        return Operand(form.geometry, form.layout, wanted, form.is_base, form.geometry.dtype is not form.base.dtype)

    def reader(self, rank: int, device: torch.device) -> Callable[[Any], torch.Tensor] | None:
        geometry, layout, wanted, is_base, is_retyped = self
        if isinstance(wanted, Partial) and not isinstance(layout, Partial) and rank > 0:
            # A whole tensor that is added to a partial sum must count once, so the replicas add zeros.
            return lambda _: torch.zeros(geometry.shape, dtype=geometry.dtype, device=device)
        rows = wanted if isinstance(wanted, Rows) else None
        if rows is not None and not isinstance(layout, Chunks):
            return lambda stored: rows.cut(stored if is_base else placement.view_of(stored, geometry), rank)
        if is_base:
            return None
        if isinstance(layout, Chunks):
            geometry = placement.local_view(geometry, layout, rank, rows)
        if is_retyped:
            return functools.partial(placement.view_of, geometry=geometry)
        return operator.methodcaller("as_strided", *geometry[:3])


class Output(NamedTuple):
    """A result that the processes keep: its position among the results, and its whole geometry."""

    position: int
    geometry: Geometry
    layout: Layout

    def stored(self, rank: int) -> Geometry | None:
        """Returns the geometry that a process must store it with, or None for a workspace, which has no views."""
        if isinstance(self.layout, Chunks):
            rows = placement.rows_of(self.geometry, self.layout)
            return placement.local_view(self.geometry, self.layout, rank, rows)
        if isinstance(self.layout, Partial):
            return self.geometry._replace(dtype=placement.accumulating(self.geometry.dtype))
        return None if isinstance(self.layout, placement.Private) else self.geometry


#: Runs a kernel in some other way than by calling it: `through(kernel, rank, *args, **kwargs)`.
Through = Callable[..., Any]


class KernelCall(NamedTuple):
    #: The name of one of torch's operators, such as "add.Tensor", or a function of `kernels`.
    kernel: str | Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    operands: list[Operand]
    #: How many processes have rows. The others only note whether an operand has failed.
    processes: int
    default_dtype: torch.dtype
    through: Through | None = None
    #: The index of the operand that it writes to, if any. It then has no outputs.
    written: int | None = None
    outputs: Sequence[Output] = ()
    #: Whether it is a function of the user's, whose results' shapes and dtypes may depend on values.
    is_users: bool = False


class Program:
    def __init__(self, step: KernelCall, rank: int, device: torch.device) -> None:
        self.step, self.rank = step, rank
        self.is_idle = rank >= step.processes
        if self.is_idle:
            return
        kernel = step.kernel
        if isinstance(kernel, str):
            kernel = dispatch.native_call(operator.attrgetter(kernel)(torch.ops.aten))
        self._kernel = kernel if step.through is None else functools.partial(step.through, kernel, rank)
        self._args = [for_rank(each, rank) for each in step.args]
        self._kwargs = {name: for_rank(each, rank) for name, each in step.kwargs.items()}
        if self._kwargs.get("device") is not None:
            self._kwargs["device"] = device
        readers = [each.reader(rank, device) for each in step.operands]
        self._readers = [(at, read) for at, read in enumerate(readers) if read is not None]
        #: The arguments after the operands, if the operands come first, as they mostly do. Otherwise it is None.
        self._rest: list[Any] | None = self._args[len(readers) :]
        if any(type(each) is not OperandSlot for each in self._args[: len(readers)]) or len(self._args) < len(readers):
            self._rest = None
        self.expect(step.outputs)

    def expect(self, outputs: Sequence[Output]) -> None:
        self._outputs = [(each.position, each.stored(self.rank)) for each in outputs]
        #: The strides of the only result, once a run has shown that the kernel's own result can be stored.
        self.stride: tuple[int, ...] | None = None

    def run(self, stored: list[Any]) -> Any:
        """Runs the kernel and returns its result. It overwrites the elements of `stored`."""
        for at, read in self._readers:
            stored[at] = read(stored[at])
        if self._rest is not None:
            return self._kernel(*stored, *self._rest, **self._kwargs)
        args = [stored[each[0]] if type(each) is OperandSlot else _filled(each, stored) for each in self._args]
        return self._kernel(*args, **{name: _filled(each, stored) for name, each in self._kwargs.items()})

    def to_store(self, result: Any) -> list[torch.Tensor]:
        """Returns the results to store. One is copied if the kernel chose other strides for this number of rows."""
        parts = []
        for position, geometry in self._outputs:
            part = result[position] if type(result) in (tuple, list) else result
            if geometry is None:
                parts.append(part)
            elif self.step.is_users and (part.shape, part.dtype) != (geometry.shape, geometry.dtype):
                raise RuntimeError(
                    f"A rowwise function has returned {part.dtype} of shape {tuple(part.shape)}, and for other rows "
                    f"{geometry.dtype} of shape {geometry.shape}. Neither may depend on the rows' values."
                )
            elif part.dtype is not geometry.dtype or part.storage_offset():
                parts.append(placement.copy_as(part, geometry))
            elif (stride := part.stride()) == geometry.stride or geometry.has_strides(stride):
                # Only a dimension of size 1 can have another stride here, and no view of the storage depends on that.
                parts.append(part)
                self.stride = stride if part is result else None
            else:
                parts.append(placement.copy_as(part, geometry))
        return parts


def portable(value: Any) -> Any:
    return MemoryFormat(str(value).removeprefix("torch.")) if type(value) is torch.memory_format else value


def for_rank(value: Any, rank: int) -> Any:
    if type(value) is OwnRank:
        return rank
    if type(value) is MemoryFormat:
        return getattr(torch, value.name)
    return value.values[rank] if type(value) is ByRank else value


def _filled(value: Any, stored: list[Any]) -> Any:
    if type(value) is list:
        return [_filled(each, stored) for each in value]
    return stored[value.position] if type(value) is OperandSlot else value
