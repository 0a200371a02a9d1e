"""A rank, in its own process."""

from __future__ import annotations

import _thread
import contextlib
import dataclasses
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from torchferry import _context
from torchferry._launch import events, integrations
from torchferry._launch.local.rendezvous import Rendezvous
from torchferry._pickling.pack_context import Route
from torchferry._transport import checked
from torchferry._util import rng
from torchferry._workers import errors, imports, output, process, state, threads
from torchferry._workers.link import Link
from torchferry._workers.worker import Role, WorkerContext

#: Asks a rank for its stacks. A process that is not listening for it yet ignores it.
STACK_SIGNAL: int | None = getattr(signal, "SIGURG", None)
#: How long a rank that has returned keeps its connections for peers that are still reading from them.
_LINGER = 1.0


@dataclasses.dataclass(frozen=True)
class RankRole(Role):
    identity: process.ProcessIdentity
    place: _context.RankInfo
    rendezvous: Rendezvous
    threads: int
    depth: int
    #: The seconds between two reports of its position.
    pulse: float
    #: The file into which it dumps its stacks, on request and on a crash.
    stacks: int

    own_group: ClassVar[bool] = True

    @property
    def imports(self) -> Sequence[str]:  # type: ignore[override]
        return integrations.modules()

    def thread_count(self) -> int:
        return self.threads

    def descriptors(self) -> list[int]:
        store = [] if self.rendezvous.fd is None else [self.rendezvous.fd]
        return [*process.tracker_descriptors(), self.stacks, *store]

    def run(self, worker_ctx: WorkerContext) -> int:
        _context.process.launch_depth = self.depth
        self.identity.apply(worker_ctx)
        stacks = worker_ctx.descriptors.pop(0)
        faulthandler.enable(stacks)
        if STACK_SIGNAL is not None:
            faulthandler.register(STACK_SIGNAL, stacks)
        return self.identity.run(lambda: self._work(worker_ctx), worker_ctx)

    def _work(self, worker_ctx: WorkerContext) -> None:
        link, unpacking, pid = worker_ctx.link, True, os.getpid()
        link.report(events.Ready())
        _thread.start_new_thread(_report_positions, (link, threading.get_ident(), self.pulse))
        try:
            self._settle(worker_ctx.state)
            call = checked.unpack_file(worker_ctx.payload, before=lambda: self._prepare(worker_ctx))
            unpacking = False
            result = call()
            payload = checked.pack(result, Route.RESULT, lambda: events.roots(result))
        except BaseException as error:
            if os.getpid() != pid:  # a fork that the user's code made is leaving
                raise
            now, exited = time.monotonic(), isinstance(error, SystemExit)
            output.flush()
            code = repr(error.code) if isinstance(error, SystemExit) else None
            link.report(events.Failed(now, errors.CapturedError.capture(error), unpacking, code, exited))
            sys.exit(1)
        output.flush()
        # A peer that waits for this rank in a collective finds the connection closed when the time is up.
        all_returned = link.exchange(events.Returned(), payload.descriptors, _LINGER)
        if all_returned and dist.is_initialized() and "nccl" in str(dist.get_backend()):
            dist.destroy_process_group()
        payload.close()

    def _settle(self, parent: state.ProcessState) -> None:
        _context.process.rank = self.place
        for name in [name for name in os.environ if name.startswith("TORCHELASTIC_")]:
            del os.environ[name]  # they are about the parent's group
        state.override_environment(self.place.variables() | self.rendezvous.variables())
        imports.update_cached_ranks(self.place.rank)
        threads.share(self.threads, parent)
        if _context.device().type == "cuda":
            torch.cuda.set_device(_context.device())

    def _prepare(self, worker_ctx: WorkerContext) -> None:
        def join() -> None:
            self.rendezvous.join(self.place, next(iter(worker_ctx.descriptors), None))

        rng.seed_from_entropy()
        integrations.become_rank()  # for as long as the process lives
        with integrations.before_group(join):
            worker_ctx.state.run_main(replace_handlers=True)
        if not dist.is_initialized():
            join()


def _report_positions(link: Link, thread: int, pulse: float) -> None:
    with contextlib.suppress(OSError, KeyError):
        while True:
            time.sleep(pulse)
            calls = traceback.walk_stack(sys._current_frames()[thread])
            stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in calls]
            link.report(events.Position(stack[::-1], collectives_entered()))


def collectives_entered() -> int:
    """Also counts those that native code starts, as DDP does in `backward`, and that a stack would not show."""
    group: Any = dist.group.WORLD
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # no group at present, or a backend that does not count
        return 0
