"""Packs and unpacks, and turns a failure into a `CrossingError`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from torchferry._diagnosis import CrossingError
from torchferry._transfer import packing, unpacking
from torchferry._transfer.crossing import Route

Unsendable = Literal["error", "proxy", "drop"]
#: The parts of a payload under the names that the user knows them by. It is called only to explain.
Roots = Callable[[], Mapping[str, object]]


def pack(
    obj: object, route: Route, roots: Roots, *, unsendable: Unsendable = "error", prefix: bytes = b""
) -> packing.Payload:
    try:
        return packing.pack(obj, packing.attempt(route), prefix)
    except packing.NoRoom:
        raise
    except Exception as error:
        raise CrossingError(f"{type(error).__name__}: {error}") from error


def unpack(data: bytes | memoryview) -> Any:
    return unpacking.unpack(memoryview(data))


def unpack_file(descriptors: Sequence[int], *, before: Callable[[], object] | None = None) -> Any:
    return unpacking.unpack_file(descriptors, before=before)
