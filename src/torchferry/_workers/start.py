"""Starts workers, from the template or as new interpreters, and hands them their work."""

import contextlib
import importlib.util
import os
from collections.abc import Sequence

from torchferry._pickling.packing import Payload
from torchferry._transport import checked
from torchferry._workers import fork_safety, ipc, threads
from torchferry._workers.dispatcher import Dispatcher
from torchferry._workers.handle import Worker
from torchferry._workers.interpreter import start_python
from torchferry._workers.shared_data import SharedData
from torchferry._workers.worker import Role, StartMessage


def fork_obstacle(*, for_loader: bool = False) -> checked.ForkObstacle:
    """What `checked.pack` asks before it lets workers inherit an object."""

    def find(any_threads: bool) -> str | None:
        if os.environ.get("TORCHFERRY_START") == "fresh":
            return "TORCHFERRY_START is set to fresh"
        return fork_safety.obstacle(for_loader=for_loader, any_threads=any_threads)

    return find


def start_workers(
    payload: Payload, roles: Sequence[Role], dispatcher: Dispatcher, shared: SharedData | None = None
) -> list[Worker]:
    """Starts a worker for each role. All get the one payload, and report to `dispatcher`.

    `shared` is for workers that start together with those of other payloads.
    """
    if shared is None:
        with contextlib.closing(SharedData(is_for_one=len(roles) == 1)) as shared:
            return start_workers(payload, roles, dispatcher, shared)
    modules = [*payload.ctx.modules, type(roles[0]).__module__, *roles[0].imports]
    process = shared.process()
    if process.script is not None:
        modules.append("__main__")
    workers: list[Worker] = []
    try:
        if payload.ctx.inherited:
            importlib.import_module("torchferry._workers.forking").fork_all(workers, len(roles), payload.ctx.inherited)
        else:
            shared.fork_all(workers, payload, modules, len(roles), threads.for_worker(roles[0].thread_count()))
        while len(workers) < len(roles):
            workers.append(worker := Worker())
            worker.child = start_python("worker", worker.far_ends, process.environment)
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
