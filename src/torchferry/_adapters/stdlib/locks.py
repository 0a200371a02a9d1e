"""The locks, signals and queues of threads. Each process gets its own, in the same state, with nobody waiting on it."""

import copy
import gc
import queue
import sys
import threading
from typing import Any

from torchferry._adapters._parts import initialized, note, noted_parts, state_of, with_state
from torchferry._compat import stdlib_objects
from torchferry._pickling.pack_context import PackContext, Reduced
from torchferry._pickling.registry import adapter


def _note_copy(ctx: PackContext, obj: object, reason: str, shared: str, *parts: object) -> None:
    fix = f"to share one between processes, use `torchferry.get_context().{shared}()`"
    note(ctx, obj, "renewed", reason, fix, parts=parts)


def _note_lock(ctx: PackContext, lock: object, held: bool, shared: str) -> None:
    if held and id(lock) not in ctx.state(noted_parts):
        reason = "It is held, and arrives unlocked. What it guards may be copied in the middle of a change."
        ctx.note(lock, "held", reason, "release it before the workers start")
    else:
        _note_copy(ctx, lock, "Each process gets a lock of its own.", shared)


def _standard_base(lock: object) -> Any:
    return next(base for base in type(lock).__mro__ if base.__module__ in ("_thread", "threading"))


def _is_held(lock: Any) -> bool:
    """Reads the lock's `repr`, since an `RLock` has no `locked` method before Python 3.14."""
    return bool(_standard_base(lock).__repr__(lock).startswith("<locked"))


@adapter("_thread.lock", in_forks=_is_held)
def reduce_lock(lock: Any, ctx: PackContext) -> Reduced:
    _note_lock(ctx, lock, lock.locked(), "Lock")
    return threading.Lock, ()


@adapter("_thread.RLock", "threading._RLock", in_forks=_is_held)
def reduce_reentrant_lock(lock: Any, ctx: PackContext) -> Reduced:
    _note_lock(ctx, lock, _is_held(lock), "RLock")
    return with_state(lock, state_of(lock, stdlib_objects.RLOCK_INTERNALS), initialized, _standard_base(lock))


@adapter("threading.Condition", in_forks=None)
def reduce_condition(condition: Any, ctx: PackContext) -> Reduced:
    return with_state(condition, stdlib_objects.without_waiters(condition))


@adapter("threading.Event", in_forks=None)
def reduce_event(event: Any, ctx: PackContext) -> Reduced:
    reason = "Each process gets a copy, so a later `set` reaches no other."
    _note_copy(ctx, event, reason, "Event", *stdlib_objects.inner_locks(event))
    return with_state(event, state_of(event))


@adapter("threading.Semaphore", in_forks=None)
def reduce_semaphore(semaphore: Any, ctx: PackContext) -> Reduced:
    (free, total), inner = stdlib_objects.permits(semaphore), stdlib_objects.inner_locks(semaphore)
    if free < total:
        reason = f"It arrives with {free} permits free. Those that are taken stay taken in the copy."
        note(ctx, semaphore, "held", reason, "release it before the workers start", parts=inner)
    else:
        _note_copy(ctx, semaphore, "Each process gets its own count.", "Semaphore", *inner)
    return with_state(semaphore, state_of(semaphore))


@adapter("threading.Barrier", in_forks=None)
def reduce_barrier(barrier: Any, ctx: PackContext) -> Reduced:
    reason = "Each process gets a copy, which only its threads pass."
    _note_copy(ctx, barrier, reason, "Barrier", *stdlib_objects.inner_locks(barrier))
    return with_state(barrier, stdlib_objects.empty_barrier(barrier))


_QUEUE = "Each process gets a copy, with the items now in it. What is put in later reaches no other process."


@adapter("queue.Queue", in_forks=None)
def reduce_queue(waiting: Any, ctx: PackContext) -> Reduced:
    parts = waiting.mutex, waiting.not_empty, waiting.not_full, waiting.all_tasks_done
    _note_copy(ctx, waiting, _QUEUE, "Queue", *parts)
    state = state_of(waiting)
    if "queue" in state:  # a producer may add to it while the items are being pickled
        state["queue"] = copy.copy(state["queue"])
    return with_state(waiting, state)


@adapter("_queue.SimpleQueue", in_forks=None)
def reduce_simple_queue(waiting: Any, ctx: PackContext) -> Reduced:
    _note_copy(ctx, waiting, _QUEUE, "SimpleQueue")
    return with_state(waiting, state_of(waiting), then=[(queue.SimpleQueue.put, item) for item in _peek(waiting)])


def _peek(waiting: queue.SimpleQueue[object]) -> list[object]:
    """Returns the queue's items without taking them out, which none of its methods can do.

    The garbage collector lists them, followed by the queue's type. Before Python 3.13 they are the end of one list.
    """
    held, count = gc.get_referents(waiting)[:-1], queue.SimpleQueue.qsize(waiting)
    items: list[object] = held if sys.version_info >= (3, 13) else held[-1]
    return items[len(items) - count :]


@adapter("asyncio.mixins._LoopBoundMixin")
def reduce_asyncio_primitive(primitive: Any, ctx: PackContext) -> Reduced:
    """Leaves out the loop of an asyncio lock, event or queue. The copy binds to the first loop that waits on it."""
    state, was_locked = stdlib_objects.without_loop(primitive)
    if was_locked:
        _note_lock(ctx, primitive, True, "Lock")
    else:
        note(ctx, primitive, "renewed", "Each process gets a copy, with no task waiting on it.")
    return with_state(primitive, state)
