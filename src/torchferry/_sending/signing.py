"""The key that signs what ranks send each other over a network, so that none unpickles what a stranger wrote.

A local launch makes a key and hands it to its ranks. Ranks that something else has started find the same one in a
variable, or in the user's home folder. It never passes through the process group or its store, which anyone can read.
"""

import contextlib
import hmac
import os
import pathlib
import secrets
import socket
import sys
import tempfile

from torchferry import _context

VARIABLE = "TORCHFERRY_KEY"
SIZE = 32
_SHORTEST = 16
ADVICE = (
    f"Where the machines do not share a home folder, set {VARIABLE} to the same secret on all of them, such as the "
    "output of `openssl rand -hex 32`."
)


class JobKey:
    value: bytes | None = None


class SignatureError(RuntimeError):
    pass


def key() -> bytes:
    if (known := _context.process.state(JobKey)).value is None:
        if len(text := os.environ.get(VARIABLE) or _stored()) < _SHORTEST:
            raise ValueError(f"{VARIABLE} must have at least {_SHORTEST} characters. {ADVICE}")
        known.value = text.encode()
    return known.value


def _stored() -> str:
    """Without a home folder to write to, as in some containers, the ranks of one machine can still share a key."""
    try:
        return _read_or_make(pathlib.Path(os.path.expanduser("~"), ".config", "torchferry", "key"))
    except OSError as error:
        here = _context.current(between_launches=True)
        if sys.platform != "win32" and here.local_world_size == here.world_size:
            return _read_or_make(pathlib.Path(tempfile.gettempdir(), f"torchferry-{os.getuid()}.key"))
        raise OSError(f"The ranks need a key, and {socket.gethostname()} cannot keep one: {error}. {ADVICE}") from None


def _read_or_make(path: pathlib.Path) -> str:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Of several ranks that start at once, one link wins, and it leads to a whole file that only this user can read.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, contextlib.suppress(FileExistsError):
            print(secrets.token_hex(SIZE), file=file, flush=True)
            os.link(file.name, path)
    with path.open() as stored:
        status = os.fstat(stored.fileno())
        if sys.platform != "win32" and (status.st_mode & 0o077 or status.st_uid != os.getuid()):
            raise ValueError(f"Another user could know the key in {path}. Delete that file, or set {VARIABLE}.")
        return stored.read().strip()


def signature(context: bytes, data: bytes | memoryview = b"") -> bytes:
    """`context` says what the data is for, so that it cannot be replayed elsewhere."""
    return hmac.digest(hmac.digest(key(), context, "sha256"), data, "sha256")


def signed(context: bytes, data: bytes) -> bytes:
    return data + signature(context, data)


def verified(context: bytes, message: bytes | bytearray) -> memoryview:
    data, given = memoryview(message)[:-SIZE], bytes(message[-SIZE:])
    if not hmac.compare_digest(given, signature(context, data)):
        raise SignatureError(f"A message is not signed with this process's key, and was not opened. {ADVICE}")
    return data
