"""Packs and unpacks, and turns a failure into a `CrossingError` that uses the names which the user knows."""

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast, get_args

from torchferry import _context
from torchferry._compat.processes import LOADER_WORKER_MODULE
from torchferry._context import Unsendable as Unsendable
from torchferry._diagnosis import CrossingError
from torchferry._pickling import bulk, lossy, packing, unpacking
from torchferry._pickling.pack_context import Reduced, Route
from torchferry._state.sender import attempt

#: The parts of a payload under the names that the user knows them by. It is called only to explain.
Roots = Callable[[], Mapping[str, object]]
#: Says why this process must not be forked, if it must not. Its argument is whether unknown threads are acceptable.
ForkObstacle = Callable[[bool], str | None]


class StartHook:
    #: Set by `torchferry check`. It sees each payload that would start a worker, and raises to stop that.
    before_start: Callable[[object, Route, Roots, Unsendable], None] | None = None


def check_unsendable(unsendable: object) -> None:
    if not isinstance(unsendable, str) or unsendable not in get_args(Unsendable):
        raise ValueError(f'unsendable must be "error", "proxy" or "drop", or "fork" to inherit it, not {unsendable!r}')


def announce(obj: object, route: Route, roots: Roots, unsendable: Unsendable) -> None:
    if route.starts and (before_start := _context.process.state(StartHook).before_start):
        before_start(obj, route, roots, unsendable)


def pack(
    obj: object,
    route: Route,
    roots: Roots,
    *,
    unsendable: Unsendable = "error",
    prefix: bytes = b"",
    substitutes: Mapping[int, Reduced] = {},
    fork_obstacle: ForkObstacle | None = None,
    inline: bool = False,
    tables: dict[int, bulk.Table] | None = None,
) -> packing.Payload:
    """Packs `obj`. With `fork_obstacle`, the payload may name objects that only a fork of this process can have.

    With `inline`, a small payload is bytes and not a file, on any route. `Received` takes either. Payloads whose
    bulk data cannot have changed in between may share their `tables`.
    """
    check_unsendable(unsendable)
    announce(obj, route, roots, unsendable)
    plan = attempt(route)
    plan.substitutes, plan.inline = substitutes, inline
    if route.starts:
        plan.tables = {} if tables is None else tables
    failure = None
    try:
        ctx, stream = packing.trace(obj, plan)
        if not (route.starts and any(note.code in lossy.codes(doubtful=True) for note in ctx.notes)):
            return packing.finish(ctx, stream, prefix)
        ctx.close()
    except (packing.NoRoom, MemoryError):
        raise
    except Exception as error:
        failure = error

    from torchferry._diagnosis.scan import Diagnosis
    from torchferry._sending import fallbacks

    # Only a worker's parent is sure to outlive it, and so to answer for what stays behind.
    how = unsendable if route.starts else "error"
    try:
        return fallbacks.pack_without_culprits(Diagnosis(obj, roots(), plan), failure, how, fork_obstacle)
    finally:
        del failure  # its traceback holds this frame, and the cycle would hold the payload


def pack_bytes(
    obj: object, route: Route, roots: Roots, *, prefix: bytes = b"", substitutes: Mapping[int, Reduced] = {}
) -> bytes:
    """Packs for a route without descriptors. Nothing is kept alive for the receiver."""
    with contextlib.closing(pack(obj, route, roots, prefix=prefix, substitutes=substitutes)) as payload:
        return payload.data


def unpack(data: bytes | memoryview) -> Any:
    return unpacking.unpack(memoryview(data), explain=_unpacking_error)


def unpack_file(descriptors: Sequence[int], *, before: Callable[[], object] | None = None) -> Any:
    return unpacking.unpack_file(descriptors, before, _unpacking_error)


class Received:
    """A payload's `data` and `descriptors`, which it owns until it is unpacked or closed."""

    def __init__(self, data: bytes, descriptors: Sequence[int]) -> None:
        self._data, self._descriptors = data, descriptors

    def size(self) -> int:
        return len(self._data) or os.fstat(self._descriptors[0]).st_size

    def duplicate(self) -> "Received":
        return Received(self._data, list(map(os.dup, self._descriptors)))

    def unpack(self, before: Callable[[], object] | None = None) -> Any:
        descriptors, self._descriptors = self._descriptors, ()
        if self._data:
            return unpacking.unpack(memoryview(self._data), descriptors, before, _unpacking_error)
        return unpack_file(descriptors, before=before)

    def close(self) -> None:
        descriptors, self._descriptors = self._descriptors, ()
        for fd in descriptors:
            os.close(fd)

    def __enter__(self) -> "Received":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _unpacking_error(error: Exception, reader: Any, stream: bytes) -> CrossingError:
    from torchferry._diagnosis import unpack_path

    return unpack_path.follow(error, reader, stream)


def explain_unpacking(error: CrossingError, obj: object, route: Route, roots: Roots) -> CrossingError:
    """In the sender of `obj`: the error that a receiver raised while unpacking, with the path filled in."""
    from torchferry._sending import fallbacks

    return fallbacks.with_path(error, obj, route, roots())


def argument_roots(
    fn: object, args: Iterable[object], kwargs: Mapping[str, object] | None = None, skip: int = 0
) -> dict[str, object]:
    """The arguments under `fn`'s parameter names, then `fn` under its own. The worker supplies the first `skip`."""
    positional, keywords = tuple(args), dict(kwargs or {})
    parameters = _parameters(fn)
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    starred = {p.kind: p.name for p in parameters}
    roots = dict(zip(names[skip:], positional, strict=False))
    if rest := positional[len(roots) :]:
        # Inside the function, what the worker supplied comes first in `*args` too.
        supplied = (None,) * max(0, skip - len(names))
        _add(roots, starred.get(inspect.Parameter.VAR_POSITIONAL, "args"), supplied + rest)
    for name in [p.name for p in parameters if p.name in keywords and p.kind is not p.VAR_KEYWORD]:
        _add(roots, name, keywords.pop(name))
    if keywords:
        _add(roots, starred.get(inspect.Parameter.VAR_KEYWORD, "kwargs"), keywords)

    if type(fn) is types.FunctionType and fn.__module__ == LOADER_WORKER_MODULE and roots.get("dataset_holder"):
        roots = {"dataset": cast(Any, roots.pop("dataset_holder"))[0]} | roots  # from torch 2.14, a list holds it

    function: Any = fn
    if type(function) is types.MethodType:
        _add(roots, "cls" if isinstance(function.__self__, type) else "self", function.__self__)
        function = function.__func__
    name = function.__name__ if issubclass(type(function), (types.FunctionType, type)) else ""
    _add(roots, name if name.isidentifier() else "fn", fn)
    return roots


def _add(roots: dict[str, object], name: str, value: object) -> None:
    while name in roots and roots[name] is not value:
        name += "_"
    roots[name] = value


def _parameters(fn: Any) -> list[inspect.Parameter]:
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(type(fn), torch.nn.Module):  # whose `__call__` takes `*args`
        fn = functools.partial(type(fn).forward, fn)
    try:
        return list(inspect.signature(fn).parameters.values())
    except Exception:  # a builtin, or a callable whose `__getattr__` objects to being asked
        return []
