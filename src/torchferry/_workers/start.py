"""Starts workers, from the template or as new interpreters, and hands them their work."""

import atexit
import contextlib
import dataclasses
import importlib.util
import logging
import multiprocessing.spawn
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence

import psutil

from torchferry import _context
from torchferry._compat import cpython
from torchferry._devices import accelerator
from torchferry._pickling import ownership
from torchferry._pickling.packing import Payload
from torchferry._transport import checked
from torchferry._workers import fork_safety, imports, ipc, state, threads
from torchferry._workers.dispatcher import Dispatcher
from torchferry._workers.handle import Worker
from torchferry._workers.imports import ImportRequest, TemplateOutdated
from torchferry._workers.worker import Role, StartMessage

_log = logging.getLogger("torchferry")
#: A template that has used no processor time for this long is taken to be stuck.
_STUCK_AFTER = 30.0
_PROGRAM = """\
import sys; sys.path[:] = sys.argv[2:]
from torchferry._workers import ipc, {module}; {module}.main(*(ipc.adopt(int(n)) for n in sys.argv[1].split(",")))"""


def _inherited_settings() -> object:
    """What a process takes from its parent as it starts, and libraries size themselves by."""
    return cpython.interpreter_flags(), os.sched_getaffinity(0), os.getuid(), os.getgid(), os.getsid(0)


@dataclasses.dataclass
class TemplateClient:
    """A running template, as its parent or one of its workers sees it."""

    pid: int
    requests: ipc.Connection
    #: Set in the process that started it.
    child: subprocess.Popen[bytes] | None = None
    sentinel: ipc.Connection = None
    settings: object = dataclasses.field(default_factory=_inherited_settings)

    def is_usable(self) -> bool:
        return not self.requests.closed and not ipc.is_ready(self.requests) and self.settings == _inherited_settings()

    def fork(self, worker: Worker, request: ImportRequest | None, blas_threads: int | None) -> TemplateOutdated | None:
        """Starts `worker`. Without a request, the template's imports are taken to have just been checked."""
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
        if self.current is not None and not self.current.is_usable():
            self.retire()
        self.retired = [old for old in self.retired if not old.has_ended()]
        if self.current is None:
            (requests, far_requests), (sentinel, far_sentinel) = ipc.pair(), ipc.pair()
            with far_requests, far_sentinel:
                child = _start_python("template", [far_requests, far_sentinel], state.environment_as_inherited())
            self.current = TemplateClient(child.pid, requests, child, sentinel)
        return self.current

    def retire(self) -> None:
        if self.current is not None:
            self.current.requests.close()
            self.retired.append(self.current)
            self.current = None

    def request(self, modules: Iterable[str] = ()) -> ImportRequest:
        wanted = [*(imports.TORCH if "torch" in sys.modules else ()), *self.wanted, *imports.libraries(modules)]
        wanted = [name for name in wanted if name.partition(".")[0] not in self.fork_unsafe]
        # The template also serves workers whose parents have not given torch that accelerator.
        wanted = [name for name in wanted if name != accelerator.provider()]
        packages = {name.partition(".")[0] for name in (*wanted, *ownership.user_modules())}
        files = {name: ownership.source_file(sys.modules[name]) for name in packages if name in sys.modules}
        return ImportRequest(wanted, state.environment_as_inherited(), state.search_path(), files)

    def fork_all(self, workers: list[Worker], modules: list[str], count: int, blas_threads: int | None) -> None:
        """Adds workers from the template, which is replaced as need be. It gives up on one that keeps dying."""
        request: ImportRequest | None = self.request(modules)
        failures = 0
        while len(workers) < count and failures < 3 and start_path() == "template":
            workers.append(worker := Worker())
            if (outdated := self.get().fork(worker, request, blas_threads)) is None:
                request = None
                continue
            workers.pop().close()
            _log.debug("The template is replaced: %s.", outdated.reason)
            if outdated.unsafe_package is None:
                failures += 1
            else:
                self.fork_unsafe.add(outdated.unsafe_package)
            self.retire()
            request = self.request(modules)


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
    return chosen if can_fork and not state.has_other_executable() else "fresh"


def fork_obstacle(*, for_loader: bool = False) -> checked.ForkObstacle:
    """What `checked.pack` asks before it lets workers inherit an object."""

    def find(any_threads: bool) -> str | None:
        if os.environ.get("TORCHFERRY_START") == "fresh":
            return "TORCHFERRY_START is set to fresh"
        return fork_safety.obstacle(for_loader=for_loader, any_threads=any_threads)

    return find


def warm(*modules: str) -> None:
    """Starts the template process in the background, with torch and the named modules imported.

    Call it early, and the first launch will not have to wait for those imports. Where workers start as new
    interpreters (macOS, Windows, `TORCHFERRY_START=fresh`), it only checks the names.

    Example:
        ```python
        torchferry.warm("numpy")  # returns at once
        ```

    Args:
        *modules: The names of installed modules that the workers will need.

    Raises:
        TypeError: A name is not a string.
        ModuleNotFoundError: A name's top-level package is not installed.
    """
    for name in modules:
        if not isinstance(name, str):
            raise TypeError(f"warm() takes the names of modules, such as 'transformers', not a {type(name).__name__}")
        package = name.partition(".")[0]
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    prepare(*imports.TORCH, *modules)


def prepare(*modules: str) -> None:
    """Has a new template, or any if `modules` are given, start importing, so that it does so while the caller packs."""
    state.working_directory()  # a template that started without one would fail in torch's import
    with (known := templates()).lock:
        before = known.current
        known.wanted.update(dict.fromkeys(modules))
        if start_path() == "template" and ((template := known.get()) is not before or modules):
            request = known.request()
            with contextlib.suppress(OSError):  # the next request for a worker finds out
                ipc.send(template.requests, (request, None))


def start_workers(payload: Payload, roles: Sequence[Role], dispatcher: Dispatcher) -> list[Worker]:
    """Starts a worker for each role. All get the one payload, and report to `dispatcher`."""
    modules = [*payload.ctx.modules, type(roles[0]).__module__, *roles[0].imports]
    process = state.ProcessState()
    if process.script is not None:
        modules.append("__main__")
    workers: list[Worker] = []
    try:
        if payload.ctx.inherited:
            importlib.import_module("torchferry._workers.forking").fork_all(workers, len(roles), payload.ctx.inherited)
        else:
            with templates().lock:
                templates().fork_all(workers, modules, len(roles), threads.for_worker(roles[0].thread_count()))
        while len(workers) < len(roles):
            workers.append(worker := Worker())
            worker.child = _start_python("worker", worker.far_ends, process.environment)
            worker.started(worker.child.pid)
        streams = process.stream_descriptors()
        for worker, role in zip(workers, roles, strict=True):
            dispatcher.connect(worker)
            with contextlib.suppress(ConnectionError):  # it has died, which whoever waits for it will report
                descriptors = [*dispatcher.fork_socket(), *streams, *payload.descriptors, *role.descriptors()]
                ipc.send(worker.connection, StartMessage(process, role, len(payload.descriptors)), descriptors)
    except BaseException:
        for worker in workers:
            worker.close()
        raise
    return workers


def _start_python(
    module: str, ends: Sequence[ipc.Connection], environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Runs `module.main(*ends)` in a new Python like this one: the template, or a portable worker."""
    handles = [end.fileno() for end in ends]
    python = os.fsdecode(multiprocessing.spawn.get_executable())
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    arguments = [",".join(map(str, handles)), *state.search_path(), ours]
    command = [python, *cpython.interpreter_flags(), "-c", _PROGRAM.format(module=module), *arguments]
    output = subprocess.DEVNULL if module == "template" else None
    if sys.platform == "win32":
        if not state.has_other_executable() and (real := cpython.base_executable()) != python:
            # A venv's python.exe starts the real one as a child, whose id and exit code would not be those of ours.
            command[0], environment = real, {**environment, "__PYVENV_LAUNCHER__": python}
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        info = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, startupinfo=info)
    # The mask is inherited. Without it, Ctrl-C during the imports would print a traceback from each process.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        return subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, pass_fds=handles
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
