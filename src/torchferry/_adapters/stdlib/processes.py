"""`multiprocessing`'s locks, shared memory and managers, which stay shared, and processes, which stay where they are.

Another process opens a semaphore by its name, and one from the fork context has none. While no other process uses such
a semaphore, a named one can take its place unseen.
"""

import multiprocessing.synchronize
import multiprocessing.util
import os
import sys
from typing import Any

from torchferry._adapters import held_files
from torchferry._adapters._parts import State, do_nothing, note, state_of, with_state
from torchferry._adapters.stdlib.threads import START_THERE
from torchferry._compat import multiprocessing_sync
from torchferry._pickling import registry, unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, Route
from torchferry._pickling.registry import adapter
from torchferry._pickling.remote import RemoteRef

registry.defer("multiprocessing", "torchferry._dropins.channels")

SHARED = "All processes use the same one."
#: The attribute in which a copy refers to its original, so that sending the copy back gives the original.
_ORIGINAL = "_ferry_ref"


def require_start(ctx: PackContext) -> None:
    """Refuses the object at hand, except when a worker starts or returns its result.

    On other routes, nothing would keep the shared resource alive until the receiver has opened it.
    """
    if not ctx.route.carries_descriptors:
        raise Refusal(
            "needs-descriptor",
            f"It is shared between processes, and cannot go {ctx.route.phrase}.",
            "pass it as an argument when the worker starts (for a pool, in `initargs`), or use one from a `Manager`",
        )


@adapter("multiprocessing.synchronize.SemLock")
def reduce_semaphore(lock: Any, ctx: PackContext) -> Reduced:
    require_start(ctx)
    note(ctx, lock, "shared", SHARED)
    ctx.keep(lock)  # its name is removed when it is collected
    if os.name == "nt":
        return NotImplemented
    ref, name = vars(lock).get(_ORIGINAL), multiprocessing_sync.name_of(lock)
    # The rank is about to exit, which removes the name. So the caller gets a new lock in the same state.
    if ctx.route is Route.RESULT and ref is None:
        return multiprocessing_sync.make_named, (type(lock), *multiprocessing_sync.arguments_of(lock))
    if name is None:
        _check_can_be_named(lock, ctx)
        ctx.on_commit(lambda: ctx.prelude.update({id(lock): multiprocessing_sync.give_name(lock)}))  # type: ignore[dict-item]
    kind, _, maxvalue = multiprocessing_sync.arguments_of(lock)
    return _open_semaphore, (type(lock), ref or ctx.leave(lock), kind, maxvalue, name or id(lock))


def _open_semaphore(cls: type, ref: RemoteRef, kind: int, maxvalue: int, name: str | int) -> object:
    """Opens the semaphore by name. An integer `name` is the key of a name that was given after the packing."""
    if ref.is_here:
        return ref.value
    given = name if isinstance(name, str) else unpack_context.current().prelude[name]
    lock = multiprocessing_sync.open_named(cls, kind, maxvalue, given)
    vars(lock)[_ORIGINAL] = ref
    return lock


def _check_can_be_named(lock: Any, ctx: PackContext) -> None:
    if sys.platform != "linux":
        why = "only a forked process can inherit it"
    elif multiprocessing_sync.has_waiters(lock):
        why = "something is waiting on it"
    elif pid := ctx.state(_shared_by_fork).get(multiprocessing_sync.handle_field(lock).value):
        why = f"process {pid} has it too, through a fork"
    else:
        return
    raise Refusal(
        "fork-only",
        f"It was made in the fork context, and {why}.",
        "make it with `torchferry.get_context()`, as in `torchferry.get_context().Lock()`",
    )


def _shared_by_fork(ctx: PackContext) -> dict[int, int]:
    """Maps the address of each semaphore that a parent or a descendant also has to the id of one such process."""
    import psutil

    ours = _semaphore_mappings(os.getpid())
    relatives = [os.getppid(), *(child.pid for child in psutil.Process().children(recursive=True))]
    return {region.addresses.start: pid for pid in relatives for region in ours & _semaphore_mappings(pid)}


def _semaphore_mappings(pid: int) -> set[held_files.MappedRegion]:
    return {region for region in held_files.regions(pid) if "/dev/shm/" in region.path}


@adapter(*(f"multiprocessing.synchronize.{name}" for name in ("Condition", "Event", "Barrier")))
@adapter("multiprocessing.sharedctypes.SynchronizedBase")
def reduce_composite(composite: Any, ctx: PackContext) -> Reduced:
    """These are made of semaphores. If one of those is refused, the report names the whole object."""
    require_start(ctx)
    note(ctx, composite, "shared", SHARED, parts=vars(composite).values())
    return NotImplemented


@adapter("multiprocessing.heap.BufferWrapper")
def reduce_block(block: Any, ctx: PackContext) -> Reduced:
    """Keeps the block alive in the sender, whose heap would otherwise hand its memory to the next `Value`."""
    require_start(ctx)
    ref = vars(block).get(_ORIGINAL) or ctx.leave(block)
    return _make_block, (type(block), ref, state_of(block, [_ORIGINAL]))


def _make_block(cls: type, ref: RemoteRef, state: State) -> object:
    if ref.is_here:
        return ref.value
    block: object = object.__new__(cls)
    vars(block).update(state | {_ORIGINAL: ref})
    return block


@adapter("multiprocessing.heap.Arena")
def reduce_arena(arena: Any, ctx: PackContext) -> Reduced:
    if os.name == "nt":
        return NotImplemented
    return _make_arena, (type(arena), arena.size, ctx.descriptor(arena.fd))


def _make_arena(cls: Any, size: int, fd: int) -> object:
    arena = cls(size, fd)
    multiprocessing.util.Finalize(arena, os.close, (fd,))  # it does not close a descriptor that it was given
    return arena


@adapter("multiprocessing.shared_memory.SharedMemory", "multiprocessing.shared_memory.ShareableList")
def reduce_shared_memory(memory: Any, ctx: PackContext) -> Reduced:
    note(ctx, memory, "shared", SHARED)
    ctx.keep(memory)
    return NotImplemented


def _check_outlives(manager: Any, ctx: PackContext) -> None:
    """Refuses to return a manager, or its proxy, from the rank that has started it."""
    if ctx.route is Route.RESULT and multiprocessing_sync.started_its_server(manager):
        raise Refusal(
            "running-thread",
            "Its manager was started by this rank, and ends with it.",
            "return a copy, such as `dict(proxy)`, or start the manager in the parent",
        )


@adapter("multiprocessing.managers.BaseProxy")
def reduce_manager_proxy(proxy: Any, ctx: PackContext) -> Reduced:
    _check_outlives(multiprocessing_sync.manager_of(proxy), ctx)
    note(ctx, proxy, "shared", "Its calls go to the same manager from all processes.")
    # The manager drops the object with its last proxy. This one may be the last, until the receiver has made its own.
    ctx.keep(proxy)
    if ctx.route is Route.RESULT and (release := multiprocessing_sync.release_of(proxy)):
        ctx.on_commit(release.cancel)
    return NotImplemented


@adapter("multiprocessing.managers.BaseManager")
def reduce_manager(manager: Any, ctx: PackContext) -> Reduced:
    require_start(ctx)
    _check_outlives(manager, ctx)
    note(ctx, manager, "shared", "It arrives connected to the same server, which only this process shuts down.")
    ctx.keep(manager)
    return with_state(manager, state_of(manager, shutdown=do_nothing) | multiprocessing_sync.WITHOUT_SERVER)


@adapter("multiprocessing.util.Finalize")
def reduce_finalizer(finalizer: Any, ctx: PackContext) -> Reduced:
    if finalizer.still_active():
        note(ctx, finalizer, "left-behind", "The clean-up runs once, in the process that set it up.")
    return with_state(finalizer, state_of(finalizer) | multiprocessing_sync.SPENT_FINALIZER)


@adapter("multiprocessing.process.BaseProcess")
def reduce_process(process: Any, ctx: PackContext) -> Reduced:
    if not multiprocessing_sync.has_started(process):
        return NotImplemented
    raise Refusal(
        "running-thread",
        f"The process {process.name!r} has been started, and only its parent can wait for it.",
        f"{START_THERE}; or send its `pid` or its `exitcode`",
    )


@adapter("multiprocessing.pool.Pool", always=True)
def refuse_pool(pool: object, ctx: PackContext) -> Reduced:
    raise Refusal("running-thread", "A pool's processes take work only from the process that made it.", START_THERE)


@adapter("subprocess.Popen")
def reduce_program(program: Any, ctx: PackContext) -> Reduced:
    if program.poll() is None:
        raise Refusal("running-thread", f"It is a running program, process {program.pid}.", START_THERE)
    return NotImplemented
