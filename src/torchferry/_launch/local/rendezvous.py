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
from typing import Any

import torch
import torch.distributed as dist

from torchferry._context import RankInfo
from torchferry._launch import groups
from torchferry._launch.local.store import EagerStore
from torchferry._pickling import memory_file

_LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)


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

    def join(self, here: RankInfo, fd: int | None, generation: int) -> None:
        """Joins the default group. Each `generation` has its own keys, since the store still has old addresses."""
        store = dist.PrefixStore(str(generation), self.store(fd)) if generation else self.store(fd)
        device = torch.device(here.device or "cpu")
        groups.join(store, here.rank, here.world_size, device, self.backend, self.timeout)
