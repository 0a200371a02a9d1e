"""`get_context`: a `multiprocessing` context whose processes start, and whose channels send, through torchferry."""

import contextlib
import dataclasses
import functools
import importlib
import multiprocessing.context
import multiprocessing.process
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torchferry import _context
from torchferry._compat import processes
from torchferry._devices import rng
from torchferry._diagnosis import CrossingError
from torchferry._dropins import channels
from torchferry._pickling.pack_context import Route
from torchferry._sending import checked
from torchferry._util import objects
from torchferry._workers import errors, ipc, process, start
from torchferry._workers.dispatcher import Dispatcher, Listener
from torchferry._workers.handle import Worker
from torchferry._workers.template import warming
from torchferry._workers.worker import Role, WorkerContext


@dataclasses.dataclass(frozen=True)
class DropInRole(Role):
    """The job of a worker whose payload is a `Process`: it runs that process."""

    identity: process.ProcessIdentity
    #: The modules that a forkserver would have imported.
    preload: Sequence[str] = dataclasses.field(default=(), kw_only=True)

    def descriptors(self) -> list[int]:
        return process.tracker_descriptors()

    def unpack(self, worker_ctx: WorkerContext) -> Any:
        """Returns the payload. If it cannot be unpacked, this tells the parent why, and exits."""
        rng.seed_from_entropy()
        state = worker_ctx.state
        for name in self.preload:
            with contextlib.suppress(ImportError):  # as the forkserver does
                importlib.import_module(name)
        try:
            return checked.unpack_file(worker_ctx.payload, before=lambda: state.run_main(is_rank=False))
        except CrossingError as error:
            worker_ctx.link.report(errors.CapturedError.capture(error))
            sys.exit(1)

    def run(self, worker_ctx: WorkerContext) -> int:
        self.identity.apply(worker_ctx)
        child = self.unpack(worker_ctx)
        worker_ctx.link.report(None)  # until this report, the parent keeps what it sent, to find the path of an error
        return processes.bootstrap(child, worker_ctx.parent.fileno())


class _StartingLoaders(weakref.WeakKeyDictionary[object, start.Siblings]):
    """The loaders that have started some of their workers, and have more to start."""


def _siblings_of(obj: object) -> start.Siblings:
    """Returns what this start shares with the other workers of the same loader, if `obj` is a loader's worker.

    A loader starts its workers one by one. None of the user's code runs in between, so the dataset cannot change.
    """
    if (place := processes.place_in_loader(obj)) is None:
        return start.Siblings()
    (loader, is_last), starting = place, _context.process.state(_StartingLoaders)
    return starting.pop(loader, start.Siblings()) if is_last else starting.setdefault(loader, start.Siblings())


class WorkerGroup:
    """The workers of one start. A thread relays their output and makes their calls until all have ended."""

    def __init__(self, obj: object, roots: checked.Roots, roles: Sequence[Role], listener: Listener) -> None:
        """Starts a worker with `obj` for each role. It is packed once, unless it can be unpacked only once."""
        warming.prepare()
        obstacle = start.fork_obstacle(for_loader=processes.is_loader_worker(obj))
        self.workers: list[Worker] = []
        self._dispatcher = Dispatcher(listener)
        self._payloads = contextlib.ExitStack()
        self._server: threading.Thread | None = None
        unsendable = _context.process.unsendable
        pack = functools.partial(checked.pack, obj, Route.PROCESS, roots, unsendable=unsendable, fork_obstacle=obstacle)
        try:
            siblings = _siblings_of(obj)
            while left := roles[len(self.workers) :]:
                payload = self._payloads.enter_context(contextlib.closing(pack(tables=siblings.tables)))
                now = left[:1] if payload.ctx.single_use else left
                self.workers += start.start_workers(payload, now, self._dispatcher, siblings)
                payload.sent()
        except BaseException:
            self._close()
            for worker in self.workers:
                worker.close()
            raise
        self._drained = {worker: threading.Event() for worker in self.workers}

    def serve_in_background(self) -> None:
        self._server = threading.Thread(target=self.serve, name="torchferry-relay", daemon=True)
        self._server.start()

    def serve(self, until: Callable[[Worker], bool] = lambda worker: False) -> None:
        """Returns when all workers have ended, or one that `until` accepts has."""
        while running := [worker for worker, drained in self._drained.items() if not drained.is_set()]:
            self._dispatcher.serve(None, running)
            for worker in [worker for worker in running if worker.sentinel.closed or ipc.is_ready(worker.sentinel)]:
                worker.wait()
                self._dispatcher.drain(worker)
                if all(drained.is_set() or other is worker for other, drained in self._drained.items()):
                    self._close()
                self._drained[worker].set()
                if until(worker):
                    return

    def _close(self) -> None:
        with self._payloads:
            self._dispatcher.close()

    def wait_until_drained(self, worker: Worker) -> None:
        """Waits until the last messages of a worker that has ended are relayed."""
        if self._server is not None and threading.current_thread() is not self._server:
            # Bounded, since the caller may be a finalizer that runs while its thread holds a log handler's lock.
            self._drained[worker].wait(5)
            if all(drained.is_set() for drained in self._drained.values()):
                self._server.join(5)


class Popen:
    """A running worker, with the methods that `multiprocessing` expects of its own `Popen` classes."""

    def __init__(self, group: WorkerGroup, worker: Worker) -> None:
        self._group, self._worker = group, worker
        self._parent = os.getpid()
        self.pid = worker.pid
        self.returncode: int | None = None
        self.sentinel = processes.windows_handle(worker.child) if os.name == "nt" else worker.sentinel.fileno()
        self.interrupt = functools.partial(worker.signal, signal.SIGINT)
        self.terminate = functools.partial(worker.signal, signal.SIGTERM)
        self.kill, self.close = worker.kill, worker.close

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None and os.getpid() == self._parent and self._worker.wait(timeout) is not None:
            self._group.wait_until_drained(self._worker)
            self.returncode = self._worker.exitcode
        return self.returncode

    def poll(self, flag: int = 0) -> int | None:
        return self.wait(0)


def start_process(child: multiprocessing.process.BaseProcess) -> Popen:
    """Starts the worker for one of torchferry's processes, and under `install` for a standard one."""
    processes.refuse_while_running_main()
    sent = objects.duplicate(child)  # A process drops its target once it has started.

    def on_report(worker: Worker, report: errors.CapturedError | None, descriptors: list[int]) -> None:
        if report is not None:
            error = report.rebuild()
            if isinstance(error, CrossingError):
                error = checked.explain_unpacking(error, sent, Route.PROCESS, lambda: _roots(sent))
            print(f"Process {sent.name}:\n{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        vars(sent).clear()

    preload = processes.preload_for(processes.start_method_of(child, fix=False))
    role = DropInRole(process.ProcessIdentity.of(child), preload=preload)
    group = WorkerGroup(child, lambda: _roots(child), [role], on_report)
    group.serve_in_background()
    return Popen(group, group.workers[0])


def _roots(child: multiprocessing.process.BaseProcess) -> dict[str, object]:
    """Returns the objects from which the paths in an error start, by name."""
    target, args, kwargs = processes.call_of(child)
    return (checked.argument_roots(target, args, kwargs) if target else {}) | {"process": child}


class FerryProcess(processes.WorkerProcess):
    """A `multiprocessing.Process` that starts through torchferry."""


processes.start_with(FerryProcess, start_process)


class FerryContext(channels.ChannelFactories, multiprocessing.context.SpawnContext):
    """The context that `get_context` returns.

    It calls its start method "spawn", which tells libraries not to count on inheriting anything from the parent.
    """

    Process = FerryProcess  # type: ignore[assignment]

    def __reduce__(self) -> tuple[object, ...]:
        return get_context, ()


_CONTEXT = FerryContext()


def get_context() -> multiprocessing.context.SpawnContext:
    """Returns a `multiprocessing` context, for `Process`, `Pool`, `ProcessPoolExecutor` and `DataLoader`.

    Its processes start in clean workers, as with the `spawn` start method. They take lambdas, local classes and open
    files, and so do its pipes, queues and managers where the object needs no file descriptor. `Process.start` raises
    `CrossingError` for an object that cannot be sent.

    Example:
        ```python
        with torchferry.get_context().Pool(2) as pool:
            squares = pool.map(lambda x: x * x, range(10))
        ```
    """
    return _CONTEXT
