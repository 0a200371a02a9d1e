"""Starts workers, from the template or as new interpreters, and hands them their work."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Iterable, Sequence

from torchferry._pickling import names
from torchferry._pickling.packing import Payload
from torchferry._workers import interpreter, ipc, preload, state, threads
from torchferry._workers.dispatcher import Dispatcher
from torchferry._workers.handle import Worker
from torchferry._workers.templates import Request, Template, TemplateLost
from torchferry._workers.worker import Role, Start

_log = logging.getLogger("torchferry")
_lock = threading.RLock()
_template: Template | None = None
_retired: list[Template] = []
#: What `warm` was asked for. A template that replaces another imports these again.
_wanted: dict[str, None] = {}


def start_path() -> str:
    """How workers start here: "template" or "fresh"."""
    chosen = os.environ.get("TORCHFERRY_START") or "template"
    if chosen not in ("template", "fresh"):
        raise ValueError(f"TORCHFERRY_START must be 'template' or 'fresh', not {chosen!r}")
    return chosen if sys.platform == "linux" and "torch" not in preload.unfit else "fresh"


def warm(*modules: str) -> None:
    """Starts the template process in the background, with torch and the named modules imported.

    Call it early, and the first launch will not have to wait for those imports.
    """
    for name in modules:
        if not isinstance(name, str):
            raise TypeError(f"warm() takes the names of modules, such as 'transformers', not a {type(name).__name__}")
        package = name.partition(".")[0]
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    with _lock:
        _wanted.update(dict.fromkeys((*preload.TORCH, *modules)))
        if start_path() == "template":
            _current_template().prepare(_request([]))


def prepare() -> None:
    """Has a template start importing, if there is none, so that it does so while the caller packs."""
    with _lock:
        before = _template
        if start_path() == "template" and (template := _current_template()) is not before:
            template.prepare(_request([]))


def _request(modules: Iterable[str]) -> Request:
    wanted = [*(preload.TORCH if "torch" in sys.modules else ()), *_wanted, *preload.libraries(modules)]
    wanted = [name for name in wanted if name.partition(".")[0] not in preload.unfit]
    packages = {name.partition(".")[0] for name in (*wanted, *names.user_modules())}
    files = {name: names.source_file(sys.modules[name]) for name in packages if name in sys.modules}
    return Request(wanted, state.environment_as_inherited(), interpreter.search_path(), files)


def _current_template() -> Template:
    global _template
    if _template is not None and not _template.is_usable():
        _retire()
    _retired[:] = [old for old in _retired if not old.has_ended()]
    if _template is None:
        _template = Template.start(state.environment_as_inherited())
    return _template


def _retire() -> None:
    global _template
    if _template is not None:
        _template.requests.close()
        _retired.append(_template)
        _template = None


def share_template(pid: int, requests: ipc.Connection) -> None:
    """In a worker: the template that forked it forks its workers too."""
    global _template
    _template = Template(pid, requests)


@atexit.register
def _disown_templates() -> None:
    """They end with their parent. `subprocess` would warn that they have not been waited for."""
    for template in filter(None, (_template, *_retired)):
        if template.child is not None:
            template.child.returncode = 0


def _forget_template() -> None:
    global _lock, _template
    _disown_templates()
    _lock, _template = threading.RLock(), None
    _retired.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_template)


def _fork_all(workers: list[Worker], modules: list[str], count: int, blas_threads: int | None) -> None:
    """Adds workers from the template, which is replaced as need be. It gives up on one that keeps dying."""
    request: Request | None = _request(modules)
    setbacks = 0
    while len(workers) < count and setbacks < 3 and start_path() == "template":
        worker = Worker()
        try:
            outdated = _current_template().fork(worker, request, blas_threads)
        except TemplateLost:
            setbacks += 1
        except BaseException:
            worker.close()
            raise
        else:
            if outdated is None:
                workers.append(worker)
                request = None
                continue
            _log.debug("The template is replaced: %s.", outdated.reason)
            if outdated.spoiled_by is None:
                setbacks += 1
            else:
                preload.unfit.add(outdated.spoiled_by)
        worker.close()
        _retire()
        request = _request(modules)


def start_workers(payload: Payload, roles: Sequence[Role], dispatcher: Dispatcher) -> list[Worker]:
    """Starts a worker for each role. All get the one payload, and report to `dispatcher`."""
    modules = [*payload.ctx.modules, *(type(role).__module__ for role in roles[:1]), *roles[0].imports]
    process = state.ProcessState.capture()
    if process.script is not None:
        modules.append("__main__")
    workers: list[Worker] = []
    try:
        with _lock:
            _fork_all(workers, modules, len(roles), threads.for_worker(roles[0].thread_count()))
        while len(workers) < len(roles):
            workers.append(worker := Worker())
            worker.child = interpreter.start("torchferry._workers.worker", worker.far_ends, process.environment)
            worker.started(worker.child.pid)
        streams = process.streams.descriptors()
        for worker, role in zip(workers, roles, strict=True):
            dispatcher.connect(worker)
            with contextlib.suppress(ConnectionError):  # it has died, which whoever waits for it will report
                descriptors = [*dispatcher.fork_socket(), *streams, *payload.descriptors, *role.descriptors()]
                ipc.send(worker.connection, Start(process, role, len(payload.descriptors)), descriptors)
    except BaseException:
        for worker in workers:
            worker.close()
        raise
    return workers
