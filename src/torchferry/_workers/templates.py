"""The parent's side of the template: starts it, and asks it for workers."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import subprocess
import time
from collections.abc import Mapping

import psutil

from torchferry._workers import interpreter, ipc
from torchferry._workers.handle import Worker

#: A template that has used no processor time for this long is taken to be stuck.
_STUCK_AFTER = 30.0


@dataclasses.dataclass(frozen=True)
class Request:
    """What the template must hold, and the surroundings that its imports must have seen."""

    modules: list[str]
    environment: dict[str, str]
    path: list[str]
    #: The files that the parent has under the names of these modules.
    files: dict[str, str | None]


@dataclasses.dataclass(frozen=True)
class Outdated:
    """The answer of a template that must be replaced, with the package that the next one must not import."""

    reason: str
    spoiled_by: str | None = None


class TemplateLost(Exception):
    """The template has died, or no longer answers."""


def _inherited_settings() -> object:
    """What a process takes from its parent at birth, and libraries size themselves by."""
    return interpreter.flags(), os.sched_getaffinity(0), os.getuid(), os.getgid(), os.getsid(0)


@dataclasses.dataclass
class Template:
    pid: int
    requests: ipc.Connection
    #: Set in the process that started it.
    child: subprocess.Popen[bytes] | None = None
    sentinel: ipc.Connection | None = None
    settings: object = dataclasses.field(default_factory=_inherited_settings)

    @classmethod
    def start(cls, environment: Mapping[str, str]) -> Template:
        requests, far_requests = ipc.pair()
        sentinel, far_sentinel = ipc.pair()
        with far_requests, far_sentinel:
            child = interpreter.start(
                "torchferry._workers.template", [far_requests, far_sentinel], environment, quiet=True
            )
        return cls(child.pid, requests, child, sentinel)

    def is_usable(self) -> bool:
        return not self.requests.closed and not self.requests.poll() and self.settings == _inherited_settings()

    def prepare(self, request: Request) -> None:
        with contextlib.suppress(OSError):  # the next request for a worker finds out
            ipc.send(self.requests, (request, None))

    def fork(self, worker: Worker, request: Request | None, blas_threads: int | None) -> Outdated | None:
        """Starts `worker`. Without a request, the template's imports are taken to have just been checked."""
        status, far_status = ipc.pair()
        try:
            try:
                with far_status:
                    ends = [end.fileno() for end in (far_status, *worker.far_ends)]
                    ipc.send(self.requests, (request, blas_threads), ends)
                self._await(status)
                answer, _ = ipc.receive(status)
            except (EOFError, ConnectionError) as error:
                raise TemplateLost from error
            if isinstance(answer, OSError):
                raise OSError(answer.errno, f"The system would not start another process: {answer.strerror}")
            if isinstance(answer, Outdated):
                return answer
            worker.status = status
            worker.started(answer)
            return None
        finally:
            if worker.status is not status:
                status.close()

    def _await(self, status: ipc.Connection) -> None:
        used, since = None, time.monotonic()
        while not status.poll(0.5):
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(self.pid)
                if used != (used := process.cpu_times()):
                    since = time.monotonic()
                if process.status() == psutil.STATUS_STOPPED or time.monotonic() - since > _STUCK_AFTER:
                    process.kill()

    def has_ended(self) -> bool:
        """Releases a template that was retired, by closing `requests`, once its last worker has gone."""
        if self.child is not None and self.child.poll() is None:
            return False
        if self.sentinel is not None:
            self.sentinel.close()
        return True
