"""The progress bar of `map`, on a terminal or in a notebook."""

import contextlib
import datetime
import sys
import time

from torchferry._launch import display

_WIDTH, _INTERVAL = 24, 0.1


class ProgressBar:
    def __init__(self, total: int) -> None:
        self._total, self._done, self._began, self._drawn = total, 0, time.monotonic(), 0.0
        self._is_shown = display.has_cells()
        with contextlib.suppress(AttributeError, ValueError):
            self._is_shown |= sys.stderr.isatty()

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() > self._drawn + _INTERVAL:
            self._draw("")

    def close(self) -> None:
        self._draw("\n")

    def _draw(self, end: str) -> None:
        self._drawn = time.monotonic()
        if not self._is_shown:
            return
        seconds, text = self._drawn - self._began, f"{self._done:,}"
        times = _duration(seconds)
        if self._total:
            share = min(self._done / self._total, 1)
            text = f"{share:4.0%} |{'#' * round(share * _WIDTH):{_WIDTH}}| {text}/{self._total:,}"
            times += f", {_duration(seconds / share - seconds)} left" if share else ""
        print(f"\rmap: {text} [{times}]", end=end, file=sys.stderr, flush=True)


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
