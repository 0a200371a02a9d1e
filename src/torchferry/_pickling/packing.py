"""Makes a payload: the pickle stream, then the arena's bytes, then a manifest and where that lies."""

import contextlib
import dataclasses
import errno
import functools
import io
import multiprocessing.context
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torchferry._compat import python_pickling
from torchferry._graph.variables import Key
from torchferry._pickling import bulk, memory_file, pickler, unpacking
from torchferry._pickling.pack_context import Call, PackContext, ProgramState, Reduced, Route
from torchferry._util import interrupts

#: Up to this size, bytes in a message cost less than a file.
_SMALL = 1 << 15


class NoRoom(OSError):
    """The payload is sound, but the machine has no memory, disk or descriptors left for it."""


@dataclasses.dataclass
class Payload:
    ctx: PackContext
    #: The payload, on a route without descriptors or if it is inline.
    data: bytes = b""
    #: The file that holds it, on the others. It closes by itself if Ctrl-C comes before the payload has an owner.
    file: io.FileIO | None = None
    #: Whether its receivers are to be forks of this process although they need not be.
    prefers_forks: bool = False

    @property
    def is_for_forks(self) -> bool:
        return self.prefers_forks or bool(self.ctx.inherited)

    @property
    def descriptors(self) -> list[int]:
        return [*([] if self.file is None else [self.file.fileno()]), *self.ctx.descriptors]

    def sent(self) -> None:
        """Gives up the file. Its memory is free once the receivers have done with it."""
        file, self.file = self.file, None
        if file is not None:
            file.close()

    def close(self) -> None:
        self.sent()
        self.ctx.close()


@dataclasses.dataclass
class _InheritedDescriptor:
    fd: int

    def detach(self) -> int:
        return self.fd


@dataclasses.dataclass
class _Spawning:
    """The part of a `Popen` that multiprocessing's locks, queues and pipes ask for while they are pickled."""

    ctx: PackContext
    DupFd = _InheritedDescriptor

    def duplicate_for_child(self, fd: int) -> Call:
        if os.name == "nt":  # there it is a handle, which the receiver takes from this process
            return Call(python_pickling.duplicate_handle, os.getpid(), fd)
        return self.ctx.descriptor(fd)


@contextlib.contextmanager
def reducing(ctx: PackContext) -> Iterator[None]:
    """Lets this thread run reducers for `ctx`. Those of `multiprocessing` refuse unless a process is starting."""
    previous = multiprocessing.context.get_spawning_popen()
    spawning: Any = _Spawning(ctx) if ctx.route.carries_descriptors else None
    multiprocessing.context.set_spawning_popen(spawning)
    try:
        yield
    finally:
        multiprocessing.context.set_spawning_popen(previous)


@dataclasses.dataclass
class Attempt:
    """Holds what one try at pickling is told, and what it learns for the next try."""

    route: Route
    #: Makes what answers the pickler's questions about the user's variables, for each try anew.
    program: Callable[[PackContext], ProgramState]
    substitutes: Mapping[int, Reduced] = dataclasses.field(default_factory=dict)
    #: The optional globals that were found not to cross.
    left_out: set[Key] = dataclasses.field(default_factory=set)
    deep: bool = False
    #: Keeps alive the temporary objects that have substitutes, so that their ids stay their own.
    held: object = None
    #: The objects that the receiver gets by being a fork of this process, by id.
    inherited: Mapping[int, object] = dataclasses.field(default_factory=dict)
    inline: bool = False
    #: The bulk data that is encoded, by the container's id. With None, all of the payload is pickled.
    tables: dict[int, bulk.Table] | None = None

    def begin(self, *, is_trial: bool = False) -> PackContext:
        ctx = PackContext(self.route, self.program)
        ctx.is_trial = is_trial
        ctx.substitutes.update(self.substitutes)
        ctx.inherited.update(self.inherited)
        ctx.inline_up_to = _SMALL * self.inline
        ctx.left_out = self.left_out
        ctx.state(self.program)  # it tells `Names` what the receiver can import
        return ctx

    def dump(self, obj: object, ctx: PackContext, *, optional: bool = True) -> io.BytesIO:
        stream = io.BytesIO()
        self.write(obj, ctx, writer := self.pickler(stream, ctx), optional=optional)
        if isinstance(writer, pickler.BulkPickler):
            writer.check_identities()
        ctx.owner = obj if ctx.descriptors else None
        return stream

    def pickler(self, stream: io.BytesIO, ctx: PackContext, *, in_bulk: bool = True) -> Any:
        if self.deep:
            writer: Any = pickler.DeepPickler(stream, ctx, functools.partial(reducing, ctx))
        elif self.tables is not None and in_bulk and not self.inherited:
            writer = pickler.BulkPickler(stream, ctx, self.tables)
        else:
            writer = pickler.Pickler(stream, ctx)
        if self.inherited:
            writer.persistent_id = functools.partial(pickler.inherited_id, ctx)
            ctx.keep(writer)  # its memo holds the originals, whose finalizers would run as the copies replace them
        return writer

    def write(self, obj: object, ctx: PackContext, writer: Any, *, optional: bool = True) -> None:
        """Writes three parts: edited modules, what code reaches unaided, and `obj`. Each ends with its variables."""
        program, shares = ctx.program, ctx.shares_tensors

        def write_part(part: object, *, is_last: bool = False) -> None:
            ctx.shares_tensors, ctx.is_optional = shares and is_last, not optional
            writer.dump(part)
            ctx.shares_tensors, ctx.is_optional = False, True
            while optional and (batch := self.take_optional(ctx, is_last=is_last)):
                writer.dump(batch)
            writer.dump(None)

        with reducing(ctx):
            write_part(program.edited_modules() if optional and not ctx.inherits_all else [])
            if optional:
                program.offer_library_state()
            write_part(None)
            write_part(obj, is_last=True)

    def take_optional(self, ctx: PackContext, *, is_last: bool) -> list[Any]:
        return ctx.program.take_optional(all_code_is_known=is_last)

    def crosses(self, obj: object) -> bool:
        with contextlib.closing(self.begin(is_trial=True)) as ctx, contextlib.suppress(Exception):
            self.write(obj, ctx, self.pickler(io.BytesIO(), ctx, in_bulk=False), optional=False)
            return True
        return False


def trace(obj: object, plan: Attempt) -> tuple[PackContext, io.BytesIO]:
    """Pickles `obj` and commits to nothing. Raises whatever stopped the pickler."""
    tried: set[Key] = set()
    while True:
        ctx = plan.begin()
        try:
            return ctx, plan.dump(obj, ctx)
        except BaseException as error:
            optional = ctx.offered.copy()
            ctx.close()
            if isinstance(error, bulk.NotPlain):
                plan.tables = None
                continue
            if isinstance(error, RecursionError) and not plan.deep:
                plan.deep = True
                continue
            untried = optional.keys() - tried if isinstance(error, Exception) else set()
            if not (bad := {key for key in untried if not plan.crosses(optional[key])}):
                raise
            tried |= untried
            plan.left_out |= bad


def check(obj: object, plan: Attempt) -> None:
    """Raises whatever would stop `pack`. Meanwhile `plan` learns the depth, and which globals to leave out."""
    trace(obj, plan)[0].close()


def pack(obj: object, plan: Attempt) -> Payload:
    """Packs `obj`, to be unpacked any number of times unless the crossing says `single_use`."""
    return finish(*trace(obj, plan))


def finish(ctx: PackContext, stream: io.BytesIO, prefix: bytes = b"") -> Payload:
    """Commits to what `trace` has returned."""
    payload = Payload(ctx)
    try:
        ctx.commit()
        _write(payload, stream.getbuffer(), prefix)
    except BaseException as error:
        payload.close()
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SCARCE):
            size = stream.tell() + sum(region.size for region in ctx.arena)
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
    ctx = payload.ctx
    blocks, places, end = ctx.arena.lay_out(len(stream))
    prelude = pickle.dumps(ctx.prelude, pickler.PROTOCOL)
    manifest = pickle.dumps((ctx.route.name, len(stream), places, prelude), pickler.PROTOCOL)
    trailer = unpacking.TRAILER.pack(end, end + len(manifest))
    pieces: list[memory_file.Piece] = [(0, stream), *blocks, (end, manifest + trailer)]
    if ctx.route.carries_descriptors and end > ctx.inline_up_to:
        with interrupts.Postponed():
            payload.file = io.FileIO(memory_file.anonymous_file(), "r+")
        memory_file.write(payload.file.fileno(), pieces)
    else:
        payload.data = b"".join([prefix, *(piece for _, piece in pieces)])
    ctx.arena.clear()
