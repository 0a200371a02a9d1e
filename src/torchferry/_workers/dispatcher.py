"""The parent's end of the connections: makes the calls that workers ask for, and passes on what else they report."""

import contextlib
import errno
import multiprocessing.connection
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torchferry import _context
from torchferry._pickling.pack_context import Route
from torchferry._sending import checked
from torchferry._state.delivery import RootState
from torchferry._util import interrupts
from torchferry._workers import errors, ipc, link
from torchferry._workers.handle import Worker

#: A function that is called with a worker, the message that it has sent, and the descriptors that came with that.
Listener = Callable[[Worker, Any, list[int]], None]


class Dispatcher:
    """Reads the connections of a set of workers. It has no thread: nothing is read unless `serve` is called."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        #: Each open connection with its worker. The connection of a worker's fork has None.
        self._connections: dict[ipc.Connection, Worker | None] = {}
        #: The workers that `serve` last found to have ended.
        self.ended: list[Worker] = []
        self._unanswered: ipc.Connection | None = None
        self._fork_sockets = [] if sys.platform == "win32" else list(ipc.pair())

    def fork_socket(self) -> list[int]:
        """Returns the descriptor over which a worker's forks hand in connections of their own. Windows has none."""
        return [end.fileno() for end in self._fork_sockets[1:]]

    def connect(self, worker: Worker) -> None:
        self._connections[worker.connection] = worker

    def disconnect(self, worker: Worker) -> None:
        self._connections.pop(worker.connection, None)

    def serve(self, timeout: float | None, workers: Sequence[Worker] = ()) -> bool:
        """Waits for a message or for one of `workers` to end, and takes one message from each connection that has any.

        Returns whether there was a message.
        """
        if self._unanswered is not None:  # Ctrl-C came during a worker's call, and the worker is still waiting.
            self._reply(errors.CapturedError.capture(KeyboardInterrupt()))
        sources = [*self._connections, *self._fork_sockets[:1]]
        ready = multiprocessing.connection.wait([*sources, *(worker.sentinel for worker in workers)], timeout)
        self.ended = [worker for worker in workers if worker.sentinel in ready]
        connections = [source for source in sources if source in ready]
        for connection in connections:
            if connection in self._connections:
                self._take(connection)
            else:
                self._connections[ipc.adopt(*ipc.receive_descriptors(connection, 1))] = None
        return bool(connections)

    def drain(self, worker: Worker) -> None:
        """Takes all that `worker` sent before it ended."""
        while worker.connection in self._connections and ipc.is_ready(worker.connection):
            self._take(worker.connection)

    def _take(self, connection: ipc.Connection) -> None:
        with interrupts.Postponed():
            try:
                message, descriptors = ipc.receive(connection)
            except (EOFError, OSError) as error:
                if getattr(error, "errno", None) == errno.EMFILE:
                    raise
                if self._connections.pop(connection) is None:
                    connection.close()
                return
            if not isinstance(message, link.CallRequest):
                if (worker := self._connections[connection]) is not None:
                    self._listener(worker, message, descriptors)
                return
            # The worker must get an answer, even if Ctrl-C comes now.
            self._unanswered = connection if message.wants_answer else None
        self._reply(_answer(message))

    def _reply(self, answer: object) -> None:
        if self._unanswered is not None:
            with interrupts.Postponed(), contextlib.suppress(OSError):
                connection, self._unanswered = self._unanswered, None
                ipc.send(connection, answer)

    def close(self) -> None:
        """Takes the remaining messages, but only until a deadline: a fork of a worker may live on, and keep sending."""
        deadline = time.monotonic() + 2
        try:
            while self.serve(0) and time.monotonic() < deadline:
                pass
        finally:
            for end in (*self._connections, *self._fork_sockets):
                end.close()
            self._connections.clear()
            self._fork_sockets.clear()


def _answer(request: link.CallRequest) -> object:
    """Makes a call that a worker has asked for, or passes it up if it is meant for a process above this one."""
    parent = _context.process.parent
    try:
        if request.owner != os.getpid() and isinstance(parent, link.Link):
            return (parent.exchange if request.wants_answer else parent.report)(request)
        function, args = checked.unpack(request.body)
        result = function(*args)
        # A `RootState` stands in for a part of a message, and is packed like one.
        route = Route.MESSAGE if isinstance(result, RootState) else Route.CALL
        return checked.pack_bytes(result, route, lambda: {"result": result}) if request.wants_answer else None
    except Exception as error:
        if not request.wants_answer:
            traceback.print_exc()
        return errors.CapturedError.capture(error)
