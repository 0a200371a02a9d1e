"""How a worker ends: by itself when its work is done, or with all that it started when its parent has gone."""

import _thread
import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading

from torchferry._compat import cpython
from torchferry._pickling import names, namespaces
from torchferry._workers import handle, ipc, output, temp_folder

_LIBC = None if sys.platform == "win32" else ctypes.CDLL(None)


def finalize() -> None:
    """Runs exit handlers and the finalizers of the user's objects, and writes out what open files still hold.

    That is what matters of Python's shutdown. The rest, taking torch apart, costs several times a whole launch.
    """
    cpython.run_exit_handlers()
    namespaces.forget()
    gc.collect()
    # Daemon threads, which a real shutdown freezes, are about to lose some of their globals.
    threading.excepthook = lambda _: None
    for module in (sys.modules["__main__"], *names.user_modules().values()):
        values = vars(module)
        for name in reversed([name for name, value in list(values.items()) if _needs_finalizing(type(value))]):
            values.pop(name, None)
    cpython.flush_open_files()
    output.flush()
    if _LIBC is not None:
        _LIBC.fflush(None)


def _needs_finalizing(cls: type) -> bool:
    """All other globals stay, for those finalizers to use."""
    return hasattr(cls, "__del__") or hasattr(cls, "close")


def watch_parent(sentinel: ipc.Connection, *, own_group: bool) -> None:
    """Python's signal handlers do not run inside a collective, and Linux's parent-death signal follows a thread."""
    if own_group and sys.platform == "linux":
        # The kernel does it, so it also works where native code keeps the interpreter's lock.
        with contextlib.suppress(OSError):
            ipc.signal_on_close(sentinel, -os.getpid(), signal.SIGKILL)
    # Unknown to `threading`, so that the user's code sees one thread.
    _thread.start_new_thread(_end_with_parent, (sentinel,))


def _end_with_parent(sentinel: ipc.Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        sentinel.poll(None)  # Linux withholds the signal from a socket on which a `read` is waiting
    handle.kill_descendants([os.getpid()])
    temp_folder.remove(os.getpid())
    handle.kill_group(os.getpid())
    os._exit(1)
