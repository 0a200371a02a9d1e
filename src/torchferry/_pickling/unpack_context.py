"""What rebuilders see of the payload that is being unpacked."""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchferry._compat.raw_memory import address_of
from torchferry._pickling.arena import ALIGNMENT, Place

if TYPE_CHECKING:
    from torchferry._pickling.pack_context import Route

#: Anything smaller is copied out of a mapped arena, since mapped memory cannot be resized.
SMALL = 1 << 20


@dataclasses.dataclass
class UnpackContext:
    route: "Route"
    data: memoryview
    places: dict[int, Place]
    descriptors: list[int | None]
    #: Whether `data` is a private mapping that what arrives may go on using.
    mapped: bool
    #: Run just before the object arrives, and just after. Their errors are not the object's.
    before_object: Callable[[], object] = lambda: None
    after_object: Callable[[], object] = lambda: None
    #: Run in order once everything has arrived, for rebuilders that need the objects of a cycle to be whole.
    afterwards: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    #: What the calls of `PackContext.prelude` returned.
    prelude: dict[object, Any] = dataclasses.field(default_factory=dict)
    #: The whole object, while `afterwards` runs.
    root: object = None
    #: In a fork of the sender: the sender's id of the object that is being made anew, and of each that has been, by id.
    renewing: int | None = None
    renewed: dict[int, int] = dataclasses.field(default_factory=dict)
    _copies: dict[int, memoryview] = dataclasses.field(default_factory=dict)

    def region(self, number: int, size: int) -> tuple[memoryview, bool]:
        """A region's bytes, and whether to copy them. If not, they are writable and are to be used in place."""
        start, length, offset, alone = self.places[number]
        memory = self.data[start : start + length]
        if alone:
            return memory, size < SMALL or not self.mapped
        if not self.mapped and start not in self._copies:
            room = bytearray(length + ALIGNMENT)
            skip = (start - address_of(room)) % ALIGNMENT
            self._copies[start] = memoryview(room)[skip : skip + length]
            self._copies[start][:] = memory
        return self._copies.get(start, memory)[offset : offset + size], False


active: contextvars.ContextVar[UnpackContext] = contextvars.ContextVar("unpack_context")
current = active.get


def take_descriptor(number: int) -> int:
    descriptors = current().descriptors
    fd, descriptors[number] = descriptors[number], None
    assert fd is not None
    return fd
