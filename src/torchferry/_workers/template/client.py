"""Asks the template for workers, and starts or replaces it as need be."""

import contextlib
import dataclasses
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable
from typing import cast

import psutil

from torchferry import _context
from torchferry._compat import cpython
from torchferry._workers import ipc, process_state
from torchferry._workers.handle import Worker
from torchferry._workers.interpreter import start_python
from torchferry._workers.template import imports
from torchferry._workers.template.imports import ImportRequest, TemplateOutdated

_log = logging.getLogger("torchferry")
#: A template that has used no processor time for this long is taken to be stuck.
_STUCK_AFTER = 30.0


def _inherited_settings() -> object:
    """Returns the settings that a process gets from its parent as it starts, and that a fork cannot be given later."""
    return cpython.interpreter_flags(), os.sched_getaffinity(0), os.getuid(), os.getgid(), os.getsid(0)


@dataclasses.dataclass
class TemplateClient:
    """A running template, as its parent or one of its workers sees it.

    Each request is a pair: the imports that are needed, and the number of threads for BLAS. It asks for a worker if it
    comes with that worker's connections, and otherwise only for the imports.
    """

    pid: int
    requests: ipc.Connection
    #: The template ends when this is closed. Only the process that has started the template has it.
    sentinel: ipc.Connection = None
    settings: object = dataclasses.field(default_factory=_inherited_settings)
    #: The environment that `ask_to_import` last sent.
    environment: dict[str, str] | None = None

    def outdated(self) -> TemplateOutdated | None:
        """Returns why this template must be replaced, if that is known. A message that waits is always a refusal."""
        try:
            if ipc.is_ready(self.requests):
                return cast(TemplateOutdated, ipc.receive(self.requests)[0])
        except (EOFError, OSError):
            return TemplateOutdated("it has died")
        if self.settings != _inherited_settings():
            return TemplateOutdated("this process has other cores, flags or ids than it had")
        return None

    def ask_to_import(self, request: ImportRequest) -> None:
        """Sends a request for imports without waiting. It is dropped if the template is too far behind to take it."""
        self.environment = request.environment
        with contextlib.suppress(OSError):  # The next request for a worker will find that the template has died.
            if ipc.has_room(self.requests):
                ipc.send(self.requests, (request, None))

    def fork(self, worker: Worker, request: ImportRequest | None, blas_threads: int | None) -> TemplateOutdated | None:
        """Has the template start `worker`. Returns why the template must be replaced, if it has not done so.

        `request` is None if the template has just been checked for the imports.
        """
        worker.status, far_status = ipc.pair()
        try:
            with far_status:
                ends = [end.fileno() for end in (far_status, *worker.far_ends)]
                ipc.send(self.requests, (request, blas_threads), ends)
            self._await(worker.status)
            answer, _ = ipc.receive(worker.status)
        except (EOFError, ConnectionError):
            return TemplateOutdated("it has died, or no longer answers")
        if isinstance(answer, OSError):
            raise OSError(answer.errno, f"The system would not start another process: {answer.strerror}")
        if isinstance(answer, TemplateOutdated):
            return answer
        worker.started(answer)
        return None

    def _await(self, status: ipc.Connection) -> None:
        """Waits for the template's answer. Imports may take any time, so it is killed only if it is stopped or idle."""
        used, since = None, time.monotonic()
        while not status.poll(0.5):
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(self.pid)
                if used != (used := process.cpu_times()):
                    since = time.monotonic()
                if process.status() == psutil.STATUS_STOPPED or time.monotonic() - since > _STUCK_AFTER:
                    process.kill()


class Templates:
    """The template that this process uses, and those that it has replaced but whose workers may still run."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.current: TemplateClient | None = None
        self.retired: list[TemplateClient] = []
        #: What `warm` was asked for. A template that replaces another imports these again.
        self.wanted: dict[str, None] = {}
        #: The packages that no template may import. More are added as they are found.
        self.fork_unsafe = set(imports.FORK_UNSAFE)

    def get(self) -> TemplateClient:
        """Returns the current template, which is started or replaced if need be."""
        if self.current is not None and (outdated := self.current.outdated()):
            self.replace(outdated)
        for ended in [old for old in self.retired if ipc.is_ready(old.sentinel)]:
            self.retired.remove(ended)
            with ended.sentinel, contextlib.suppress(ChildProcessError):
                os.waitpid(ended.pid, 0)
        if self.current is None:
            (requests, far_requests), (sentinel, far_sentinel) = ipc.pair(), ipc.pair()
            environment = process_state.environment_as_inherited()
            with far_requests, far_sentinel:
                child = start_python("template.server", [far_requests, far_sentinel], environment)
            child.returncode = 0  # Otherwise `subprocess` would warn that the template has not been waited for.
            self.current = TemplateClient(child.pid, requests, sentinel)
        return self.current

    def replace(self, outdated: TemplateOutdated) -> None:
        _log.debug("The template is replaced: %s.", outdated.reason)
        if outdated.unsafe_package is not None:
            self.fork_unsafe.add(outdated.unsafe_package)
        self.retire()

    def retire(self) -> None:
        """Stops using the current template. It lives on until its workers have ended, since it reports their exits."""
        if self.current is not None:
            self.current.requests.close()
            if self.current.sentinel is not None:
                self.retired.append(self.current)
            self.current = None

    def request(self, libraries: Iterable[str] = ()) -> ImportRequest:
        """Returns a request for `libraries` and all earlier ones, in this process's present surroundings."""
        wanted = [*(imports.TORCH if "torch" in sys.modules else ()), *self.wanted, *libraries]
        return ImportRequest(name for name in wanted if name.partition(".")[0] not in self.fork_unsafe)


def fork_all(workers: list[Worker], count: int, modules: list[str], blas: int | None, checked: set[object]) -> None:
    """Adds workers until there are `count`. It adds fewer where there is no template, or if that keeps dying.

    `checked` records which template has just forked a worker for which modules, and so need not be checked again.
    """
    failures = 0
    with (known := templates()).lock:
        while len(workers) < count and failures < 3 and start_path() == "template":
            template = known.get()
            check = template.pid, *modules
            request = None if check in checked else known.request(imports.libraries(modules))
            workers.append(worker := Worker())
            if (outdated := template.fork(worker, request, blas)) is None:
                checked.add(check)
                continue
            workers.pop().close()
            if outdated.unsafe_package is None:  # The next template leaves an unsafe package out, which is progress.
                failures += 1
            known.replace(outdated)


def templates() -> Templates:
    return _context.process.state(Templates)


def _forget_templates() -> None:
    known = templates()
    known.lock, known.current, known.retired = threading.RLock(), None, []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_templates)


def start_path() -> str:
    """Returns how workers start if they are not forks of this process: "template" or "fresh"."""
    chosen = os.environ.get("TORCHFERRY_START") or "template"
    if chosen not in ("template", "fresh"):
        raise ValueError(f"TORCHFERRY_START must be 'template' or 'fresh', not {chosen!r}")
    can_fork = sys.platform == "linux" and "torch" not in templates().fork_unsafe
    return chosen if can_fork and not process_state.has_other_executable() else "fresh"
