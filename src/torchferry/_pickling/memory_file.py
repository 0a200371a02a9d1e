"""Files with no name, and filling and mapping them quickly."""

import collections
import contextlib
import ctypes
import errno
import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from torchferry._compat.raw_memory import address_of
from torchferry._util import pages

T = TypeVar("T")

#: An offset in the file, and the bytes that belong there.
Piece = tuple[int, bytes | memoryview]

#: A whole number of huge pages, where those have 2 MiB.
_BATCH = 4 << 20
#: With fewer batches, threads cost more than they save. More threads only wait for the kernel's locks.
_FEWEST_BATCHES, _MOST_THREADS = 4, 4
_MFD_CLOEXEC = 1
# A Python that was built against an old C library, as conda's are, has no `os.memfd_create`.
_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None) if sys.platform == "linux" else None
IN_MEMORY = _memfd_create is not None


def anonymous_file() -> int:
    """A file that goes with its last descriptor. On Linux it is memory, outside /dev/shm."""
    if _memfd_create is not None:
        if (fd := _memfd_create(b"torchferry", _MFD_CLOEXEC)) >= 0:
            return int(fd)
        if (number := ctypes.get_errno()) not in (errno.EPERM, errno.EACCES, errno.ENOSYS):  # a sandbox's refusals
            raise OSError(number, os.strerror(number))
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def map_private(fd: int) -> memoryview:
    """Maps all of the file, copy-on-write."""
    if sys.platform == "linux" and (size := os.fstat(fd).st_size) >= _FEWEST_BATCHES * _BATCH:
        return pages.map_aligned(fd, 0, size, mmap.MAP_PRIVATE)
    return memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_COPY))


def write(fd: int, pieces: Iterable[Piece]) -> None:
    """Writes pieces, given in rising order, into an empty file. Raises `OSError` where space runs out."""
    batches = list(_batches(pieces))
    if sys.platform == "linux" and len(batches) >= _FEWEST_BATCHES:
        _write_batch(fd, batches.pop())  # gives the file its full size, as mappings need
        batches = _write_in_threads(fd, batches)
    for batch in batches:
        _write_batch(fd, batch)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Groups the pieces, so that each batch has what lies between two multiples of `_BATCH`."""
    batch: list[Piece] = []
    for offset, piece in pieces:
        start = 0
        while start < len(piece):
            if batch and (offset + start) // _BATCH != batch[0][0] // _BATCH:
                yield batch
                batch = []
            end = start + _BATCH - (offset + start) % _BATCH
            batch.append((offset + start, piece[start:end]))
            start = end
    if batch:
        yield batch


def _write_batch(fd: int, batch: list[Piece]) -> None:
    with open(fd, "wb", buffering=1 << 16, closefd=False) as file:
        position = file.seek(batch[0][0])
        for offset, piece in batch:
            file.write(bytes(offset - position))
            position = offset + file.write(piece)


def _write_in_threads(fd: int, batches: list[list[Piece]]) -> list[list[Piece]]:
    """Linux lets one thread at a time write to a file, so others copy through mappings. Returns what they could not."""
    left = []

    def write_batch(batch: list[Piece]) -> None:
        with contextlib.suppress(OSError):
            _allocate(fd, batch, huge_only=True)
        _write_batch(fd, batch)

    def copy_batch(batch: list[Piece]) -> None:
        try:
            with _allocate(fd, batch, huge_only=False) as memory:
                for offset, piece in batch:
                    memory[offset % _BATCH : offset % _BATCH + len(piece)] = piece
        except Exception:  # `_write_batch` will either manage, or say why not
            left.append(batch)

    in_threads(batches, write_batch, copy_batch)
    return left


def _allocate(fd: int, batch: list[Piece], *, huge_only: bool) -> memoryview:
    """Maps a batch's part of the file. Asked for in advance, a lack of memory is an error and not SIGBUS."""
    memory = pages.map_aligned(fd, batch[0][0] - batch[0][0] % _BATCH, _BATCH, mmap.MAP_SHARED)
    start, end = address_of(memory), address_of(memory) + _BATCH
    is_started = all(pages.populate(page, page + 1) for page in range(start, end, pages.HUGE_PAGE))
    if not (is_started and pages.make_huge(start, end)) and (huge_only or not pages.populate(start, end)):
        raise OSError(errno.ENOMEM, "There is no memory, or Linux is too old.")
    return memory


def in_threads(items: Sequence[T], work: Callable[[T], None], work_of_others: Callable[[T], None]) -> None:
    """Shares the items out between this thread and a few others, which must not raise."""
    waiting = collections.deque(items)

    def take(action: Callable[[T], None], pop: Callable[[], T]) -> None:
        with contextlib.suppress(IndexError):
            while True:
                action(pop())

    others = min(len(os.sched_getaffinity(0)), _MOST_THREADS) - 1
    threads = [threading.Thread(target=take, args=(work_of_others, waiting.pop)) for _ in range(others)]
    try:
        with contextlib.suppress(RuntimeError):  # the system has no more threads to give
            for thread in threads:
                thread.start()
        take(work, waiting.popleft)
    finally:
        waiting.clear()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
