"""Finds the file that an object has open, so that the receiver opens that one and not whatever now has its name.

The name under which a file was opened is not enough. It may be relative to an earlier working directory, and the file
may have been renamed, replaced or deleted since. Passing the descriptor is not enough either, since all processes would
share one position. So the sender asks the system where the open file is now, and the receiver checks the inode of what
it opens. On Linux, a file without a name is opened again through `/proc/self/fd`.
"""

import bisect
import contextlib
import dataclasses
import os
import platform
import re
import stat
import sys
from typing import NamedTuple

from torchferry._pickling.pack_context import Call, PackContext, Refusal, Route

#: Whether a descriptor can be opened again, with a position of its own, even if its file has lost its name.
CAN_REOPEN = sys.platform == "linux"
_OPEN_AGAIN = "open the file again and send the new object, or send its path"
_DELETED = " (deleted)"


@dataclasses.dataclass(frozen=True)
class FileRef:
    """A path, and the inode that it led to in the sender."""

    path: str
    host: str
    inode: int

    def checked(self) -> str:
        """Returns the path, or raises `OSError` if the file there is missing or is another one.

        Call it just before opening the file, since most stores would make an empty one where there is none.
        """
        inode = os.stat(self.path).st_ino
        if self.host == platform.node() and inode != self.inode:
            raise OSError(f"{self.path} was replaced by another file after it was sent.")
        return self.path


def by_path(path: str) -> FileRef:
    try:
        return FileRef(os.path.realpath(path), platform.node(), os.stat(path).st_ino)
    except FileNotFoundError:
        raise changed(path) from None


def changed(path: str) -> Refusal:
    return Refusal(
        "file-changed",
        f"Its file, {path}, has been replaced or deleted since it was opened.",
        "close it and open it again, or leave the file in place until the workers have started",
    )


def by_descriptor(fd: int, name: str) -> FileRef:
    """Returns the file behind `fd`, which was opened as `name`, perhaps before a `chdir` or a rename."""
    if (path := path_of(fd, name)) is None:
        raise changed(name)
    return by_path(path)


def by_name(name: str) -> FileRef:
    """Returns the file that a library has opened as `name`, for a library that does not show its descriptor."""
    if not os.path.isdir("/proc/self/fd"):
        return by_path(name)
    held = {*descriptors().values(), *(region.path for region in regions())}
    found = held & {os.path.realpath(name), os.path.realpath(name) + _DELETED}
    if not found and not os.path.isabs(name):  # it was relative to another folder
        tail = os.sep + os.sep.join(part for part in os.path.normpath(name).split(os.sep) if part != os.pardir)
        found = {path for path in held if path.removesuffix(_DELETED).endswith(tail)}
    # With both the old file and the new one open, there is no telling which of them this object reads.
    if len(found) != 1 or (path := found.pop()).endswith(_DELETED):
        raise changed(name)
    return by_path(path)


def descriptors() -> dict[int, str]:
    """Returns the paths of this process's open files by descriptor. It is empty except on Linux."""
    paths = {}
    for number in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ():
        with contextlib.suppress(OSError):  # the listing's own descriptor has been closed by now
            paths[int(number)] = os.readlink(f"/proc/self/fd/{number}")
    return paths


def path_of(fd: int, name: object = None) -> str | None:
    """Returns a path that leads to the open file now, or None. `name` is the one under which it was opened."""
    with contextlib.suppress(OSError):
        path = _last_known_path(fd, name)
        if path and os.path.samestat(os.stat(path), os.fstat(fd)):
            return path
    return None


def _last_known_path(fd: int, name: object) -> str | None:
    if sys.platform == "linux":  # `name` may mean another file to the receiver, as /dev/stdin and /dev/fd/3 do
        return os.readlink(f"/proc/self/fd/{fd}")
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.path.abspath(os.fsdecode(name)) if isinstance(name, (str, bytes, os.PathLike)) else None


def same_file(fd: int, flags: int, ctx: PackContext, name: object = None, *, private: bool = True) -> Call:
    """Returns a call that arrives as a descriptor for the same file, opened with `flags`.

    Unless `private` is true, the new descriptor may share its position with `fd`.
    """
    route, path = ctx.route, path_of(fd, name)
    can_pass = route.carries_descriptors and os.name != "nt" and (CAN_REOPEN or not private)
    # A path is preferred, since it uses up no descriptor. But a rank's temporary files lose their names when it ends.
    if can_pass and (path is None or route is Route.RESULT):
        return Call(_reopen, ctx.descriptor(fd), flags) if private else ctx.descriptor(fd)
    if path is None and not isinstance(name, int):
        raise Refusal("file-changed", "Its file has been replaced or deleted since it was opened.", _OPEN_AGAIN)
    if path is None:
        raise Refusal(
            "needs-descriptor",
            f"Its file has no name, so it cannot go {route.phrase}.",
            "use a file with a name, such as a `NamedTemporaryFile`",
        )
    # Bytes may be loaded after the file is deleted and its inode reused, so its size and time are compared too.
    strict = route is Route.BYTES and not flags & (os.O_WRONLY | os.O_RDWR)
    return Call(_open_checked, path, flags, _identity(os.fstat(fd), strict), strict)


def _identity(status: os.stat_result, strict: bool) -> tuple[int, ...]:
    """Returns what must match for a file to count as the same.

    The device is left out, since its number differs between machines that mount the same disk.
    """
    if strict and stat.S_ISREG(status.st_mode):
        return status.st_ino, status.st_size, status.st_mtime_ns
    return (status.st_ino,)


def _open_checked(path: str, flags: int, identity: tuple[int, ...], strict: bool) -> int:
    with contextlib.suppress(FileNotFoundError):
        fd = os.open(path, flags | getattr(os, "O_BINARY", 0))
        if _identity(os.fstat(fd), strict) == identity:
            return fd
        os.close(fd)
    raise Refusal("file-changed", f"The file {path!r} was changed or deleted after it was packed.", _OPEN_AGAIN)


def _reopen(fd: int, flags: int) -> int:
    try:
        return os.open(f"/proc/self/fd/{fd}", flags)
    finally:
        os.close(fd)


class MappedRegion(NamedTuple):
    """A line of /proc/<pid>/maps."""

    addresses: range
    offset: int
    writable: bool
    private: bool
    inode: int
    path: str

    @property
    def deleted(self) -> bool:
        return self.path.endswith(_DELETED)


def regions(pid: int | str = "self") -> list[MappedRegion]:
    """Returns the files that a process has mapped, in the order of their addresses. It is empty except on Linux."""
    try:
        with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
            lines = re.findall(r"^(\w+)-(\w+) (\S+) (\w+) \S+ ([1-9]\d*) +(.*)$", maps.read(), re.MULTILINE)
    except OSError:  # the system has no /proc, or the process has ended or is another user's
        return []
    return [
        MappedRegion(range(int(start, 16), int(end, 16)), int(offset, 16), "w" in mode, "p" in mode, int(inode), path)
        for start, end, mode, offset, inode, path in lines
    ]


def _own_regions(ctx: PackContext) -> list[MappedRegion]:
    return regions()


def region_at(address: int, ctx: PackContext) -> MappedRegion | None:
    """Returns the mapped file that holds `address`, or None. The mappings are read once for each payload."""
    known = ctx.state(_own_regions)
    at = bisect.bisect(known, address, key=lambda region: region.addresses.stop)
    return known[at] if at < len(known) and address in known[at].addresses else None
