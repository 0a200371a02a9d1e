"""The memory behind a split tensor and all its views, and the ways in which it becomes whole.

Nothing that a replica has had a hand in reaches the script without `_confirm`, which waits for the replicas and raises
what they have raised. That is the only time that the caller's Python waits for theirs.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchferry._compat import dispatch
from torchferry._launch import failures
from torchferry._parallel import group, kernels, placement, protocol, replica
from torchferry._parallel.placement import Chunks, Form, Layout, Partial, Private, Replicated, Rows
from torchferry._parallel.program import Operand
from torchferry._parallel.replicas import Replicas


class Lost(NamedTuple):
    error: BaseException

    def fresh_error(self) -> BaseException:
        return copy.copy(self.error)  # the same object would keep the frames of every place that it is raised in


class SplitStorage:
    __slots__ = ("__weakref__", "form", "layout", "local", "number", "replicas")

    #: The caller's part. Once the storage is whole, all of it.
    local: torch.Tensor

    def __init__(self, replicas: Replicas, form: Form) -> None:
        #: None once it is whole.
        self.layout: Layout | Sum | Lost | None = form.layout
        #: That of the tensor which covers it.
        self.form = form
        self.replicas, self.number = replicas, replicas.number_for(self)

    def become_whole(self, memory: torch.Tensor) -> None:
        self.local, self.layout = memory, None
        self.replicas.queue.append(protocol.Free([self.number]))

    def is_lost(self) -> bool:
        return self.layout is not None and (type(self.layout) is Lost or self.replicas.fate is not None)


def _confirm(storages: Sequence[SplitStorage]) -> None:
    error, failed = storages[0].replicas.confirm([each.number for each in storages])
    _note_failures(storages, failed)
    if error is not None:
        raise error
    for each in storages:
        if type(each.layout) is Lost:
            raise each.layout.fresh_error()


def _note_failures(storages: Sequence[SplitStorage], failed: dict[int, BaseException]) -> None:
    for each in storages:
        if each.number in failed:
            failures.add_note(failed[each.number], "This tensor is lost, since that error left some of it uncomputed.")
            each.layout = Lost(failed[each.number])


@dispatch.on_kernels
def gather(storage: SplitStorage, view: Form) -> torch.Tensor:
    """A whole copy of a view that has rows. The storage stays split."""
    replicas, packed = storage.replicas, view.geometry.packed()
    assert isinstance(view.placement, Rows)
    chunks = placement.chunks_for(packed, view.placement)
    assert chunks is not None
    operand = Operand(view.geometry, view.layout, view.placement, view.is_base)
    replicas.check()
    own = replica.rows_to_send(storage.local, operand, replicas.group)
    table = own.new_empty(replicas.size, len(own))
    work = replicas.enter(protocol.Gather(storage.number, operand), lambda: replicas.group.gather(own, table))
    _confirm([storage])
    replicas.wait(work)
    replicas.synchronize()
    return placement.view_of(group.from_table(table, packed.nbytes, chunks), packed)


class Sum:
    """Partial sums of one dtype that are being added up, by one collective. It stands as their layout meanwhile."""

    @dispatch.on_kernels
    def __init__(self, storages: Sequence[SplitStorage], *, to_all: bool = False) -> None:
        """With `to_all`, every process gets the sum of the one storage. Otherwise only the caller does."""
        self._replicas = replicas = storages[0].replicas
        self._storages, self._to_all = storages, to_all
        self._precisions = [each.layout.precision for each in storages if isinstance(each.layout, Partial)]
        terms = [placement.view_of(each.local, _flat(each.local)) for each in storages]
        self._sizes, self._total = list(map(len, terms)), torch.cat(terms) if len(terms) > 1 else terms[0]
        instruction: Any = protocol.Reduce([each.number for each in storages], self._sizes, self._total.dtype)
        if to_all:
            instruction = protocol.AllReduce(storages[0].number, storages[0].form.geometry, self._precisions[0])
        with replicas.atomically():
            self._work = replicas.enter(instruction, lambda: replicas.group.reduce(self._total, to_all=to_all))
            for each in storages:
                each.local, each.layout = self._total, self

    @dispatch.on_kernels
    def finish(self) -> None:
        """It can be called again after an interrupt."""
        replicas, error = self._replicas, None
        if not self._to_all:
            error, failed = replicas.confirm([each.number for each in self._storages])
            _note_failures(self._storages, failed)
        replicas.wait(self._work)
        if not self._to_all:
            replicas.synchronize()
        totals = self._total.split_with_sizes(self._sizes)
        for each, total, precision in zip(self._storages, totals, self._precisions, strict=True):
            if each.layout is self:
                # A gradient in a view of the bucket would be saved with all the others.
                whole = kernels.completed_sum(total.clone() if totals[1:] else total, each.form.geometry, precision)
                if self._to_all:
                    each.local, each.layout = whole, Replicated(replicas.size)
                else:
                    each.become_whole(whole)
        if error is not None:
            raise error


def _flat(tensor: torch.Tensor) -> placement.Geometry:
    return placement.Geometry.flat(tensor.numel(), tensor.dtype)


def settle(storage: SplitStorage) -> None:
    """Ends any collective that a storage is in, and raises if it is lost."""
    if isinstance(storage.layout, Sum):
        storage.layout.finish()
    if type(storage.layout) is Lost:
        raise storage.layout.fresh_error()
    if storage.layout is not None:
        storage.replicas.check()


def replicate(storage: SplitStorage) -> None:
    """Gives every process all of a partial sum. On an accelerator, nobody's Python waits for that."""
    if type(storage.layout) is Partial:
        Sum([storage], to_all=True).finish()


def confirm_replicated(storages: Sequence[SplitStorage]) -> None:
    """The caller has all of these already, and needs only to know that the replicas' terms in them were sound."""
    for replicas in {each.replicas for each in storages}:
        _confirm(own := [each for each in storages if each.replicas is replicas])
        replicas.synchronize()
        for each in own:
            each.become_whole(each.local)


def replace_if_lost(storage: SplitStorage, view: Form) -> None:
    """Before a view is overwritten. If that covers the storage, nothing is lost any more, as with a zeroed `.grad`."""
    if storage.is_lost() and view.geometry.is_packed() and view.geometry.nbytes == view.nbytes:
        storage.become_whole(torch.empty(view.nbytes, dtype=torch.uint8, device=view.device))


def make_whole(storage: SplitStorage) -> None:
    settle(storage)
    if isinstance(storage.layout, Chunks):
        storage.become_whole(gather(storage, storage.form))
    elif isinstance(storage.layout, Partial):
        Sum([storage]).finish()
        settle(storage)
    elif isinstance(storage.layout, Replicated):
        confirm_replicated([storage])
    elif isinstance(storage.layout, Private):
        raise RuntimeError("This tensor is a kernel's workspace. Under torchferry.parallel each process has its own.")
