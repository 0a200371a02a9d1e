"""Speeds up the use of large memory on Linux, by taking page faults in advance and by asking for huge pages.

A first write, a fork and an exit each cost time for every page, and a GiB has 262,144 ordinary pages.
"""

import ctypes
import mmap
import os
import sys

#: The size of a huge page. A fork, an exit and a first read each cost as much for it as for one ordinary page.
HUGE_PAGE = mmap.PAGESIZE * (mmap.PAGESIZE // 8)
_POPULATE_WRITE, _COLLAPSE = 23, 25  # since Linux 5.14 and 6.1
_MAP_FIXED = 0x10

_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def _advise(start: int, end: int, advice: int) -> bool:
    """Calls `madvise`, and returns whether it succeeded. `mmap.madvise` would hold the GIL, and takes no address."""
    return _LIBC is not None and _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice) == 0


def populate(start: int, end: int) -> bool:
    """Takes the page faults of a write now, in one call. Returns False where the write might have met SIGBUS."""
    return _advise(start, end, _POPULATE_WRITE)


def make_huge(start: int, end: int) -> bool:
    """Moves the range to huge pages. Linux refuses a huge page of which nothing is in use yet."""
    return _advise(start, end, _COLLAPSE)


def map_aligned(fd: int, offset: int, size: int, sharing: int) -> memoryview:
    """Maps a file at an address where it can use huge pages.

    Python's `mmap` cannot choose an address. So it reserves a larger range, which it also unmaps in the end, and the
    file is mapped over a part of that range.
    """
    room = memoryview(mmap.mmap(-1, size + HUGE_PAGE, access=mmap.ACCESS_COPY))
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(room)) % HUGE_PAGE
    map_over(aligned := room[skip : skip + size], fd, offset, sharing)
    return aligned


def map_over(memory: memoryview | mmap.mmap, fd: int, offset: int, sharing: int) -> None:
    """Maps a file in the place of a mapping that exists, so that all who hold its address have the new one."""
    assert _LIBC is not None
    place = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory))), ctypes.c_size_t(len(memory))
    if _LIBC.mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, sharing | _MAP_FIXED, fd, ctypes.c_long(offset)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def make_heap_huge() -> None:
    """Moves this process's heaps to huge pages, which makes the process several times quicker to fork."""
    with open("/proc/self/smaps", "rb") as file:
        lines = [line.split() for line in file]
    heads = (fields for fields in lines if not fields[0].endswith(b":"))
    resident = (int(fields[1]) * 1024 for fields in lines if fields[0] == b"Rss:")
    for (span, access, _, _, _, *name), in_use in zip(heads, resident, strict=True):
        start, end = (int(address, 16) for address in span.split(b"-"))
        # A stack or a buffer that is mostly untouched would come to take up memory.
        if access == b"rw-p" and name in ([], [b"[heap]"]) and in_use > (end - start) / 2:
            for page in range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE):
                make_huge(page, page + HUGE_PAGE)
