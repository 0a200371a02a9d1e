"""`mmap`. A mapped file is mapped again, never copied."""

import dataclasses
import mmap
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from torchferry._adapters import held_files
from torchferry._adapters._parts import Step, note, state_of, with_state
from torchferry._compat import raw_memory
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal
from torchferry._pickling.registry import adapter

_PAGE = mmap.PAGESIZE
_CHUNK = 1 << 22


@dataclasses.dataclass(frozen=True)
class MapArguments:
    """The arguments that a mapping was made with."""

    fd: int
    offset: int
    access: int


def _sources(ctx: PackContext) -> dict[int, MapArguments]:
    """Makes the cache of `source_of`, by the mapping's id. A dataset may hold a view of one for each sample."""
    return {}


def source_of(mapping: mmap.mmap, ctx: PackContext) -> MapArguments:
    known = ctx.state(_sources)
    if id(mapping) not in known:
        ctx.keep(mapping)
        known[id(mapping)] = _find_source(mapping, ctx)
    return known[id(mapping)]


def _find_source(mapping: mmap.mmap, ctx: PackContext) -> MapArguments:
    name, offset = re.findall(r"access=(\w+).*offset=(\d+)", mmap.mmap.__repr__(mapping))[0]
    access = getattr(mmap, name)
    if access == mmap.ACCESS_DEFAULT:  # it was given `flags` and `prot`
        region = held_files.region_at(raw_memory.address_of(mapping), ctx)
        access = mmap.ACCESS_COPY if region and region.private else mmap.ACCESS_WRITE
    return MapArguments(raw_memory.descriptor_of(mapping), int(offset), access)


@adapter("mmap.mmap")
def reduce_mapping(mapping: mmap.mmap, ctx: PackContext) -> Reduced:
    state = state_of(mapping)
    if mapping.closed:
        return with_state(mapping, state, _map, -1, 1, then=[(mmap.mmap.close,)])
    source, size = source_of(mapping, ctx), len(mapping)
    note_mapping(ctx, mapping, source)
    seek = mmap.mmap.seek, mapping.tell()
    if source.fd < 0:
        access = mmap.ACCESS_COPY if source.access == mmap.ACCESS_READ else source.access  # it has to be filled
        return with_state(mapping, state, _map, -1, size, access, then=[(mmap.mmap.write, mapping[:]), seek])
    if os.fstat(source.fd).st_size < source.offset + size and os.path.isfile(source.fd):  # a device has no size
        raise Refusal("file-changed", "Its file has been cut short since it was mapped.", "map the file again")
    flags = os.O_RDWR if source.access == mmap.ACCESS_WRITE else os.O_RDONLY
    fd = held_files.same_file(source.fd, flags, ctx, private=False)
    changes = _changes(mapping, source) if source.access == mmap.ACCESS_COPY else ()
    return with_state(mapping, state, _map, fd, size, source.access, source.offset, then=[*changes, seek])


def _map(cls: Any, fd: int, size: int, access: int = mmap.ACCESS_COPY, offset: int = 0) -> Any:
    try:
        return mmap.mmap.__new__(cls, fd, size, access=access, offset=offset)
    finally:
        if fd >= 0:  # the mapping has made a descriptor of its own
            os.close(fd)


def note_mapping(ctx: PackContext, obj: object, source: MapArguments) -> None:
    if source.fd < 0:
        reason = "Its file, if it has one, cannot be reached, so each process gets a copy of the memory."
        note(ctx, obj, "renewed", reason, "to share memory, map a file or use `multiprocessing.shared_memory`")
    elif source.access == mmap.ACCESS_WRITE:
        note(ctx, obj, "shared", "Each process maps the same file, and sees what the others write.")
    else:
        note(ctx, obj, "reopened", "Each process maps the same file.")


def _changes(mapping: mmap.mmap, source: MapArguments) -> Iterator[Step]:
    """Yields a step that writes each part of a copy-on-write mapping that differs from its file."""
    try:
        spans = list(_own_pages(raw_memory.address_of(mapping), len(mapping)))
    except OSError:  # the system does not tell, so all of it is compared
        spans = [(0, len(mapping))]
    with mmap.mmap(source.fd, len(mapping), access=mmap.ACCESS_READ, offset=source.offset) as original:
        for start, end in spans:
            for at in range(start, end, _CHUNK):
                part = slice(at, min(at + _CHUNK, end))
                if (data := mapping[part]) != original[part]:
                    yield mmap.mmap.__setitem__, part, data


def _own_pages(address: int, size: int) -> Iterator[tuple[int, int]]:
    """Yields the ranges of a mapping that this process has written to, so that a large file need not be read.

    `pagemap` has 8 bytes for each page. The top three bits say that it is in memory, that it is in swap, and that it is
    the file's own page. A written page has one of the first two, and not the third.
    """
    with open("/proc/self/pagemap", "rb") as pages:
        pages.seek(address // _PAGE * 8)
        top_bytes = pages.read(-(-size // _PAGE) * 8)[7 if sys.byteorder == "little" else 0 :: 8]
    for run in re.finditer(rb"[\x40-\x9f]+", top_bytes):
        yield run.start() * _PAGE, run.end() * _PAGE
