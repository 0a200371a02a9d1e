"""Finds the file that a library has open, so that the receiver opens that one and not whatever now has its name."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import platform

from torchferry._pickling.pack_context import Refusal

_DELETED = " (deleted)"


@dataclasses.dataclass(frozen=True)
class Pinned:
    """A path, and the file that it named in the sender."""

    path: str
    host: str
    inode: int

    def checked(self) -> str:
        """The path. Most stores would make an empty file where there is none, so ask for it just before opening."""
        inode = os.stat(self.path).st_ino
        if self.host == platform.node() and inode != self.inode:
            raise OSError(f"{self.path} was replaced by another file after it was sent.")
        return self.path


def pin(path: str) -> Pinned:
    try:
        return Pinned(os.path.realpath(path), platform.node(), os.stat(path).st_ino)
    except FileNotFoundError:
        raise changed(path) from None


def changed(path: str) -> Refusal:
    return Refusal(
        "file-changed",
        f"Its file, {path}, has been replaced or deleted since it was opened.",
        "close it and open it again, or leave the file in place until the workers have started",
    )


def by_descriptor(fd: int, name: str) -> Pinned:
    """The file behind `fd`, which was opened as `name`, perhaps before a `chdir` or a rename."""
    for path in (name, f"/proc/self/fd/{fd}"):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(real := os.path.realpath(path)), os.fstat(fd)):
                return pin(real)
    raise changed(name)


def by_name(name: str) -> Pinned:
    """The file that was opened as `name` by a library that does not show its descriptor."""
    if not os.path.isdir("/proc/self/fd"):
        return pin(name)
    held = {*descriptors().values(), *(mapping.path for mapping in mappings())}
    found = held & {os.path.realpath(name), os.path.realpath(name) + _DELETED}
    if not found and not os.path.isabs(name):  # it was relative to another folder
        tail = os.sep + os.sep.join(part for part in os.path.normpath(name).split(os.sep) if part != os.pardir)
        found = {path for path in held if path.removesuffix(_DELETED).endswith(tail)}
    # With both the old file and the new one open, there is no telling which of them this object reads.
    if len(found) != 1 or (path := found.pop()).endswith(_DELETED):
        raise changed(name)
    return pin(path)


def descriptors() -> dict[int, str]:
    """The paths of this process's open files, on Linux."""
    paths = {}
    for number in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ():
        with contextlib.suppress(OSError):  # that of the listing itself has been closed
            paths[int(number)] = os.readlink(f"/proc/self/fd/{number}")
    return paths


@dataclasses.dataclass(frozen=True)
class Mapping:
    addresses: range
    offset: int
    writable: bool
    path: str

    @property
    def deleted(self) -> bool:
        return self.path.endswith(_DELETED)


def mappings() -> list[Mapping]:
    """This process's mapped files, on Linux."""
    found = []
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps", errors="surrogateescape") as lines:
        for line in lines:
            addresses, access, offset, *_, path = line.rstrip("\n").split(maxsplit=5)
            if path.startswith("/"):
                start, end = (int(address, 16) for address in addresses.split("-"))
                found.append(Mapping(range(start, end), int(offset, 16), "w" in access, path))
    return found
