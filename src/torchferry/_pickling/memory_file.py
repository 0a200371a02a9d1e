"""Files with no name, and filling them quickly."""

import collections
import contextlib
import ctypes
import errno
import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator

#: An offset in the file, and the bytes that belong there.
Piece = tuple[int, bytes | memoryview]

_BATCH = 4 << 20
#: With fewer batches, threads cost more than they save. More threads only wait for the kernel's locks.
_FEWEST_BATCHES, _MOST_THREADS = 16, 4
_MADV_POPULATE_WRITE, _MFD_CLOEXEC = 23, 1
# A Python that was built against an old C library, as conda's are, has no `os.memfd_create`.
_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None) if sys.platform == "linux" else None
IN_MEMORY = _memfd_create is not None


def anonymous_file() -> int:
    """A file that goes with its last descriptor. On Linux it is memory, outside /dev/shm."""
    if _memfd_create is not None:
        if (fd := _memfd_create(b"torchferry", _MFD_CLOEXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return int(fd)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def write(fd: int, pieces: Iterable[Piece]) -> None:
    """Writes pieces, given in rising order, into an empty file. Raises `OSError` where space runs out."""
    batches = collections.deque(_batches(pieces))
    if sys.platform == "linux" and len(batches) >= _FEWEST_BATCHES:
        _write_batch(fd, batches.pop())  # gives the file its full size, as mappings need
        _share_out(fd, batches)
    for batch in batches:
        _write_batch(fd, batch)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    for offset, piece in pieces:
        for start in range(0, len(piece), _BATCH):
            if batch and offset + start - batch[0][0] >= _BATCH:
                yield batch
                batch = []
            batch.append((offset + start, piece[start : start + _BATCH]))
    if batch:
        yield batch


def _write_batch(fd: int, batch: list[Piece]) -> None:
    with open(fd, "wb", buffering=1 << 16, closefd=False) as file:
        position = file.seek(batch[0][0])
        for offset, piece in batch:
            file.write(bytes(offset - position))
            position = offset + file.write(piece)


def _share_out(fd: int, batches: collections.deque[list[Piece]]) -> None:
    """Linux lets one thread at a time write to a file, so others copy through mappings. Leaves what they could not."""
    left = []

    def assist() -> None:
        with contextlib.suppress(IndexError):
            while True:
                batch = batches.pop()
                try:
                    _map_batch(fd, batch)
                except Exception:  # `_write_batch` will either manage, or say why not
                    left.append(batch)
                    return

    threads = [threading.Thread(target=assist) for _ in range(min(len(os.sched_getaffinity(0)), _MOST_THREADS) - 1)]
    try:
        with contextlib.suppress(RuntimeError):  # the system has no more threads to give
            for thread in threads:
                thread.start()
        with contextlib.suppress(IndexError):
            while True:
                _write_batch(fd, batches.popleft())
    finally:
        batches.clear()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    batches += left


def _map_batch(fd: int, batch: list[Piece]) -> None:
    start = batch[0][0] - batch[0][0] % mmap.PAGESIZE
    with mmap.mmap(fd, batch[-1][0] + len(batch[-1][1]) - start, offset=start) as mapping:
        # Asked for in advance, a lack of memory is an error and not SIGBUS. `mmap.madvise` would keep Python's lock.
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
        if ctypes.CDLL(None).madvise(address, ctypes.c_size_t(len(mapping)), _MADV_POPULATE_WRITE):
            raise OSError(errno.ENOMEM, "There is no memory, or Linux is older than 5.14.")
        for offset, piece in batch:
            mapping[offset - start : offset - start + len(piece)] = piece
