"""`multiprocessing`'s locks and semaphores, which stay shared.

Another process opens a semaphore by its name, and one from the fork context has none. While no other process uses such
a semaphore, a named one can take its place unseen. This file holds all use of the private `_multiprocessing.SemLock`.
"""

from __future__ import annotations

import ctypes
import importlib
import multiprocessing
import multiprocessing.synchronize
import multiprocessing.util
import os
import sys
from typing import Any

from torchferry._adapters._parts import bare, field_offset, note
from torchferry._pickling import unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, Route
from torchferry._pickling.registry import adapter
from torchferry._pickling.remote import RemoteRef

_Native = importlib.import_module("_multiprocessing").SemLock
SHARED = "All processes use the same one."


def require_start(ctx: PackContext) -> None:
    """Elsewhere nothing would keep what is shared in being until the receiver has it."""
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
    ctx.keep(lock)  # its name goes when it does
    if os.name == "nt":
        return NotImplemented
    native, home, name = lock._semlock, vars(lock).get("_ferry_home"), _name(lock)
    if ctx.route is Route.RESULT and home is None:  # its name is about to go, with the process that made it
        return _make_own, (type(lock), native.kind, _value(native), native.maxvalue)
    if name is None:
        _check_unused(native, ctx)
        ctx.on_commit(lambda: ctx.prelude.update({id(lock): _give_name(lock)}))  # type: ignore[dict-item]
    return _open, (type(lock), home or ctx.leave(lock), native.kind, native.maxvalue, name or id(lock))


def _name(lock: Any) -> str | None:
    native = vars(lock).get("_ferry_named", lock)._semlock
    try:
        return _Native._rebuild(0, native.kind, native.maxvalue, native.name).name if native.name else None
    except FileNotFoundError:  # the process that made it has let it go
        return None


def _value(native: Any) -> int:
    if sys.platform == "darwin":  # it tells only whether the value is zero
        return 0 if native._is_zero() else 1
    return int(native._get_value())


def _open(cls: type, home: RemoteRef, kind: int, maxvalue: int, name: str | int) -> object:
    if home.is_here:
        return home.value
    lock = bare(cls)
    lock.__setstate__((0, kind, maxvalue, name if isinstance(name, str) else unpack_context.current().prelude[name]))
    lock._ferry_home = home
    # Without it, a loader worker that is forked while the rank holds the lock would take itself for the holder.
    multiprocessing.util.register_after_fork(lock, lambda lock: lock._semlock._after_fork())
    return lock


def _make_own(cls: type, kind: int, value: int, maxvalue: int) -> Any:
    lock = bare(cls)
    multiprocessing.synchronize.SemLock.__init__(lock, kind, value, maxvalue, ctx=multiprocessing.get_context("spawn"))
    return lock


def check_unused(obj: Any, ctx: PackContext) -> None:
    """Refuses a lock, or an object made of locks, that has no name and cannot be given one."""
    if not isinstance(obj, multiprocessing.synchronize.SemLock):
        for part in getattr(obj, "__dict__", {}).values():
            if type(part).__module__ == "multiprocessing.synchronize":
                check_unused(part, ctx)
    elif os.name != "nt" and ctx.route.starts and _name(obj) is None:
        _check_unused(obj._semlock, ctx)  # type: ignore[attr-defined]


def _check_unused(native: Any, ctx: PackContext) -> None:
    if sys.platform != "linux":
        why = "only a forked process can inherit it"
    elif _has_waiters(native):
        why = "something is waiting on it"
    elif pid := ctx.state(_shared_by_fork).get(native.handle):
        why = f"process {pid} has it too, through a fork"
    else:
        return
    raise Refusal(
        "fork-only",
        f"It was made in the fork context, and {why}.",
        "make it with `torchferry.get_context()`, as in `torchferry.get_context().Lock()`",
    )


def _has_waiters(native: Any) -> bool:
    """The C library counts them in the word after the value."""
    return bool(ctypes.c_uint32.from_address(native.handle + 4).value)


def _shared_by_fork(ctx: PackContext) -> dict[int, int]:
    """The addresses of the semaphores that a parent or a descendant has too, each with the id of one such process."""
    import psutil

    ours = _semaphore_mappings(os.getpid())
    relatives = [os.getppid(), *(child.pid for child in psutil.Process().children(recursive=True))]
    return {int(line.partition(b"-")[0], 16): pid for pid in relatives for line in ours & _semaphore_mappings(pid)}


def _semaphore_mappings(pid: int) -> set[bytes]:
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            return {line for line in maps if b"/dev/shm/" in line}
    except OSError:  # it has ended, or is another user's
        return set()


def _give_name(lock: Any) -> str:
    """Exchanges the handle inside the C object, because queues, values and running threads hold its bound methods."""
    native = lock._semlock
    while (name := _name(lock)) is None:
        value = native._get_value()
        named = _make_own(multiprocessing.synchronize.SemLock, native.kind, value, native.maxvalue)
        old, new = _handle_field(native), _handle_field(named._semlock)
        if native._get_value() == value:  # else another thread has used it meanwhile
            old.value, new.value = new.value, old.value
            lock._ferry_named = named
    return name


def _handle_field(native: Any) -> ctypes.c_size_t:
    return ctypes.c_size_t.from_address(
        id(native) + field_offset(native, ctypes.c_size_t, lambda word: word == native.handle)
    )


@adapter(*(f"multiprocessing.synchronize.{name}" for name in ("Condition", "Event", "Barrier")))
def reduce_composite(composite: Any, ctx: PackContext) -> Reduced:
    require_start(ctx)
    check_unused(composite, ctx)
    note(ctx, composite, "shared", SHARED, parts=vars(composite).values())
    return NotImplemented
