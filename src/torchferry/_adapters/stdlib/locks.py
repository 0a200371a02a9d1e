"""The locks, signals and queues of threads. Each process gets its own, in the same state, with nobody waiting on it."""

from __future__ import annotations

import collections
import copy
import gc
import queue
import sys
import threading
from typing import Any

from torchferry._adapters._parts import bare, covered, initialized, note, state_of, with_state
from torchferry._pickling.pack_context import PackContext, Reduced, filled
from torchferry._pickling.registry import adapter
from torchferry._util.objects import set_attributes


def _note_copy(ctx: PackContext, obj: object, reason: str, shared: str, *parts: object) -> None:
    fix = f"to share one between processes, use `torchferry.get_context().{shared}()`"
    note(ctx, obj, "renewed", reason, fix, parts=parts)


def _note_lock(ctx: PackContext, lock: object, held: bool, shared: str) -> None:
    if held and id(lock) not in ctx.state(covered):
        reason = "It is held, and arrives unlocked. What it guards may be copied in the middle of a change."
        ctx.note(lock, "held", reason, "release it before the workers start")
    else:
        _note_copy(ctx, lock, "Each process gets a lock of its own.", shared)


@adapter("_thread.lock")
def reduce_lock(lock: Any, ctx: PackContext) -> Reduced:
    _note_lock(ctx, lock, lock.locked(), "Lock")
    return _make_lock, ()


def _make_lock() -> object:
    return threading.Lock()


@adapter("_thread.RLock", "threading._RLock")
def reduce_reentrant_lock(lock: Any, ctx: PackContext) -> Reduced:
    base: Any = next(base for base in type(lock).__mro__ if base.__module__ in ("_thread", "threading"))
    _note_lock(ctx, lock, base.__repr__(lock).startswith("<locked"), "RLock")  # `locked` is new in Python 3.14
    return with_state(lock, state_of(lock, ("_block", "_owner", "_count")), initialized, base)


@adapter("threading.Condition")
def reduce_condition(condition: Any, ctx: PackContext) -> Reduced:
    if id(condition) in ctx.state(covered):
        ctx.state(covered).add(id(condition._lock))
    # A waiter that came along would swallow a `notify`.
    return with_state(condition, state_of(condition, _waiters=collections.deque()))


@adapter("threading.Event")
def reduce_event(event: Any, ctx: PackContext) -> Reduced:
    _note_copy(ctx, event, "Each process gets a copy, so a later `set` reaches no other.", "Event", event._cond)
    return with_state(event, state_of(event))


@adapter("threading.Semaphore")
def reduce_semaphore(semaphore: Any, ctx: PackContext) -> Reduced:
    if semaphore._value < getattr(semaphore, "_initial_value", 1):
        reason = f"It arrives with {semaphore._value} permits free. Those that are taken stay taken in the copy."
        note(ctx, semaphore, "held", reason, "release it before the workers start", parts=[semaphore._cond])
    else:
        _note_copy(ctx, semaphore, "Each process gets its own count.", "Semaphore", semaphore._cond)
    return with_state(semaphore, state_of(semaphore))


@adapter("threading.Barrier")
def reduce_barrier(barrier: Any, ctx: PackContext) -> Reduced:
    _note_copy(ctx, barrier, "Each process gets a copy, which only its threads pass.", "Barrier", barrier._cond)
    return with_state(barrier, state_of(barrier, _count=0, _state=barrier._state if barrier.broken else 0))


_QUEUE = "Each process gets a copy, with the items now in it. What is put in later reaches no other process."


@adapter("queue.Queue")
def reduce_queue(waiting: Any, ctx: PackContext) -> Reduced:
    parts = waiting.mutex, waiting.not_empty, waiting.not_full, waiting.all_tasks_done
    _note_copy(ctx, waiting, _QUEUE, "Queue", *parts)
    values, slots = state_of(waiting)
    if "queue" in values:  # a producer may add to it while the items are being pickled
        values["queue"] = copy.copy(values["queue"])
    return with_state(waiting, (values, slots))


@adapter("_queue.SimpleQueue")
def reduce_simple_queue(waiting: Any, ctx: PackContext) -> Reduced:
    _note_copy(ctx, waiting, _QUEUE, "SimpleQueue")
    return filled(bare, (type(waiting),), _fill_simple_queue, (state_of(waiting), _peek(waiting)))


def _peek(waiting: queue.SimpleQueue[object]) -> list[object]:
    """The items, which its methods give only by taking them out. The collector sees them, followed by the type."""
    held, count = gc.get_referents(waiting)[:-1], queue.SimpleQueue.qsize(waiting)
    items: list[object] = held if sys.version_info >= (3, 13) else held[-1]
    return items[len(items) - count :]


def _fill_simple_queue(waiting: Any, contents: tuple[object, list[object]]) -> None:
    state, items = contents
    set_attributes(waiting, state)
    for item in items:
        queue.SimpleQueue.put(waiting, item)


@adapter("asyncio.mixins._LoopBoundMixin")
def reduce_asyncio_primitive(primitive: Any, ctx: PackContext) -> Reduced:
    """asyncio's locks, events and queues bind to the loop that first waits on them, and will do so again."""
    values, slots = state_of(primitive, ("_loop",))
    values.update({name: collections.deque() for name in ("_waiters", "_getters", "_putters") if name in values})
    if values.get("_locked"):
        values["_locked"] = False
        _note_lock(ctx, primitive, True, "Lock")
    else:
        note(ctx, primitive, "renewed", "Each process gets a copy, with no task waiting on it.")
    return with_state(primitive, (values, slots))
