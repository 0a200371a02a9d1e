"""torch's `FileStore`, with a quicker wait.

That store sleeps for 10 ms whenever a key is not there yet. One rank is always first, so every new group would wait.
"""

import datetime
import time
from typing import Any

import torch.distributed as dist

from torchferry import _context

#: For this many seconds a wait polls at short intervals. After that, 10 ms more no longer matter.
_EAGER = 0.05


class _Stores(list[dist.Store]):
    """Keeps each `EagerStore` alive. torch holds only the native half of a store that is written in Python."""


def _delegate(name: str) -> Any:
    return lambda store, *args: getattr(store._files, name)(*args)


class EagerStore(dist.Store):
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
