"""Ends a worker, and all that it started, when its parent has gone."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys

from torchferry._workers import handle, ipc, temp_folder


def watch(sentinel: ipc.Connection, *, own_group: bool) -> None:
    """Python's signal handlers do not run inside a collective, and Linux's parent-death signal follows a thread."""
    if own_group and sys.platform == "linux":
        # The kernel does it, so it also works where native code keeps the interpreter's lock.
        with contextlib.suppress(OSError):
            signal_on_close(sentinel, -os.getpid(), signal.SIGKILL)
    # Unknown to `threading`, so that the user's code sees one thread.
    _thread.start_new_thread(_end_with_parent, (sentinel,))


def _end_with_parent(sentinel: ipc.Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        sentinel.poll(None)  # Linux withholds the signal from a socket on which a `read` is waiting
    handle.kill_descendants([os.getpid()])
    temp_folder.remove(os.getpid())
    handle.kill_group(os.getpid())
    os._exit(1)


def signal_on_close(connection: ipc.Connection, receiver: int, number: int) -> None:
    """Has Linux signal a process, or with a negative id a group, when the far end of a silent connection closes."""
    import fcntl

    fcntl.fcntl(connection, fcntl.F_SETOWN, receiver)
    fcntl.fcntl(connection, fcntl.F_SETSIG, number)
    fcntl.fcntl(connection, fcntl.F_SETFL, fcntl.fcntl(connection, fcntl.F_GETFL) | os.O_ASYNC)
