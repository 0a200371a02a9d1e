"""In the template: forks that are made before anyone asks for them.

Forking a process that has imported torch takes milliseconds. So while the template is idle, it forks a *spare* for each
worker that has ended. A spare waits, and becomes the next worker that is asked for. It ends when the template closes
their connection or exits.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NoReturn

from torchferry._workers import ipc, threads

#: What `ps` and `top` call a spare.
NAME = "ferry-spare"
MOST = 8

#: A spare's id, and the connection over which it is told what to become. It then uses that to ask for its own workers.
Spare = tuple[int, ipc.Connection]


class Spares:
    def __init__(self, run: Callable[[ipc.Connection], NoReturn]) -> None:
        """Each new fork calls `run` with its end of the connection."""
        self._run = run
        self._waiting: list[Spare] = []
        #: How many spares there should be.
        self.wanted = 0
        #: The size of BLAS's pool, which must be set before the fork. Spares get the size that the last worker had.
        self._blas_threads: int | None = None
        #: The ids of all forks that have yet to be waited for, including those that were taken or dropped.
        self.pids: set[int] = set()

    def is_due(self) -> bool:
        return len(self._waiting) < self.wanted

    def fork_next(self) -> None:
        try:
            self._waiting.append(self._fork())
        except OSError:  # The next request for a worker will say why the fork fails.
            self.wanted -= 1

    def take(self, blas_threads: int | None) -> Spare:
        """Returns a spare with this many threads, and forks one if there is none."""
        if blas_threads != self._blas_threads:
            self._blas_threads = blas_threads
            self.renew()
        self.wanted = max(0, self.wanted - 1)
        while self._waiting:
            pid, connection = self._waiting.pop(0)
            if not ipc.is_ready(connection):  # A spare whose connection is readable has been killed.
                return pid, connection
            connection.close()
        return self._fork()

    def renew(self) -> None:
        """Drops the spares, because the template is about to change. New ones are then due."""
        while self._waiting:
            self._waiting.pop()[1].close()

    def _fork(self) -> Spare:
        threads.preset(self._blas_threads)
        ours, theirs = ipc.pair()
        with ipc.inherited(theirs):
            if (pid := os.fork()) == 0:
                try:
                    self._run(ipc.private(theirs))
                finally:
                    os._exit(1)
        self.pids.add(pid)
        return pid, ours


def wait_for_work(connection: ipc.Connection) -> tuple[Any, list[int]]:
    """In a spare: waits until the template sends a worker's connections, and returns that message."""
    usual = _rename(NAME.encode())
    work = ipc.receive(connection)
    _rename(usual)
    return work


def _rename(name: bytes) -> bytes:
    """Sets the name that `ps` shows for this process, and returns the name that it had."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "r+b", buffering=0) as file:  # A sandbox may refuse.
        before = file.read().rstrip(b"\n")
        file.write(name)
        return before
    return name
