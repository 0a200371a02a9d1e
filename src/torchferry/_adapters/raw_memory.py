"""Careful looks at this process's memory, for what a library keeps in a C structure and shows in no other way."""

from __future__ import annotations

import ctypes
import os
import struct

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


def last_field(obj: object, cls: type) -> object | None:
    """The last object of class `cls` to which the C structure of `obj` points."""
    for word in reversed(words(obj)):
        header = read(word, object.__basicsize__)  # its last word is the class
        if header is not None and struct.unpack("P", header[-WORD:])[0] == id(cls):
            found: object = ctypes.cast(word, ctypes.py_object).value
            return found
    return None
