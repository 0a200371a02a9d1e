"""`dumps` and `loads`."""

import pickle
import sys
from typing import Any

from torchferry._pickling.pack_context import Route
from torchferry._sending import checked
from torchferry._version import VERSION

_MAGIC = b"torchferry "
# Code crosses as bytecode, which changes with each minor version of Python.
_VERSIONS = f"{VERSION} on {sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}".encode()
_HEADER = _MAGIC + _VERSIONS + b"\n"


def dumps(obj: object) -> bytes:
    """Returns `obj` as self-contained bytes, for your own transport. `loads` reads them.

    Unlike `pickle.dumps` it takes closures, local classes, locks and the like. The bytes are not a storage format:
    only the same version of torchferry, on the same minor version of Python, reads them.

    Example:
        ```python
        data = torchferry.dumps(lambda x: 2 * x)
        assert torchferry.loads(data)(3) == 6
        ```

    Args:
        obj: Any object. Its tensors are copied, even those in shared memory.

    Raises:
        CrossingError: A part of `obj` cannot cross, or needs a descriptor or a living parent, as pipes and proxies do.
    """
    return checked.pack_bytes(obj, Route.BYTES, lambda: {"obj": obj}, prefix=_HEADER)


def loads(data: bytes | bytearray | memoryview) -> Any:
    """Returns a copy of the object that `dumps` was given. It runs code, so use it only on bytes that you trust.

    Example:
        ```python
        model = torchferry.loads(torchferry.dumps(torch.nn.Linear(2, 2)))
        ```

    Args:
        data: What `dumps` returned. The result does not refer to it.

    Raises:
        pickle.UnpicklingError: The bytes are not whole, or are not from `dumps` in these versions.
        CrossingError: A part of the object could not be rebuilt in this process.
    """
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
