"""Lets one thread at a time use the ranks of a `Ranks`."""

import os
import threading
from collections.abc import Callable


class Access:
    """A lock that a `with` block holds. It does not refer to the `Ranks`, which can therefore be finalized."""

    def __init__(self, end_ranks: Callable[[], None]) -> None:
        self._end_ranks, self._pid, self._lock = end_ranks, os.getpid(), threading.Lock()
        self._thread: int | None = None
        self._pending: list[Callable[[], object]] = []
        self._is_closed = False

    def __enter__(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(f"These ranks belong to process {self._pid}, and only it can call them.")
        if self._thread == threading.get_ident():
            raise RuntimeError("These ranks are in the call that this code is part of, and cannot take another.")
        self._lock.acquire()
        self._thread = threading.get_ident()
        if self._is_closed:
            self.__exit__()
            raise RuntimeError("These ranks have been closed, and the values that they kept are gone.")

    def __exit__(self, *_: object) -> None:
        self._thread = None
        self._lock.release()
        self._run_pending()

    def when_free(self, action: Callable[[], object]) -> None:
        """Runs `action` now if nobody is using the ranks, and otherwise as soon as that use ends.

        This is for finalizers. One may run in any thread and in the middle of a call, so it must not wait for the lock.
        """
        if os.getpid() == self._pid:
            self._pending.append(action)
            self._run_pending()

    def _run_pending(self) -> None:
        while self._pending and self._lock.acquire(blocking=False):
            try:
                if self._is_closed:
                    self._pending.clear()
                elif self._pending:
                    self._pending.pop(0)()
            finally:
                self._lock.release()

    def close(self) -> None:
        """Ends the ranks, and refuses all later use. It needs the lock, so it is to be given to `when_free`."""
        self._is_closed = True
        self._end_ranks()
