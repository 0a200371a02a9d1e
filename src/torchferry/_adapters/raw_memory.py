"""Careful looks at this process's memory, for what a library keeps in a C structure and shows in no other way."""

from __future__ import annotations

import ctypes
import os
import struct
from typing import Any

WORD = struct.calcsize("P")


def read(address: int, size: int) -> bytes | None:
    """The bytes at `address`, or None if nothing is mapped there. The kernel reads them, so it cannot crash."""
    if os.name != "posix" or not 0 < address < 1 << (8 * WORD):
        return None
    reader, writer = os.pipe()
    try:
        written = ctypes.CDLL(None).write(writer, ctypes.c_void_p(address), ctypes.c_size_t(size))
        return os.read(reader, size) if written == size else None
    finally:
        os.close(reader)
        os.close(writer)


def structure(obj: object, cls: type | None = None) -> bytes:
    """The C structure of `obj`, or the part of it that its base `cls` defines."""
    return ctypes.string_at(id(obj), (cls or type(obj)).__basicsize__)


def words(obj: object) -> list[int]:
    """The fields of the C structure of `obj`, each read as an address."""
    return [word for (word,) in struct.iter_unpack("P", structure(obj)[object.__basicsize__ :])]


def fields(obj: object, *classes: type) -> list[Any]:
    """The live objects of exactly these classes to which the C structure of `obj` points, in order."""
    found = []
    for word in words(obj):
        if header := read(word, object.__basicsize__):
            count, *_, cls = struct.unpack(f"{len(header) // WORD}P", header)
            if cls in map(id, classes) and 0 < count < 1 << 31:  # a freed object keeps its class, but not its count
                found.append(ctypes.cast(word, ctypes.py_object).value)
    return found
