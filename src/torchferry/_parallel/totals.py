"""The running totals of work and time, from which `summary` is made."""

from __future__ import annotations

import threading
from time import perf_counter
from typing import Literal

Activity = Literal["computing", "communicating", "loading", "starting"]


class Totals:
    """The hot path adds to the attributes itself.

    The clock runs from a model's first call to the last work with one. A script's imports would otherwise hide the
    rest, and so would a notebook's idle time between its cells.
    """

    def __init__(self) -> None:
        self.is_loading = False
        self.reset()

    def reset(self) -> None:
        #: The operators that went to the replicas, and the work of those that were shared out. See `costs`.
        self.operators = self.shared_work = 0
        #: The caller's seconds in its own share of those operators, in collectives and in waiting for the replicas,
        #: in waiting for a loader, and in starting the replicas.
        self.computing = self.communicating = self.loading = self.starting = 0.0
        self._earlier = self._began = self._latest = 0.0
        #: The thread that has started the clock, while it runs.
        self.thread: int | None = None

    def note_activity(self) -> None:
        self._latest = perf_counter()
        if self.thread is None:
            self._began, self.thread = self._latest, threading.get_ident()

    def pause(self, *_: object) -> None:
        self._earlier, self._began, self.thread = self.seconds, self._latest, None

    @property
    def seconds(self) -> float:
        return self._earlier + self._latest - self._began

    def timing(self, activity: Activity) -> _Timing:
        return _Timing(self, activity)


class _Timing:
    def __init__(self, totals: Totals, activity: Activity) -> None:
        self._totals, self._activity = totals, activity

    def __enter__(self) -> None:
        self._totals.note_activity()
        self._began = perf_counter()

    def __exit__(self, *_: object) -> None:
        vars(self._totals)[self._activity] += perf_counter() - self._began
        self._totals.note_activity()
