"""The drop-in for `torch.multiprocessing.spawn`."""

import dataclasses
import functools
import importlib
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch.multiprocessing.spawn import ProcessContext, ProcessExitedException, ProcessRaisedException

from torchferry._compat import processes
from torchferry._dropins import context
from torchferry._pickling.pack_context import Route
from torchferry._sending import checked
from torchferry._workers import errors, process, threads
from torchferry._workers.worker import WorkerContext

_torch: Any = importlib.import_module("torch.multiprocessing.spawn")  # as an attribute, this name gives the function
_torch_start_processes: Callable[..., ProcessContext | None] = _torch.start_processes


@dataclasses.dataclass(frozen=True)
class SpawnRole(context.DropInRole):
    """The job of a worker of `spawn`: it calls `fn(index, *args)`."""

    index: int
    threads: int

    def run(self, worker_ctx: WorkerContext) -> int:
        self.identity.apply(worker_ctx)
        threads.share(self.threads, worker_ctx.state)
        return self.identity.run(lambda: self._call(worker_ctx), worker_ctx)

    def _call(self, worker_ctx: WorkerContext) -> None:
        try:
            fn, args = self.unpack(worker_ctx)
            fn(self.index, *args)
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt) and not processes.spawn_reports_an_interrupt():
                return
            worker_ctx.link.report(traceback.format_exc())
            sys.exit(1)


class SpawnedProcesses(ProcessContext):
    """Like torch's `ProcessContext`, but tracebacks come over the connection, not in files that others can write."""

    def __init__(self, children: list[Any], reports: dict[int, Any], explain: Callable[[Any], BaseException]) -> None:
        super().__init__(children, [""] * len(children))  # type: ignore[no-untyped-call]
        self._reports, self._explain = reports, explain

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        try:
            return bool(super().join(timeout, grace_period))
        except ProcessExitedException as error:
            if self.processes[error.error_index].pid not in self._reports:
                raise
        # Reports are in the order of their arrival. torch blames whichever exit it happens to see first.
        pid, report = next(iter(self._reports.items()))
        if isinstance(report, errors.CapturedError):
            raise self._explain(report.rebuild())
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
    """Calls `fn(i, *args)` in `nprocs` processes, as `torch.multiprocessing.spawn` does.

    Unlike torch's, it takes lambdas, closures, local classes, locks and open files.

    Example:
        ```python
        totals = torch.zeros(2)  # CPU tensors are shared with the workers, as in torch
        torchferry.spawn(lambda i, step: totals[i].add_(step), args=(5,), nprocs=2)
        ```

    Args:
        fn: The function to call. Its first argument is the index of the process.
        args: Its other arguments.
        nprocs: The number of processes.
        join: Whether to wait until all of them have ended.
        daemon: Whether they are daemonic.
        start_method: `"spawn"` and `"forkserver"` both start through torchferry. `"fork"` is left to torch.

    Returns:
        None, or with `join=False` a `torch.multiprocessing.ProcessContext`.

    Raises:
        CrossingError: `fn` or `args` holds an object that cannot be sent.
        torch.multiprocessing.ProcessRaisedException: `fn` raised an exception.
        torch.multiprocessing.ProcessExitedException: A process was killed, or exited with a code other than 0.
    """
    multiprocessing.get_context(start_method)  # refuses a method that does not exist
    if start_method == "fork":
        return _torch_start_processes(fn, args, nprocs, join, daemon, start_method)
    processes.refuse_while_running_main()
    if multiprocessing.current_process().daemon:
        raise AssertionError("daemonic processes are not allowed to have children")

    roots = functools.partial(checked.argument_roots, fn, args, skip=1)
    explain = functools.partial(checked.explain_unpacking, obj=(fn, args), route=Route.PROCESS, roots=roots)
    reports: dict[int, object] = {}
    children = [context.FerryProcess(daemon=daemon) for _ in range(nprocs)]
    count = threads.threads_for(max(1, nprocs))
    identities, preload = map(process.ProcessIdentity.of, children), processes.preload_for(start_method)
    roles = [SpawnRole(identity, index, count, preload=preload) for index, identity in enumerate(identities)]
    group = context.WorkerGroup((fn, args), roots, roles, lambda worker, sent, _: reports.update({worker.pid: sent}))
    for child, worker in zip(children, group.workers, strict=True):
        processes.mark_started(child, context.Popen(group, worker))

    running = SpawnedProcesses(children, reports, explain)
    try:
        if join:  # calls to proxied objects run on this thread, as they do in a launch
            group.serve(until=lambda worker: worker.exitcode != 0)
    finally:
        group.serve_in_background()
    while join and not running.join():
        pass
    return None if join else running
