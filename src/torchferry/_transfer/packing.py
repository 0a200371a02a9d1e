"""Makes a payload: the pickle stream, then the arena's bytes, then a manifest and where that lies."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import io
import multiprocessing.context
import os
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from torchferry._transfer import edits, names, namespaces, pickler, scratch, script, unpacking
from torchferry._transfer.crossing import Call, Crossing, Reduced, Route


class NoRoom(OSError):
    """The payload is sound, but the machine has no memory, disk or descriptors left for it."""


@dataclasses.dataclass
class Payload:
    crossing: Crossing
    #: The payload, on a route without descriptors.
    data: bytes = b""
    #: The file that holds it, on the others.
    fd: int | None = None

    @property
    def descriptors(self) -> list[int]:
        assert self.fd is not None
        return [self.fd, *self.crossing.descriptors]

    def sent(self) -> None:
        """Gives up the file, so that its memory is free as soon as the receivers have done with it."""
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None

    def close(self) -> None:
        self.sent()
        self.crossing.close()


class _Inherited:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    def detach(self) -> int:
        return self._fd


@dataclasses.dataclass
class _Spawning:
    """The part of a `Popen` that multiprocessing's locks, queues and pipes ask for while they are pickled."""

    crossing: Crossing
    DupFd = _Inherited

    def duplicate_for_child(self, fd: int) -> Call:
        if os.name == "nt":  # there it is a handle, which the receiver takes from this process
            return Call(_duplicate_handle, os.getpid(), fd)
        return self.crossing.descriptor(fd)


def _duplicate_handle(pid: int, handle: int) -> int:
    winapi: Any = __import__("_winapi")
    source = winapi.OpenProcess(winapi.PROCESS_DUP_HANDLE, False, pid)
    try:
        return int(
            winapi.DuplicateHandle(source, handle, winapi.GetCurrentProcess(), 0, False, winapi.DUPLICATE_SAME_ACCESS)
        )
    finally:
        winapi.CloseHandle(source)


@contextlib.contextmanager
def reducing(crossing: Crossing) -> Iterator[None]:
    """The surroundings in which this thread may run reducers for `crossing`."""
    previous = multiprocessing.context.get_spawning_popen()
    spawning: Any = _Spawning(crossing) if crossing.route.carries_descriptors else None
    multiprocessing.context.set_spawning_popen(spawning)
    try:
        yield
    finally:
        multiprocessing.context.set_spawning_popen(previous)


@dataclasses.dataclass
class Attempt:
    """What one try at pickling is told, and what it passes on to the next."""

    route: Route
    main: script.Script | None
    substitutes: Mapping[int, Reduced] = dataclasses.field(default_factory=dict)
    #: The optional globals that were found not to cross.
    left_out: set[namespaces.Key] = dataclasses.field(default_factory=set)
    deep: bool = False

    def __post_init__(self) -> None:
        if self.route.starts:
            edits.find(names.user_modules())

    def begin(self) -> Crossing:
        crossing = Crossing(self.route)
        crossing.substitutes.update(self.substitutes)
        crossing.state(names.Names).script = self.main
        crossing.state(namespaces.Namespaces).left_out = self.left_out
        return crossing

    def dump(self, obj: object, crossing: Crossing, *, optional: bool = True) -> io.BytesIO:
        """Writes four pickles: edited modules, their optional globals, `obj`, and its optional globals."""
        stream = io.BytesIO()
        enter = functools.partial(reducing, crossing)
        writer = pickler.DeepPickler(stream, crossing, enter) if self.deep else pickler.Pickler(stream, crossing)
        spaces, shares = crossing.state(namespaces.Namespaces), crossing.shares_tensors

        def write(part: object, shares_tensors: bool) -> None:
            crossing.shares_tensors = shares_tensors
            writer.dump(part)
            crossing.shares_tensors = False
            while optional and (batch := spaces.take_optional()):
                writer.dump(batch)
            writer.dump(None)

        with enter():
            write(spaces.edited_modules() if optional else [], False)
            spaces.offer_ambient()
            write(obj, shares)
        return stream

    def crosses(self, obj: object) -> bool:
        crossing = self.begin()
        try:
            self.dump(obj, crossing, optional=False)
        except Exception:
            return False
        finally:
            crossing.close()
        return True


def attempt(route: Route) -> Attempt:
    return Attempt(route, None if route is Route.BYTES else script.current(starting=route.starts))


def trace(obj: object, plan: Attempt) -> tuple[Crossing, io.BytesIO]:
    """Pickles `obj` and commits to nothing. Raises whatever stopped the pickler."""
    tried: set[namespaces.Key] = set()
    while True:
        crossing = plan.begin()
        try:
            return crossing, plan.dump(obj, crossing)
        except BaseException as error:
            optional = crossing.state(namespaces.Namespaces).offered
            crossing.close()
            if isinstance(error, RecursionError) and not plan.deep:
                plan.deep = True
                continue
            untried = optional.keys() - tried if isinstance(error, Exception) else set()
            if not (bad := {key for key in untried if not plan.crosses(optional[key])}):
                raise
            tried |= untried
            plan.left_out |= bad


def pack(obj: object, plan: Attempt, prefix: bytes = b"") -> Payload:
    """Packs `obj`, to be unpacked any number of times unless the crossing says `single_use`."""
    crossing, stream = trace(obj, plan)
    payload = Payload(crossing)
    try:
        crossing.commit()
        _write(payload, stream.getbuffer(), prefix)
    except BaseException as error:
        payload.close()
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SCARCE):
            size = stream.tell() + sum(size for _, size in crossing.arena.owners)
            number = getattr(error, "errno", errno.ENOMEM)
            raise NoRoom(number, f"No room for a payload of {size:,} bytes: {_SCARCE[number]}") from error
        raise
    return payload


_SCARCE = {
    errno.ENOMEM: "memory has run out. Send paths or memory maps in place of the largest tensors and arrays.",
    errno.ENOSPC: "the memory or disk for temporary files is full. Free some, or send paths in place of large data.",
    errno.EFBIG: "it is over this process's limit on the size of a file. Raise that with `ulimit -f`.",
    errno.EMFILE: "this process has no file descriptors left. Close files, or raise the limit with `ulimit -n`.",
    errno.ENFILE: "the system has no file descriptors left.",
}


def _write(payload: Payload, stream: memoryview, prefix: bytes) -> None:
    crossing = payload.crossing
    layout, blocks = crossing.arena.lay_out(len(stream))
    prelude = pickle.dumps(crossing.prelude, pickler.PROTOCOL)
    manifest = pickle.dumps((crossing.route.name, len(stream), vars(layout), prelude), pickler.PROTOCOL)
    pieces: list[tuple[int, bytes | memoryview]] = [(0, stream), *blocks]
    pieces.append((layout.end, manifest + unpacking.TRAILER.pack(layout.end, layout.end + len(manifest))))
    if crossing.route.carries_descriptors:
        payload.fd = scratch.anonymous_file()
        scratch.write(payload.fd, pieces)
    else:
        parts: list[bytes | memoryview] = [prefix]
        position = 0
        for offset, piece in pieces:
            parts += bytes(offset - position), piece
            position = offset + len(piece)
        payload.data = b"".join(parts)
    crossing.arena.owners.clear()
