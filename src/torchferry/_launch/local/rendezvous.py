"""How the ranks of a local launch find each other: through a file that only they can open.

torch's usual store is a TCP server, which any user of the machine could write to.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import os
import socket
import sys
import tempfile
import time
from typing import Any

import torch.distributed as dist

from torchferry import _context
from torchferry._pickling import memory_file

_LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
#: For this many seconds a wait polls at short intervals. After that, 10 ms more no longer matter.
_EAGER = 0.05


@dataclasses.dataclass(frozen=True)
class Rendezvous:
    backend: str
    timeout: datetime.timedelta | None
    #: The store's file. On Linux it has no path, and each rank gets a descriptor of it.
    path: str | None
    fd: int | None
    #: This port is kept free for code that makes a group of its own from `MASTER_PORT`. Nothing listens on it.
    port: int
    #: Signs the pickles that the ranks send each other, since another user of the machine can reach gloo's sockets.
    key: bytes = dataclasses.field(default_factory=lambda: os.urandom(32), repr=False)

    @classmethod
    def open(cls, backend: str, timeout: datetime.timedelta | None, stack: contextlib.ExitStack) -> Rendezvous:
        reserved = stack.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        path = fd = None
        if sys.platform == "linux":
            fd = memory_file.anonymous_file()
            stack.callback(os.close, fd)
        else:
            path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="torchferry-")), "store")
        return cls(backend, timeout, path, fd, reserved.getsockname()[1])

    def variables(self) -> dict[str, str]:
        interfaces = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK) if _LOOPBACK else {}
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.port), **interfaces}

    def store(self, fd: int | None) -> Any:
        """Opens the store. `fd` is this process's own descriptor of the file."""
        store = dist.FileStore(self.path or f"/proc/self/fd/{fd}", -1)
        # NCCL's watchdog thread uses the store, and must not have to wait for the GIL.
        return EagerStore(store) if self.backend == "gloo" else store


class _Stores(list[dist.Store]):
    """Keeps each `EagerStore` alive. torch holds only the native half of a store that is written in Python."""


def _delegate(name: str) -> Any:
    return lambda store, *args: getattr(store._files, name)(*args)


class EagerStore(dist.Store):
    """torch's `FileStore`, with a quicker wait.

    That store sleeps for 10 ms whenever a key is not there yet. One rank is always first, so every new group would
    wait.
    """

    set, add, check, compare_set, clone = map(_delegate, ("set", "add", "check", "compare_set", "clone"))
    # Native code asks for these two under its own names.
    delete_key = deleteKey = _delegate("delete_key")
    num_keys = getNumKeys = _delegate("num_keys")

    def __init__(self, files: Any) -> None:
        super().__init__()
        self._files = files
        _context.process.state(_Stores).append(self)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes(self._files.get(key))

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        began = time.monotonic()
        while not self._files.check(keys):
            if (waited := time.monotonic() - began) > _EAGER:
                self._files.wait(keys, self.timeout if timeout is None else timeout)  # type: ignore[attr-defined]
                return
            time.sleep(waited / 8)
