"""`dumps` and `loads`."""

from __future__ import annotations

import pickle
import sys
from typing import Any

from torchferry._pickling.pack_context import Route
from torchferry._transport import checked
from torchferry._version import VERSION

_MAGIC = b"torchferry "
# Code crosses as bytecode, which changes with each minor version of Python.
_VERSIONS = f"{VERSION} on {sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}".encode()
_HEADER = _MAGIC + _VERSIONS + b"\n"


def dumps(obj: object) -> bytes:
    """Self-contained bytes for `loads`, in the same versions of torchferry and Python. Not a storage format."""
    return checked.pack_bytes(obj, Route.BYTES, lambda: {"obj": obj}, prefix=_HEADER)


def loads(data: bytes | bytearray | memoryview) -> Any:
    """The object that `dumps` was given. Like `pickle.loads` it runs code, so use it only on bytes that you trust."""
    view = memoryview(data).cast("B")
    header = bytes(view[:200]).partition(b"\n")[0]
    if not header.startswith(_MAGIC):
        raise pickle.UnpicklingError("These bytes were not made by torchferry.dumps.")
    if header + b"\n" != _HEADER:
        raise pickle.UnpicklingError(
            f"These bytes were made by {header.decode(errors='replace')}, and this is torchferry {_VERSIONS.decode()}. "
            "dumps is transport between equal versions; to store an object, use torch.save."
        )
    return checked.unpack(view[len(_HEADER) :])
