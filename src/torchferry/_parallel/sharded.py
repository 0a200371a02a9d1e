"""A tensor with the whole batch's shape, of which this process holds a part."""

from __future__ import annotations

import enum
import inspect
import itertools
import math
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from torchferry._compat import dispatch
from torchferry._pickling import ownership


class NotSplit(BaseException):
    """Ends an attempt to split a call. It is no `Exception`, so that a `try` in the model lets it through.

    Its text completes "The module runs whole, because ...".
    """

    #: Whether splitting along another dimension might avoid it.
    depends_on_dimension = False


class MixesRows(NotSplit):
    depends_on_dimension = True


class WritesRows(MixesRows):
    """Rows are written into a tensor that every process has made whole, such as a recurrent layer's first state."""


class Diverged(NotSplit):
    """A replica has not done as the caller did. It may only have been out of date."""


def source_line(frames: Any = None) -> str:
    """The innermost line of the user's among these frames or this thread's, or that of the model's library."""
    calls = list(traceback.walk_stack(sys._getframe()))[::-1] if frames is None else list(frames)
    names = [str(frame.f_globals.get("__name__")) for frame, _ in calls]
    start = max((at for at, name in enumerate(names) if name == "torchferry._parallel.passes"), default=0)

    def rank(at: int) -> tuple[bool, bool, bool, int]:
        is_forward = calls[at][0].f_code.co_name == "forward" or ownership.is_users(names[at])
        is_torch = names[at].startswith(("torch.", "torchferry."))
        return ownership.is_users(names[at]), is_forward and not is_torch, is_forward, at

    frame, line = calls[max(range(start, len(calls)), key=rank)]
    return described_line(frame.f_code.co_filename, line)


def described_line(file: str, line: int) -> str:
    text = traceback.FrameSummary(file, line, "").line
    return f"{os.path.basename(file)}:{line}" + (f": {text}" if text else "")


def place_of(function: Any, text: str = "") -> str:
    """The first line of a function that has this text."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return repr(function)
    lines = (described_line(code.co_filename, line) for *_, line in code.co_lines() if line)
    return next(
        (line for line in lines if text and text in line), described_line(code.co_filename, code.co_firstlineno)
    )


class Rows(NamedTuple):
    """The batch is dimension `dim`, or the middle factor of it, as when (time, batch, heads) has been flattened."""

    dim: int
    outer: int = 1
    inner: int = 1

    def at(self, dim: int) -> Rows:
        return Rows(dim, self.outer, self.inner)


class Spread(enum.Enum):
    PARTIAL = "the tensor is the sum of the processes' parts"
    PRIVATE = "it is a kernel's workspace, which only the same process's backward kernel reads"


Placement = Rows | Spread


class RowSplit(NamedTuple):
    #: The number of rows of each process. The caller's come first.
    counts: tuple[int, ...]
    rank: int = 0

    @classmethod
    def of(cls, total: int, processes: int) -> RowSplit:
        """A single row beside larger shares would have other strides, and lead torch to other kernels."""
        shares = total if total <= processes else min(processes, total // 2)
        return cls(tuple(total // shares + (at < total % shares) for at in range(shares)))

    def guess(self, shape: Sequence[int], usual: int) -> Rows | None:
        """A dimension that has the batch's size. Any guess gives the right numbers."""
        dims = [dim for dim, size in enumerate(shape) if size == sum(self.counts)]
        return Rows(usual if usual in dims else dims[0]) if dims else None

    def size(self, rows: Rows, *, is_local: bool) -> int:
        return rows.outer * (self.counts[self.rank] if is_local else sum(self.counts)) * rows.inner

    def local_shape(self, shape: Sequence[int], rows: Rows) -> list[int]:
        return [*shape[: rows.dim], self.size(rows, is_local=True), *shape[rows.dim + 1 :]]

    def rows_in(self, whole: torch.Tensor, rows: Rows, rank: int) -> torch.Tensor:
        """A view, in which `outer` is a dimension of its own."""
        start, count = sum(self.counts[:rank]) * rows.inner, self.counts[rank] * rows.inner
        return torch.unflatten(whole, rows.dim, (rows.outer, -1)).narrow(rows.dim + 1, start, count)

    def cut(self, whole: torch.Tensor, rows: Rows, rank: int | None = None) -> torch.Tensor:
        part = self.rows_in(whole, rows, self.rank if rank is None else rank).flatten(rows.dim, rows.dim + 1)
        return part.contiguous() if whole.is_contiguous() else part


def begin_whole(own: torch.Tensor, placement: Placement, split: RowSplit) -> torch.Tensor:
    """What `add_part` completes. For rows it has room for all, and the caller's are in place."""
    if isinstance(placement, Spread):
        return own
    shape = list(own.shape)
    shape[placement.dim] = split.size(placement, is_local=False)
    return add_part(own.new_empty(shape), own, placement, split, 0)


def add_part(whole: torch.Tensor, part: torch.Tensor, placement: Placement, split: RowSplit, rank: int) -> torch.Tensor:
    if isinstance(placement, Spread):
        return whole + part.to(whole.device)
    split.rows_in(whole, placement, rank).copy_(part.unflatten(placement.dim, (placement.outer, -1)))
    return whole


def strides_like(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Those of a dense tensor whose dimensions lie in memory in the order that `strides` gives."""
    order = sorted(range(len(shape)), key=lambda dim: (strides[dim], -dim))
    steps = itertools.accumulate((max(shape[dim], 1) for dim in order), lambda a, b: a * b, initial=1)
    by_dim = dict(zip(order, steps, strict=False))
    return [by_dim[dim] for dim in range(len(shape))]


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Those of a copy without gaps or overlaps. A copy of that has the same."""
    strides = tensor.stride()
    if not tensor.is_contiguous() and 0 not in strides:
        strides = tuple(strides_like(tensor.shape, strides_like(tensor.shape, strides)))  # size 1 makes ties
    elif not tensor.is_contiguous():
        strides = tuple(strides_like(tensor.shape, range(tensor.dim(), 0, -1)))
    return strides


def rows_after_reshape(shape: Sequence[int], rows: Rows, new_shape: Sequence[int], total: int) -> Rows | None:
    """None if the new shape divides the batch among several dimensions."""
    before, passed = math.prod(shape[: rows.dim]) * rows.outer, 1
    for dim, size in enumerate(new_shape if all(new_shape) else ()):
        if before % passed == 0 and passed * size % (before * total) == 0:
            return Rows(dim, before // passed, passed * size // (before * total))
        passed *= size
    return None


class ShardedTensor(torch.Tensor):
    local: torch.Tensor
    placement: Placement
    #: A bit for each input of the call that it was computed from. `operation` has the details.
    origins: int
    #: All that a rule may look at.
    form: tuple[Any, ...]

    __torch_function__ = dispatch.NO_TORCH_FUNCTION

    @staticmethod
    def of(
        local: torch.Tensor,
        placement: Placement,
        split: RowSplit,
        origins: int = 0,
        strides: Sequence[int] | None = None,
    ) -> ShardedTensor:
        shape = list(local.shape)
        if isinstance(placement, Rows):
            if shape[placement.dim] != split.size(placement, is_local=True):
                raise MixesRows(f"an operation changes the number of rows, at {source_line()}")
            shape[placement.dim] = split.size(placement, is_local=False)
        if strides is None and not local.is_contiguous():
            strides = strides_like(shape, local.stride())
        tensor: ShardedTensor = dispatch.make_wrapper(ShardedTensor, shape, strides, local)
        tensor.hold(local, placement, origins)
        return tensor

    def hold(self, local: torch.Tensor, placement: Placement, origins: int) -> None:
        self.local, self.placement, self.origins = local, placement, origins
        self.form = placement, origins, self.shape, self.stride(), local.stride(), local.dtype

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            "This tensor comes from inside a call that torchferry.parallel has split, and holds only some of its rows. "
            "Return it from `forward`, or store it in a list or an attribute, and that call will run whole."
        )

    def register_hook(self, hook: object) -> NoReturn:
        raise NotSplit(f"a hook is put on an activation's gradient, at {source_line()}")

    def retain_grad(self) -> NoReturn:
        raise NotSplit(f"an activation's gradient is retained, at {source_line()}")

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        if dispatch.is_intercepted():
            raise NotSplit(f"an activation is printed, at {source_line()}")
        return f"ShardedTensor(shape={list(self.shape)}, local={self.local})"
