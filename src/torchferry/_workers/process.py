"""Makes a worker into a `multiprocessing` process, as the user's code and its libraries expect it to be."""

import dataclasses
import multiprocessing.process
import multiprocessing.resource_tracker
import sys
from collections.abc import Callable
from typing import Any

from torchferry._compat import processes
from torchferry._compat.processes import WorkerProcess as WorkerProcess
from torchferry._compat.processes import refuse_while_running_main as refuse_while_running_main
from torchferry._workers.worker import WorkerContext


def tracker_descriptors() -> list[int]:
    """Returns the pipe to the parent's resource tracker, which removes the shared memory of a killed worker."""
    return [] if sys.platform == "win32" else [multiprocessing.resource_tracker.getfd()]  # type: ignore[list-item]


@dataclasses.dataclass(frozen=True)
class ProcessIdentity:
    """What a worker needs in order to be `multiprocessing.current_process()`."""

    attributes: dict[str, Any]
    default_start_method: str | None

    @classmethod
    def of(cls, process: multiprocessing.process.BaseProcess) -> "ProcessIdentity":
        return cls(processes.identity_of(process), multiprocessing.get_start_method(allow_none=True))

    def apply(self, worker_ctx: WorkerContext) -> None:
        """Takes on the identity. This must precede the user's code, which may make locks or use a manager."""
        processes.set_identity(multiprocessing.current_process(), self.attributes, whole=False)
        multiprocessing.set_start_method(self.default_start_method, force=True)
        if sys.platform != "win32":
            processes.use_resource_tracker(worker_ctx.descriptors.pop(0))

    def run(self, target: Callable[[], object], worker_ctx: WorkerContext) -> int:
        """Calls `target` as `multiprocessing` would in a new process, and returns the exit code."""
        process = WorkerProcess(target=target)
        processes.set_identity(process, self.attributes, whole=True)
        return processes.bootstrap(process, worker_ctx.parent.fileno())
