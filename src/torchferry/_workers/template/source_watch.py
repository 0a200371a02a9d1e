"""In the template: notices that a file which it has imported has changed.

Asking about each of several thousand files takes as long as the rest of a launch. So inotify watches their folders, and
the files are asked about only once something has happened there.
"""

import contextlib
import ctypes
import functools
import os
import sys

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
        #: The stamp of each file. The polled ones are asked about every time, and the rest only after an event.
        self._stamps: dict[str, int] = {}
        self._polled: list[str] = []
        self._has_events = False

    def add_imported(self) -> None:
        is_watched = functools.cache(self._watch)
        for name, module in sys.modules.copy().items():
            if (file := ownership.source_file(module)) and file not in self._stamps:
                # inotify misses what another machine does to a network folder. So each package's top-level file is
                # always asked about. An upgrade of the package replaces that file too.
                is_top_level = "." not in name and name not in sys.stdlib_module_names
                if not is_watched(os.path.dirname(file)) or is_top_level or os.path.islink(file):
                    self._polled.append(file)
                self._stamps[file] = _stamp(file)

    def _descriptor(self) -> int:
        return -1 if self._events is None or self._events.closed else int(self._events.fileno())

    def _watch(self, folder: str) -> bool:
        """Watches a folder. Returns False if the user has run out of inotify's instances or watches."""
        return bool(self._libc.inotify_add_watch(self._descriptor(), os.fsencode(folder), _CHANGES) >= 0)

    def changed_file(self) -> str | None:
        self._has_events |= self._descriptor() < 0
        with contextlib.suppress(OSError):
            while os.read(self._descriptor(), 1 << 16):
                self._has_events = True
        suspects = self._stamps if self._has_events else self._polled
        changed = next((file for file in suspects if _stamp(file) != self._stamps[file]), None)
        self._has_events &= changed is not None
        return changed


def _stamp(file: str) -> int:
    try:
        status = os.stat(file)
    except OSError:
        return 0
    return hash((status.st_mtime_ns, status.st_size))
