"""Reads a payload."""

import io
import os
import pickle
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torchferry import _context
from torchferry._pickling import memory_file, unpack_context
from torchferry._pickling.pack_context import Route
from torchferry._util.collection import gc_paused

#: The last bytes of a payload: where its manifest starts and ends.
TRAILER = struct.Struct("<QQ")

#: Makes the error to raise from the one that stopped the unpickler, the unpickler itself and its stream.
Explain = Callable[[Exception, Any, bytes], Exception]
Before = Callable[[], object]


class SharedWriters(weakref.WeakSet[Any]):
    """The files for writing that have arrived or were inherited. Their owner closes its own object, and not these."""


def note_writer(file: Any) -> None:
    _context.process.state(SharedWriters).add(file)


class InheritedObjects(dict[int, object]):
    """In a worker that is a fork: the objects that its payload names by their ids."""


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: object) -> object:
        """Bulk data has made itself by now."""
        return _context.process.state(InheritedObjects)[pid] if isinstance(pid, int) else pid


def unpack_file(descriptors: Sequence[int], before: Before | None = None, explain: Explain | None = None) -> Any:
    """Unpacks `Payload.descriptors`, and takes them over."""
    try:
        data = memory_file.map_private(descriptors[0])
    finally:
        os.close(descriptors[0])
    return unpack(data, descriptors[1:], before, explain)


def unpack(
    data: memoryview, descriptors: Sequence[int] = (), before: Before | None = None, explain: Explain | None = None
) -> Any:
    """Returns the object. `before` runs ahead of it, once the modules that were sent whole are in place.

    The failures of `before`, and those of a damaged payload, are not passed to `explain`.
    """
    start, end = TRAILER.unpack(data[-TRAILER.size :]) if len(data) > TRAILER.size else (0, 0)
    if end + TRAILER.size != len(data):
        raise pickle.UnpicklingError("The payload is not whole: bytes are missing from its end, or were added to it.")
    name, length, places, prelude = pickle.loads(data[start:end])
    route = Route[name]
    state = unpack_context.UnpackContext(route, data, places, list(descriptors), route.starts and not data.readonly)
    reader = _Unpickler(stream := io.BytesIO(data[:length]))

    def explained(action: Callable[..., Any], *args: object) -> Any:
        try:
            return action(*args)
        except Exception as error:
            if explain is None or isinstance(error, MemoryError):
                raise
            raise explain(error, reader, stream.getvalue()) from error

    token = unpack_context.active.set(state)
    try:
        state.prelude = pickle.loads(prelude)
        explained(_load_part, reader)
        if before is not None:
            before()
        explained(_load_part, reader)
        state.before_object()
        state.root = explained(_load_part, reader)
        state.after_object()
        for action in state.afterwards:
            explained(action)
        return state.root
    finally:
        unpack_context.active.reset(token)
        state.afterwards.clear()
        state.root = None
        for fd in state.descriptors:
            if fd is not None:
                os.close(fd)


def _load_part(reader: Any) -> Any:
    with gc_paused():
        part = reader.load()
        while reader.load() is not None:  # optional globals, which put themselves in place
            pass
    return part
