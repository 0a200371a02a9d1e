"""A worker from its first instruction to its last, whichever way it was started and whatever it is for."""

import abc
import contextlib
import dataclasses
import gc
import os
import signal
import sys
import threading
import traceback
from typing import Any, ClassVar, NoReturn

from torchferry import _context
from torchferry._compat import cpython, processes
from torchferry._graph import ownership
from torchferry._state import delivery
from torchferry._workers import handle, ipc, output
from torchferry._workers.link import Link
from torchferry._workers.process_state import ProcessState, StartState


@dataclasses.dataclass(frozen=True)
class WorkerContext:
    """What a role has to work with. `parent` is the sentinel, and the two lists hold descriptors."""

    state: ProcessState
    link: Link
    parent: ipc.Connection
    payload: list[int]
    descriptors: list[int]


class Role(abc.ABC):
    """What a worker is for. It crosses by plain `pickle`, ahead of the payload."""

    #: Whether the worker leads a process group of the system's. The terminal's Ctrl-C then does not reach the worker,
    #: and one signal ends it along with its children.
    own_group: ClassVar[bool] = False
    #: Modules for the template to import.
    imports: ClassVar[tuple[str, ...]] = ()

    def thread_count(self) -> int | None:
        """Returns the number of threads that the worker will limit itself to, or None if it will not."""
        return None

    def descriptors(self) -> list[int]:
        """In the parent: returns the descriptors that the worker gets as `WorkerContext.descriptors`."""
        return []

    @abc.abstractmethod
    def run(self, worker_ctx: WorkerContext) -> int:
        """In the worker: does the work, and returns the exit code."""


@dataclasses.dataclass(frozen=True)
class StartMessage:
    state: StartState
    role: Role
    #: How many of the descriptors are the payload's. They follow the fork socket and the streams; the role's come last.
    payload_descriptors: int


def main(connection: ipc.Connection, parent: ipc.Connection) -> NoReturn:
    """Receives the start message, runs its role, and exits. It never returns into the code that it was forked from."""
    code, pid = 1, os.getpid()
    if not _context.process.is_fork_of_caller:
        gc.enable()
    try:
        try:
            start, descriptors = ipc.receive(connection)
        except (EOFError, ConnectionError):  # The parent was interrupted before it sent the message.
            os._exit(code)
        try:
            code = _work(start, descriptors, connection, parent)
        except SystemExit as stop:  # The script's top level has called `sys.exit`.
            code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except BaseException:
            traceback.print_exc()
        del start
        _finalize()
        if os.getpid() == pid:
            with contextlib.suppress(OSError):
                ipc.send(parent, code & 0xFF)  # The template reports the code too, but it may have died.
    finally:
        os._exit(code)


def _work(start: StartMessage, descriptors: list[int], connection: ipc.Connection, parent: ipc.Connection) -> int:
    fork_socket = None if sys.platform == "win32" else ipc.adopt(descriptors.pop(0))
    _context.process.parent = link = Link(connection, fork_socket)
    start.state.enter(descriptors, own_group=start.role.own_group)
    # The folders of this worker and its forks are named after it and after the first worker that it descends from,
    # so that whoever outlives either can remove them.
    first = _context.process.ancestors[-2:-1]
    processes.name_temp_folders("-".join(map(str, ("pymp", *first, os.getpid(), ""))), handle.temp_base)
    _watch_parent(parent, own_group=start.role.own_group)
    payload, rest = descriptors[: start.payload_descriptors], descriptors[start.payload_descriptors :]
    return start.role.run(WorkerContext(start.state.process, link, parent, payload, rest))


def _finalize() -> None:
    """Runs exit handlers and the finalizers of the user's objects, and writes out what open files still hold.

    That is what matters of Python's shutdown. The rest, taking torch apart, costs several times a whole launch.
    """
    cpython.run_exit_handlers()
    modules = (sys.modules["__main__"], *ownership.user_modules().values())
    # The globals that a fork has inherited are the caller's to finalize.
    is_fork = _context.process.is_fork_of_caller
    owned = [(values, _own_names(values) if is_fork else list(values)) for values in map(vars, modules)]
    delivery.forget()
    gc.collect()
    # Daemon threads, which a real shutdown freezes, are about to lose some of their globals.
    threading.excepthook = lambda _: None
    for values, names in owned:
        kinds = {name: type(values.get(name)) for name in names}
        # All other globals stay, for these finalizers to use.
        for name in reversed([name for name, cls in kinds.items() if hasattr(cls, "__del__") or hasattr(cls, "close")]):
            values.pop(name, None)
    cpython.flush_open_files()
    output.flush()
    output.flush_files()


def _own_names(values: dict[str, Any]) -> list[str]:
    return [name for name in list(values) if not delivery.is_inherited(values, name)]


def _watch_parent(sentinel: ipc.Connection, *, own_group: bool) -> None:
    """Has this worker end when its parent does.

    A handler for a signal would not do: Python's handlers do not run inside a collective, and Linux's parent-death
    signal follows the thread that started the worker, which may end long before its process.
    """
    if own_group and sys.platform == "linux":
        # The kernel sends this signal, so it also works while native code holds the GIL.
        with contextlib.suppress(OSError):
            ipc.signal_on_close(sentinel, -os.getpid(), signal.SIGKILL)
    _context.start_hidden_thread(_end_with_parent, sentinel)


def _end_with_parent(sentinel: ipc.Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        # This polls, because Linux withholds the signal from a socket on which a `read` waits.
        ipc.is_ready(sentinel, None)
    handle.kill_descendants([os.getpid()])
    handle.remove_temp_folders(os.getpid())
    handle.kill_group(os.getpid())
    os._exit(1)
