"""Threads, what they keep for themselves, and executors. Nothing that is running is ever started a second time."""

from __future__ import annotations

import concurrent.futures
import contextvars
import gc
import sys
import threading
from typing import Any

from torchferry._adapters._parts import bare, do_nothing, initialized, note, state_of, with_state
from torchferry._pickling import names, packing
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, filled
from torchferry._pickling.registry import adapter
from torchferry._util.objects import attribute_state, set_attributes

START_THERE = (
    "start it in the worker, for example with `torchferry.per_process(factory)`, "
    "or leave it behind with `torchferry.proxy(obj)`"
)

#: The attributes of a thread that are the user's. Its others tie it to this process, and differ between versions.
_THREAD_OPTIONS = {"_name", "_daemonic", "_target", "_args", "_kwargs"}


@adapter("threading.Thread")
def reduce_thread(thread: threading.Thread, ctx: PackContext) -> Reduced:
    if thread.is_alive():
        raise Refusal("running-thread", f"The thread {thread.name!r} is running.", START_THERE)
    workings = vars(threading.Thread(name=thread.name)).keys() - _THREAD_OPTIONS
    return with_state(thread, state_of(thread, workings), _make_thread, thread.ident is not None)


def _make_thread(cls: type, finished: bool) -> object:
    thread, like = bare(cls), threading.Thread(target=do_nothing)
    if finished:  # the one way to that state that is the same in each version of Python
        like.start()
        like.join()
    vars(thread).update(vars(like))
    return thread


_on_trial = contextvars.ContextVar("on_trial", default=False)


@adapter("_thread._local")
def reduce_local(local: Any, ctx: PackContext) -> Reduced:
    """The thread that unpacks it stands for the one that packs it, unless the values of that one cannot cross.

    Code that keeps a connection for each thread makes a new one wherever it finds none.
    """
    values = None
    if not _on_trial.get():  # a value may lead back here
        values = dict(local.__dict__)
        token = _on_trial.set(True)
        try:
            if values and not packing.Attempt(ctx.route, ctx.state(names.Names).script).crosses(values):
                reason = (
                    f"This thread's values ({', '.join(values)}) cannot cross. It arrives as a new thread finds it."
                )
                ctx.note(local, "renewed", reason)
                values = None
        finally:
            _on_trial.reset(token)
    if values is not None:
        ctx.note(local, "renewed", "It arrives with the values of this thread only.")
    arguments = _constructor_arguments(local)
    return filled(_make_local, (type(local), *arguments), _fill_local, (*arguments, values, attribute_state(local)[1]))


def _constructor_arguments(local: Any) -> tuple[tuple[object, ...], dict[str, object]]:
    """What it calls `__init__` with in each new thread. The collector sees them after its type and its slots."""
    held = gc.get_referents(local)
    at = max(number for number, value in enumerate(held) if type(value) is tuple)
    has_keywords = type(held[at + 1]) is dict and all(type(key) is str for key in held[at + 1])
    return held[at], held[at + 1] if has_keywords else {}


def _make_local(cls: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return threading.local.__new__(cls, *args, **kwargs)


def _fill_local(local: Any, contents: tuple[Any, ...]) -> None:
    args, kwargs, values, slots = contents
    set_attributes(local, (None, slots))  # all threads share these
    if values is None:
        type(local).__init__(local, *args, **kwargs)
    else:
        local.__dict__.update(values)


def _note_pool(ctx: PackContext, pool: object) -> None:
    note(ctx, pool, "renewed", "Each process gets an idle pool with these options. Submitted work stays behind.")


@adapter("concurrent.futures.thread.ThreadPoolExecutor")
def reduce_thread_executor(executor: Any, ctx: PackContext) -> Reduced:
    _note_pool(ctx, executor)
    state = state_of(executor, ("_work_queue", "_idle_semaphore", "_threads", "_shutdown_lock"))
    return with_state(executor, state, initialized, concurrent.futures.ThreadPoolExecutor)


@adapter("concurrent.futures.process.ProcessPoolExecutor")
def reduce_process_executor(executor: Any, ctx: PackContext) -> Reduced:
    _note_pool(ctx, executor)
    workings = (
        *("_executor_manager_thread", "_executor_manager_thread_wakeup", "_processes", "_shutdown_lock"),
        *("_idle_worker_semaphore", "_queue_count", "_pending_work_items", "_call_queue", "_result_queue", "_work_ids"),
    )
    options = concurrent.futures.ProcessPoolExecutor, executor._max_workers, executor._mp_context
    return with_state(executor, state_of(executor, workings), initialized, *options)


@adapter("multiprocessing.pool.ThreadPool", always=True)
def reduce_thread_pool(pool: Any, ctx: PackContext) -> Reduced:
    _note_pool(ctx, pool)
    base = sys.modules["multiprocessing.pool"].ThreadPool
    workings = (
        *("_pool", "_state", "_ctx", "_inqueue", "_outqueue", "_quick_put", "_quick_get", "_taskqueue", "_cache"),
        *("_change_notifier", "_worker_handler", "_task_handler", "_result_handler", "_terminate"),
    )
    options = base, pool._processes, pool._initializer, pool._initargs, pool._state == "RUN"
    return with_state(pool, state_of(pool, workings), _make_thread_pool, *options)


def _make_thread_pool(cls: type, base: Any, size: int, initializer: object, initargs: object, is_open: bool) -> object:
    pool: Any = initialized(cls, base, size, initializer if is_open else None, initargs)
    if not is_open:
        base.terminate(pool)
    return pool


_WAIT = "wait for it, and send its result"


@adapter("concurrent.futures._base.Future")
def reduce_future(future: Any, ctx: PackContext) -> Reduced:
    if not future.done():
        raise Refusal("running-thread", "It is still pending, and nothing in another process would finish it.", _WAIT)
    state = state_of(future, ("_condition", "_waiters", "_done_callbacks"))
    return with_state(future, state, initialized, concurrent.futures.Future)


@adapter("_asyncio.Future", "asyncio.futures.Future", "multiprocessing.pool.ApplyResult")
def refuse_promise(promise: object, ctx: PackContext) -> Reduced:
    raise Refusal("running-thread", "It belongs to an event loop or a pool that runs in this process.", _WAIT)


@adapter("asyncio.events.AbstractEventLoop")
def refuse_loop(loop: object, ctx: PackContext) -> Reduced:
    raise Refusal("running-thread", "An event loop's tasks and channels belong to this process.", START_THERE)
