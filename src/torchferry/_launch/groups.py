"""Joins, breaks and leaves the default process group, in a process that is to live on afterwards.

A rank that waits in a collective for a failed peer cannot be reached by a signal, and torch's usual remedy is to end
the process. That would lose the weights. So the wait is ended from another thread. Under gloo, `disconnect` closes the
connections. Under a *native* backend, which is an accelerator's own such as NCCL, `abort` aborts the communicators. The
group is useless after either, and `regrouping` makes it again.
"""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import math
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchferry import _context
from torchferry._compat import distributed
from torchferry._devices import accelerator
from torchferry._launch import protocol
from torchferry._workers import threads

#: The seconds that a rank which has returned keeps its connections open, for peers that are still reading from them.
LINGER = 1.0
#: The time limits for one collective. The usual one is gloo's default. NCCL's would be only 10 minutes.
_USUAL_TIMEOUT, _ENDLESS = datetime.timedelta(minutes=30), datetime.timedelta(days=365)
_UNUSED_TAG = 0x7F3E11
_LONGEST_SETTLING = 0.25
#: The seconds that a device gets to finish its queue, before the collective in the queue is taken to be stuck.
_SETTLING = 2.0
#: torch can abort a group only if NCCL's watchdog does not end the process, which would lose the weights.
NCCL_DEFAULTS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}


class TimeLimits(NamedTuple):
    """How long a call may take, in seconds, and how long one of its collectives may."""

    call: float | None = None
    collective: datetime.timedelta | None = None

    @classmethod
    def of(cls, timeout: float | None) -> TimeLimits:
        """Returns the limits for the user's `timeout`. No collective may end the call earlier than that."""
        if timeout is None:
            return cls()
        if not (isinstance(timeout, (int, float)) and timeout > 0):
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        collective = datetime.timedelta(seconds=min(timeout, _ENDLESS.total_seconds()))
        return cls(None if timeout == math.inf else timeout, max(_USUAL_TIMEOUT, collective))


class _Aborts:
    """The aborts that run in the background, and whether one of them may have spoiled the weights."""

    def __init__(self) -> None:
        self.lock, self.has_spoiled = threading.Lock(), False
        #: For each abort, one event that is set once it has looked at the device, and one that is set when it ends.
        self.pending: list[tuple[threading.Event, threading.Event]] = []


def join(store: Any, here: _context.RankInfo, backend: str, timeout: datetime.timedelta | None) -> None:
    hook, device = sys.excepthook, torch.device(here.device or "cpu")
    is_native = accelerator.has_native_backend(backend)
    with new_threads_wait_their_turn(backend):
        dist.init_process_group(
            backend,
            store=store,
            rank=here.rank,
            world_size=here.world_size,
            timeout=timeout or _USUAL_TIMEOUT,
            # Otherwise a barrier guesses the device, and may open a context on GPU 0.
            device_id=device if is_native and accelerator.is_accelerator(device) else None,
        )
    # torch wraps the hook for each new group, so a traceback's lines would get one more rank prefix each time.
    sys.excepthook = hook


@contextlib.contextmanager
def new_threads_wait_their_turn(backend: str) -> Iterator[None]:
    """Gives gloo's threads Linux's batch policy: the same share of the cores, but no right to cut in as they wake.

    gloo's network thread spins on a lock. On full cores it would displace the very thread that holds the lock.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            is_native = accelerator.has_native_backend(backend)
            if sys.platform == "linux" and not is_native and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def extend_timeout(timeout: datetime.timedelta | None) -> None:
    """Lengthens the group's time limit, for a library that would have made the group with `timeout`."""
    if timeout is not None and dist.is_initialized():
        distributed.extend_timeout(timeout)


def is_native() -> bool:
    """Returns whether the default group has a backend such as NCCL, which does not notice a peer's exit."""
    return dist.is_initialized() and accelerator.has_native_backend(dist.get_backend_config())


def returned(outcome: object) -> protocol.Returned:
    """Returns the message with which this rank says that its task has returned."""
    return protocol.Returned(outcome, distributed.collectives_entered() if is_native() else None)


def leave() -> None:
    """Destroys all process groups."""
    if dist.is_initialized():
        # The last reference to a gloo backend joins its threads, which may need the GIL to free a tensor. An older
        # torch's group keeps the GIL meanwhile, and deadlocks. The backend's own Python object releases it.
        backends = list(distributed.backends("gloo", "cpu"))
        dist.destroy_process_group()
        backends.clear()


@functools.cache
def settle_at_exit() -> None:
    """Keeps gloo's threads from aborting a rank that ends through Python's own shutdown, as under torchrun.

    A thread that asks for the GIL during the shutdown aborts the process. gloo's threads need the GIL to let go of a
    collective's tensors, after its caller has moved on. They cannot be joined, because a DDP wrapper keeps them beyond
    `destroy_process_group`. So an exit handler lets them have the GIL until they are idle.
    """
    atexit.register(threads.wait_until_idle, _LONGEST_SETTLING)


def check_backend(backend: str) -> None:
    for part in backend.split(","):
        if not dist.is_backend_available(part.rpartition(":")[2].lower()):
            raise ValueError(f"The backend {backend!r} is not available in this build of torch.")


def disconnect() -> None:
    """Closes gloo's connections, so that whoever waits on one raises. Only a wait that times out makes gloo do that."""
    for backend in distributed.backends("gloo", "cpu"):
        for peer in set(range(backend.size())) - {backend.rank()}:
            with contextlib.suppress(RuntimeError):
                waiting = backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                waiting.wait(datetime.timedelta(milliseconds=1))


def abort() -> None:
    """Ends the collectives that this rank is in. It may be called from any thread."""
    disconnect()
    with _context.process.state(_Aborts).lock, contextlib.suppress(RuntimeError, ValueError, AssertionError):
        if is_native():  # Another thread may be leaving the group, hence the errors that are ignored.
            distributed.abort_all()


def abort_in_background() -> None:
    """Aborts a native group in another thread, and notes whether that may have spoiled the weights.

    NCCL's abort may wait for the other ranks to abort. They hear of the failure only once this rank has reported it, so
    this thread must not wait.

    The kernels that are queued behind an aborted collective still run, and may give an optimizer garbage. So the
    weights count as sound only if the device has emptied its queue before the abort.
    """

    def settle_and_abort(device: torch.device) -> None:
        try:
            aborts.has_spoiled |= not accelerator.synchronize_within(device, _SETTLING)
        except RuntimeError:
            aborts.has_spoiled = True
        settled.set()
        abort()
        done.set()

    if is_native():
        aborts, settled, done = _context.process.state(_Aborts), threading.Event(), threading.Event()
        aborts.pending.append((settled, done))
        _context.start_hidden_thread(settle_and_abort, _context.device())


def is_sound() -> bool:
    """Returns whether no abort in this call can have spoiled the weights. It waits until that is known."""
    for settled, _ in (aborts := _context.process.state(_Aborts)).pending:
        settled.wait()
    return not aborts.has_spoiled


def finish_aborts() -> None:
    """Waits for the aborts in the background. One that was late would end the group that is made next."""
    aborts = _context.process.state(_Aborts)
    while aborts.pending:
        aborts.pending.pop()[1].wait()
    aborts.has_spoiled = False
