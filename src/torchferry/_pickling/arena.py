"""The bytes of tensors and arrays: stretches of this process's memory, laid out to be written once."""

from collections.abc import Mapping
from typing import NamedTuple

ALIGNMENT = 64
#: The offset and the size of each block, and whether it holds one region only.
Blocks = list[tuple[int, int, bool]]
#: The block of each region, and the region's offset in it.
Regions = list[tuple[int, int]]


class Span(NamedTuple):
    """Locates the bytes of one block in this process's memory."""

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


def lay_out(spans: Mapping[Span, bool], start: int) -> tuple[Blocks, dict[Span, int], int]:
    """Places the blocks after `start`. Also returns their offsets, and where they end."""
    offsets = {}
    for span in spans:
        # Kernels pick their code by alignment, and results differ with it.
        offsets[span] = start = start + (span.address - start) % ALIGNMENT
        start += span.size
    return [(offsets[span], span.size, alone) for span, alone in spans.items()], offsets, start
