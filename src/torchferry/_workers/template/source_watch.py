"""In the template: notices that a file which it has imported has changed.

Asking about each of several thousand files takes as long as the rest of a launch. So inotify watches their folders, and
the files are asked about only once something has happened there.
"""

import array
import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterator

from torchferry._graph import ownership
from torchferry._workers import ipc

#: IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_DELETE, IN_DELETE_SELF and IN_MOVE_SELF.
_CHANGES = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x200 | 0x400 | 0x800


class SourceWatch:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        fd = self._libc.inotify_init1(os.O_NONBLOCK)
        #: A fork closes this descriptor, and from then on asks about every file.
        self._events = ipc.adopt(fd) if fd >= 0 else None
        self._watched, self._polled = _Stamps(), _Stamps()
        self._has_events = False

    def add_imported(self) -> None:
        files: dict[bytes, bool] = {}
        for name, module in sys.modules.copy().items():
            if source := ownership.source_file(module):
                # inotify misses what another machine does to a network folder. So each package's top-level file is
                # always asked about. An upgrade of the package replaces that file too.
                files[os.fsencode(source)] = "." not in name and name not in sys.stdlib_module_names
        new = files.keys() - {*self._watched, *self._polled}
        folders = {each for each in set(map(os.path.dirname, new)) if self._watch(each)}
        for file in new:
            is_seen = os.path.dirname(file) in folders and not files[file] and not os.path.islink(file)
            (self._watched if is_seen else self._polled).add(file)

    def _descriptor(self) -> int:
        return -1 if self._events is None or self._events.closed else int(self._events.fileno())

    def _watch(self, folder: bytes) -> bool:
        """Watches a folder. Returns False if the user has run out of inotify's instances or watches."""
        return bool(self._libc.inotify_add_watch(self._descriptor(), folder, _CHANGES) >= 0)

    def changed_file(self) -> str | None:
        self._has_events |= self._descriptor() < 0
        with contextlib.suppress(OSError):
            while os.read(self._descriptor(), 1 << 16):
                self._has_events = True
        file = self._polled.changed_file() or (self._watched.changed_file() if self._has_events else None)
        self._has_events &= file is not None
        return file


class _Stamps:
    """The names, times and sizes of files. Two buffers hold them, since objects cost page faults after a fork."""

    def __init__(self) -> None:
        self._files, self._stamps = bytearray(), array.array("q")

    def __iter__(self) -> Iterator[bytes]:
        return (found[0] for found in re.finditer(rb"[^\0]+", self._files))

    def add(self, file: bytes) -> None:
        self._files += file + b"\0"
        self._stamps.append(_stamp(file))

    def changed_file(self) -> str | None:
        changed = (file for file, stamp in zip(self, self._stamps, strict=True) if _stamp(file) != stamp)
        return next(map(os.fsdecode, changed), None)


def _stamp(file: bytes) -> int:
    try:
        status = os.stat(file)
    except OSError:
        return 0
    return hash((status.st_mtime_ns, status.st_size))
