"""Packs and unpacks, and turns a failure into a `CrossingError`."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from torchferry import _context
from torchferry._context import Unsendable
from torchferry._diagnosis import CrossingError
from torchferry._pickling import packing, unpacking
from torchferry._pickling.pack_context import Route
from torchferry._transport.roots import argument_roots

__all__ = [
    "Roots",
    "Unsendable",
    "argument_roots",
    "check_unsendable",
    "explain_unpacking",
    "pack",
    "pack_bytes",
    "unpack",
    "unpack_file",
]

#: The parts of a payload under the names that the user knows them by. It is called only to explain.
Roots = Callable[[], Mapping[str, object]]


class StartHook:
    #: Set by `torchferry check`. It sees each payload that would start a worker, and raises to stop that.
    before_start: Callable[[object, Route, Roots, Unsendable], None] | None = None


def check_unsendable(unsendable: object) -> None:
    if not isinstance(unsendable, str) or unsendable not in get_args(Unsendable):
        raise ValueError(f'unsendable must be "error", "proxy" or "drop", not {unsendable!r}')


def pack(
    obj: object, route: Route, roots: Roots, *, unsendable: Unsendable = "error", prefix: bytes = b""
) -> packing.Payload:
    check_unsendable(unsendable)
    if route.starts and (before_start := _context.process.state(StartHook).before_start):
        before_start(obj, route, roots, unsendable)
    plan = packing.attempt(route)
    try:
        return packing.pack(obj, plan, prefix)
    except (packing.NoRoom, MemoryError):
        raise
    except Exception as error:
        failure = error
    from torchferry._transport import failures

    try:
        # Only a worker's parent is sure to outlive it, and so to answer for what stays behind.
        return failures.pack_without_culprits(
            obj, roots(), plan, failure, unsendable if route.starts else "error", prefix
        )
    finally:
        del failure  # its traceback holds this frame, and the cycle would hold the payload


def pack_bytes(obj: object, route: Route, roots: Roots, *, prefix: bytes = b"") -> bytes:
    """Packs for a route without descriptors. Nothing is kept alive for the receiver."""
    with contextlib.closing(pack(obj, route, roots, prefix=prefix)) as payload:
        return payload.data


def unpack(data: bytes | memoryview) -> Any:
    return _explained(functools.partial(unpacking.unpack, memoryview(data)), None)


def unpack_file(descriptors: Sequence[int], *, before: Callable[[], object] | None = None) -> Any:
    return _explained(functools.partial(unpacking.unpack_file, descriptors), before)


def _explained(unpack: Callable[..., Any], before: Callable[[], object] | None) -> Any:
    """Raises `CrossingError` for the unpickler's failures. Those of `before`, and of a damaged payload, pass."""
    reader: Any = None
    stream = io.BytesIO()
    in_before = False

    def unpickler(given: io.BytesIO) -> Any:
        nonlocal reader, stream
        reader, stream = pickle.Unpickler(given), given
        return reader

    def run_before() -> None:
        nonlocal in_before
        in_before = True
        if before is not None:
            before()
        in_before = False

    try:
        return unpack(before=run_before, unpickler=unpickler)
    except Exception as error:
        if reader is None or in_before or isinstance(error, MemoryError):
            raise
        from torchferry._transport import failures

        raise failures.unpacking_error(error, reader, stream.getvalue()) from error


def explain_unpacking(error: CrossingError, obj: object, route: Route, roots: Roots) -> CrossingError:
    """In the sender of `obj`: the error that a receiver raised while unpacking, with the path filled in."""
    from torchferry._transport import failures

    return failures.with_path(error, obj, route, roots())
