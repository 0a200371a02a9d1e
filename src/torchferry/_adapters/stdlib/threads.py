"""Threads, what they keep for themselves, and executors. Nothing that is running is ever started a second time."""

import concurrent.futures
import contextvars
import gc
import sys
import threading
from typing import Any

from torchferry._adapters import trial
from torchferry._adapters._parts import State, do_nothing, initialized, note, state_of, uninitialized, with_state
from torchferry._compat import stdlib_objects
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal
from torchferry._pickling.registry import adapter
from torchferry._util.objects import attribute_state

START_THERE = (
    "start it in the worker, for example with `torchferry.per_process(factory)`, "
    "or leave it behind with `torchferry.proxy(obj)`"
)


@adapter("threading.Thread")
def reduce_thread(thread: threading.Thread, ctx: PackContext) -> Reduced:
    if thread.is_alive():
        raise Refusal("running-thread", f"The thread {thread.name!r} is running.", START_THERE)
    internals = vars(threading.Thread(name=thread.name)).keys() - stdlib_objects.THREAD_OPTIONS
    return with_state(thread, state_of(thread, internals), _make_thread, thread.ident is not None)


def _make_thread(cls: type, finished: bool) -> object:
    thread, like = uninitialized(cls), threading.Thread(target=do_nothing)
    if finished:  # really running a thread is the one way to finish it that works in every version of Python
        like.start()
        like.join()
    vars(thread).update(vars(like))
    return thread


#: True while the values of a thread-local are tried. They may lead back to it, and must not start another trial.
_on_trial = contextvars.ContextVar("on_trial", default=False)


@adapter("_thread._local", in_forks=None)
def reduce_local(local: Any, ctx: PackContext) -> Reduced:
    """The thread that unpacks it gets the values of the thread that packs it, unless those cannot cross.

    Code that keeps a connection for each thread makes a new one wherever it finds none.
    """
    values = None if _on_trial.get() else dict(local.__dict__)
    if values and not contextvars.copy_context().run(_crosses_on_trial, values, ctx):
        reason = f"This thread's values ({', '.join(values)}) cannot cross. It arrives as a new thread finds it."
        ctx.note(local, "renewed", reason)
        values = None
    elif values is not None:
        ctx.note(local, "renewed", "It arrives with the values of this thread only.")
    args, kwargs = _constructor_arguments(local)
    slots = attribute_state(local)[1]  # all threads share these
    return with_state(local, slots, _make_local, args, kwargs, then=[(_fill_local, args, kwargs, values)])


def _crosses_on_trial(values: dict[str, object], ctx: PackContext) -> bool:
    _on_trial.set(True)
    return trial.crosses(values, ctx.route)


def _constructor_arguments(local: Any) -> tuple[tuple[object, ...], dict[str, object]]:
    """Returns the arguments with which a thread-local calls `__init__` in each new thread.

    No attribute shows them. The garbage collector lists them after the object's type and its slots.
    """
    held = gc.get_referents(local)
    at = max(number for number, value in enumerate(held) if type(value) is tuple)
    has_keywords = type(held[at + 1]) is dict and all(type(key) is str for key in held[at + 1])
    return held[at], held[at + 1] if has_keywords else {}


def _make_local(cls: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return threading.local.__new__(cls, *args, **kwargs)


def _fill_local(local: Any, args: tuple[object, ...], kwargs: State, values: State | None) -> None:
    if values is None:
        type(local).__init__(local, *args, **kwargs)
    else:
        local.__dict__.update(values)


def _note_pool(ctx: PackContext, pool: object) -> None:
    note(ctx, pool, "renewed", "Each process gets an idle pool with these options. Submitted work stays behind.")


@adapter("concurrent.futures.thread.ThreadPoolExecutor")
def reduce_thread_executor(executor: Any, ctx: PackContext) -> Reduced:
    _note_pool(ctx, executor)
    state = state_of(executor, stdlib_objects.THREAD_EXECUTOR_INTERNALS)
    return with_state(executor, state, initialized, concurrent.futures.ThreadPoolExecutor)


@adapter("concurrent.futures.process.ProcessPoolExecutor")
def reduce_process_executor(executor: Any, ctx: PackContext) -> Reduced:
    _note_pool(ctx, executor)
    state = state_of(executor, stdlib_objects.PROCESS_EXECUTOR_INTERNALS)
    options = stdlib_objects.process_executor_options(executor)
    return with_state(executor, state, initialized, concurrent.futures.ProcessPoolExecutor, *options)


@adapter("multiprocessing.pool.ThreadPool", always=True)
def reduce_thread_pool(pool: Any, ctx: PackContext) -> Reduced:
    _note_pool(ctx, pool)
    base = sys.modules["multiprocessing.pool"].ThreadPool
    state = state_of(pool, stdlib_objects.THREAD_POOL_INTERNALS)
    size, initializer, initargs, is_open = stdlib_objects.thread_pool_options(pool)
    if not is_open:
        return with_state(pool, state, initialized, base, size, then=[(base.terminate,)])
    return with_state(pool, state, initialized, base, size, initializer, initargs)


_WAIT = "wait for it, and send its result"


@adapter("concurrent.futures._base.Future")
def reduce_future(future: Any, ctx: PackContext) -> Reduced:
    if not future.done():
        raise Refusal("running-thread", "It is still pending, and nothing in another process would finish it.", _WAIT)
    state = state_of(future, stdlib_objects.FUTURE_INTERNALS)
    return with_state(future, state, initialized, concurrent.futures.Future)


@adapter("_asyncio.Future", "asyncio.futures.Future", "multiprocessing.pool.ApplyResult")
def refuse_promise(promise: object, ctx: PackContext) -> Reduced:
    raise Refusal("running-thread", "It belongs to an event loop or a pool that runs in this process.", _WAIT)


@adapter("asyncio.events.AbstractEventLoop")
def refuse_loop(loop: object, ctx: PackContext) -> Reduced:
    raise Refusal("running-thread", "An event loop's tasks and channels belong to this process.", START_THERE)
