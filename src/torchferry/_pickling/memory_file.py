"""Files with no name, and filling and mapping them quickly."""

import concurrent.futures
import contextlib
import ctypes
import errno
import mmap
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator

from torchferry._compat.raw_memory import address_of
from torchferry._util import pages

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
        _write_in_threads(fd, batches)
    else:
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


def _write_in_threads(fd: int, batches: list[list[Piece]]) -> None:
    """Linux lets one thread at a time write to a file, so others copy through mappings, starting from the far end."""
    copies = {}
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError, ValueError):  # There is no thread to be had, or no core for one.
            threads = concurrent.futures.ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS) - 1)
            stack.callback(threads.shutdown, cancel_futures=True)
            for number in reversed(range(len(batches))):
                copies[number] = threads.submit(_copy_batch, fd, batches[number])
        for number, batch in enumerate(batches):
            # Where a copy has failed, `_write_batch` will either manage, or say why not.
            if number not in copies or copies[number].cancel() or copies[number].exception():
                with contextlib.suppress(OSError):
                    _allocate(fd, batch, huge_only=True)
                _write_batch(fd, batch)


def _copy_batch(fd: int, batch: list[Piece]) -> None:
    with _allocate(fd, batch, huge_only=False) as memory:
        for offset, piece in batch:
            memory[offset % _BATCH : offset % _BATCH + len(piece)] = piece


def _allocate(fd: int, batch: list[Piece], *, huge_only: bool) -> memoryview:
    """Maps a batch's part of the file. Asked for in advance, a lack of memory is an error and not SIGBUS."""
    memory = pages.map_aligned(fd, batch[0][0] - batch[0][0] % _BATCH, _BATCH, mmap.MAP_SHARED)
    start, end = address_of(memory), address_of(memory) + _BATCH
    is_started = all(pages.populate(page, page + 1) for page in range(start, end, pages.HUGE_PAGE))
    if not (is_started and pages.make_huge(start, end)) and (huge_only or not pages.populate(start, end)):
        raise OSError(errno.ENOMEM, "There is no memory, or Linux is too old.")
    return memory
