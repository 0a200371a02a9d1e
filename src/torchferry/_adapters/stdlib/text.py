"""Text files, which arrive at the same character, and the CSV readers and writers on top of them."""

import codecs
import csv
import gc
import io
import types
from typing import Any

from torchferry._adapters._parts import Step, initialized, note, state_of, with_state
from torchferry._adapters.stdlib import files
from torchferry._compat import raw_memory
from torchferry._pickling.pack_context import PackContext, Reduced
from torchferry._pickling.registry import adapter
from torchferry._pickling.unpacking import note_writer

_CHUNK = 1 << 20
_DIALECT = "delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace strict"


@adapter("_io.TextIOWrapper", in_forks=files.is_tied_to_process)
def reduce_text(file: Any, ctx: PackContext) -> Reduced:
    if found := files.standard_stream(file, ctx):
        return found
    newline = raw_memory.newline_of(file)
    options = file.encoding, file.errors, newline, file.line_buffering, file.write_through
    if file.closed:
        return files.closed_layer(file, io.TextIOWrapper, *options)
    steps: list[Step] = []
    if file.writable():
        files.flush_first(file, file.buffer, ctx)
        steps.append((note_writer,))
    if file.readable() and file.seekable():
        try:
            steps.append((io.TextIOWrapper.seek, io.TextIOWrapper.tell(file)))
        except OSError:  # `next` has been called on it, as a `for` loop and `csv` do
            steps.append((_step_back, raw_memory.unread_characters(file), newline))
    return with_state(file, state_of(file), initialized, io.TextIOWrapper, file.buffer, *options, then=steps)


def _step_back(file: Any, unread: int, newline: str | None) -> None:
    """Moves the file to `unread` characters before the position of its buffer.

    The sender had decoded that many ahead. Characters cannot be counted backwards in every encoding, so this decodes
    the file from its start to count them, and then reads up to the right one.
    """
    buffer, end = file.buffer, file.buffer.tell()
    decoder: Any = codecs.getincrementaldecoder(file.encoding)(file.errors or "strict")
    if not newline:
        decoder = io.IncrementalNewlineDecoder(decoder, translate=newline is None)
    buffer.seek(0)
    decoded = sum(len(decoder.decode(buffer.read(min(_CHUNK, end - at)))) for at in range(0, end, _CHUNK))
    io.TextIOWrapper.seek(file, 0)
    for left in range(decoded - unread, 0, -_CHUNK):
        io.TextIOWrapper.read(file, min(left, _CHUNK))


@adapter("_csv.Dialect", in_forks=None)
def reduce_dialect(dialect: Any, ctx: PackContext) -> Reduced:
    return _make_dialect, ({name: getattr(dialect, name) for name in _DIALECT.split()},)


def _make_dialect(options: dict[str, Any]) -> object:
    return csv.reader((), **options).dialect


@adapter("_csv.reader", in_forks=None)
def reduce_csv_reader(reader: Any, ctx: PackContext) -> Reduced:
    lines = next(part for part in gc.get_referents(reader) if hasattr(type(part), "__next__"))
    if reader.line_num:
        note(ctx, reader, "renewed", "It reads on from the same row, but `line_num` starts again at 0.")
    return csv.reader, (lines, reader.dialect)


@adapter("_csv.writer", in_forks=None)
def reduce_csv_writer(writer: Any, ctx: PackContext) -> Reduced:
    write = next(part for part in gc.get_referents(writer) if callable(part) and not isinstance(part, type))
    return _make_csv_writer, (write, writer.dialect)


def _make_csv_writer(write: object, dialect: Any) -> object:
    return csv.writer(types.SimpleNamespace(write=write), dialect)
