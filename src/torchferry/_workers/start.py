"""Starts workers in one of the three ways, and hands them their work."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Sequence

from torchferry._pickling import bulk
from torchferry._pickling.packing import Payload
from torchferry._sending import checked
from torchferry._workers import fork_safety, ipc, threads
from torchferry._workers.dispatcher import Dispatcher
from torchferry._workers.handle import Worker
from torchferry._workers.interpreter import start_python
from torchferry._workers.process_state import StartState
from torchferry._workers.template import client
from torchferry._workers.worker import Role, StartMessage


def fork_obstacle(*, for_loader: bool = False) -> checked.ForkObstacle:
    """Returns the function that `checked.pack` calls to learn why this process must not be forked, if it must not."""

    def find(any_threads: bool) -> str | None:
        if os.environ.get("TORCHFERRY_START") == "fresh":
            return "TORCHFERRY_START is set to fresh"
        return fork_safety.obstacle(for_loader=for_loader, any_threads=any_threads)

    return find


class Siblings:
    """The work that is done only once for workers that start one after another, as a loader's do.

    It is valid only while none of the user's code runs in between, since that could change the process or the data.
    """

    def __init__(self) -> None:
        #: The workers' bulk data, which is encoded once.
        self.tables: dict[int, bulk.Table] = {}
        #: The checks that the template has passed.
        self.checked: set[object] = set()

    @functools.cached_property
    def state(self) -> StartState:
        return StartState()


def start_workers(
    payload: Payload, roles: Sequence[Role], dispatcher: Dispatcher, siblings: Siblings | None = None
) -> list[Worker]:
    """Starts a worker for each role. All get the one payload, and report to `dispatcher`."""
    siblings = siblings or Siblings()
    modules = [*payload.ctx.modules, type(roles[0]).__module__, *roles[0].imports]
    state = siblings.state
    if state.script is not None:
        modules.append("__main__")
    workers: list[Worker] = []
    try:
        if payload.is_for_forks:
            importlib.import_module("torchferry._workers.forking").fork_all(workers, len(roles), payload.ctx)
        else:
            client.fork_all(workers, len(roles), modules, threads.for_worker(roles[0].thread_count()), siblings.checked)
        while len(workers) < len(roles):
            workers.append(worker := Worker())
            worker.child = start_python("worker", worker.far_ends, state.process.environment)
            worker.started(worker.child.pid)
        streams = state.process.stream_descriptors()
        for worker, role in zip(workers, roles, strict=True):
            dispatcher.connect(worker)
            with contextlib.suppress(ConnectionError):  # The worker has died. Whoever waits for it will report that.
                descriptors = [*dispatcher.fork_socket(), *streams, *payload.descriptors, *role.descriptors()]
                ipc.send(worker.connection, StartMessage(state, role, len(payload.descriptors)), descriptors)
    except BaseException:
        for worker in workers:
            worker.close()
        raise
    return workers
