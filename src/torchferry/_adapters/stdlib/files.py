"""Binary files. A file object is a stack (text, buffer, raw file), and each layer arrives around the one below it.

A reader gets a position of its own. A writer shares the sender's, so that nobody writes over what another has written.
No file is ever opened with a flag that creates or truncates.

Only the raw file makes a note. The report shows that, and any layer's refusal, under the name of the top layer.
"""

import contextlib
import io
import os
import sys
from typing import Any

from torchferry._adapters import held_files
from torchferry._adapters._parts import Step, built, initialized, note, restore, state_of, with_state
from torchferry._pickling import instances
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal, Route
from torchferry._pickling.registry import adapter
from torchferry._pickling.unpacking import note_writer

REOPENED = "Each process reads on from this position, by itself."
_SHARED = "All processes write to the same file. What they add at its end is kept, in the order of their flushes."
_STANDARD = ("stdout", "stderr", "stdin", "__stdout__", "__stderr__", "__stdin__")


def standard_stream(file: object, ctx: PackContext) -> Reduced | None:
    """The receiver's own stream, if `file` is one of this process's, or the binary layer under one."""
    for name in _STANDARD:
        stream = getattr(sys, name, None)
        if file is stream or (isinstance(stream, io.TextIOWrapper) and file is stream.buffer):
            if "stdin" in name:
                note(ctx, file, "renewed", "It arrives as the worker's standard input, which is empty.")
            return _standard_stream, (name, file is not stream)
    return None


def _standard_stream(name: str, binary: bool) -> object:
    stream = getattr(sys, name)
    if binary and not hasattr(stream, "buffer"):  # a notebook's
        stream = getattr(sys, f"__{name}__")
    return stream.buffer if binary else stream


def is_tied_to_process(file: Any) -> bool:
    """Whether a fork cannot simply go on with this file. It can with a plain reader, and with a plain writer."""
    if standard_stream(file, PackContext(Route.LAUNCH)):
        return True
    with contextlib.suppress(OSError, ValueError, AttributeError):  # it is closed, is in memory, or is in an archive
        return bool(file.fileno() >= 0 and file.readable() and (file.writable() or not file.seekable()))
    return False


@adapter("_io._IOBase", always=True, in_forks=is_tied_to_process)
def reduce_any_stream(file: object, ctx: PackContext) -> Reduced:
    """A notebook's or a test runner's standard stream may be of any class."""
    way = instances.reducer_for(type(file))
    return standard_stream(file, ctx) or (way(file, ctx) if way else NotImplemented)


@adapter("_io.BytesIO", "_io.StringIO", in_forks=is_tied_to_process)
def reduce_in_memory(file: Any, ctx: PackContext) -> Reduced:
    if file.closed:
        base = io.BytesIO if isinstance(file, io.BytesIO) else io.StringIO
        return with_state(file, state_of(file), initialized, base, then=[(base.close,)])
    return standard_stream(file, ctx) or NotImplemented


class AppendingFile(io.FileIO):
    """A file for reading and writing that was at its end: a log, or a scratch file that has just been filled.

    It reads and seeks by a position of its own. What it writes where it left off goes through the position that all
    processes share, and so lands after what the others have written.
    """

    shared: io.FileIO
    left_off: int

    def write(self, data: Any, /) -> int:
        position = self.tell()
        if not self.is_appending(position):
            return super().write(data)
        size = os.fstat(self.fileno()).st_size  # first, so that a write in between leaves the shared position past it
        if position != self.shared.tell() < size:  # the sender has gone back to read
            self.seek(0, os.SEEK_END)
            written = super().write(data)
        else:
            written = self.shared.write(data)
            self.seek(self.shared.tell())
        self.left_off = self.tell()
        return written

    def is_appending(self, position: int) -> bool:
        return position in (self.left_off, self.shared.tell())

    def close(self) -> None:
        self.shared.close()
        super().close()


@adapter("_io.FileIO", in_forks=is_tied_to_process)
def reduce_raw(raw: Any, ctx: PackContext) -> Reduced:
    cls = io.FileIO if type(raw) is AppendingFile else type(raw)
    state = state_of(raw, ("shared", "left_off") if type(raw) is AppendingFile else ())

    def opened_on(descriptor: Call, *steps: Step, as_class: type = cls) -> Reduced:
        return built(initialized, (as_class, io.FileIO, descriptor, raw.mode), (restore, state), *steps)

    if raw.closed:
        return opened_on(Call(os.open, os.devnull, os.O_RDWR), (io.FileIO.close,))
    ctx.keep(raw)
    fd, name = raw.fileno(), getattr(raw, "name", None)
    if not raw.seekable() and raw.readable():
        raise _reads_stream("a pipe or a terminal")
    if raw.writable():
        note(ctx, raw, "shared", _SHARED)
    else:
        note(ctx, raw, "reopened", REOPENED)
    if not raw.readable():
        by_path = "a" in raw.mode and raw.seekable() and not ctx.route.carries_descriptors
        return opened_on(held_files.same_file(fd, os.O_WRONLY | os.O_APPEND, ctx, name) if by_path else _share(fd, ctx))
    position = ctx.state(_positions).get(id(raw), raw.tell())
    flags = (os.O_RDWR if raw.writable() else os.O_RDONLY) | (os.O_APPEND if "a" in raw.mode else 0)
    if raw.writable() and "a" not in raw.mode and _is_appending(raw, position):
        shared = _share(raw.shared.fileno() if isinstance(raw, AppendingFile) else fd, ctx)
        if cls is not io.FileIO or not (held_files.CAN_REOPEN or held_files.path_of(fd, name)):
            return opened_on(shared)
        state.update(shared=Call(io.FileIO, shared, "w"), left_off=position)
        return opened_on(held_files.same_file(fd, flags, ctx, name), (io.FileIO.seek, position), as_class=AppendingFile)
    return opened_on(held_files.same_file(fd, flags, ctx, name), (io.FileIO.seek, position))


def _reads_stream(source: str) -> Refusal:
    reason = f"It reads from {source}, so what one process read would be lost to the others."
    return Refusal("connection", reason, "read it first and send the data, or open it in the worker")


def _positions(ctx: PackContext) -> dict[int, int]:
    """Where the users of buffered files stand, by the raw file's id. That has read ahead, or is yet to be written."""
    return {}


def _is_appending(raw: io.FileIO, position: int) -> bool:
    at_end = position >= os.fstat(raw.fileno()).st_size
    return at_end or (isinstance(raw, AppendingFile) and raw.is_appending(position))


def _share(fd: int, ctx: PackContext) -> Call:
    if os.name == "nt":
        raise Refusal("needs-descriptor", "Windows cannot share a file that is being written.", "open it in the worker")
    return ctx.descriptor(fd)


_BUFFERS = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)


@adapter("_io.BufferedReader", "_io.BufferedWriter", "_io.BufferedRandom", in_forks=is_tied_to_process)
def reduce_buffered(file: Any, ctx: PackContext) -> Reduced:
    if found := standard_stream(file, ctx):
        return found
    base, raw = next(base for base in _BUFFERS if isinstance(file, base)), file.raw
    if file.closed:
        return closed_layer(file, base)
    position = None
    if base is not io.BufferedWriter:
        if not file.seekable():
            raise _reads_stream("a pipe or a socket")
        position = ctx.state(_positions)[id(raw)] = base.tell(file)
    if base is not io.BufferedReader:
        flush_first(file, raw, ctx)
    steps: list[Step] = [] if base is io.BufferedReader else [(note_writer,)]
    return with_state(file, state_of(file), _make_buffered, base, raw, position, then=steps)


def flush_first(file: Any, below: Any, ctx: PackContext) -> None:
    """Has what the sender has written come before what the receivers write."""
    # A socket's two-way file is going to be refused, and `explain` must not send what is pending in it.
    if isinstance(getattr(below, "raw", below), (io.FileIO, io.BufferedRWPair)) or not below.readable():
        ctx.on_commit(file.flush)
    else:  # the layer below is about to be copied, with or without it
        file.flush()


def _make_buffered(cls: type, base: Any, raw: Any, position: int | None) -> object:
    file = initialized(cls, base, raw)
    # A file that writes is in place already, and may share its position with others who have moved on.
    if position is not None and not (isinstance(raw, io.FileIO) and raw.writable() and _is_appending(raw, raw.tell())):
        base.seek(file, position)
    return file


def closed_layer(file: Any, base: Any, *options: object) -> Reduced:
    """A layer cannot be put around a closed file, so it is put around an empty one, which is then closed."""
    below = _EmptyFile()
    vars(below).update(name=getattr(file, "name", None), mode=getattr(file, "mode", None))
    return with_state(file, state_of(file), initialized, base, below, *options, then=[(base.close,)])


class _EmptyFile(io.BytesIO):
    """As a subclass, it can be given a name and a mode."""
