"""Reads a payload."""

from __future__ import annotations

import io
import mmap
import os
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any

from torchferry._pickling import collector, unpack_context
from torchferry._pickling.arena import Layout
from torchferry._pickling.pack_context import Route

#: The last bytes of a payload: where its manifest starts and ends.
TRAILER = struct.Struct("<QQ")

Unpickler = Callable[[io.BytesIO], Any]


def unpack_file(
    descriptors: Sequence[int], *, before: Callable[[], object] | None = None, unpickler: Unpickler = pickle.Unpickler
) -> Any:
    """Unpacks `Payload.descriptors`, and takes them over."""
    try:
        mapping = mmap.mmap(descriptors[0], 0, access=mmap.ACCESS_COPY)
    finally:
        os.close(descriptors[0])
    return unpack(memoryview(mapping), descriptors[1:], before=before, unpickler=unpickler)


def unpack(
    data: memoryview,
    descriptors: Sequence[int] = (),
    *,
    before: Callable[[], object] | None = None,
    unpickler: Unpickler = pickle.Unpickler,
) -> Any:
    """Returns the object. `before` runs ahead of it, once the modules that were sent whole are in place."""
    start, end = TRAILER.unpack(data[-TRAILER.size :]) if len(data) > TRAILER.size else (0, 0)
    if end + TRAILER.size != len(data):
        raise pickle.UnpicklingError("The payload is not whole: bytes are missing from its end, or were added to it.")
    name, length, layout, prelude = pickle.loads(data[start:end])
    route = Route[name]
    state = unpack_context.UnpackContext(
        route, data, Layout(**layout), list(descriptors), mapped=route.starts and not data.readonly
    )
    token = unpack_context.active.set(state)
    try:
        state.prelude = pickle.loads(prelude)
        reader = unpickler(io.BytesIO(data[:length]))
        _load_part(reader)
        if before is not None:
            before()
        obj = state.root = _load_part(reader)
        for action in state.afterwards:
            action()
        return obj
    finally:
        unpack_context.active.reset(token)
        state.afterwards.clear()
        state.root = None
        for fd in state.descriptors:
            if fd is not None:
                os.close(fd)


def _load_part(reader: Any) -> Any:
    with collector.paused():
        part = reader.load()
        while reader.load() is not None:  # optional globals, which put themselves in place
            pass
    return part
