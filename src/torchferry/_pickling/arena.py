"""The bytes of tensors and arrays: stretches of this process's memory, laid out to be written once."""

from typing import NamedTuple

from torchferry._compat.raw_memory import memory_at
from torchferry._pickling.memory_file import Piece

ALIGNMENT = 64
#: Where a region's block starts in the payload, the block's size, the region's offset in it, and whether it is alone.
Place = tuple[int, int, int, bool]


class Region(NamedTuple):
    """`size` bytes at `address`, which are valid while `owner` lives."""

    owner: object
    address: int
    size: int


class Arena(list[Region]):
    def add(self, owner: object, address: int, size: int) -> int:
        """Returns the new region's number."""
        self.append(Region(owner, address, size))
        return len(self) - 1

    def lay_out(self, start: int) -> tuple[list[Piece], dict[int, Place], int]:
        """Returns the bytes from `start` on, without gaps, the place of each region by its number, and where they end.

        Regions that overlap form one block, and so still overlap on arrival.
        """
        blocks: list[tuple[int, int, list[int]]] = []  # the first address, the end, and the numbers of the regions
        for address, size, number in sorted((each.address, each.size, n) for n, each in enumerate(self)):
            first, end, numbers = blocks.pop() if blocks and address < blocks[-1][1] else (address, address, [])
            numbers.append(number)
            blocks.append((first, max(end, address + size), numbers))
        pieces, places = list[Piece](), dict[int, Place]()
        for first, end, numbers in blocks:
            padding = (first - start) % ALIGNMENT  # Kernels pick their code by alignment, and results differ with it.
            block, size = start + padding, end - first
            pieces += (start, bytes(padding)), (block, memory_at(first, size))
            places |= {number: (block, size, self[number].address - first, len(numbers) == 1) for number in numbers}
            start = block + size
        return pieces, places, start
