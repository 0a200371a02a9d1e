"""A running worker of a drop-in, as `multiprocessing` sees it."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torchferry._pickling.packing import Payload
from torchferry._workers import start
from torchferry._workers.dispatcher import Dispatcher, Listener
from torchferry._workers.handle import Worker
from torchferry._workers.worker import Role


class WorkerGroup:
    """The workers of one start. A thread relays their output and makes their calls until all have ended."""

    def __init__(self, listener: Listener) -> None:
        self.workers: list[Worker] = []
        self._dispatcher = Dispatcher(listener)
        self._payloads: list[Payload] = []
        self._heard_out: dict[Worker, threading.Event] = {}
        self._server: threading.Thread | None = None

    def start(self, payload: Payload, roles: Sequence[Role]) -> None:
        self._payloads.append(payload)
        try:
            self.workers += start.start_workers(payload, roles, self._dispatcher)
        except BaseException:
            self.abandon()
            raise
        payload.sent()
        self._heard_out = {worker: threading.Event() for worker in self.workers}

    def abandon(self) -> None:
        self._close()
        for worker in self.workers:
            worker.close()

    def serve_in_background(self) -> None:
        self._server = threading.Thread(target=self.serve, name="torchferry-relay", daemon=True)
        self._server.start()

    def serve(self, until: Callable[[Worker], bool] = lambda worker: False) -> None:
        """Returns when all workers have ended, or one that `until` accepts has."""
        while running := [worker for worker, heard in self._heard_out.items() if not heard.is_set()]:
            self._dispatcher.serve(None, running)
            for worker in [worker for worker in running if worker.sentinel.closed or worker.sentinel.poll()]:
                worker.wait()
                self._dispatcher.drain(worker)
                if all(heard.is_set() or other is worker for other, heard in self._heard_out.items()):
                    self._close()
                self._heard_out[worker].set()
                if until(worker):
                    return

    def _close(self) -> None:
        self._dispatcher.close()
        while self._payloads:
            self._payloads.pop().close()

    def hear_out(self, worker: Worker) -> None:
        """Waits until the last words of a worker that has ended are relayed."""
        if self._server is not None and threading.current_thread() is not self._server:
            # Bounded, since the caller may be a finalizer that runs while its thread holds a log handler's lock.
            self._heard_out[worker].wait(5)
            if all(heard.is_set() for heard in self._heard_out.values()):
                self._server.join(5)


class Popen:
    def __init__(self, group: WorkerGroup, worker: Worker) -> None:
        self._group, self._worker = group, worker
        self._parent = os.getpid()
        self.pid = worker.pid
        self.returncode: int | None = None
        child: Any = worker.child
        self.sentinel = int(child._handle) if os.name == "nt" else worker.sentinel.fileno()

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None and os.getpid() == self._parent and self._worker.wait(timeout) is not None:
            self._group.hear_out(self._worker)
            self.returncode = self._worker.exitcode
        return self.returncode

    def poll(self, flag: int = 0) -> int | None:
        return self.wait(0)

    def interrupt(self) -> None:
        self._worker.signal(signal.SIGINT)

    def terminate(self) -> None:
        self._worker.signal(signal.SIGTERM)

    def kill(self) -> None:
        self._worker.kill()

    def close(self) -> None:
        self._worker.close()
