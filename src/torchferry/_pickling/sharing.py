"""CPU storages that both sides go on using.

torch gives each shared storage a descriptor of its own, so a large model runs out of them. The drop-ins move all the
storages of a payload into one shared storage instead, the pool. This file holds all use of torch's private names for
shared memory.
"""

from __future__ import annotations

import dataclasses
import multiprocessing.reduction
import os
import weakref
from typing import Any

import torch
import torch.multiprocessing
import torch.multiprocessing.reductions

from torchferry._pickling import arena, memory_file, unpack_context
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Route

_Storage: Any = torch.UntypedStorage


@dataclasses.dataclass
class _Place:
    """Where in a pool a storage's memory is."""

    pool: torch.UntypedStorage
    offset: int
    #: Whether the user has called `share_memory_`, without which a launch keeps it private to each rank.
    asked: bool
    storage: weakref.ref[torch.UntypedStorage]

    def share_memory_(self) -> torch.UntypedStorage | None:
        self.asked = True
        return self.storage()


def _mark(storage: torch.UntypedStorage, pool: torch.UntypedStorage, offset: int, asked: bool = False) -> Any:
    """torch would take a slice for private, and move it out to share it. It does not allow a subclass."""
    place = _Place(pool, offset, asked, weakref.ref(storage))
    vars(storage).update(pooled=place, is_shared=pool.is_shared, share_memory_=place.share_memory_)
    multiprocessing.reduction.register(torch.UntypedStorage, _reduce_for_multiprocessing)
    return storage


def _reduce_for_multiprocessing(storage: torch.UntypedStorage) -> Reduced:
    if place := vars(storage).get("pooled"):
        return _slice, (place.pool, place.offset, storage.nbytes(), place.asked)
    return torch.multiprocessing.reductions.reduce_storage(storage)


def _slice(pool: torch.UntypedStorage, offset: int, size: int, asked: bool = False) -> torch.UntypedStorage:
    return _mark(pool[offset : offset + size], pool, offset, asked)  # type: ignore[no-any-return]


def reduce_shared(storage: torch.UntypedStorage, ctx: PackContext) -> Reduced | None:
    """How `storage` crosses if it is to be shared, else None."""
    route = ctx.route
    if not (route.starts or route is Route.MESSAGE):
        return None
    if place := vars(storage).get("pooled"):
        return _reduce_for_multiprocessing(storage) if place.asked or ctx.shares_tensors else None
    if "unasked" in vars(storage):
        if not ctx.shares_tensors:
            return None
        if route.starts:
            return ctx.state(_Singles).add(storage)
    if storage.is_shared():
        if storage.filename is not None:
            return _map_file, (os.path.abspath(storage.filename), storage.nbytes())
        if route.starts:
            return _reduce_already_shared(storage, ctx)
    if not ctx.shares_tensors:
        return None
    if route is Route.MESSAGE:
        return torch.multiprocessing.reductions.reduce_storage(storage)
    if not hasattr(storage, "_swap_data_ptr_"):
        return ctx.state(_Singles).add(storage)
    return ctx.state(_Pool).add(storage)


def _reduce_already_shared(storage: Any, ctx: PackContext) -> Reduced | None:
    ctx.keep(storage)
    try:
        fd = storage._get_shared_fd()
    except RuntimeError:  # the "file_system" strategy
        return _open_named, storage._share_filename_cpu_()
    if fd < 0:  # a private mapping of a file, which torch also calls shared
        return None
    return _open_shared, (ctx.descriptor(fd), storage.nbytes())


def _map_file(path: str, size: int) -> Any:
    return _Storage.from_file(path, True, size)


def _open_named(manager: bytes, name: bytes, size: int) -> Any:
    return _Storage._new_shared_filename_cpu(manager, name, size)


def _open_shared(fd: int, size: int) -> torch.UntypedStorage:
    try:
        return _Storage._new_shared_fd_cpu(fd, size)  # type: ignore[no-any-return]
    finally:
        os.close(fd)


class _Pool:
    """Collects the storages of one payload, and moves them once it is known to cross."""

    def __init__(self, ctx: PackContext) -> None:
        self._ctx = ctx
        self._members: list[tuple[int, torch.UntypedStorage]] = []
        self._size = 0
        ctx.on_commit(self._fill)

    def add(self, storage: torch.UntypedStorage) -> Reduced:
        offset = self._size + -self._size % 64
        self._members.append((offset, storage))
        self._size = offset + storage.nbytes()
        return _slice_of_arrived, (offset, storage.nbytes())

    def _fill(self) -> None:
        if memory_file.IN_MEMORY and torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
            fd = memory_file.anonymous_file()
            try:
                memory_file.write(fd, ((at, arena.memory_at(s.data_ptr(), s.nbytes())) for at, s in self._members))
                pool = _Storage._new_shared_fd_cpu(fd, self._size)
            finally:
                os.close(fd)
        else:
            pool = _Storage._new_shared(self._size)
            for offset, storage in self._members:
                pool[offset : offset + storage.nbytes()].copy_(storage)
        for offset, storage in self._members:
            old: Any = pool[offset : offset + storage.nbytes()]
            old._swap_data_ptr_(storage)
            _mark(storage, pool, offset)
            if not old.resizable():  # a NumPy array may still point into it
                vars(storage)["earlier_memory"] = old
        make, arguments = _reduce_already_shared(pool, self._ctx)  # type: ignore[misc]
        self._ctx.prelude["pool"] = Call(make, *arguments)


def _slice_of_arrived(offset: int, size: int) -> torch.UntypedStorage:
    return _slice(unpack_context.current().prelude["pool"], offset, size)


class _Singles:
    """Takes the pool's place on a torch that cannot give a storage other memory. Each has a descriptor of its own."""

    def __init__(self, ctx: PackContext) -> None:
        self._ctx = ctx
        self._members: list[torch.UntypedStorage] = []
        ctx.on_commit(self._share)

    def add(self, storage: torch.UntypedStorage) -> Reduced:
        self._members.append(storage)
        return _single_arrived, (len(self._members) - 1,)

    def _share(self) -> None:
        for index, storage in enumerate(self._members):
            _mark_unasked(_Storage.share_memory_(storage))
            make, arguments = _reduce_already_shared(storage, self._ctx)  # type: ignore[misc]
            self._ctx.prelude[f"single {index}"] = Call(make, *arguments)


def _mark_unasked(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Until the user calls `share_memory_`, a launch keeps the storage private to each rank."""
    alive = weakref.ref(storage)

    def share_memory_() -> torch.UntypedStorage | None:
        vars(alive()).pop("unasked", None)
        return alive()

    vars(storage).update(unasked=True, share_memory_=share_memory_)
    return storage


def _single_arrived(index: int) -> torch.UntypedStorage:
    return _mark_unasked(unpack_context.current().prelude[f"single {index}"])
