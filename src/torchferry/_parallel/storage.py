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
from torchferry._parallel import kernels, placement, protocol, replica
from torchferry._parallel.placement import Chunks, Form, Layout, Partial, Private, Replicated
from torchferry._parallel.program import Operand
from torchferry._parallel.replicas import Replicas


class Lost(NamedTuple):
    error: BaseException

    def fresh_error(self) -> BaseException:
        return copy.copy(self.error)  # the same object would keep the frames of every place that it is raised in


class SplitStorage:
    __slots__ = ("__weakref__", "form", "layout", "local", "number", "replicas")

    #: The caller's part of the memory. Once the storage is whole, this is all of it.
    local: torch.Tensor

    def __init__(self, replicas: Replicas, form: Form) -> None:
        #: How the storage is shared out. It is None once the storage is whole.
        self.layout: Layout | Sum | Lost | None = form.layout
        #: The form of the tensor that covers the storage.
        self.form = form
        self.replicas, self.number = replicas, replicas.number_for(self)

    def become_whole(self, memory: torch.Tensor) -> None:
        self.local, self.layout = memory, None
        self.replicas.freed.append(self.number)

    def is_lost(self) -> bool:
        return self.layout is not None and (type(self.layout) is Lost or self.replicas.fate is not None)


def _confirm(storages: Sequence[SplitStorage]) -> BaseException | None:
    """Waits for the replicas, and marks the lost storages. Returns their first new error, about whichever tensor."""
    error, failed = storages[0].replicas.confirm([each.number for each in storages])
    for each in storages:
        if each.number in failed:
            failures.add_note(failed[each.number], "This tensor is lost, since that error left some of it uncomputed.")
            # The traceback's frames would keep the model, in a cycle through `.grad` that the garbage collector cannot
            # see.
            each.layout = Lost(failed[each.number].with_traceback(None))
    return error


def _own_rows(storage: SplitStorage, view: Form) -> tuple[Operand, torch.Tensor, torch.Tensor]:
    """Returns how a view is gathered, the caller's bytes of it, and an empty table for those of all processes."""
    storage.replicas.check()
    operand = Operand.of(view, view.placement)
    own = replica.rows_to_send(storage.local, operand, storage.replicas.group)
    return operand, own, own.new_empty(storage.replicas.size, len(own))


@dispatch.on_kernels
def gather(storage: SplitStorage, view: Form) -> torch.Tensor:
    """Returns a whole copy of a view that has rows. The storage stays split."""
    replicas, (operand, own, table) = storage.replicas, _own_rows(storage, view)
    work = replicas.enter(protocol.Gather(storage.number, operand), lambda: replicas.group.gather(own, table))
    if (error := _confirm([storage])) is not None:
        raise error
    settle(storage)
    replicas.wait(work)
    whole = replica.rows_received(table, operand)
    replicas.synchronize()
    return whole


@dispatch.on_kernels
def all_gather(storage: SplitStorage, view: Form) -> SplitStorage:
    """Gives every process a whole copy of a view that has rows. On an accelerator, nobody's Python waits for that."""
    replicas, (operand, own, table), packed = storage.replicas, _own_rows(storage, view), view.geometry.packed()
    new = SplitStorage(replicas, placement.form_of(packed, Replicated(replicas.size), packed, view.device, view.group))
    instruction = protocol.AllGather(new.number, storage.number, operand)
    replicas.wait(replicas.enter(instruction, lambda: replicas.group.all_gather(own, table)))
    new.local = replica.rows_received(table, operand)
    return new


class Sum:
    """Partial sums of one dtype that are being added up, by one collective. It stands as their layout meanwhile."""

    @dispatch.on_kernels
    def __init__(self, storages: Sequence[SplitStorage], *, to_all: bool = False) -> None:
        """With `to_all`, every process gets the sum of the one storage. Otherwise only the caller does."""
        self.replicas = replicas = storages[0].replicas
        self.storages, self.to_all = storages, to_all
        self._precisions = [each.layout.precision for each in storages if isinstance(each.layout, Partial)]
        self._sizes = [each.local.numel() for each in storages]
        terms = [each.local.as_strided((size,), (1,)) for each, size in zip(storages, self._sizes, strict=True)]
        self._total = torch.cat(terms) if len(terms) > 1 else terms[0]
        instruction: Any = protocol.Reduce([each.number for each in storages], self._sizes, self._total.dtype)
        if to_all:
            instruction = protocol.AllReduce(storages[0].number, storages[0].form.geometry, self._precisions[0])

        def collective() -> None:
            self._work = replicas.group.reduce(self._total, to_all=to_all)
            for each in storages:
                each.local, each.layout = self._total, self

        replicas.enter(instruction, collective)

    def results(self) -> list[torch.Tensor]:
        """Waits for the collective. It can be called again after an interrupt."""
        self.replicas.wait(self._work)
        parts = zip(self.storages, kernels.unpacked(self._total, self._sizes), self._precisions, strict=True)
        return [kernels.completed_sum(total, each.form.geometry, precision) for each, total, precision in parts]


@dispatch.on_kernels
def _finish_replicating(pending: Sum) -> None:
    [storage], [whole] = pending.storages, pending.results()
    layout = Replicated(pending.replicas.size if pending.to_all else 1)
    storage.local, storage.layout = whole, storage.form.with_layout(layout).layout


@dispatch.on_kernels
def finish_sums(storages: Sequence[SplitStorage]) -> None:
    """Makes the storages whole that are being added up, or that the caller has all of, with one wait for the device."""
    error = None
    for each in storages:
        if isinstance(each.layout, Sum) and each.layout.to_all:
            _finish_replicating(each.layout)
    unfinished = [each for each in storages if type(each.layout) in (Sum, Replicated) and each.replicas.fate is None]
    for replicas in {each.replicas for each in unfinished}:
        own = [each for each in unfinished if each.replicas is replicas]
        sums = list(dict.fromkeys(each.layout for each in own if isinstance(each.layout, Sum)))
        wholes = {each: each.local for each in own if type(each.layout) is Replicated}
        error = _confirm([*wholes, *(each for pending in sums for each in pending.storages)]) or error
        for pending in sums:
            pairs = zip(pending.storages, pending.results(), strict=True)
            wholes.update((each, whole) for each, whole in pairs if each.layout is pending)
        replicas.synchronize()
        for each, whole in wholes.items():
            if type(each.layout) is not Lost:
                each.become_whole(whole)
    if error is not None:
        raise error


def settle(storage: SplitStorage) -> None:
    """Ends any collective that a storage is in, and raises if it is lost."""
    if isinstance(storage.layout, Sum):
        _finish_replicating(storage.layout) if storage.layout.to_all else finish_sums([storage])
    if type(storage.layout) is Lost:
        raise storage.layout.fresh_error()
    if storage.layout is not None:
        storage.replicas.check()


def add_up(storage: SplitStorage, *, to_all: bool) -> None:
    """Gives every process, or the caller, all of a partial sum. On an accelerator, nobody's Python waits for that."""
    if type(storage.layout) is Partial:
        _finish_replicating(Sum([storage], to_all=to_all))


def replace_if_lost(storage: SplitStorage, view: Form) -> None:
    """Gives a lost storage new memory if `view`, which is about to be overwritten, covers it, as in `grad.zero_()`."""
    if storage.is_lost() and view.geometry.is_packed() and view.geometry.nbytes == view.nbytes:
        storage.become_whole(torch.empty(view.nbytes, dtype=torch.uint8, device=view.device))


def make_whole(storage: SplitStorage) -> None:
    if storage.layout is None:
        return
    settle(storage)
    if isinstance(storage.layout, Chunks):
        storage.become_whole(gather(storage, storage.form))
    elif isinstance(storage.layout, (Partial, Replicated)):
        if isinstance(storage.layout, Partial):
            Sum([storage])
        finish_sums([storage])
        settle(storage)
    elif isinstance(storage.layout, Private):
        raise RuntimeError("This tensor is a kernel's workspace. Under torchferry.parallel each process has its own.")
