"""In the template: its forks that are no workers yet.

While nobody asks for anything, the template forks a *spare* for each worker that has ended. A spare waits, and becomes
the next worker that is asked for. It ends when the template closes their connection, or ends itself.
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
    #: It is told over this what to become, and then uses it to ask for workers of its own.
    connection: ipc.Connection
    #: BLAS has to be told before the fork.
    blas_threads: int | None


class Spares:
    def __init__(self, run: Callable[[ipc.Connection], NoReturn], most: int) -> None:
        """Each new fork calls `run` with its end of the connection."""
        self._run, self._most = run, most
        self._waiting: list[Spare] = []
        #: The threads for BLAS in each that is yet to be forked.
        self.due: list[int | None] = []
        #: Also those that were dropped, until they have been waited for.
        self.pids: set[int] = set()

    def __len__(self) -> int:
        return len(self._waiting) + len(self.due)

    def order(self, blas_threads: int | None) -> None:
        if len(self) < self._most:
            self.due.append(blas_threads)

    def fork_next(self) -> None:
        with contextlib.suppress(OSError):  # the request for a worker will say why
            self._waiting.append(self._fork(self.due.pop()))

    def take(self, blas_threads: int | None) -> Spare:
        """Forks one if none fits. That takes the place of another, since it is replaced too when it ends."""
        self._drop(lambda spare: ipc.is_ready(spare.connection))  # it has been killed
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
        """For a template that is about to import more, or to move its heap."""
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
    """In a spare."""
    usual = _rename(NAME.encode())
    work = ipc.receive(connection)
    _rename(usual)
    return work


def _rename(name: bytes) -> bytes:
    """Returns the name that this process had."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "r+b", buffering=0) as file:  # a sandbox may refuse
        before = file.read().rstrip(b"\n")
        file.write(name)
        return before
    return name
