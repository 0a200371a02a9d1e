"""A worker's standard streams: the parent's descriptors, or a relay where the parent's streams are not those."""

import contextlib
import dataclasses
import io
import os
import sys
from typing import Any

from torchferry import _context

_NUMBERS = {"stdout": 1, "stderr": 2}


@dataclasses.dataclass(frozen=True)
class _StreamSettings:
    #: Whether the descriptor is open, and whether the stream does anything other than write to it.
    is_open: bool
    relayed: bool
    is_terminal: bool
    encoding: str


@dataclasses.dataclass(frozen=True)
class Streams:
    streams: dict[str, _StreamSettings]

    @classmethod
    def capture(cls) -> "Streams":
        flush()  # so that what the parent printed comes first
        return cls({name: _describe(getattr(sys, name), number) for name, number in _NUMBERS.items()})

    def descriptors(self) -> list[int]:
        return [_NUMBERS[name] for name, stream in self.streams.items() if stream.is_open]

    def apply(self, descriptors: list[int]) -> None:
        for name, stream in self.streams.items():
            own = getattr(sys, name)
            if stream.relayed:
                setattr(sys, name, _StreamRelay(name, own, stream.is_terminal))
            elif own is not None:
                # Whole lines, at once: ranks do not cut into each other's, and a kill loses none.
                own.reconfigure(
                    encoding=stream.encoding, errors="backslashreplace", line_buffering=True, write_through=False
                )
        # Last: until now the streams take their files to be seekable, and `reconfigure` asks for the position.
        for number, fd in zip(self.descriptors(), descriptors, strict=True):
            os.dup2(fd, number)
            os.close(fd)


def _describe(stream: Any, number: int) -> _StreamSettings:
    is_open = direct = is_terminal = False
    with contextlib.suppress(OSError):
        is_open = os.get_inheritable(number)  # otherwise it was closed, and is now some other file
    with contextlib.suppress(OSError, ValueError, AttributeError):
        direct = type(stream) is io.TextIOWrapper and stream.fileno() == number
        is_terminal = stream.isatty()
    return _StreamSettings(
        is_open, stream is not None and not direct, is_terminal, stream.encoding if direct else "utf-8"
    )


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()  # type: ignore[union-attr]


class _StreamRelay(io.TextIOBase):
    """Hands text to the parent's stream: a notebook's cell, a test's capture, a `redirect_stdout`."""

    encoding, errors = "utf-8", "strict"

    def __init__(self, name: str, own: Any, is_terminal: bool) -> None:
        self.name, self._stream, self._own, self._is_terminal = f"<{name}>", name, own, is_terminal
        self._pending = ""

    @property
    def buffer(self) -> Any:
        return self._own.buffer

    def fileno(self) -> int:
        return _NUMBERS[self._stream]

    def isatty(self) -> bool:
        return self._is_terminal

    def writable(self) -> bool:
        return True

    def reconfigure(self, **options: object) -> None:
        """Text is relayed as text, line by line, so there is no encoding or buffering to choose."""

    def write(self, text: str) -> int:
        self._pending += text
        if "\n" in text or "\r" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._pending = self._pending, ""
        if text and _context.process.parent is not None:
            _context.process.parent.tell(_context.process.ancestors[0], _write, (self._stream, text))


def _write(name: str, text: str) -> None:
    stream = getattr(sys, name)
    stream.write(text)
    if "\r" in text:  # a progress bar
        stream.flush()
