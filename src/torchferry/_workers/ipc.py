"""Connections between a parent and its workers, which can also carry descriptors.

Each side learns of the other's death when their connection closes. A fork that held a copy of it would keep it open. So
every connection is *private* unless `inherited` says otherwise: a fork closes it at once.
"""

import contextlib
import errno
import multiprocessing.connection
import multiprocessing.reduction
import os
import pickle
import selectors
import socket
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torchferry import _context

if sys.platform == "win32":
    import msvcrt

#: `multiprocessing`'s connection, whose class differs by platform.
Connection = Any

_AT_ONCE = 200  # Linux takes at most 253 descriptors in one message.


class _PrivateConnections(weakref.WeakSet[Any]):
    """The connections that forks of this process close."""


def pair() -> tuple[Connection, Connection]:
    one, other = multiprocessing.connection.Pipe()
    return private(one), private(other)


def adopt(handle: int) -> Connection:
    """Returns a private connection for a descriptor or handle that this process has been given."""
    if sys.platform == "win32":
        return multiprocessing.connection.PipeConnection(handle)
    os.set_inheritable(handle, False)
    return private(multiprocessing.connection.Connection(handle))


def private(connection: Connection) -> Connection:
    """Has forks of this process close `connection`. A copy in one of them would hide this process's death."""
    _context.process.state(_PrivateConnections).add(connection)
    return connection


def inherited(connection: Connection) -> Connection:
    """Lets the forks of this process keep `connection` open."""
    _context.process.state(_PrivateConnections).discard(connection)
    return connection


def _close_private() -> None:
    for connection in list(_context.process.state(_PrivateConnections)):
        connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_private)


def is_ready(connection: Connection, timeout: float | None = 0) -> bool:
    """Returns whether `connection` has a message or has ended. On Windows its own `poll` raises at the end."""
    return bool(multiprocessing.connection.wait([connection], timeout))


def has_room(connection: Connection) -> bool:
    """Returns whether a small message can be sent without waiting."""
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_WRITE)
        return bool(selector.select(0))


def send(connection: Connection, message: object, descriptors: Sequence[int] = ()) -> int:
    """Sends a record that plain `pickle` takes, and copies of `descriptors`. Returns the record's size."""
    if sys.platform == "win32":  # The receiver takes these copies of the handles out of this process.
        handles = [(os.getpid(), multiprocessing.reduction.duplicate(msvcrt.get_osfhandle(fd))) for fd in descriptors]
        connection.send_bytes(data := pickle.dumps((message, handles)))
        return len(data)
    connection.send_bytes(data := pickle.dumps((message, len(descriptors))))
    for start in range(0, len(descriptors), _AT_ONCE):
        send_descriptors(connection, descriptors[start : start + _AT_ONCE])
    return len(data)


def receive(connection: Connection) -> tuple[Any, list[int]]:
    message, count = pickle.loads(connection.recv_bytes())
    if sys.platform == "win32":
        return message, [msvcrt.open_osfhandle(multiprocessing.reduction.steal_handle(*handle), 0) for handle in count]
    descriptors: list[int] = []
    while len(descriptors) < count:
        descriptors += receive_descriptors(connection, min(_AT_ONCE, count - len(descriptors)))
    return message, descriptors


def send_descriptors(connection: Connection, descriptors: Sequence[int]) -> None:
    with borrowed_socket(connection.fileno()) as borrowed:
        while True:
            try:
                socket.send_fds(borrowed, [b"."], descriptors)
                return
            except OSError as error:
                if error.errno != errno.EMSGSIZE:  # macOS raises this for a full socket, where Linux waits.
                    raise
            time.sleep(0.001)


def receive_descriptors(connection: Connection, count: int) -> list[int]:
    with borrowed_socket(connection.fileno()) as borrowed:
        data, descriptors, _, _ = socket.recv_fds(borrowed, 1, count)
    if not data:
        raise EOFError
    if len(descriptors) < count:
        for fd in descriptors:
            os.close(fd)
        raise OSError(errno.EMFILE, "No file descriptors are left. Close files, or raise the limit with `ulimit -n`.")
    for fd in descriptors:
        os.set_inheritable(fd, False)
    return descriptors


@contextlib.contextmanager
def borrowed_socket(fd: int) -> Iterator[socket.socket]:
    """Yields a socket object for `fd`, and leaves the descriptor open afterwards."""
    is_blocking = os.get_blocking(fd)
    borrowed = socket.socket(fileno=fd)
    try:
        borrowed.setblocking(is_blocking)  # After `socket.setdefaulttimeout`, making the object changes the mode.
        yield borrowed
    finally:
        borrowed.detach()


def shut_down(connection: Connection) -> None:
    """Ends a connection, also for a thread that is reading or writing. Closing it would not."""
    with contextlib.suppress(OSError), borrowed_socket(connection.fileno()) as borrowed:
        borrowed.shutdown(socket.SHUT_RDWR)


def signal_on_close(connection: Connection, receiver: int, number: int) -> None:
    """Has Linux signal a process, or with a negative id a group, when the far end of a silent connection closes."""
    import fcntl

    fcntl.fcntl(connection, fcntl.F_SETOWN, receiver)
    fcntl.fcntl(connection, fcntl.F_SETSIG, number)
    fcntl.fcntl(connection, fcntl.F_SETFL, fcntl.fcntl(connection, fcntl.F_GETFL) | os.O_ASYNC)
