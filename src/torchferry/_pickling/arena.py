"""The bytes of tensors and arrays: stretches of this process's memory, laid out to be written once."""

import ctypes

ALIGNMENT = 64
#: The offset and the size of each block, and whether it holds one region only.
Blocks = list[tuple[int, int, bool]]
#: The block of each region, and the region's offset in it.
Regions = list[tuple[int, int]]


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

    def lay_out(self, start: int) -> tuple[Blocks, Regions, list[tuple[int, memoryview]], int]:
        """Places the regions after `start`. Also returns each block's offset and memory, and where the last ends.

        Regions that overlap in memory form one block, and so still overlap on arrival.
        """
        spans: list[list[int]] = []  # the first address, the end, and the number of regions
        regions = [(0, 0)] * len(self._regions)
        for number in sorted(range(len(regions)), key=self._regions.__getitem__):
            address, size = self._regions[number]
            if not spans or address >= spans[-1][1]:
                spans.append([address, address, 0])
            span = spans[-1]
            span[1], span[2] = max(span[1], address + size), span[2] + 1
            regions[number] = len(spans) - 1, address - span[0]

        blocks, pieces = [], []
        for address, end, count in spans:
            start += (address - start) % ALIGNMENT  # kernels pick their code by alignment, and results differ with it
            blocks.append((start, end - address, count == 1))
            pieces.append((start, memory_at(address, end - address)))
            start += end - address
        return blocks, regions, pieces, start


_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_PYBUF_WRITE = 0x200


def memory_at(address: int, size: int) -> memoryview:
    """A view of raw memory. (A ctypes array would make, and keep, a class for each size.)"""
    view: memoryview = _from_memory(address, size, _PYBUF_WRITE)
    return view
