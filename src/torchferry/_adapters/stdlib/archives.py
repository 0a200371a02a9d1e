"""Compressed files and archives.

They cross as their attributes, which include the file below them, so an archive's index is not read again. A
decompressor cannot be copied, so a new one is run up to the same position. The report shows the note of the file
below, or its refusal, under the name of the archive.
"""

from typing import Any

from torchferry._adapters._parts import note, state_of, with_state
from torchferry._adapters.stdlib.files import REOPENED
from torchferry._compat import stdlib_objects
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal
from torchferry._pickling.registry import adapter


def _being_written(what: str) -> Refusal:
    return Refusal(
        "open-for-writing",
        f"It is {what} that is being written, which a second writer would corrupt.",
        "close it and open it for reading, write one for each rank, or leave it behind with `torchferry.proxy(obj)`",
    )


@adapter(
    "gzip.GzipFile",
    "bz2.BZ2File",
    "lzma.LZMAFile",
    "compression.zstd._zstdfile.ZstdFile",
    in_forks=lambda file: not file.closed and file.writable(),
)
def reduce_compressed(file: Any, ctx: PackContext) -> Reduced:
    if not file.closed and file.writable():
        raise _being_written("a compressed file")
    return with_state(file, state_of(file, stdlib_objects.COMPRESSOR if file.closed else ()))


@adapter("_compression.DecompressReader", "compression._common._streams.DecompressReader", in_forks=None)
def reduce_decompressor(reader: Any, ctx: PackContext) -> Reduced:
    """Arrives at the start of the stream. The buffered reader above it then seeks to the right position."""
    return with_state(reader, state_of(reader, stdlib_objects.DECOMPRESSOR), then=[(stdlib_objects.rewind,)])


@adapter("zipfile.ZipFile", in_forks=lambda archive: archive.mode != "r")
def reduce_zip(archive: Any, ctx: PackContext) -> Reduced:
    if archive.fp is not None and archive.mode != "r":
        raise _being_written("an archive")
    note(ctx, archive, "reopened", REOPENED, parts=[stdlib_objects.lock_of_zip(archive)])
    return with_state(archive, state_of(archive))


@adapter("zipfile.ZipExtFile", in_forks=None)
def reduce_zip_member(member: Any, ctx: PackContext) -> Reduced:
    if member.closed:
        state = state_of(member, stdlib_objects.CLOSED_ZIP_MEMBER)
        return with_state(member, state, then=[(stdlib_objects.close_empty_member,)])
    note(ctx, member, "reopened", REOPENED)
    state = state_of(member, stdlib_objects.DECOMPRESSOR)
    return with_state(member, state, then=[(stdlib_objects.resume_member, member.tell())])


@adapter("zipfile._ZipWriteFile")
def refuse_zip_writer(member: object, ctx: PackContext) -> Reduced:
    raise _being_written("a member of an archive")


@adapter("tarfile.TarFile", in_forks=lambda archive: archive.mode != "r")
def reduce_tar(archive: Any, ctx: PackContext) -> Reduced:
    if not archive.closed and archive.mode != "r":
        raise _being_written("an archive")
    if stdlib_objects.is_tar_stream(archive):
        raise Refusal(
            "unsupported",
            "It reads the archive as a stream, which cannot be taken up in the middle.",
            'open it with the mode "r:*" in place of "r|*", or open it in the worker',
        )
    return with_state(archive, state_of(archive))


@adapter("numpy.lib.npyio.NpzFile", "numpy.lib._npyio_impl.NpzFile", in_forks=None)
def reduce_npz(archive: Any, ctx: PackContext) -> Reduced:
    note(ctx, archive, "reopened", REOPENED, parts=[archive.zip, getattr(archive.fid, "raw", None)])
    # Pickle cannot copy `archive.f`, which looks up every attribute as an array.
    steps = [] if archive.f is None else [(_add_bag, type(archive.f))]
    return with_state(archive, state_of(archive, f=None), then=steps)


def _add_bag(archive: Any, bag: Any) -> None:
    archive.f = bag(archive)


@adapter("dbm.dumb._Database")
def reduce_dumb_database(database: Any, ctx: PackContext) -> Reduced:
    """Refuses a database that can write, since a copy would save its own, older index when it is collected."""
    if stdlib_objects.is_writing_database(database):
        raise _being_written("a database")
    note(ctx, database, "reopened", "Each process reads the database by itself.")
    return NotImplemented


@adapter("wave.Wave_write")
def reduce_wave_writer(writer: Any, ctx: PackContext) -> Reduced:
    """Refuses an open writer, since a copy would write its own length into the header when it is collected."""
    if stdlib_objects.file_of_sound(writer) is not None:
        raise _being_written("a sound file")
    return NotImplemented
