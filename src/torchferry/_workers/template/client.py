"""Asks the template for workers, and starts or replaces it as need be."""

import atexit
import contextlib
import dataclasses
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from typing import cast

import psutil

from torchferry import _context
from torchferry._compat import cpython
from torchferry._devices import accelerator
from torchferry._graph import ownership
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


@dataclasses.dataclass(frozen=True)
class TemplateRequest:
    """Asks for a worker if it comes with that worker's connections, and otherwise only for the imports."""

    #: The imports that are needed, or None if the template has just been checked for them.
    imports: ImportRequest | None
    blas_threads: int | None = None


@dataclasses.dataclass
class TemplateClient:
    """A running template, as its parent or one of its workers sees it."""

    pid: int
    requests: ipc.Connection
    #: These two are set only in the process that has started the template.
    child: subprocess.Popen[bytes] | None = None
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
                ipc.send(self.requests, TemplateRequest(request))

    def fork(self, worker: Worker, request: TemplateRequest) -> TemplateOutdated | None:
        """Has the template start `worker`. Returns why the template must be replaced, if it has not done so."""
        worker.status, far_status = ipc.pair()
        try:
            with far_status:
                ends = [end.fileno() for end in (far_status, *worker.far_ends)]
                ipc.send(self.requests, request, ends)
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

    def has_ended(self) -> bool:
        """Returns whether a retired template has exited, which it does after its last worker, and releases it if so."""
        if self.child is not None and self.child.poll() is not None:
            self.sentinel.close()
        return self.child is None or self.sentinel.closed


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
        self.retired = [old for old in self.retired if not old.has_ended()]
        if self.current is None:
            (requests, far_requests), (sentinel, far_sentinel) = ipc.pair(), ipc.pair()
            with far_requests, far_sentinel:
                child = start_python(
                    "template.server", [far_requests, far_sentinel], process_state.environment_as_inherited()
                )
            self.current = TemplateClient(child.pid, requests, child, sentinel)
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
            self.retired.append(self.current)
            self.current = None

    def request(self, libraries: Iterable[str] = ()) -> ImportRequest:
        """Returns a request for `libraries` and all earlier ones, in this process's present surroundings."""
        wanted = [*(imports.TORCH if "torch" in sys.modules else ()), *self.wanted, *libraries]
        wanted = [name for name in wanted if name.partition(".")[0] not in self.fork_unsafe]
        # The template also serves workers whose parents have not given torch that accelerator.
        provider = accelerator.provider()
        wanted = [name for name in wanted if name != provider]
        packages = {name.partition(".")[0] for name in (*wanted, *ownership.user_modules())}
        files = {name: ownership.source_file(sys.modules[name]) for name in packages if name in sys.modules}
        surroundings = (
            process_state.environment_as_inherited(),
            process_state.search_path(),
            process_state.working_directory(),
            sys.argv[:],
        )
        return ImportRequest(wanted, *surroundings, files)

    def fork_all(
        self, workers: list[Worker], modules: list[str], count: int, blas: int | None, *, is_checked: bool
    ) -> None:
        """Adds workers from the template, which is replaced as need be. It gives up on one that keeps dying.

        `is_checked` says that the current one has just forked a worker for these modules.
        """
        checked = self.current if is_checked else None
        failures = 0
        while len(workers) < count and failures < 3 and start_path() == "template":
            template = self.get()
            request = None if template is checked else self.request(imports.libraries(modules))
            workers.append(worker := Worker())
            if (outdated := template.fork(worker, TemplateRequest(request, blas))) is None:
                checked = template
                continue
            workers.pop().close()
            if outdated.unsafe_package is None:  # The next template leaves an unsafe package out, which is progress.
                failures += 1
            self.replace(outdated)


def templates() -> Templates:
    return _context.process.state(Templates)


@atexit.register
def _disown_templates() -> None:
    """Keeps `subprocess` from warning that the templates have not been waited for. They end with this process."""
    for template in filter(None, (templates().current, *templates().retired)):
        if template.child is not None:
            template.child.returncode = 0


def _forget_templates() -> None:
    _disown_templates()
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
