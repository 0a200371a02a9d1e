"""Notices ranks that write the same file, of which only the last writer's content is left."""

import collections
import contextlib
import os
import re
import socket
import stat
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchferry import _context
from torchferry._compat import torch_pickling
from torchferry._util.user_warnings import listed, named_ranks, warn

#: Libraries fill their caches from all ranks at once, with the same content.
_CACHE = re.compile(r"[/\\](\.[^/\\]+|__pycache__|torchinductor_[^/\\]*)[/\\]|\.lock$")


class WrittenFile(NamedTuple):
    path: str
    host: str
    inode: int
    #: A rank may look at the moment when another has emptied the file, so one rank's size says nothing.
    size: int


class _Listener:
    """Python cannot remove an audit hook, so a process gets one, which is idle outside a call."""

    def __init__(self) -> None:
        self.paths: set[str] | None = None
        sys.addaudithook(self._hear)
        torch_pickling.before_native_save(self._note)

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & os.O_TRUNC:
                self._note(args[0])
        elif event == "os.rename":
            self._note(args[1])

    def _note(self, path: object) -> None:
        if self.paths is not None and isinstance(path, (str, bytes, os.PathLike)):
            with contextlib.suppress(OSError):  # the working directory is gone
                self.paths.add(os.path.abspath(os.fsdecode(path)))


class FileWatch:
    """In a rank: notes the files that are emptied or replaced while it is entered."""

    def __init__(self, is_on: bool) -> None:
        self._listener = _context.process.state(_Listener) if is_on and _context.current().world_size > 1 else None
        self._paths: set[str] = set()

    def __enter__(self) -> "FileWatch":
        if self._listener is not None:
            self._listener.paths = self._paths
        return self

    def __exit__(self, *_: object) -> None:
        if self._listener is not None:
            self._listener.paths = None

    def record(self) -> list[WrittenFile]:
        found = []
        for path in self._paths:
            with contextlib.suppress(OSError):
                is_cache = _CACHE.search(os.sep + os.path.relpath(path).replace(os.pardir + os.sep, ""))
                if stat.S_ISREG((status := os.stat(path)).st_mode) and not is_cache:
                    found.append(WrittenFile(path, socket.gethostname(), status.st_ino, status.st_size))
        return found


def warn_of(by_rank: Sequence[list[WrittenFile]]) -> None:
    """One path on two machines is one file if it has the same inode on both, as on a shared disk."""
    writers = collections.defaultdict(list)
    for rank, written in enumerate(by_rank):
        for path, host, inode, _ in written:
            writers[path, host].append(rank)
            writers[path, str(inode)].append(rank)
    filled = {each.path for written in by_rank for each in written if each.size}  # An empty one is only a lock.
    if shared := {path: ranks for (path, _), ranks in sorted(writers.items()) if len(ranks) > 1 and path in filled}:
        warn(
            "Several ranks wrote the same file, so it holds one rank's content or a mixture. Write it under "
            "`if torchferry.rank() == 0`, after torchferry.gather() if it needs all ranks' data, or put the rank in "
            f"its name.{listed([f'{path}: {named_ranks(ranks)}' for path, ranks in shared.items()])}"
        )
