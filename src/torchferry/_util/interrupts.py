"""Keeps Ctrl-C out of the few lines that must run whole, such as those that read one message."""

import importlib
import signal
import threading
from typing import Any

#: The C module behind `signal`. The public functions try to turn each handler into an enum, which takes ten times as
#: long as the call itself.
_native: Any = importlib.import_module("_signal")


class Postponed:
    """A block that Ctrl-C does not interrupt. A SIGINT that comes during it is handled at its end."""

    def __enter__(self) -> None:
        self._came: list[Any] = []
        is_main = threading.current_thread() is threading.main_thread()
        self._handler = _native.getsignal(signal.SIGINT) if is_main else None
        if callable(self._handler):
            _native.signal(signal.SIGINT, lambda *arguments: self._came.append(arguments))

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            _native.signal(signal.SIGINT, self._handler)
            if self._came:
                self._handler(*self._came.pop())
