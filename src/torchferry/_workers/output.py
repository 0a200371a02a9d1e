"""Sends what a worker prints to where the parent's output goes.

Usually the worker writes to a copy of the parent's descriptor. That is not enough when the parent's `sys.stdout` is
another object, as in a notebook or under pytest's capture. The worker then relays each line to the parent.
"""

import contextlib
import ctypes
import io
import os
import sys
from collections.abc import Iterable
from typing import Any

from torchferry import _context
from torchferry._pickling import unpacking

_LIBC = None if sys.platform == "win32" else ctypes.CDLL(None)


class Stream:
    """What a worker needs to know about the parent's `sys.stdout` or `sys.stderr`."""

    def __init__(self, name: str, number: int) -> None:
        self.name, self.number, stream = name, number, getattr(sys, name)
        self.is_open = self.is_terminal = direct = False
        #: The file behind the descriptor. When that changes, ranks that stay up must get the descriptor again.
        self.inode = 0
        with contextlib.suppress(OSError):
            # If it is not inheritable, it was closed and its number has been reused.
            self.is_open = os.get_inheritable(number)
            self.inode = os.fstat(number).st_ino
        with contextlib.suppress(OSError, ValueError, AttributeError):
            direct = type(stream) is io.TextIOWrapper and stream.fileno() == number
            self.is_terminal = stream.isatty()
        #: Whether the stream does anything other than write to the descriptor.
        self.relayed = stream is not None and not direct
        self.encoding = stream.encoding if direct else "utf-8"

    def apply(self, descriptors: list[int]) -> None:
        """In the worker: sets the stream up. If it is open, this removes the first of `descriptors` and uses that."""
        own = getattr(sys, self.name)
        if isinstance(own, _StreamRelay):  # An earlier call has put this relay here.
            setattr(sys, self.name, own := own.own)
        if self.relayed:
            setattr(sys, self.name, _StreamRelay(self, own))
        elif own is not None:
            # Each line is written whole and at once, so ranks do not cut into each other's lines and a kill loses none.
            with contextlib.suppress(OSError):
                own.reconfigure(
                    encoding=self.encoding, errors="backslashreplace", line_buffering=True, write_through=False
                )
        # This comes last. The stream may take its file to be seekable, and `reconfigure` would then ask a pipe for its
        # position.
        if self.is_open:
            os.dup2(descriptors[0], self.number)
            os.close(descriptors.pop(0))


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()  # type: ignore[union-attr]


def flush_files(writers: Iterable[Any] | None = None) -> None:
    """Writes out what these files, or else the parent's, and those of native code hold in their buffers."""
    for file in list(_context.process.state(unpacking.SharedWriters)) if writers is None else writers:
        with contextlib.suppress(ValueError, BrokenPipeError):  # The file has been closed, or its reader has ended.
            file.flush()
    if _LIBC is not None:
        _LIBC.fflush(None)


class _StreamRelay(io.TextIOBase):
    """Hands text to the parent's stream: a notebook's cell, a test's capture, a `redirect_stdout`."""

    encoding, errors = "utf-8", "strict"

    def __init__(self, stream: Stream, own: Any) -> None:
        self.name, self._stream, self.own, self._pending = f"<{stream.name}>", stream, own, ""

    @property
    def buffer(self) -> Any:
        return self.own.buffer

    def fileno(self) -> int:
        return self._stream.number

    def isatty(self) -> bool:
        return self._stream.is_terminal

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
            _context.process.parent.tell(_context.process.ancestors[0], _write, (self._stream.name, text))


def _write(name: str, text: str) -> None:
    stream = getattr(sys, name)
    stream.write(text)
    if "\r" in text:  # a progress bar
        stream.flush()
