"""How the receiver comes by its own descriptor for the very file that the sender has open."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Iterator

from torchferry._pickling.pack_context import Call, PackContext, Refusal, Route

#: Whether a descriptor can be opened again, with a position of its own, even if its file has lost its name.
CAN_REOPEN = sys.platform == "linux"
_OPEN_AGAIN = "open the file again and send the new object, or send its path"


def path_of(fd: int, name: object = None) -> str | None:
    """A path that leads to the file now. `name`, under which it was opened, may be relative to an earlier folder."""
    status = os.fstat(fd)
    for path in _candidates(fd, name):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(path), status):
                return path
    return None


def _candidates(fd: int, name: object) -> Iterator[str]:
    if sys.platform == "linux":  # `name` may mean another file to the receiver, as /dev/stdin and /dev/fd/3 do
        yield os.readlink(f"/proc/self/fd/{fd}")
    elif sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):
            yield os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    elif isinstance(name, (str, bytes, os.PathLike)):
        yield os.path.abspath(os.fsdecode(name))


def same_file(fd: int, flags: int, ctx: PackContext, name: object = None, *, private: bool = True) -> Call:
    """Arrives as a descriptor opened with `flags`. Unless `private`, it may share its position with `fd`."""
    route, path = ctx.route, path_of(fd, name)
    can_pass = route.carries_descriptors and os.name != "nt" and (CAN_REOPEN or not private)
    # A path costs no descriptor on the way. But a rank's temporary files lose their names when it ends.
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
    # Nothing holds the file open for these bytes, so its number may be given to a new one.
    strict = route is Route.BYTES and not flags & (os.O_WRONLY | os.O_RDWR)
    return Call(_open_checked, path, flags, _identity(os.fstat(fd), strict), strict)


def _identity(status: os.stat_result, strict: bool) -> tuple[int, ...]:
    """Leaves out the device, whose number differs between machines that mount the same disk."""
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
