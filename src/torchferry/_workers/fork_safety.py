"""Decides whether this process may be forked.

A fork has only the thread that made it. A lock that another thread held stays locked for ever, and a GPU's context or a
process group is unusable. Refusing every process that has a second thread would refuse nearly all, since numpy and
Jupyter start some. So the pools of OpenMP and BLAS are stopped, and threads that are known to be harmless are allowed.
Any other thread rules a fork out.
"""

import contextlib
import os
import pathlib
import stat
import sys
import threading
import time
from collections.abc import Iterator

import psutil

from torchferry import _context
from torchferry._compat import stdlib_objects
from torchferry._devices import accelerator
from torchferry._util.objects import module_of
from torchferry._workers import threads

#: Native threads, by the start of their names, whose libraries either prepare for a fork or are not used after it.
_HARMLESS = ("jemalloc", "ZMQbg", "pt_thread_pool")
#: A loader's worker uses no device and no process group, and torch itself forks it beside these.
_HARMLESS_TO_A_LOADER = ("cuda", "pt_", "gloo", "NCCL")
#: Python threads, by the module of their class or their target, that only wait for messages and pass them on.
_MESSENGERS = ("ipykernel.", "IPython.", "tqdm.", "torchferry.", "multiprocessing.", "concurrent.futures.process")
_PIN_MEMORY = "torch.utils.data."
_OMP_PAUSE_HARD = 2
#: The seconds that threads get to end after they were told to.
_STOPPING = 0.05


class _LastingThreads(set[int]):
    """The native ids of the threads that an earlier start has waited for in vain."""


class _GroupThreads(set[int]):
    """The native ids of the process group's threads, which some builds of torch do not name."""


@contextlib.contextmanager
def joining_group() -> Iterator[None]:
    """Notes the threads that start in the block as the process group's."""
    before = _tasks()
    yield
    _context.process.state(_GroupThreads).update(_tasks() - before)


@contextlib.contextmanager
def unused_in_forks(lifetime: contextlib.ExitStack) -> Iterator[None]:
    """Counts the threads that start in the block as harmless, until `lifetime` is closed."""
    before, hidden = _tasks(), _context.process.state(_context.HiddenThreads)
    yield
    hidden.update(new := _tasks() - before)
    lifetime.callback(hidden.difference_update, new)


def _tasks() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task"))) if sys.platform == "linux" else set()


def native_threads(*, for_loader: bool = False) -> dict[int, str]:
    """Returns the names, by id, of the threads that Python did not start and that are not known to be harmless."""
    known = {thread.native_id for thread in threading.enumerate()} | _context.process.state(_context.HiddenThreads)
    known |= _context.process.state(_GroupThreads) if for_loader else set()
    harmless, found = (*_HARMLESS, *(_HARMLESS_TO_A_LOADER if for_loader else ())), {}
    for task in _tasks() - known:
        with contextlib.suppress(OSError):  # The thread has just ended.
            if not (name := pathlib.Path(f"/proc/self/task/{task}/comm").read_text().strip()).startswith(harmless):
                found[task] = name
    return found


def obstacle(*, for_loader: bool, any_threads: bool) -> str | None:
    """Returns why this process must not be forked, or None if it may be.

    It stops the thread pools of OpenMP and BLAS, which start again when they are needed. With `any_threads`, the user
    has vouched for all other threads.
    """
    if sys.platform != "linux":
        return "that is done only on Linux"
    advice = ' If you know that the workers need no such thread, pass unsendable="fork"'
    if not any_threads and (thread := _busy_thread(for_loader)):
        return f"the thread {thread.name!r} is running.{advice}"
    if not for_loader and _context.has_group():
        return "it is in a process group, whose threads a fork would lack"
    if not for_loader and accelerator.would_spoil_a_fork():
        return "it has already used an accelerator, which a fork then cannot use"
    for pool in threads.find_pools().lib_controllers:
        if pool.user_api == "openmp" and (pause := getattr(pool.dynlib, "omp_pause_resource_all", None)):
            pause(_OMP_PAUSE_HARD)
    if not any_threads and (names := _lasting_threads(for_loader)):
        count = "a thread" if len(names) == 1 else f"{len(names)} threads"
        return f"native code is running {count} ({names[0]!r}), which a fork would lack.{advice}"
    return None


def awaited_file() -> str | None:
    """Names an open file whose closing another process may wait for. A fork that stayed up would keep it open."""
    folder, inputs = pathlib.Path("/proc/self/fd"), {}
    for child in psutil.Process().children():
        with contextlib.suppress(OSError, psutil.Error):  # The child has ended.
            inputs[os.readlink(f"/proc/{child.pid}/fd/0")] = child.name()
    for fd in os.listdir(folder):
        with contextlib.suppress(OSError):  # The descriptor of the listing itself has been closed by now.
            target, details = os.readlink(folder / fd), (folder.with_name("fdinfo") / fd).read_text()
            if "FLOCK" in details or "OFDLCK" in details:
                return f"the lock on {target}"
            if target.startswith("pipe:") and target in inputs and os.lstat(folder / fd).st_mode & stat.S_IWUSR:
                return f"the input of the program {inputs[target]}"
    return None


def _lasting_threads(for_loader: bool) -> list[str]:
    """Returns the names of the native threads that are still there after they have had a moment to end."""
    lasting, deadline = _context.process.state(_LastingThreads), time.monotonic() + _STOPPING
    if (found := native_threads(for_loader=for_loader)) and lasting.isdisjoint(found):
        accelerator.ask_a_fork(int)  # OpenBLAS stops its threads whenever the process forks.
        while (found := native_threads(for_loader=for_loader)) and time.monotonic() < deadline:
            time.sleep(0.002)
        lasting.update(found)
    return list(found.values())


def _busy_thread(for_loader: bool) -> threading.Thread | None:
    """Returns another Python thread that is not known to be harmless, if there is one."""

    def is_harmless(thread: threading.Thread) -> bool:
        modules = (module_of(type(thread)), stdlib_objects.target_module(thread))
        return any(module.startswith((*_MESSENGERS, _PIN_MEMORY) if for_loader else _MESSENGERS) for module in modules)

    own = threading.current_thread()
    # A pool replaces its workers from a thread of its own. The main thread does not count then, since refusing would
    # only make the pool hang.
    others = [
        t for t in threading.enumerate() if t is not own and not (t is threading.main_thread() and is_harmless(own))
    ]
    return next((thread for thread in others if not is_harmless(thread)), None)
