"""Compressed files and archives. They cross as their attributes, the file below them included, and without a second
reading of their index. A decompressor cannot be copied, so a new one is run up to the same position.
"""

from __future__ import annotations

import sys
from typing import Any

from torchferry._adapters._parts import State, answer_for, bare, note, state_of, with_state
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, filled
from torchferry._pickling.registry import adapter
from torchferry._util.objects import set_attributes

_REOPENED = "Each process reads on from this position, by itself."


def _note_reader(ctx: PackContext, reader: object, below: object, *parts: object) -> None:
    answer_for(below, ctx)
    note(ctx, reader, "reopened", _REOPENED, parts=(below, *parts))


def _being_written(what: str) -> Refusal:
    return Refusal(
        "open-for-writing",
        f"It is {what} that is being written, which a second writer would corrupt.",
        "close it and open it for reading, write one for each rank, or leave it behind with `torchferry.proxy(obj)`",
    )


@adapter("gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile", "compression.zstd._zstdfile.ZstdFile")
def reduce_compressed(file: Any, ctx: PackContext) -> Reduced:
    if file.closed:
        return with_state(file, state_of(file, ("compress", "_compressor", "_buffer")))
    if file.writable():
        raise _being_written("a compressed file")
    _note_reader(ctx, file, file.fileobj if hasattr(file, "fileobj") else file._fp)
    return with_state(file, state_of(file))


@adapter("_compression.DecompressReader", "compression._common._streams.DecompressReader")
def reduce_decompressor(reader: Any, ctx: PackContext) -> Reduced:
    """The buffer above it seeks to the position."""
    return filled(bare, (type(reader),), _rewind, state_of(reader, ["_decompressor"]))


def _rewind(reader: Any, state: State) -> None:
    set_attributes(reader, state)
    reader._rewind()


@adapter("zipfile.ZipFile")
def reduce_zip(archive: Any, ctx: PackContext) -> Reduced:
    if archive.fp is not None and archive.mode != "r":
        raise _being_written("an archive")
    _note_reader(ctx, archive, archive.fp, archive._lock)
    return with_state(archive, state_of(archive))


@adapter("zipfile.ZipExtFile")
def reduce_zip_member(member: Any, ctx: PackContext) -> Reduced:
    state = state_of(member, ("_decompressor", "_decrypter", "_readbuffer"))
    if member.closed:
        return with_state(member, state_of(member, ("_decompressor", "_decrypter", "_fileobj")), _make_closed_member)
    note(ctx, member, "reopened", _REOPENED)
    return filled(bare, (type(member),), _resume_member, (state, member.tell()))


def _make_closed_member(cls: Any) -> object:
    member = bare(cls)
    member._close_fileobj = False
    member.close()
    return member


def _resume_member(member: Any, contents: tuple[State, int]) -> None:
    """Starts it over as its own `seek` does to go backwards, which for stored members that skips."""
    state, position = contents
    set_attributes(member, state)
    member._fileobj.seek(member._orig_compress_start)
    member._running_crc, member._compress_left = member._orig_start_crc, member._orig_compress_size
    member._left, member._readbuffer, member._offset, member._eof = member._orig_file_size, b"", 0, False
    member._decompressor = sys.modules["zipfile"]._get_decompressor(member._compress_type)
    member._decrypter = None
    if member._pwd:
        member._init_decrypter()
    member.seek(position)


@adapter("zipfile._ZipWriteFile")
def refuse_zip_writer(member: object, ctx: PackContext) -> Reduced:
    raise _being_written("a member of an archive")


@adapter("tarfile.TarFile")
def reduce_tar(archive: Any, ctx: PackContext) -> Reduced:
    if not archive.closed and archive.mode != "r":
        raise _being_written("an archive")
    if type(archive.fileobj).__name__ == "_Stream":
        raise Refusal(
            "unsupported",
            "It reads the archive as a stream, which cannot be taken up in the middle.",
            'open it with the mode "r:*" in place of "r|*", or open it in the worker',
        )
    _note_reader(ctx, archive, archive.fileobj)
    return with_state(archive, state_of(archive))


@adapter("numpy.lib.npyio.NpzFile", "numpy.lib._npyio_impl.NpzFile")
def reduce_npz(archive: Any, ctx: PackContext) -> Reduced:
    _note_reader(ctx, archive, archive.zip, archive.fid)
    bag = None if archive.f is None else type(archive.f)  # it takes each attribute's name for that of an array
    return filled(bare, (type(archive),), _fill_npz, (state_of(archive, f=None), bag))


def _fill_npz(archive: Any, contents: tuple[State, Any]) -> None:
    state, bag = contents
    set_attributes(archive, state)
    if bag is not None:
        archive.f = bag(archive)


@adapter("dbm.dumb._Database")
def reduce_dumb_database(database: Any, ctx: PackContext) -> Reduced:
    """A copy that could write would put its own, older index in place of the sender's when it is collected."""
    if database._index is not None and not database._readonly:
        raise _being_written("a database")
    note(ctx, database, "reopened", "Each process reads the database by itself.")
    return NotImplemented


@adapter("wave.Wave_write")
def reduce_wave_writer(writer: Any, ctx: PackContext) -> Reduced:
    """A copy would write its own length into the header when it is collected."""
    if writer._file is not None:
        raise _being_written("a sound file")
    return NotImplemented
