"""The parent's handle on one worker: waits for it, signals it, and removes what it leaves behind."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable

import psutil

from torchferry._workers import ipc

#: The exit code of a worker whose end nobody has seen, and which ended without saying how.
UNKNOWN = 255
#: What `multiprocessing` ends a process with on Windows, which has no signals.
_TERMINATED = 0x10000


class Worker:
    """One worker, however it was started. Making one makes its connections, which the process then inherits."""

    def __init__(self) -> None:
        self.pid = 0
        self.exitcode: int | None = None
        #: The exit code of a fork of the template comes through `status`. Any other worker is a child of this process.
        self.status: ipc.Connection | None = None
        #: The worker, if it is a new interpreter.
        self.child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self.connection, far_connection = ipc.pair()
        #: The sentinel becomes readable when the worker ends. Closing it ends the worker.
        self.sentinel, far_sentinel = ipc.pair()
        self.far_ends = [far_connection, far_sentinel]

    def started(self, pid: int) -> None:
        """Closes this process's copies of the worker's ends. They would hide the worker's exit."""
        self.pid = pid
        for end in self.far_ends:
            end.close()

    def wait(self, timeout: float | None = None) -> int | None:
        """Returns the exit code, negative for a signal, or None if the worker is alive after `timeout` seconds."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if self.exitcode is None and (self.sentinel.closed or not ipc.is_ready(self.sentinel, timeout)):
            return self.exitcode
        while self.exitcode is None:
            left = 0.05 if deadline is None else min(0.05, max(0.0, deadline - time.monotonic()))
            with self._lock:
                if self.exitcode is None:
                    self.exitcode = self._collect(left)
            if not left:
                break
        return self.exitcode

    def _collect(self, timeout: float) -> int | None:
        code: int | None
        if self.status is None:
            try:
                code = (self.child or psutil.Process(self.pid)).wait(timeout)
            except (subprocess.TimeoutExpired, psutil.TimeoutExpired):
                return None
            except psutil.NoSuchProcess:
                code = None
            remove_temp_folders(self.pid)
        elif (code := _read(self.status, timeout)) is None:
            if _is_running(self.pid):
                return None
            code = _read(self.status, 2)  # The worker is dead, and the template is about to say how.
        if code is None:
            # The template is dead or stuck, or this process ignores SIGCHLD. The worker may have sent its own code.
            code = _read(self.sentinel, 0)
        if code == _TERMINATED:
            return -signal.SIGTERM
        return UNKNOWN if code is None else int(code)

    def signal(self, number: int) -> None:
        if self.wait(0) is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, _TERMINATED if sys.platform == "win32" else number)

    def kill(self) -> None:
        self.signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGKILL)

    def close(self) -> None:
        for connection in (self.connection, self.sentinel, self.status, *self.far_ends):
            if connection is not None:
                connection.close()


def _read(connection: ipc.Connection, timeout: float) -> int | None:
    try:
        return int(ipc.receive(connection)[0]) if ipc.is_ready(connection, timeout) else None
    except (EOFError, OSError):
        time.sleep(min(timeout, 0.002))
        return None


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_descendants(pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()


def kill_group(pid: int) -> None:
    """Kills what is in the process group that worker `pid` leads, if it leads one."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def temp_base() -> str:
    """Returns a folder for temporary sockets. macOS allows their paths 103 bytes, and our part takes up to 48."""
    usual = tempfile.gettempdir()
    return "/tmp" if os.name == "posix" and len(os.fsencode(usual)) > 55 else usual


def remove_temp_folders(pid: int) -> None:
    """Removes the folders that `multiprocessing` has made for the sockets of a worker and of its descendants."""
    with contextlib.suppress(OSError):
        for name in os.listdir(base := temp_base()):
            if name.startswith("pymp") and f"-{pid}-" in name:
                shutil.rmtree(os.path.join(base, name), ignore_errors=True)
