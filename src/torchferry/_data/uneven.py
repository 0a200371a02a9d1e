"""Turns a collective in a step that some ranks do not have into an error. It would hang, or be matched with another."""

import gc
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.algorithms import Join

from torchferry import _context
from torchferry._compat import control_flow, distributed
from torchferry._util import objects


class _WatchedSteps:
    def __init__(self) -> None:
        self.steps: list[UnevenStep] = []
        self.stop: Callable[[], None] | None = None

    def check(self, group: Any) -> None:
        for step in self.steps:
            step.check(group)


class UnevenStep:
    """Watches the body of the loop that is asking for a batch at this moment, until it is closed."""

    def __init__(self, name: str, idle_ranks: Callable[[], list[int]]) -> None:
        """`idle_ranks` gives those that have no batch for the present step."""
        self._name, self._idle_ranks, self._thread = name, idle_ranks, threading.get_ident()
        frame = inspect.currentframe()
        # A helper or a prefetcher that is in no loop has returned by the time that the step runs.
        while frame is not None and (
            _passes_batches_on(frame) or not control_flow.loop_around(frame.f_code, frame.f_lasti)
        ):
            frame = frame.f_back
        # The frame itself would keep the loop's iterator, and so this object, alive.
        self._frame = frame and (id(frame), frame.f_code)
        self._loop = frozenset() if frame is None else control_flow.loop_around(frame.f_code, frame.f_lasti)
        (watched := _context.process.state(_WatchedSteps)).steps.append(self)
        watched.stop = watched.stop or distributed.before_collectives(watched.check)

    def close(self) -> None:
        (watched := _context.process.state(_WatchedSteps)).steps.remove(self)
        if not watched.steps and watched.stop is not None:
            watched.stop()
            watched.stop = None

    def check(self, group: Any) -> None:
        """A loop that counts its steps never asks for the end, and may go on to a collective that all ranks enter."""
        top = sys._current_frames().get(self._thread)
        frames = (frame for frame, _ in traceback.walk_stack(top)) if top else ()
        if not any((id(each), each.f_code) == self._frame and each.f_lasti in self._loop for each in frames):
            return
        is_listed = group in distributed.all_groups()
        idle = [rank for rank in self._idle_ranks() if is_listed and rank in dist.get_process_group_ranks(group)]
        if idle and not objects.instances(Join, gc.get_objects()):  # under which idle ranks do take part
            raise RuntimeError(
                f"Rank {_context.rank()} has entered a collective in a step that ranks {idle} do not have, because the "
                f"batches of this {self._name} do not divide evenly and the pass yields each only once. Move the "
                "collective to after the loop, or collect the outputs with torchferry.gather(). For a loop that "
                "trains, or that needs a collective in each step, use shard(loader, uneven='pad') or uneven='drop'."
            )


def _passes_batches_on(frame: Any) -> bool:
    is_ours = frame.f_globals.get("__name__", "").startswith("torchferry.")
    return bool(is_ours or (frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_code.co_name != "<genexpr>"))
