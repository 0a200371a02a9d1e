"""The memory behind tensors, which is copied through the arena or shared.

torch gives each shared storage a descriptor of its own, so a large model runs out of them. The drop-ins move all the
storages of a payload into one shared storage instead, the pool.
"""

import dataclasses
import os
import warnings
import weakref
from typing import Any

import torch
import torch.multiprocessing.reductions

from torchferry import _context
from torchferry._compat import storage_memory, torch_pickling
from torchferry._compat.processes import REDUCERS
from torchferry._compat.raw_memory import memory_at
from torchferry._compat.torch_pickling import Storage
from torchferry._devices import accelerator
from torchferry._graph.tensors import is_dense
from torchferry._pickling import arena, memory_file, unpack_context
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Route, identity
from torchferry._pickling.registry import adapter, reduce_buffer
from torchferry._util.user_warnings import warn


@adapter("torch.storage.TypedStorage", always=True, in_forks=None)
def reduce_typed_storage(storage: Any, ctx: PackContext) -> Reduced:
    return torch.multiprocessing.reductions.reduce_typed_storage(storage)


@adapter("torch.storage.UntypedStorage", always=True, in_forks=None)
def reduce_storage(storage: torch.UntypedStorage, ctx: PackContext) -> Reduced:
    size, device = storage.nbytes(), storage.device
    if device.type == "meta" or not size:
        return _make_empty, (size, device)
    if device.type != "cpu":
        if device not in ctx.source_devices:
            accelerator.synchronize(device)  # a copy waits only for the current stream
            ctx.source_devices.append(device)
        return _move, (storage.cpu(), device)
    is_borrowed = not (storage.resizable() or storage.is_shared())
    if is_borrowed and (memory := reduce_buffer(storage, storage.data_ptr(), size, ctx)):
        return _storage_over, (memory,)
    return _reduce_shared(storage, ctx) or (_make_storage, (ctx.arena.add(storage, storage.data_ptr(), size), size))


def _make_empty(size: int, device: torch.device) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device=device)


def _move(storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    try:
        return storage if device.type == "cpu" else _make_empty(storage.nbytes(), device).copy_(storage)
    except torch.OutOfMemoryError:
        if not unpack_context.current().route.is_result:
            raise
    warn(f"{device} has no room for all that the ranks have returned, so some of those tensors are on the CPU.")
    return storage


def _storage_over(memory: memoryview) -> torch.UntypedStorage:
    with warnings.catch_warnings():  # torch told the sender that its memory is read-only
        warnings.simplefilter("ignore")
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _make_storage(region: int, size: int) -> torch.UntypedStorage:
    memory, copy = unpack_context.current().region(region, size)
    if not copy:
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    storage = torch.UntypedStorage(size)
    memory_at(storage.data_ptr(), size)[:] = memory
    return storage


@dataclasses.dataclass(eq=False)
class _Sharing:
    """Marks a storage that a drop-in or a loader's worker has moved to shared memory."""

    storage: "weakref.ref[torch.UntypedStorage]"
    #: None where the storage has a descriptor of its own.
    pool: torch.UntypedStorage | None
    offset: int
    #: Whether the user has called `share_memory_`, without which a launch keeps it private to each rank.
    asked: bool

    def share_memory_(self) -> torch.UntypedStorage | None:
        self.asked = True
        return self.storage()


def _mark(storage: torch.UntypedStorage, pool: Any = None, offset: int = 0, asked: bool = False) -> Any:
    """torch would take a slice for private, and move it out to share it. It does not allow a subclass."""
    mark = _Sharing(weakref.ref(storage), pool, offset, asked)
    vars(storage).update(ferry_sharing=mark, share_memory_=mark.share_memory_)
    if pool is not None:
        vars(storage)["is_shared"] = pool.is_shared
    return storage


def _mark_of(storage: torch.UntypedStorage) -> _Sharing | None:
    mark: _Sharing | None = vars(storage).get("ferry_sharing")
    if mark is None and _is_from_a_worker(storage):
        return _mark_of(_mark(storage))
    if mark and mark.pool is not None and storage.data_ptr() != mark.pool.data_ptr() + mark.offset:
        mark.pool, mark.offset = None, 0  # torch's own reducer has moved it out, after `uninstall`
    return mark


def _is_from_a_worker(storage: torch.UntypedStorage) -> bool:
    """A loader's worker sends each batch in shared memory, which the user has not asked for and does not know of."""
    maker = torch_pickling.maker_of_shared(storage) if storage.device.type == "cpu" and storage.is_shared() else None
    return maker is not None and maker not in (os.getpid(), *_context.process.ancestors)


def is_shared_by_a_drop_in(tensor: torch.Tensor) -> bool:
    mark = _mark_of(tensor.untyped_storage()) if is_dense(tensor) else None
    return mark is not None and not mark.asked


class PoolReducer:
    """Takes the place of torch's reducer in `multiprocessing`, which would move a storage out of its pool."""

    def __init__(self) -> None:
        self._replaced = REDUCERS[Storage]
        #: One object for each reason to think that another process is using a pool.
        self._users: weakref.WeakSet[object] = weakref.WeakSet()

    def __call__(self, storage: torch.UntypedStorage) -> Reduced:
        if (mark := _mark_of(storage)) and mark.pool is not None:
            return _slice, (mark.pool, mark.offset, storage.nbytes(), mark.asked)
        return self._replaced(storage)

    def register(self, user: object) -> None:
        self._users.add(user)
        REDUCERS[Storage] = self

    def unregister(self) -> None:
        """Puts torch's reducer back: now, or else when the workers that share a pool have ended."""
        if (user := next(iter(self._users), None)) is not None:
            weakref.finalize(user, self.unregister).atexit = False
        elif REDUCERS[Storage] is self:
            REDUCERS[Storage] = self._replaced


def _slice(pool: torch.UntypedStorage, offset: int, size: int, asked: bool = False) -> Any:
    storage = _mark(pool[offset : offset + size], pool, offset, asked)
    _context.process.state(PoolReducer).register(_mark_of(storage))
    return storage


def _reduce_shared(storage: torch.UntypedStorage, ctx: PackContext) -> Reduced | None:
    """How `storage` crosses if it is to be shared, else None."""
    route, mark = ctx.route, _mark_of(storage)
    if not (route.starts or route is Route.MESSAGE) or (mark and not (mark.asked or ctx.shares_tensors)):
        return None
    if mark and mark.pool is not None:
        ctx.state(_Pool)  # it stands for the receivers, as users of a pool
        return _slice, (mark.pool, mark.offset, storage.nbytes(), mark.asked)
    if storage.is_shared():
        if storage.filename is not None:
            return _map_file, (os.path.abspath(storage.filename), storage.nbytes())
        if route.starts:
            opening = _opening(storage, ctx)
            return opening and (_mark if mark and not mark.asked else identity, (opening,))
    if not ctx.shares_tensors:
        return None
    if route is Route.MESSAGE:
        return torch.multiprocessing.reductions.reduce_storage(storage)
    return ctx.state(_Pool).add(storage)


def _opening(storage: torch.UntypedStorage, ctx: PackContext) -> Any:
    """The call that opens a shared storage in a worker, or None for a private mapping, which torch calls shared."""
    ctx.keep(storage)
    if isinstance(handle := torch_pickling.shared_handle(storage), int):
        handle = ctx.descriptor(handle) if handle >= 0 else None
    return handle and Call(torch_pickling.open_shared, handle, storage.nbytes())


def _map_file(path: str, size: int) -> Any:
    return Storage.from_file(path, True, size)


class _Pool:
    """Collects the storages of one payload, and moves them once it is known to cross. It lives as its receivers do."""

    def __init__(self, ctx: PackContext) -> None:
        self._ctx = ctx
        self._members: list[tuple[int, torch.UntypedStorage]] = []
        self._size = 0
        ctx.on_commit(self._fill if storage_memory.can_swap() else self._share_singly)

    def add(self, storage: torch.UntypedStorage) -> Reduced:
        offset = self._size + -self._size % arena.ALIGNMENT
        self._members.append((offset, storage))
        self._size = offset + storage.nbytes()
        return _find_member, (offset, storage.nbytes())

    def _fill(self) -> None:
        _context.process.state(PoolReducer).register(self)
        if not self._members:
            return
        if memory_file.IN_MEMORY and torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
            with open(memory_file.anonymous_file(), "rb", buffering=0) as file:
                pieces = ((at, memory_at(each.data_ptr(), each.nbytes())) for at, each in self._members)
                memory_file.write(file.fileno(), pieces)
                pool = torch_pickling.open_shared(os.dup(file.fileno()), self._size)
        else:
            pool = torch_pickling.new_shared(self._size)
            for offset, storage in self._members:
                pool[offset : offset + storage.nbytes()].copy_(storage)
        for offset, storage in self._members:
            old, was_borrowed = pool[offset : offset + storage.nbytes()], not storage.resizable()
            storage_memory.swap(old, storage)
            _mark(storage, pool, offset)
            if was_borrowed:  # a NumPy array may still point into it
                vars(storage)["earlier_memory"] = old
        self._ctx.prelude["pool"] = _opening(pool, self._ctx)

    def _share_singly(self) -> None:
        for offset, storage in self._members:
            self._ctx.prelude["storage", offset] = _opening(_mark(Storage.share_memory_(storage)), self._ctx)


def _find_member(offset: int, size: int) -> Any:
    prelude = unpack_context.current().prelude
    return _slice(prelude["pool"], offset, size) if "pool" in prelude else _mark(prelude["storage", offset])
