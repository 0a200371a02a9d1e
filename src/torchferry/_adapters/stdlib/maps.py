"""`mmap`. A mapped file is mapped again, never copied."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import dataclasses
import functools
import mmap
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from torchferry._adapters import _opening
from torchferry._adapters._parts import address_of, field_offset, note, state_of, with_state
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal
from torchferry._pickling.registry import adapter

_PAGE = mmap.PAGESIZE
_CHUNK = 1 << 22


@functools.cache
def _descriptor_offset() -> int:
    """Where an `mmap` keeps its own descriptor for the file, which no method gives."""
    with tempfile.TemporaryFile() as file:
        file.truncate(1)
        status = os.fstat(file.fileno())
        probe = mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ)

    def is_its_descriptor(number: int) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.fstat(number), status)
        return False

    with probe:
        return field_offset(probe, ctypes.c_int, is_its_descriptor)


@dataclasses.dataclass(frozen=True)
class Region:
    """A line of /proc/self/maps."""

    start: int
    end: int
    is_private: bool
    path: bytes


def _file_regions(ctx: PackContext) -> list[Region]:
    if sys.platform != "linux":
        return []
    with open("/proc/self/maps", "rb") as maps:
        lines = re.findall(rb"^(\w+)-(\w+) ...(.) \S+ \S+ [1-9]\d* +(.*)$", maps.read(), re.MULTILINE)
    return [Region(int(start, 16), int(end, 16), kind == b"p", path) for start, end, kind, path in lines]


def region_at(address: int, ctx: PackContext) -> Region | None:
    regions = ctx.state(_file_regions)
    at = bisect.bisect(regions, address, key=lambda region: region.end)
    return regions[at] if at < len(regions) and regions[at].start <= address else None


@dataclasses.dataclass(frozen=True)
class Source:
    """The arguments that a mapping was made with."""

    fd: int
    offset: int
    access: int


def _sources(ctx: PackContext) -> dict[int, Source]:
    """By the mapping's id. A dataset may hold a view for each of its samples."""
    return {}


def source_of(mapping: mmap.mmap, ctx: PackContext) -> Source:
    known = ctx.state(_sources)
    if id(mapping) not in known:
        ctx.keep(mapping)
        known[id(mapping)] = _find_source(mapping, ctx)
    return known[id(mapping)]


def _find_source(mapping: mmap.mmap, ctx: PackContext) -> Source:
    name, offset = re.findall(r"access=(\w+).*offset=(\d+)", mmap.mmap.__repr__(mapping))[0]
    access = getattr(mmap, name)
    if access == mmap.ACCESS_DEFAULT:  # it was given `flags` and `prot`
        region = region_at(address_of(mapping), ctx)
        access = mmap.ACCESS_COPY if region and region.is_private else mmap.ACCESS_WRITE
    fd = -1 if os.name == "nt" else ctypes.c_int.from_address(id(mapping) + _descriptor_offset()).value
    return Source(fd, int(offset), access)


@adapter("mmap.mmap")
def reduce_mapping(mapping: mmap.mmap, ctx: PackContext) -> Reduced:
    state = state_of(mapping)
    if mapping.closed:
        return with_state(mapping, state, _make_closed)
    source, size = source_of(mapping, ctx), len(mapping)
    note_mapping(ctx, mapping, source)
    if source.fd < 0:
        return with_state(mapping, state, _make_anonymous, mapping[:], source.access, mapping.tell())
    if os.fstat(source.fd).st_size < source.offset + size and os.path.isfile(source.fd):  # a device has no size
        raise Refusal("file-changed", "Its file has been cut short since it was mapped.", "map the file again")
    flags = os.O_RDWR if source.access == mmap.ACCESS_WRITE else os.O_RDONLY
    fd = _opening.same_file(source.fd, flags, ctx, private=False)
    changes = dict(_changes(mapping, source)) if source.access == mmap.ACCESS_COPY else {}
    return with_state(mapping, state, _map_again, fd, size, source.offset, source.access, changes, mapping.tell())


def note_mapping(ctx: PackContext, obj: object, source: Source) -> None:
    if source.fd < 0:
        reason = "Its file, if it has one, cannot be reached, so each process gets a copy of the memory."
        note(ctx, obj, "renewed", reason, "to share memory, map a file or use `multiprocessing.shared_memory`")
    elif source.access == mmap.ACCESS_WRITE:
        note(ctx, obj, "shared", "Each process maps the same file, and sees what the others write.")
    else:
        note(ctx, obj, "reopened", "Each process maps the same file.")


def _changes(mapping: mmap.mmap, source: Source) -> Iterator[tuple[int, bytes]]:
    """What has been written to a copy-on-write mapping, which its file knows nothing of."""
    try:
        spans = list(_own_pages(address_of(mapping), len(mapping)))
    except OSError:  # the system does not tell, so all of it is compared
        spans = [(0, len(mapping))]
    with mmap.mmap(source.fd, len(mapping), access=mmap.ACCESS_READ, offset=source.offset) as original:
        for start, end in spans:
            for at in range(start, end, _CHUNK):
                part = slice(at, min(at + _CHUNK, end))
                if (data := mapping[part]) != original[part]:
                    yield at, data


def _own_pages(address: int, size: int) -> Iterator[tuple[int, int]]:
    """Linux has 8 bytes for each page. The top three bits are: in memory, in swap, the file's own page."""
    with open("/proc/self/pagemap", "rb") as pages:
        pages.seek(address // _PAGE * 8)
        top_bytes = pages.read(-(-size // _PAGE) * 8)[7 if sys.byteorder == "little" else 0 :: 8]
    for run in re.finditer(rb"[\x40-\x9f]+", top_bytes):
        yield run.start() * _PAGE, run.end() * _PAGE


def _map_again(
    cls: Any, fd: int, size: int, offset: int, access: int, changes: dict[int, bytes], position: int
) -> mmap.mmap:
    try:
        mapping: mmap.mmap = mmap.mmap.__new__(cls, fd, size, access=access, offset=offset)
    finally:
        os.close(fd)
    for at, data in changes.items():
        mapping[at : at + len(data)] = data
    mapping.seek(position)
    return mapping


def _make_anonymous(cls: Any, data: bytes, access: int, position: int) -> mmap.mmap:
    access = mmap.ACCESS_COPY if access == mmap.ACCESS_READ else access  # it has to be filled
    mapping: mmap.mmap = mmap.mmap.__new__(cls, -1, len(data), access=access)
    mapping[:] = data
    mapping.seek(position)
    return mapping


def _make_closed(cls: Any) -> mmap.mmap:
    with _make_anonymous(cls, b"\0", mmap.ACCESS_COPY, 0) as mapping:
        return mapping
