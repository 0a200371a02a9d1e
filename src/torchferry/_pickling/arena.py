"""The bytes of tensors and arrays: stretches of this process's memory, laid out to be written once."""

import ctypes
from collections.abc import Mapping
from typing import NamedTuple

ALIGNMENT = 64
#: The offset and the size of each block, whether it holds one region only, and whether it is in an earlier payload.
Blocks = list[tuple[int, int, bool, bool]]
#: The block of each region, and the region's offset in it.
Regions = list[tuple[int, int]]


class Span(NamedTuple):
    """The memory of a block."""

    address: int
    size: int


class Arena:
    def __init__(self) -> None:
        self._regions: list[tuple[int, int]] = []
        #: What keeps each region's memory alive, with the region's size.
        self.owners: list[tuple[object, int]] = []

    def add(self, owner: object, address: int, size: int) -> int:
        """Adds `size` bytes at `address`, which are valid while `owner` lives. Returns the region's number."""
        self._regions.append((address, size))
        self.owners.append((owner, size))
        return len(self._regions) - 1

    def merge(self) -> tuple[dict[Span, bool], Regions]:
        """Regions that overlap form one block, and so still overlap on arrival. Says which blocks hold only one."""
        spans: list[list[int]] = []  # the first address, the end, and the number of regions
        regions = [(0, 0)] * len(self._regions)
        for number in sorted(range(len(regions)), key=self._regions.__getitem__):
            address, size = self._regions[number]
            if not spans or address >= spans[-1][1]:
                spans.append([address, address, 0])
            span = spans[-1]
            span[1], span[2] = max(span[1], address + size), span[2] + 1
            regions[number] = len(spans) - 1, address - span[0]
        return {Span(address, end - address): count == 1 for address, end, count in spans}, regions


def lay_out(spans: Mapping[Span, bool], start: int, earlier: Mapping[Span, int]) -> tuple[Blocks, dict[Span, int], int]:
    """Places after `start` the blocks that have no `earlier` offset. Also returns their offsets, and where they end."""
    offsets = {}
    for span in spans:
        if span not in earlier:
            # Kernels pick their code by alignment, and results differ with it.
            offsets[span] = start = start + (span.address - start) % ALIGNMENT
            start += span.size
    places = {**offsets, **earlier}
    return [(places[span], span.size, alone, span in earlier) for span, alone in spans.items()], offsets, start


_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_PYBUF_WRITE = 0x200


def memory_at(address: int, size: int) -> memoryview:
    """A view of raw memory. (A ctypes array would make, and keep, a class for each size.)"""
    view: memoryview = _from_memory(address, size, _PYBUF_WRITE)
    return view
