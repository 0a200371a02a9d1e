"""Keeps the file of a large payload for a while, so that the next payload can point to the blocks that it has too.

Only the bytes show that a block is unchanged: a write through `.data`, NumPy or a fused optimizer leaves a tensor's
version as it was. Comparing them takes a fraction of the time of a copy into new memory.
Nobody writes to the file again.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Iterable, Mapping

import psutil

from torchferry import _context
from torchferry._compat.raw_memory import address_of
from torchferry._pickling import memory_file
from torchferry._pickling.arena import Span
from torchferry._pickling.unpack_context import SMALL
from torchferry._util import cgroups

#: The bytes below which a copy is quick enough, and the seconds for which a file is kept after its last use.
SMALLEST, SECONDS = 32 << 20, 60.0
_CHUNK = 4 << 20


class CachedFile:
    """Its descriptor is open for as long as anyone holds it."""

    def __init__(self, fd: int, offsets: dict[Span, int], owners: Iterable[tuple[object, int]]) -> None:
        self.fd, self.offsets, self.size = os.dup(fd), offsets, os.fstat(fd).st_size
        self.last_used = time.monotonic()
        #: Held until the file is closed.
        self.is_open = threading.Lock()
        self.is_open.acquire()
        weakref.finalize(self, _close, self.fd, self.is_open).atexit = False
        large = [(owner, size) for owner, size in owners if size >= SMALL]
        #: The bytes whose originals still exist.
        self.owned = sum(size for _, size in large)
        lose = _context.process.state(_Cache).lose  # it may be called at exit, when this module's globals are gone
        self._owners = [weakref.ref(owner, functools.partial(lose, self.fd, size)) for owner, size in large]

    def is_worth_its_memory(self, useful: int) -> bool:
        return useful >= self.size / 2

    def unchanged(self, spans: Iterable[Span]) -> dict[Span, int]:
        """The offsets of those whose bytes are still the file's."""
        found = {span: self.offsets[span] for span in spans if span in self.offsets}
        start = address_of(data := memory_file.map_private(self.fd))
        compare = ctypes.CDLL(None).memcmp
        compare.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t

        def check(chunk: tuple[Span, int]) -> None:
            span, at = chunk
            size = min(_CHUNK, span.size - at)
            if span in found and compare(span.address + at, start + self.offsets[span] + at, size):
                found.pop(span, None)

        with data:
            memory_file.in_threads([(span, at) for span in found for at in range(0, span.size, _CHUNK)], check, check)
        return found


class _Cache:
    file: CachedFile | None = None

    def lose(self, fd: int, size: int, _: object) -> None:
        """An original has been freed."""
        if (file := self.file) is not None and file.fd == fd:
            file.owned -= size
            if not file.is_worth_its_memory(file.owned):
                self.file = None


def _close(fd: int, is_open: threading.Lock) -> None:
    os.close(fd)
    is_open.release()


def _expire(cache: _Cache, is_open: threading.Lock) -> None:
    while (left := getattr(cache.file, "last_used", -math.inf) + SECONDS - time.monotonic()) > 0:
        if is_open.acquire(timeout=left):
            return
    cache.file = None


def find(spans: Iterable[Span]) -> tuple[CachedFile | None, dict[Span, int]]:
    """The kept file, and where it has these blocks. One that has too few makes room for the new payload's."""
    cache, large = _context.process.state(_Cache), [span for span in spans if span.size >= SMALL]
    if (file := cache.file) is None or _total(large) < SMALLEST:
        return None, {}
    if file.is_worth_its_memory(_total(found := file.unchanged(large))):
        file.last_used = time.monotonic()
        return file, found
    cache.file = None
    return None, {}


def keep(fd: int, offsets: Mapping[Span, int], owners: Iterable[tuple[object, int]]) -> None:
    cache, large = _context.process.state(_Cache), {span: at for span, at in offsets.items() if span.size >= SMALL}
    if not memory_file.IN_MEMORY or _total(large) < SMALLEST:
        return
    file = CachedFile(fd, large, owners)
    is_affordable = file.size <= min([psutil.virtual_memory().available, *cgroups.memory_limits()]) / 4
    if is_affordable and file.is_worth_its_memory(_total(large)):
        cache.file = file
        try:
            _context.start_hidden_thread(_expire, cache, file.is_open)
        except RuntimeError:  # Python is shutting down, or has no more threads to give
            cache.file = None


def _total(spans: Iterable[Span]) -> int:
    return sum(span.size for span in spans)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_context.process.state(_Cache), "file", None))
