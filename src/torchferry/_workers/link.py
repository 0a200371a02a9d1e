"""The worker's end of its connection to the parent."""

import collections
import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torchferry._pickling.pack_context import Route
from torchferry._sending import checked
from torchferry._workers import errors, ipc


@dataclasses.dataclass(frozen=True)
class CallRequest:
    """A call for process `owner` to make. `body` is the function and its arguments, packed."""

    owner: int
    body: bytes
    wants_answer: bool


class Command:
    """The base of the messages that a parent sends unasked."""


class Link:
    """Sends a worker's messages from any of its threads and forks, and sorts the parent's answers from its commands."""

    def __init__(self, connection: ipc.Connection, fork_socket: ipc.Connection | None) -> None:
        self._connection, self._fork_socket = connection, fork_socket
        #: The commands that came while a thread was waiting for an answer.
        self._commands: collections.deque[tuple[Command, list[int]]] = collections.deque()
        self._make_locks()
        if fork_socket is not None:
            ipc.inherited(fork_socket)
            os.register_at_fork(after_in_child=self._make_locks)

    def _make_locks(self) -> None:
        self._sending, self._asking = threading.RLock(), threading.RLock()

    def report(self, event: object, descriptors: Sequence[int] = ()) -> None:
        with self._sending:
            # This is a fork of the worker. It gets a connection of its own, or its messages would mix with the
            # worker's.
            if self._connection.closed:
                self._connection, far = ipc.pair()
                with far:
                    ipc.send_descriptors(self._fork_socket, [far.fileno()])
            ipc.send(self._connection, event, descriptors)

    def exchange(self, event: object, descriptors: Sequence[int] = ()) -> Any:
        """Reports `event`, and returns the parent's answer."""
        with self._asking:
            self.report(event, descriptors)
            return self.listen(None)

    def listen(self, timeout: float | None) -> Any:
        """Returns the parent's next message that is not a command, or None if none comes in time."""
        with self._asking:
            while ipc.is_ready(self._connection, timeout):
                if not isinstance((received := ipc.receive(self._connection))[0], Command):
                    return received[0]
                self._commands.append(received)
        return None

    def next_command(self) -> tuple[Command, list[int]]:
        with self._asking:
            return self._commands.popleft() if self._commands else ipc.receive(self._connection)

    def next_bytes(self) -> bytes:
        """Returns the next raw message, for a parent that encodes each message once for several workers."""
        return self._connection.recv_bytes()  # type: ignore[no-any-return]

    def tell(self, owner: int, function: Callable[..., Any], args: tuple[object, ...]) -> None:
        """Has process `owner`, the parent or one above it, call `function(*args)`. It does not wait for the call."""
        with contextlib.suppress(ConnectionError):  # The parent has stopped listening, and is about to end this worker.
            self.report(CallRequest(owner, _pack_call(function, args), wants_answer=False))

    def ask(self, owner: int, function: Callable[..., Any], args: tuple[object, ...]) -> Any:
        """Has process `owner` call `function(*args)`, and returns the result or raises the exception."""
        answer = self.exchange(CallRequest(owner, _pack_call(function, args), wants_answer=True))
        if isinstance(answer, errors.CapturedError):
            raise answer.rebuild()
        return checked.unpack(answer)


def _pack_call(function: Callable[..., Any], args: tuple[object, ...]) -> bytes:
    return checked.pack_bytes((function, args), Route.CALL, lambda: {"arguments": args})
