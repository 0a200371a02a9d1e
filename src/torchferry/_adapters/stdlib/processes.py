"""`multiprocessing`'s shared memory and managers, which stay shared, and processes, which stay where they are."""

from __future__ import annotations

import importlib
import multiprocessing.util
import os
from typing import Any

from torchferry._adapters._parts import bare, do_nothing, note, state_of, with_state
from torchferry._adapters.stdlib.semaphores import SHARED, check_unused, require_start
from torchferry._adapters.stdlib.threads import START_THERE
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, Route
from torchferry._pickling.registry import adapter
from torchferry._pickling.remote import RemoteRef


@adapter("multiprocessing.sharedctypes.SynchronizedBase")
def reduce_value(value: Any, ctx: PackContext) -> Reduced:
    require_start(ctx)
    check_unused(value, ctx)
    note(ctx, value, "shared", SHARED, parts=(value.get_obj(), value.get_lock()))
    return NotImplemented


def reduce_shared_ctype(obj: Any, ctx: PackContext) -> Reduced | None:
    """How a ctypes object crosses if it is a `RawValue` or a `RawArray`, else None."""
    if type(getattr(obj, "_wrapper", None)).__module__ != "multiprocessing.heap":
        return None
    require_start(ctx)
    note(ctx, obj, "shared", SHARED)
    return importlib.import_module("multiprocessing.sharedctypes").reduce_ctype(obj)


@adapter("multiprocessing.heap.BufferWrapper")
def reduce_block(block: Any, ctx: PackContext) -> Reduced:
    """The heap hands the memory of one that is gone to the next `Value`. So it is kept, and comes back as itself."""
    require_start(ctx)
    home = vars(block).get("_ferry_home") or ctx.leave(block)
    (arena, start, stop), size = block._state
    return _make_block, (type(block), home, ((arena, start, stop), size))


def _make_block(cls: type, home: RemoteRef, state: object) -> object:
    if home.is_here:
        return home.value
    block = bare(cls)
    block._state, block._ferry_home = state, home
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
    if ctx.route is Route.RESULT and getattr(manager, "_process", None) is not None:
        raise Refusal(
            "running-thread",
            "Its manager was started by this rank, and ends with it.",
            "return a copy, such as `dict(proxy)`, or start the manager in the parent",
        )


@adapter("multiprocessing.managers.BaseProxy")
def reduce_manager_proxy(proxy: Any, ctx: PackContext) -> Reduced:
    _check_outlives(proxy._manager, ctx)
    note(ctx, proxy, "shared", "Its calls go to the same manager from all processes.")
    # The manager drops the object with its last proxy, which this may be until the receiver has made another.
    ctx.keep(proxy)
    if ctx.route is Route.RESULT and (release := vars(proxy).get("_close")):
        ctx.on_commit(release.cancel)
    return NotImplemented


@adapter("multiprocessing.managers.BaseManager")
def reduce_manager(manager: Any, ctx: PackContext) -> Reduced:
    require_start(ctx)
    _check_outlives(manager, ctx)
    note(ctx, manager, "shared", "It arrives connected to the same server, which only this process shuts down.")
    ctx.keep(manager)
    return with_state(manager, state_of(manager, _process=None, shutdown=do_nothing))


@adapter("multiprocessing.util.Finalize")
def reduce_finalizer(finalizer: Any, ctx: PackContext) -> Reduced:
    if finalizer.still_active():
        note(ctx, finalizer, "left-behind", "The clean-up runs once, in the process that set it up.")
    spent = dict.fromkeys(("_weakref", "_callback", "_args", "_kwargs", "_key"))
    return with_state(finalizer, state_of(finalizer, (), **spent))


@adapter("multiprocessing.process.BaseProcess")
def reduce_process(process: Any, ctx: PackContext) -> Reduced:
    if process._popen is None:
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
