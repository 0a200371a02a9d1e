"""Runs one call in a rank for each device. `launch` and the integrations are built on this."""

from __future__ import annotations

import contextlib
import datetime
import errno
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from torchferry import _context
from torchferry._context import RankInfo
from torchferry._diagnosis import CrossingError
from torchferry._launch import supervisor
from torchferry._launch.local import rank
from torchferry._launch.local.rendezvous import Rendezvous
from torchferry._pickling import memory_file
from torchferry._pickling.pack_context import Route
from torchferry._transport import checked
from torchferry._workers import process, start, threads
from torchferry._workers.handle import Worker

T = TypeVar("T")

#: How many launches may run inside one another. A function that launches itself would otherwise fill the machine.
MAX_NESTING = 3


def run_ranks(
    call: Callable[[], T],
    roots: checked.Roots,
    *,
    devices: Sequence[torch.device],
    backend: str,
    unsendable: checked.Unsendable = "error",
    timeout: float | None = None,
    group_timeout: datetime.timedelta | None = None,
) -> list[T]:
    """Returns what `call()` returns in each rank, where the device is chosen and the process group is ready."""
    process.refuse_while_running_main()
    if _context.process.launch_depth >= MAX_NESTING:
        raise RuntimeError(f"Launches may be nested {MAX_NESTING} deep, and no more. Does the function launch itself?")
    for part in backend.split(","):
        if not dist.is_backend_available(part.rpartition(":")[2].lower()):
            raise ValueError(f"The backend {backend!r} is not available in this build of torch.")

    def explain(error: BaseException) -> BaseException:
        return (
            checked.explain_unpacking(error, call, Route.LAUNCH, roots) if isinstance(error, CrossingError) else error
        )

    try:
        with contextlib.ExitStack() as stack:
            start.prepare()
            payload = checked.pack(call, Route.LAUNCH, roots, unsendable=unsendable)
            stack.callback(payload.close)
            rendezvous = Rendezvous.open(backend, group_timeout, stack)
            size, count = len(devices), threads.threads_for(len(devices))
            roles = []
            for number, device in enumerate(devices):
                stack.callback(os.close, stacks := memory_file.anonymous_file())
                identity = process.ProcessIdentity.of(process.WorkerProcess(name=f"Rank-{number}", daemon=False))
                place = RankInfo(number, number, size, size, str(device))
                pulse = supervisor.PATIENCE / 12
                roles.append(
                    rank.RankRole(identity, place, rendezvous, count, _context.process.launch_depth + 1, pulse, stacks)
                )

            watcher = supervisor.Supervisor(timeout, explain)
            workers: list[Worker] = []
            stack.callback(watcher.close, workers)
            workers += start.start_workers(payload, roles, watcher.dispatcher)
            payload.sent()
            return watcher.run(workers, [role.stacks for role in roles])
    except OSError as error:
        if error.errno != errno.EMFILE or "ulimit" in str(error) or getattr(error, "__notes__", None):
            raise
        advice = "Close files, or raise the limit with `ulimit -n`."
        raise OSError(errno.EMFILE, f"No file descriptors are left to start {len(devices)} ranks. {advice}") from error
