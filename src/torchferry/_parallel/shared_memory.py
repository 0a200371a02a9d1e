"""The collectives of `group` for processes on one machine's CPU, through a file in memory.

gloo sends every byte through the network stack, and takes a quarter of a millisecond for the smallest sum. Here a
process writes its part into the file and counts it as done, and the others read it from there. A writer never waits.
Nor does a replica for what the caller sends, since the instruction to read it is sent later.

All processes enter the same collectives in the same order, so each works out by itself where the next one lies in the
file. The caller says when they may all start again at the front. The file is read and written, and not mapped, so that
no process has its pages besides its own tensors.
"""

from __future__ import annotations

import ctypes
import os
import struct
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchferry._util import interrupts

#: The file begins with the number of the last collective that each process has written its part of.
_COUNT = struct.Struct("q")
_HEADER = 4096
#: A sum is read in pieces that stay in the processor's cache.
_PIECE = 1 << 20
#: For so many seconds a process that waits only yields its core. After that it sleeps, for at most the second figure.
_SPINNING, _LONGEST_SLEEP = 1e-3, 5e-4


def _buffer(tensor: torch.Tensor) -> memoryview:
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


class _Reading:
    """What is left of a collective for a process that reads the others' parts."""

    def __init__(self, number: int, read: Callable[[], None]) -> None:
        self.number, self.read = number, read


class SharedMemoryGroup:
    is_native = False
    #: A tensor that was given to `broadcast` may be written to as soon as that returns.
    copies_at_once = True

    def __init__(self, fd: int, rank: int, size: int) -> None:
        self.rank, self.size, self.device, self._fd = rank, size, torch.device("cpu"), fd
        self._count, self.used = 0, 0
        self._unread = weakref.WeakSet[_Reading]()
        self._counts = struct.Struct(f"{size}q")

    def _reserve(self, nbytes: int) -> int:
        self._count, self.used = self._count + 1, self.used + nbytes
        return _HEADER + self.used - nbytes

    def can_rewind(self) -> bool:
        """Whether all that is in the file has been read. Only the caller asks, once the replicas have caught up."""
        return self.used > 0 and not self._unread

    def rewind(self) -> None:
        self.used = 0

    def _write(self, tensor: torch.Tensor, at: int) -> None:
        left = _buffer(tensor)
        while left:
            count = os.pwrite(self._fd, left, at)
            left, at = left[count:], at + count
        os.pwrite(self._fd, _COUNT.pack(self._count), self.rank * _COUNT.size)

    def _read(self, tensor: torch.Tensor, at: int) -> None:
        left = _buffer(tensor)
        while left:
            count = os.preadv(self._fd, [left], at)
            left, at = left[count:], at + count

    def _later(self, read: Callable[[], None]) -> _Reading:
        self._unread.add(work := _Reading(self._count, read))
        return work

    def broadcast(self, data: torch.Tensor) -> None:
        at = self._reserve(data.nbytes)
        self._read(data, at) if self.rank else self._write(data, at)

    def scatter(self, own: torch.Tensor, table: torch.Tensor | None = None) -> None:
        at = self._reserve(own.nbytes * (self.size - 1))
        self._read(own, at + own.nbytes * (self.rank - 1)) if table is None else self._write(table[1:], at)

    def gather(self, own: torch.Tensor, table: torch.Tensor | None = None) -> _Reading | None:
        at = self._reserve(own.nbytes * (self.size - 1))
        if table is None:
            self._write(own, at + own.nbytes * (self.rank - 1))
            return None
        table[0] = own
        return self._later(lambda: self._read(table[1:], at))

    def all_gather(self, own: torch.Tensor, table: torch.Tensor) -> _Reading:
        at = self._reserve(table.nbytes)
        self._write(own, at + own.nbytes * self.rank)
        return self._later(lambda: self._read(table, at))

    def reduce(self, terms: torch.Tensor, *, to_all: bool) -> _Reading | None:
        at, nbytes = self._reserve(terms.nbytes * self.size), terms.nbytes
        if to_all or self.rank:
            self._write(terms, at + nbytes * self.rank)
        if self.rank and not to_all:
            return None

        def add_up() -> None:
            """Adds the terms in the order of the ranks, so that every process rounds alike."""
            if self.rank:
                self._read(terms, at)
            length = _PIECE // terms.itemsize
            piece = torch.empty_like(terms[:length] if nbytes > _PIECE else terms)
            for start, total in enumerate(terms.split(length) if nbytes > _PIECE else [terms]):
                part = piece if total.shape == piece.shape else piece[: len(total)]
                for rank in range(1, self.size):
                    self._read(part, at + nbytes * rank + start * _PIECE)
                    total.add_(part)

        return self._later(add_up)

    def _written(self) -> tuple[int, ...]:
        return self._counts.unpack(os.pread(self._fd, self._counts.size, 0).ljust(self._counts.size, b"\0"))

    def _await(self, is_done: Callable[[], bool], while_waiting: Callable[[], object] | None) -> None:
        began = time.monotonic()
        while not is_done():
            if (waited := time.monotonic() - began) < _SPINNING:
                os.sched_yield()
            else:
                time.sleep(min(waited / 8, _LONGEST_SLEEP))
                if while_waiting is not None:
                    while_waiting()

    def wait(self, work: Any, while_waiting: Callable[[], object] | None = None) -> None:
        if work is not None and work in self._unread:
            first = 0 if self.rank else 1
            self._await(lambda: min(self._written()[first:]) >= work.number, while_waiting)
            with interrupts.Postponed():  # a sum that was half done could not be done again
                work.read()
                self._unread.remove(work)

    def close(self) -> None:
        """The file is closed by whoever has made it."""
