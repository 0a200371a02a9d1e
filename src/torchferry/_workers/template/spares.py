"""In the template: forks that are made before anyone asks for them.

Forking a process that has imported torch takes milliseconds. So while the template is idle, it forks a *spare* for each
worker that has ended. A spare waits, and becomes the next worker that is asked for. It ends when the template closes
their connection or exits.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any, NoReturn

from torchferry._workers import ipc, threads

#: What `ps` and `top` call a spare.
NAME = "ferry-spare"
MOST = 8


@dataclasses.dataclass(frozen=True)
class Spare:
    pid: int
    #: The spare is told over this connection what to become. It then uses it to ask for workers of its own.
    connection: ipc.Connection
    #: The size of BLAS's pool, which `threads.preset` must set before the fork.
    blas_threads: int | None


class Spares:
    def __init__(self, run: Callable[[ipc.Connection], NoReturn]) -> None:
        """Each new fork calls `run` with its end of the connection."""
        self._run = run
        self._waiting: list[Spare] = []
        #: The `blas_threads` of each spare that is yet to be forked.
        self.due: list[int | None] = []
        #: The ids of the spares, including those that were dropped and have yet to be waited for.
        self.pids: set[int] = set()

    def __len__(self) -> int:
        return len(self._waiting) + len(self.due)

    def order(self, blas_threads: int | None) -> None:
        if len(self) < MOST:
            self.due.append(blas_threads)

    def fork_next(self) -> None:
        with contextlib.suppress(OSError):  # The next request for a worker will say why the fork fails.
            self._waiting.append(self._fork(self.due.pop()))

    def take(self, blas_threads: int | None) -> Spare:
        """Returns a spare with this many threads, and forks one if none fits.

        A spare that does not fit is then dropped. Each worker is replaced with a spare, so their number would grow.
        """
        # A spare whose connection is readable has been killed.
        self._drop(lambda spare: ipc.is_ready(spare.connection))
        if spare := next((each for each in self._waiting if each.blas_threads == blas_threads), None):
            self._waiting.remove(spare)
        elif self.due:
            self.due.pop()
        elif self._waiting:
            self._waiting.pop(0).connection.close()
        spare = spare or self._fork(blas_threads)
        self.pids.remove(spare.pid)
        return spare

    def renew(self) -> None:
        """Drops the spares and orders new ones, because the template is about to import more or to move its heap."""
        self.due += (spare.blas_threads for spare in self._waiting)
        self._drop(lambda _: True)

    def _drop(self, is_useless: Callable[[Spare], bool]) -> None:
        for spare in list(filter(is_useless, self._waiting)):
            self._waiting.remove(spare)
            spare.connection.close()

    def reap(self) -> None:
        for pid in list(self.pids):
            if os.waitpid(pid, os.WNOHANG)[0]:
                self.pids.remove(pid)

    def _fork(self, blas_threads: int | None) -> Spare:
        threads.preset(blas_threads)
        ours, theirs = ipc.pair()
        with ipc.inherited(theirs):
            if (pid := os.fork()) == 0:
                try:
                    self._run(ipc.private(theirs))
                finally:
                    os._exit(1)
        self.pids.add(pid)
        return Spare(pid, ours, blas_threads)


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
