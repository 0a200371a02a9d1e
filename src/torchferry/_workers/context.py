"""`get_context`: a `multiprocessing` context whose processes start, and whose channels carry, through torchferry."""

from __future__ import annotations

import dataclasses
import multiprocessing.context
import multiprocessing.process
import sys
from typing import Any

from torchferry import _context
from torchferry._diagnosis import CrossingError
from torchferry._pickling.pack_context import Route
from torchferry._transport import checked
from torchferry._workers import channels, errors, process, start
from torchferry._workers.handle import Worker
from torchferry._workers.popen import Popen, WorkerGroup
from torchferry._workers.worker import Role, WorkerContext


@dataclasses.dataclass(frozen=True)
class NotUnpacked:
    """A worker's report that its payload would not unpack. The parent, which has the objects, can say where."""

    raised: errors.CapturedError


@dataclasses.dataclass(frozen=True)
class Unpacked:
    """A worker's report that there is nothing to explain, so that the parent need not hold on to what it sent."""


@dataclasses.dataclass(frozen=True)
class DropInRole(Role):
    """Runs the `Process` that is the payload."""

    identity: process.ProcessIdentity

    def descriptors(self) -> list[int]:
        return process.tracker_descriptors()

    def unpack(self, worker_ctx: WorkerContext) -> Any:
        process.reseed()
        return checked.unpack_file(worker_ctx.payload, before=lambda: worker_ctx.state.run_main(replace_handlers=False))

    def run(self, worker_ctx: WorkerContext) -> int:
        self.identity.apply(worker_ctx)
        try:
            child = self.unpack(worker_ctx)
        except CrossingError as error:
            worker_ctx.link.report(NotUnpacked(errors.CapturedError.capture(error)))
            return 1
        worker_ctx.link.report(Unpacked())
        return process.bootstrap(child, worker_ctx)


def start_process(child: multiprocessing.process.BaseProcess) -> Popen:
    """The `_Popen` of torchferry's processes, and under `install` that of the stock ones."""
    process.refuse_while_running_main()
    twin = object.__new__(type(child))  # the process as it is packed: once it has started, it drops its target
    vars(twin).update(vars(child))

    def hear(worker: Worker, event: NotUnpacked | Unpacked, descriptors: list[int]) -> None:
        if isinstance(event, NotUnpacked):
            error = event.raised.rebuild()
            if isinstance(error, CrossingError):
                error = checked.explain_unpacking(error, twin, Route.PROCESS, lambda: _roots(twin))
            print(f"Process {twin.name}:\n{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        vars(twin).clear()

    start.prepare()
    payload = checked.pack(child, Route.PROCESS, lambda: _roots(child), unsendable=_context.process.unsendable)
    group = WorkerGroup(hear)
    group.start(payload, [DropInRole(process.ProcessIdentity.of(child))])
    group.serve_in_background()
    return Popen(group, group.workers[0])


def _roots(child: multiprocessing.process.BaseProcess) -> dict[str, object]:
    target, args, kwargs = process.call_of(child)
    return (checked.argument_roots(target, args, kwargs) if target else {}) | {"process": child}


class FerryProcess(process.WorkerProcess):
    _Popen = staticmethod(start_process)


class FerryContext(channels.Factories, multiprocessing.context.SpawnContext):
    """Its start method is called "spawn", which tells libraries the truth: nothing of the parent is inherited."""

    Process = FerryProcess  # type: ignore[assignment]

    def __reduce__(self) -> tuple[object, ...]:
        return get_context, ()


_CONTEXT = FerryContext()


def get_context() -> multiprocessing.context.SpawnContext:
    """A `multiprocessing` context, for `Process`, `Pool`, `ProcessPoolExecutor` and `DataLoader`."""
    return _CONTEXT
