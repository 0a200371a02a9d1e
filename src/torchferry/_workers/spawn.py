"""The drop-in for `torch.multiprocessing.spawn`."""

from __future__ import annotations

import dataclasses
import importlib
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch.multiprocessing.spawn import ProcessContext, ProcessExitedException, ProcessRaisedException

from torchferry import _context
from torchferry._diagnosis import CrossingError
from torchferry._pickling.pack_context import Route
from torchferry._transport import checked
from torchferry._workers import context, errors, process, start, threads
from torchferry._workers.popen import Popen, WorkerGroup
from torchferry._workers.worker import WorkerContext

_torch: Any = importlib.import_module("torch.multiprocessing.spawn")  # as an attribute, that name is the function
_stock_start_processes: Callable[..., ProcessContext | None] = _torch.start_processes


@dataclasses.dataclass(frozen=True)
class SpawnRole(context.DropInRole):
    """Calls `fn(index, *args)`."""

    index: int
    threads: int

    def run(self, worker_ctx: WorkerContext) -> int:
        self.identity.apply(worker_ctx)
        threads.share(self.threads, worker_ctx.state)
        return self.identity.run(lambda: self._call(worker_ctx), worker_ctx)

    def _call(self, worker_ctx: WorkerContext) -> None:
        try:
            try:
                fn, args = self.unpack(worker_ctx)
            except CrossingError as error:
                worker_ctx.link.report(context.NotUnpacked(errors.CapturedError.capture(error)))
                sys.exit(1)
            fn(self.index, *args)
        except KeyboardInterrupt:
            pass
        except Exception:
            worker_ctx.link.report(traceback.format_exc())
            sys.exit(1)


class _Context(ProcessContext):
    """torch's own, except that tracebacks come down the line, and leave no files that others could write to."""

    def __init__(
        self, processes: list[Any], reports: dict[int, object], explain: Callable[[Any], BaseException]
    ) -> None:
        super().__init__(processes, [""] * len(processes))  # type: ignore[no-untyped-call]
        self._reports, self._explain = reports, explain

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        try:
            return bool(super().join(timeout, grace_period))
        except ProcessExitedException as error:
            if self.processes[error.error_index].pid not in self._reports:
                raise
        # Reports are in the order of their arrival. torch blames whichever exit it happens to see first.
        pid, report = next(iter(self._reports.items()))
        if isinstance(report, context.NotUnpacked):
            raise self._explain(report.raised.rebuild())
        index = [child.pid for child in self.processes].index(pid)
        message = f"\n\n-- Process {index:d} terminated with the following error:\n{report}"
        raise ProcessRaisedException(message, index, pid)


def spawn(
    fn: Callable[..., object],
    args: Sequence[object] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Calls `fn(i, *args)` in `nprocs` processes, as `torch.multiprocessing.spawn` does, with its exceptions."""
    multiprocessing.get_context(start_method)  # refuses a method that does not exist
    if start_method == "fork":
        return _stock_start_processes(fn, args, nprocs, join, daemon, start_method)
    process.refuse_while_running_main()
    if multiprocessing.current_process().daemon:
        raise AssertionError("daemonic processes are not allowed to have children")

    def roots() -> dict[str, object]:
        return checked.argument_roots(fn, tuple(args), skip=1)

    def explain(error: Any) -> BaseException:
        return checked.explain_unpacking(error, (fn, args), Route.PROCESS, roots)

    reports: dict[int, object] = {}
    group = WorkerGroup(lambda worker, report, _: reports.update({worker.pid: report}))
    children = [context.FerryProcess(daemon=daemon) for _ in range(nprocs)]
    count = threads.threads_for(max(1, nprocs))
    roles = [SpawnRole(process.ProcessIdentity.of(child), index, count) for index, child in enumerate(children)]
    start.prepare()
    while roles:
        try:
            payload = checked.pack((fn, args), Route.PROCESS, roots, unsendable=_context.process.unsendable)
        except BaseException:
            group.abandon()
            raise
        served = 1 if payload.ctx.single_use else len(roles)
        group.start(payload, roles[:served])
        del roles[:served]
    for child, worker in zip(children, group.workers, strict=True):
        process.started_as(child, Popen(group, worker))

    running = _Context(children, reports, explain)
    try:
        if join:  # calls to what was left at home run on this thread, as they do in a launch
            group.serve(until=lambda worker: worker.exitcode != 0)
    finally:
        group.serve_in_background()
    if not join:
        return running
    while not running.join():
        pass
    return None
