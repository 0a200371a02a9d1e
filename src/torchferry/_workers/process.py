"""Makes workers into `multiprocessing` processes, on both sides. All use of its private names for that is here."""

from __future__ import annotations

import dataclasses
import multiprocessing
import multiprocessing.context
import multiprocessing.process
import multiprocessing.resource_tracker
import multiprocessing.spawn
import os
import random
import sys
from collections.abc import Callable
from typing import Any

from torchferry._workers.worker import WorkerContext

_tracker: Any = getattr(multiprocessing.resource_tracker, "_resource_tracker", None)


def refuse_while_running_main() -> None:
    multiprocessing.spawn._check_not_importing_main()  # type: ignore[attr-defined]


def tracker_descriptors() -> list[int]:
    """The parent's resource tracker, which removes the semaphores and shared memory that a killed worker leaves."""
    return [] if sys.platform == "win32" else [multiprocessing.resource_tracker.getfd()]  # type: ignore[list-item]


@dataclasses.dataclass(frozen=True)
class ProcessIdentity:
    """What a worker needs in order to be `multiprocessing.current_process()`."""

    attributes: dict[str, Any]
    default_start_method: str | None

    @classmethod
    def of(cls, process: multiprocessing.process.BaseProcess) -> ProcessIdentity:
        found = {name: vars(process)[name] for name in ("_identity", "_name", "_parent_pid", "_parent_name", "_config")}
        found["_config"] = found["_config"] | {"authkey": bytes(process.authkey)}
        return cls(found, multiprocessing.get_start_method(allow_none=True))

    def apply(self, worker_ctx: WorkerContext) -> None:
        """Comes before the script's top level and the unpacking, which may both make locks or reach a manager."""
        current = multiprocessing.current_process()
        current.name, current.authkey = self.attributes["_name"], self.attributes["_config"]["authkey"]
        multiprocessing.set_start_method(self.default_start_method, force=True)
        if sys.platform != "win32":
            _tracker._fd = worker_ctx.descriptors.pop(0)

    def run(self, target: Callable[[], object], worker_ctx: WorkerContext) -> int:
        process = WorkerProcess(target=target)
        vars(process).update(self.attributes)
        process.authkey = self.attributes["_config"]["authkey"]
        return bootstrap(process, worker_ctx)


class WorkerProcess(multiprocessing.process.BaseProcess):
    """A process that leaves the default start method as it was in the parent."""

    _start_method = None


def bootstrap(process: Any, worker_ctx: WorkerContext) -> int:
    """Runs `process` as `multiprocessing` would in a child, and returns its exit code."""
    process._after_fork = lambda: None  # nothing here was inherited: it was all made, or unpacked, in this process
    return int(process._bootstrap(worker_ctx.parent.fileno()))


def started_as(process: Any, popen: object) -> None:
    """Enters `process` among this one's children, with `popen` for a worker that is already running."""
    process._Popen = lambda _: popen
    try:
        process.start()
    finally:
        del process._Popen


def call_of(process: Any) -> tuple[Callable[..., object] | None, tuple[object, ...], dict[str, object]]:
    return process._target, process._args, process._kwargs


def reseed() -> None:
    """Forks of the template would all draw the same numbers."""
    random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(int.from_bytes(os.urandom(4), "little"))
