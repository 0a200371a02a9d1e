"""The parent's end of the lines: makes the calls that workers ask for, and passes on what else they report."""

from __future__ import annotations

import contextlib
import errno
import multiprocessing.connection
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from torchferry import _context
from torchferry._transport import checked
from torchferry._workers import errors, link, wire
from torchferry._workers.handle import Worker

#: Called with a worker, what it reported and the descriptors that came with that.
Listener = Callable[[Worker, Any, list[int]], None]


class Dispatcher:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        #: Each open line, with its worker, or None for that of a worker's fork.
        self._lines: dict[wire.Connection, Worker | None] = {}
        self._door = [] if sys.platform == "win32" else list(wire.pair())

    def doorway(self) -> list[int]:
        return [end.fileno() for end in self._door[1:]]

    def connect(self, worker: Worker) -> None:
        self._lines[worker.line] = worker

    def serve(self, timeout: float | None, workers: Iterable[Worker] = ()) -> bool:
        """Takes a message from each line that has one, waiting for that or for one of `workers` to end."""
        sources = [*self._lines, *self._door[:1]]
        ready = multiprocessing.connection.wait([*sources, *(worker.sentinel for worker in workers)], timeout)
        lines = [source for source in sources if source in ready]
        for line in lines:
            if line in self._lines:
                self._take(line)
            else:
                self._lines[wire.adopt(*wire.receive_descriptors(line, 1))] = None
        return bool(lines)

    def drain(self, worker: Worker) -> None:
        """Takes all that `worker` said before it ended."""
        while worker.line in self._lines and worker.line.poll():
            self._take(worker.line)

    def _take(self, line: wire.Connection) -> None:
        try:
            message, descriptors = wire.receive(line)
        except (EOFError, OSError) as error:
            if getattr(error, "errno", None) == errno.EMFILE:
                raise
            if self._lines.pop(line) is None:
                line.close()
            return
        if isinstance(message, link.Request):
            answer = _answer(message)
            if message.wants_answer:
                with contextlib.suppress(ConnectionError):
                    wire.send(line, answer)
        elif (worker := self._lines[line]) is not None:
            self._listener(worker, message, descriptors)

    def close(self) -> None:
        """Takes what is left on the lines, but not without end: a fork of a worker may live on, and keep talking."""
        deadline = time.monotonic() + 2
        try:
            while self.serve(0) and time.monotonic() < deadline:
                pass
        finally:
            for end in (*self._lines, *self._door):
                end.close()
            self._lines.clear()
            self._door.clear()


def _answer(request: link.Request) -> object:
    try:
        if request.owner != os.getpid() and isinstance(_context.process.parent, link.Link):
            return (_context.process.parent.exchange if request.wants_answer else _context.process.parent.report)(
                request
            )
        function, args = checked.unpack(request.body)
        result = function(*args)
        return link.pack_call(result, "result", result) if request.wants_answer else None
    except Exception as error:
        if not request.wants_answer:
            traceback.print_exc()
        return errors.Raised.capture(error)
