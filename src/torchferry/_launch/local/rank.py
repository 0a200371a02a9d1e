"""A rank, in its own process."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from typing import ClassVar

import torch.distributed as dist

from torchferry import _context
from torchferry._devices import accelerator, rng
from torchferry._launch import events, groups, integrations, stacks
from torchferry._launch.local.rendezvous import Rendezvous
from torchferry._launch.task import Outcome, Task
from torchferry._pickling.pack_context import Reduced, Route
from torchferry._pickling.packing import Payload
from torchferry._pickling.unpacking import gc_paused
from torchferry._transport import checked
from torchferry._workers import fork_safety, imports, output, process, state, threads
from torchferry._workers.link import Link
from torchferry._workers.worker import Role, WorkerContext
from torchferry._writeback.inventory import Inventory, Outline
from torchferry._writeback.snapshot import Snapshot


@dataclasses.dataclass(frozen=True)
class RankRole(Role):
    identity: process.ProcessIdentity
    info: _context.RankInfo
    rendezvous: Rendezvous
    threads: int
    depth: int
    #: The seconds between two reports of its position.
    pulse: float
    #: The file into which it dumps its stacks, on request and on a crash.
    stack_file: int

    own_group: ClassVar[bool] = True

    @property
    def imports(self) -> Sequence[str]:  # type: ignore[override]
        return integrations.modules()

    def thread_count(self) -> int:
        return self.threads

    def descriptors(self) -> list[int]:
        store = [] if self.rendezvous.fd is None else [self.rendezvous.fd]
        return [*process.tracker_descriptors(), self.stack_file, *store]

    def run(self, worker_ctx: WorkerContext) -> int:
        _context.process.launch_depth = self.depth
        self.identity.apply(worker_ctx)
        stack_file = worker_ctx.descriptors.pop(0)
        faulthandler.enable(stack_file)
        if stacks.SIGNAL is not None:
            faulthandler.register(stacks.SIGNAL, stack_file)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {stacks.SIGNAL})
        return self.identity.run(lambda: self._work(worker_ctx), worker_ctx)

    def _work(self, worker_ctx: WorkerContext) -> None:
        link, unpacking, pid = worker_ctx.link, True, os.getpid()
        link.report(events.Ready())
        threads.start_hidden(_report_positions, link, threading.get_ident(), self.pulse)
        try:
            self._settle(worker_ctx.state)
            task, outline = checked.unpack_file(worker_ctx.payload, before=lambda: self._prepare(worker_ctx))
            unpacking = False
            task.set_up()
            payload = task.perform(*self._track(task, outline), _pack)
        except BaseException as error:
            if os.getpid() != pid:  # a fork that the user's code made is leaving
                raise
            failed = events.Failed.of(error, while_unpacking=unpacking)
            output.flush()
            link.report(failed)
            sys.exit(1)
        output.flush()
        link.exchange(groups.returned(), payload.descriptors)  # on Windows, the parent takes them out of this process
        # A peer that waits for this rank in a collective finds the connection closed when the time is up.
        if link.listen(groups.LINGER) and groups.is_native():
            groups.leave()
        payload.close()

    def _track(self, task: Task, outline: Outline | None) -> tuple[Snapshot | None, set[int]]:
        if outline is None:
            return None, set()
        inventory = Inventory.match(outline, task.roots())
        return Snapshot(inventory) if self.info.rank == 0 else None, inventory.tracked()

    def _settle(self, parent: state.ProcessState) -> None:
        _context.process.rank = self.info
        for name in [name for name in os.environ if name.startswith("TORCHELASTIC_")]:
            del os.environ[name]  # they are about the parent's group
        state.override_environment(self.info.variables() | self.rendezvous.variables())
        imports.update_cached_ranks(self.info.rank)
        threads.share(self.threads, parent)
        accelerator.choose(_context.device())

    def _prepare(self, worker_ctx: WorkerContext) -> None:
        def join() -> None:
            with fork_safety.joining_group():
                self.rendezvous.join(self.info, next(iter(worker_ctx.descriptors), None))

        rng.seed_from_entropy()
        if _context.process.is_fork_of_caller:  # its libraries and objects are set up for one process
            join()
            with gc_paused():
                gc.unfreeze()
                integrations.become_rank(in_place=True)
                gc.freeze()
        else:
            integrations.become_rank()  # for as long as the process lives
        with integrations.before_group(join):
            worker_ctx.state.run_main(replace_handlers=True)
        if not dist.is_initialized():
            join()


def _pack(outcome: Outcome, substitutes: dict[int, Reduced]) -> Payload:
    return checked.pack(outcome, Route.RESULT, outcome.roots, substitutes=substitutes)


def _report_positions(link: Link, thread: int, pulse: float) -> None:
    with contextlib.suppress(OSError, KeyError):
        while True:
            time.sleep(pulse)
            link.report(stacks.position(thread))
