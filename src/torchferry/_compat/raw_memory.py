"""Reads what CPython keeps in a C structure and shows in no other way, such as the descriptor inside an `mmap`.

Spelling out the structures would break with a new version or build, and would then read a wrong value or crash. So each
field is first searched for in a probe object whose value is known. If it is not found in exactly one place,
the object is refused.
"""

import contextlib
import ctypes
import functools
import gc
import io
import mmap
import os
import struct
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from torchferry._util.refusal import Refusal

WORD = struct.calcsize("P")


def unknown_layout(software: str) -> Refusal:
    """Returns the refusal for a C structure that this software, named with its version, lays out in an unknown way."""
    fix = "make it in the worker, for example with `torchferry.per_process(factory)`, or upgrade torchferry"
    return Refusal("unsupported", f"torchferry does not know how {software} lays it out in memory.", fix)


def check_python(is_as_expected: bool = True) -> None:
    """Raises a `Refusal` if a check has failed, or outside CPython, where an object's id is not its address."""
    if sys.implementation.name != "cpython" or not is_as_expected:
        raise unknown_layout(f"{sys.implementation.name} {sys.version.split()[0]}")


def read(address: int, size: int) -> bytes | None:
    """Returns the bytes at `address`, or None if nothing is mapped there.

    The kernel reads them, by writing them to a pipe, so a bad address cannot crash the process.
    """
    if os.name != "posix" or not 0 < address < 1 << (8 * WORD):
        return None
    reader, writer = os.pipe()
    try:
        written = ctypes.CDLL(None).write(writer, ctypes.c_void_p(address), ctypes.c_size_t(size))
        return os.read(reader, size) if written == size else None
    finally:
        os.close(reader)
        os.close(writer)


def may_be_address(value: object) -> bool:
    """Whether `value` is an integer that points into this process's memory, which is how ctypes gives a `void *`."""
    return type(value) is int and value % WORD == 0 and read(value, 1) is not None


def is_address(value: Any) -> bool:
    """Like `may_be_address`, but false for a round number such as 8 MiB.

    Some builds of Python are loaded at such an address, but the number is far more likely to be a size.
    """
    is_odd = type(value) is int and value >> 22 and (value >> 40 or (value % 4096 and value % 1000))
    return bool(is_odd) and may_be_address(value)


def structure(obj: object) -> bytes:
    """Returns the bytes of the C structure of `obj`."""
    check_python()
    return ctypes.string_at(id(obj), type(obj).__basicsize__)


def words(obj: object) -> list[int]:
    """Returns the fields of the C structure of `obj`, each read as an address."""
    return [word for (word,) in struct.iter_unpack("P", structure(obj)[object.__basicsize__ :])]


def fields(obj: object, *classes: type) -> list[Any]:
    """Returns the live objects of exactly these classes to which the C structure of `obj` points, in order."""
    # An object begins with its count and its class. A free-threaded build has more there.
    check_python(structure(object())[WORD:] == struct.pack("P", id(object)))
    found = []
    for word in words(obj):
        if header := read(word, object.__basicsize__):
            count, cls = struct.unpack("2P", header)
            if cls in map(id, classes) and 0 < count < 1 << 31:  # a freed object keeps its class, but not its count
                found.append(ctypes.cast(word, ctypes.py_object).value)
    return found


def field_offset(probe: object, kind: Any, matches: Callable[[int], bool]) -> int:
    """Returns the offset of the one field of `probe`, of the ctypes type `kind`, whose value `matches`."""
    check_python()
    size = ctypes.sizeof(kind)
    offsets = range(object.__basicsize__, type(probe).__basicsize__ - size + 1, size)
    found = [at for at in offsets if matches(kind.from_address(id(probe) + at).value)]
    check_python(len(found) == 1)
    return found[0]


@functools.cache
def _descriptor_offset() -> int:
    """Returns where an `mmap` keeps its own descriptor for the file, which no method gives."""
    with tempfile.TemporaryFile() as file:
        file.truncate(1)
        status = os.fstat(file.fileno())
        probe = mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ)

    def is_its_descriptor(number: int) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.fstat(number), status)
        return False

    with probe:
        return field_offset(probe, ctypes.c_int, is_its_descriptor)


def descriptor_of(mapping: mmap.mmap) -> int:
    """Returns the descriptor of the mapped file, or -1 if there is none."""
    return -1 if os.name == "nt" else ctypes.c_int.from_address(id(mapping) + _descriptor_offset()).value


@functools.cache
def _text_offsets() -> tuple[int, int]:
    """Returns where a text file keeps its `newline` argument, and the count of decoded characters that were read."""
    probe = io.TextIOWrapper(io.BytesIO(bytes(2000)), "ascii", newline="\r\n")
    probe.read(1234)
    (newline,) = (value for value in gc.get_referents(probe) if value == "\r\n")
    used = field_offset(probe, ctypes.c_size_t, lambda word: word == 1234)
    check_python(_string_at(probe, used - WORD) == "\0" * 2000)  # the decoded text comes just before
    return field_offset(probe, ctypes.c_size_t, lambda word: word == id(newline)), used


def _string_at(file: io.TextIOWrapper, offset: int) -> str | None:
    address = ctypes.c_size_t.from_address(id(file) + offset).value
    return next((value for value in gc.get_referents(file) if id(value) == address), None)


def newline_of(file: io.TextIOWrapper) -> str | None:
    return _string_at(file, _text_offsets()[0])


def unread_characters(file: io.TextIOWrapper) -> int:
    """Returns how many characters the file has decoded, but not yet handed out."""
    used = _text_offsets()[1]
    return len(_string_at(file, used - WORD) or "") - ctypes.c_size_t.from_address(id(file) + used).value


def detect_types_of(connection: object) -> int:
    """Returns the `detect_types` argument of an sqlite3 connection, which only a C field holds."""
    import sqlite3

    unlikely = 0x7E57AB1C
    with contextlib.closing(sqlite3.connect(":memory:", detect_types=unlikely)) as probe:
        offset = field_offset(probe, ctypes.c_int, lambda number: number == unlikely)
    return ctypes.c_int.from_address(id(connection) + offset).value


class _PyBuffer(ctypes.Structure):
    """`Py_buffer`, which is part of the stable ABI. Only its first field is of use here."""

    _fields_ = (("address", ctypes.c_size_t), ("rest", ctypes.c_size_t * 10))


_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_PyBuffer), ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.POINTER(_PyBuffer))(("PyBuffer_Release", ctypes.pythonapi))
_PYBUF_FULL_RO = 0x11C


def address_of(memory: object) -> int:
    """Returns the address of a buffer's first item. `ctypes.addressof` takes only writable, contiguous buffers."""
    buffer = _PyBuffer()
    _get_buffer(memory, buffer, _PYBUF_FULL_RO)
    address: int = buffer.address
    _release_buffer(buffer)
    return address


_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_PYBUF_WRITE = 0x200


def memory_at(address: int, size: int) -> memoryview:
    """Returns a view of raw memory. A ctypes array would make, and keep, a class for each size."""
    view: memoryview = _from_memory(address, size, _PYBUF_WRITE)
    return view
