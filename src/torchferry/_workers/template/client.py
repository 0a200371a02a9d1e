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
    """What a process takes from its parent as it starts, and libraries size themselves by."""
    return cpython.interpreter_flags(), os.sched_getaffinity(0), os.getuid(), os.getgid(), os.getsid(0)


@dataclasses.dataclass(frozen=True)
class TemplateRequest:
    """It asks for a worker if it comes with that worker's connections, and otherwise only for the imports."""

    #: None if they have just been checked.
    imports: ImportRequest | None
    blas_threads: int | None = None


@dataclasses.dataclass
class TemplateClient:
    """A running template, as its parent or one of its workers sees it."""

    pid: int
    requests: ipc.Connection
    #: Set in the process that started it.
    child: subprocess.Popen[bytes] | None = None
    sentinel: ipc.Connection = None
    settings: object = dataclasses.field(default_factory=_inherited_settings)
    #: That of the last request for imports alone.
    environment: dict[str, str] | None = None

    def outdated(self) -> TemplateOutdated | None:
        """The template speaks unasked only to refuse a request for imports."""
        try:
            if ipc.is_ready(self.requests):
                return cast(TemplateOutdated, ipc.receive(self.requests)[0])
        except (EOFError, OSError):
            return TemplateOutdated("it has died")
        if self.settings != _inherited_settings():
            return TemplateOutdated("this process has other cores, flags or ids than it had")
        return None

    def ask_to_import(self, request: ImportRequest) -> None:
        """Does not wait, even for a template that has yet to read many such requests."""
        self.environment = request.environment
        with contextlib.suppress(OSError):  # the next request for a worker finds out
            if ipc.has_room(self.requests):
                ipc.send(self.requests, TemplateRequest(request))

    def fork(self, worker: Worker, request: TemplateRequest) -> TemplateOutdated | None:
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
        """The current template, which is started or replaced if need be."""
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
        if self.current is not None:
            self.current.requests.close()
            self.retired.append(self.current)
            self.current = None

    def request(self, libraries: Iterable[str] = ()) -> ImportRequest:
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
        self, workers: list[Worker], modules: list[str], count: int, kind: TemplateRequest, *, is_checked: bool = False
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
            if (outdated := template.fork(worker, dataclasses.replace(kind, imports=request))) is None:
                checked = template
                continue
            workers.pop().close()
            failures += outdated.unsafe_package is None
            self.replace(outdated)


def templates() -> Templates:
    return _context.process.state(Templates)


@atexit.register
def _disown_templates() -> None:
    """They end with their parent. `subprocess` would warn that they have not been waited for."""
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
    """How workers start here: "template" or "fresh"."""
    chosen = os.environ.get("TORCHFERRY_START") or "template"
    if chosen not in ("template", "fresh"):
        raise ValueError(f"TORCHFERRY_START must be 'template' or 'fresh', not {chosen!r}")
    can_fork = sys.platform == "linux" and "torch" not in templates().fork_unsafe
    return chosen if can_fork and not process_state.has_other_executable() else "fresh"
