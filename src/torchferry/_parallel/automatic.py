"""`torchferry run --nprocs`: applies `parallel` to each outermost module that is called, and sums up at exit."""

import atexit
import os
import sys
import threading
import time
import traceback
import weakref
from typing import Any

import torch
from torch import nn

from torchferry import _context
from torchferry._compat import dispatch
from torchferry._launch import devices
from torchferry._parallel import module as splitting
from torchferry._pickling.pack_context import Route
from torchferry._transport import checked


class _Depth(threading.local):
    is_inside = False


class Automatic:
    def __init__(self, nprocs: int | None, device: str | None) -> None:
        self._devices = devices.choose(nprocs, device)[0]
        self._pid, self._began, self._depth = os.getpid(), time.perf_counter(), _Depth()
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._reports: list[splitting.SplitReport] = []
        self._has_own_ranks = False

    def install(self) -> None:
        usual = nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._depth.is_inside or not self._adopt(module):
                return usual(module, *args, **kwargs)
            self._depth.is_inside = True
            try:
                return usual(module, *args, **kwargs)
            finally:
                self._depth.is_inside = False

        if _context.external_rank() is not None:
            self._leave_to_ranks()
        elif len(self._devices) > 1:
            nn.Module.__call__ = call  # type: ignore[method-assign]
            _context.process.state(checked.StartHook).before_start = self._before_start
            atexit.register(self._sum_up)

    def _adopt(self, module: nn.Module) -> bool:
        """Returns whether the call is an outermost one that has parameters."""
        if os.getpid() != self._pid or self._has_own_ranks or dispatch.is_intercepted():
            return False
        if _context.has_group() and torch.distributed.get_world_size() > 1:
            self._leave_to_ranks()
            return False
        if id(module) not in self._seen:
            if next(module.parameters(), None) is None:
                return False
            self._seen[id(module)] = module
            is_taken = isinstance(vars(module).get(dispatch.CALL_OVERRIDE), splitting.SplitCalls)
            if not is_taken and (calls := splitting.install(module, self._devices)):
                self._reports.append(calls.report)
        return True

    def _before_start(self, obj: object, route: Route, *_: object) -> None:
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
        if (route is Route.LAUNCH and splitting.__name__ not in modules) or "torchferry._workers.spawn" in modules:
            self._leave_to_ranks()

    def _leave_to_ranks(self) -> None:
        if not self._has_own_ranks and _context.rank() == 0:
            print("torchferry: this script has ranks of its own, so --nprocs leaves it to them.", file=sys.stderr)
        self._has_own_ranks = True

    def _sum_up(self) -> None:
        usage = [(path, each) for report in self._reports for path, each in report.usage.items() if each.calls]
        if os.getpid() != self._pid or (self._has_own_ranks and not usage):
            return
        share = sum(each.seconds for _, each in usage) / (time.perf_counter() - self._began)
        lines = [f"torchferry: {share:.0%} of the run's time was in calls split over {len(self._devices)} processes."]
        lines += (f"  split: {path}, {each.calls:,} call{'s' * (each.calls > 1)}" for path, each in usage)
        lines += (f"  whole: {path}, because {why}" for report in self._reports for path, why in report.reasons.items())
        if len(lines) == 1:
            lines.append("  No module with parameters was called on a batch that could be shared out.")
        print(
            *lines[:_MOST_LINES],
            *[f"  and {len(lines) - _MOST_LINES} more"] * (len(lines) > _MOST_LINES),
            sep="\n",
            file=sys.stderr,
        )


_MOST_LINES = 20
