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
from torchferry._transfer.crossing import Crossing, Reduced, filled
from torchferry._transfer.instances import set_attributes
from torchferry._transfer.registry import adapter


def _note_copy(crossing: Crossing, obj: object, reason: str, shared: str, *parts: object) -> None:
    fix = f"to share one between processes, use `torchferry.get_context().{shared}()`"
    note(crossing, obj, "renewed", reason, fix, parts=parts)


def _note_lock(crossing: Crossing, lock: object, held: bool, shared: str) -> None:
    if held and id(lock) not in crossing.state(covered):
        reason = "It is held, and arrives unlocked. What it guards may be copied in the middle of a change."
        crossing.note(lock, "held", reason, "release it before the workers start")
    else:
        _note_copy(crossing, lock, "Each process gets a lock of its own.", shared)


@adapter("_thread.lock")
def reduce_lock(lock: Any, crossing: Crossing) -> Reduced:
    _note_lock(crossing, lock, lock.locked(), "Lock")
    return _make_lock, ()


def _make_lock() -> object:
    return threading.Lock()


@adapter("_thread.RLock", "threading._RLock")
def reduce_reentrant_lock(lock: Any, crossing: Crossing) -> Reduced:
    base: Any = next(base for base in type(lock).__mro__ if base.__module__ in ("_thread", "threading"))
    _note_lock(crossing, lock, base.__repr__(lock).startswith("<locked"), "RLock")  # `locked` is new in Python 3.14
    return with_state(lock, state_of(lock, ("_block", "_owner", "_count")), initialized, base)


@adapter("threading.Condition")
def reduce_condition(condition: Any, crossing: Crossing) -> Reduced:
    if id(condition) in crossing.state(covered):
        crossing.state(covered).add(id(condition._lock))
    # A waiter that came along would swallow a `notify`.
    return with_state(condition, state_of(condition, _waiters=collections.deque()))


@adapter("threading.Event")
def reduce_event(event: Any, crossing: Crossing) -> Reduced:
    _note_copy(crossing, event, "Each process gets a copy, so a later `set` reaches no other.", "Event", event._cond)
    return with_state(event, state_of(event))


@adapter("threading.Semaphore")
def reduce_semaphore(semaphore: Any, crossing: Crossing) -> Reduced:
    if semaphore._value < getattr(semaphore, "_initial_value", 1):
        reason = f"It arrives with {semaphore._value} permits free. Those that are taken stay taken in the copy."
        note(crossing, semaphore, "held", reason, "release it before the workers start", parts=[semaphore._cond])
    else:
        _note_copy(crossing, semaphore, "Each process gets its own count.", "Semaphore", semaphore._cond)
    return with_state(semaphore, state_of(semaphore))


@adapter("threading.Barrier")
def reduce_barrier(barrier: Any, crossing: Crossing) -> Reduced:
    _note_copy(crossing, barrier, "Each process gets a copy, which only its threads pass.", "Barrier", barrier._cond)
    return with_state(barrier, state_of(barrier, _count=0, _state=barrier._state if barrier.broken else 0))


_QUEUE = "Each process gets a copy, with the items now in it. What is put in later reaches no other process."


@adapter("queue.Queue")
def reduce_queue(waiting: Any, crossing: Crossing) -> Reduced:
    parts = waiting.mutex, waiting.not_empty, waiting.not_full, waiting.all_tasks_done
    _note_copy(crossing, waiting, _QUEUE, "Queue", *parts)
    values, slots = state_of(waiting)
    if "queue" in values:  # a producer may add to it while the items are being pickled
        values["queue"] = copy.copy(values["queue"])
    return with_state(waiting, (values, slots))


@adapter("_queue.SimpleQueue")
def reduce_simple_queue(waiting: Any, crossing: Crossing) -> Reduced:
    _note_copy(crossing, waiting, _QUEUE, "SimpleQueue")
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
def reduce_asyncio_primitive(primitive: Any, crossing: Crossing) -> Reduced:
    """asyncio's locks, events and queues bind to the loop that first waits on them, and will do so again."""
    values, slots = state_of(primitive, ("_loop",))
    values.update({name: collections.deque() for name in ("_waiters", "_getters", "_putters") if name in values})
    if values.get("_locked"):
        values["_locked"] = False
        _note_lock(crossing, primitive, True, "Lock")
    else:
        note(crossing, primitive, "renewed", "Each process gets a copy, with no task waiting on it.")
    return with_state(primitive, (values, slots))
