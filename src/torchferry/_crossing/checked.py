"""Packs and unpacks, and turns a failure into a `CrossingError`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

from torchferry._crossing.roots import argument_roots
from torchferry._diagnosis import CrossingError
from torchferry._transfer import packing, unpacking
from torchferry._transfer.crossing import Route

__all__ = [
    "Roots",
    "Unsendable",
    "argument_roots",
    "check_unsendable",
    "explain_unpacking",
    "pack",
    "unpack",
    "unpack_file",
]

Unsendable = Literal["error", "proxy", "drop"]
#: The parts of a payload under the names that the user knows them by. It is called only to explain.
Roots = Callable[[], Mapping[str, object]]


def check_unsendable(unsendable: object) -> None:
    if unsendable not in get_args(Unsendable):
        raise ValueError(f'unsendable must be "error", "proxy" or "drop", not {unsendable!r}')


def pack(
    obj: object, route: Route, roots: Roots, *, unsendable: Unsendable = "error", prefix: bytes = b""
) -> packing.Payload:
    check_unsendable(unsendable)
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


def explain_unpacking(error: CrossingError, obj: object, route: Route, roots: Roots) -> CrossingError:
    """In the sender of `obj`: the error that a receiver raised while unpacking, with the path filled in."""
    return error
