"""Does what matters of Python's shutdown. The rest, taking torch apart, costs several times a whole launch."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import sys
import threading
from typing import Any

from torchferry._pickling import names, namespaces
from torchferry._workers import output

_libc = None if sys.platform == "win32" else ctypes.CDLL(None)


def finalize() -> None:
    """Runs exit handlers and the finalizers of the user's objects, and writes out what open files still hold."""
    atexit._run_exitfuncs()
    namespaces.forget()
    gc.collect()
    # Daemon threads, which a real shutdown freezes, are about to lose some of their globals.
    threading.excepthook = lambda _: None
    for module in (sys.modules["__main__"], *names.user_modules().values()):
        values = vars(module)
        for name in reversed([name for name, value in list(values.items()) if _needs_finalizing(type(value))]):
            values.pop(name, None)
    _flush_files()
    output.flush()
    if _libc is not None:
        _libc.fflush(None)


def _needs_finalizing(cls: type) -> bool:
    """All other globals stay, for those finalizers to use."""
    return hasattr(cls, "__del__") or hasattr(cls, "close")


def _flush_files() -> None:
    objects: list[Any] = gc.get_objects()  # few: those of the template are frozen
    kinds = {kind for kind in set(map(type, objects)) if io.IOBase.__base__ in kind.__mro__}
    # Text goes to the layer below it, and a compressor ends its stream, before the buffers beneath are written.
    for file in sorted((obj for obj in objects if type(obj) in kinds), key=_layer):
        with contextlib.suppress(Exception):
            if file.writable():
                file.close() if type(file).__module__ in ("gzip", "bz2", "lzma") else file.flush()


def _layer(file: object) -> int:
    return 0 if isinstance(file, io.TextIOBase) else 2 if type(file).__module__ == "_io" else 1
