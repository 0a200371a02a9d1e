"""A local rank's side of `protocol`: it performs one request after another, until the last.

The first request also sets the process up, in an order that matters. `_settle` sets the rank's variables, threads and
device, before any of the user's code can read them. `_prepare` then runs the script's top level, unless the rank is a
fork of the caller, and joins the process group. Only then are the user's objects unpacked.
"""

import contextlib
import dataclasses
import faulthandler
import functools
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from typing import ClassVar

import torch.distributed as dist

from torchferry import _context
from torchferry._compat import processes
from torchferry._devices import accelerator, rng
from torchferry._launch import (
    debugging,
    display,
    failures,
    groups,
    integrations,
    protocol,
    regrouping,
    rescue,
    stacks,
    stopper,
)
from torchferry._launch.keep import kept
from torchferry._launch.local.rendezvous import Rendezvous
from torchferry._launch.task import Outcome, Task
from torchferry._pickling.pack_context import Reduced, Route
from torchferry._pickling.packing import Payload
from torchferry._sending import checked, signing
from torchferry._workers import fork_safety, output, process, process_state, threads
from torchferry._workers.link import Command
from torchferry._workers.template import imports
from torchferry._workers.worker import Role, WorkerContext
from torchferry._writeback.inventory import Inventory, Outline
from torchferry._writeback.snapshot import CallSnapshot
from torchferry._writeback.transfer import Sender

_IN_TOP_LEVEL = (
    "The rank was running the script's top level again, since it could not be a fork of the caller. Move what must "
    'happen only once under `if __name__ == "__main__":`.'
)


@dataclasses.dataclass(frozen=True)
class RankRole(Role):
    """What a new worker needs in order to become a rank."""

    identity: process.ProcessIdentity
    info: _context.RankInfo
    rendezvous: Rendezvous
    threads: int
    depth: int
    #: The seconds between two reports of the rank's position.
    pulse: float
    #: Whether the rank exits after its first request.
    is_for_one_call: bool
    #: The file into which the rank dumps its stacks, on request and on a crash, and the pipe to its `Stopper`.
    stack_file: int
    orders: int
    in_notebook: bool
    first: protocol.Request

    own_group: ClassVar[bool] = True

    @property
    def imports(self) -> Sequence[str]:  # type: ignore[override]
        return integrations.modules()

    def thread_count(self) -> int:
        return self.threads

    def descriptors(self) -> list[int]:
        store = [] if self.rendezvous.fd is None else [self.rendezvous.fd]
        return [*process.tracker_descriptors(), self.stack_file, self.orders, *store]

    def run(self, worker_ctx: WorkerContext) -> int:
        _context.process.launch_depth = self.depth
        self.identity.apply(worker_ctx)
        stack_file = worker_ctx.descriptors.pop(0)
        faulthandler.enable(stack_file)
        if stacks.SIGNAL is not None:
            faulthandler.register(stacks.SIGNAL, stack_file)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {stacks.SIGNAL})

        def serve() -> None:
            try:
                _Rank(self, worker_ctx).serve()
            finally:
                processes.end_executors()

        with stopper.here().handling_signals():
            return self.identity.run(serve, worker_ctx)


class _Rank:
    def __init__(self, role: RankRole, worker_ctx: WorkerContext) -> None:
        self._role, self._worker_ctx, self._link = role, worker_ctx, worker_ctx.link
        self._state, self._pid = worker_ctx.state, os.getpid()
        self._stopper, self._kept = stopper.here(), kept.here()
        self._errors = _context.process.state(debugging.RaisedErrors)
        self._is_prepared = self._is_busy = self._has_unpacked = False
        #: The running or failed call, if it has a write-back. A `Rescue` packs its state.
        self._unfinished: tuple[Task, Sender] | None = None

    def serve(self) -> None:
        _context.start_hidden_thread(self._follow_orders, self._worker_ctx.descriptors.pop(0))
        self._link.report(protocol.Ready())
        _context.start_hidden_thread(self._report_positions, threading.get_ident())
        command: Command = self._role.first
        descriptors = self._worker_ctx.payload
        while not isinstance(command, protocol.Exit):
            if isinstance(command, protocol.Request):
                self._perform(command, descriptors)
                if self._role.is_for_one_call and self._unfinished is None:
                    return
            elif isinstance(command, protocol.Rescue):
                self._rescue(command.is_source)
            elif isinstance(command, protocol.Release):
                self._kept.release(command.numbers)
            elif isinstance(command, protocol.Disconnect):
                groups.disconnect()
            command, descriptors = self._link.next_command()
        self._errors.clear()
        self._kept.values.clear()
        if groups.is_native() and not self._role.is_for_one_call:
            groups.abort()

    def _perform(self, request: protocol.Request, descriptors: list[int]) -> None:
        self._stopper.begin(request.number)
        self._is_busy, self._has_unpacked, self._unfinished = True, False, None
        try:
            payload = self._outcome(request, descriptors)
        except BaseException as error:
            if os.getpid() != self._pid:  # This is a fork that the user's code has made, and it is exiting.
                raise
            self._fail(request, error)
            return
        standing, self._unfinished = self._unfinished and self._stopper.standing(), None
        output.flush()
        returned = groups.returned(payload.data)._replace(standing=standing)
        with contextlib.closing(payload):
            if not self._role.is_for_one_call:
                self._link.report(returned._replace(status=self._status()), payload.descriptors)
                return
            # On Windows, the parent takes the descriptors out of this process.
            self._link.exchange(returned, payload.descriptors)
            # If not all ranks return in time, this one exits anyway. A peer that waits for it in a collective then
            # finds the connection closed.
            if self._link.listen(groups.LINGER) and groups.is_native() and not self._stopper.is_stopping:
                groups.leave()

    def _fail(self, request: protocol.Request, error: BaseException) -> None:
        """Reports a failed request. The rank exits unless it can still serve another call or a `Rescue`."""
        self._stopper.end()
        failed = protocol.Failed.of(error, while_unpacking=not self._has_unpacked)
        output.flush()
        if (self._role.is_for_one_call and self._unfinished is None) or not self._is_prepared or _has_lost_device():
            self._link.report(failed._replace(is_leaving=True))
            sys.exit(1)
        self._errors[request.number] = error
        regrouping.remember()
        self._kept.in_failed_call |= self._kept.used
        groups.disconnect()  # A peer that waits for this rank in a collective now raises, as if this rank had exited.
        groups.abort_in_background()
        standing = self._unfinished and self._stopper.standing()
        self._link.report(failed._replace(status=self._status(), standing=standing))

    def _rescue(self, is_source: bool) -> None:
        assert self._unfinished is not None
        try:
            payload = rescue.pack(*self._unfinished, is_source, _pack)
        except Exception:
            traceback.print_exc()
            self._link.report(protocol.Rescued(None))
        else:
            with contextlib.closing(payload):
                self._link.report(protocol.Rescued(payload.data), payload.descriptors)

    def _outcome(self, request: protocol.Request, descriptors: list[int]) -> Payload:
        """Unpacks and performs the request's task, and returns its packed `Outcome`."""
        if isinstance(request.content, bytes):  # A `PostMortem` is not packed, and needs the last failure.
            self._errors.clear()
        if not self._is_prepared:
            self._settle(self._state)
        else:
            if request.state is not None:
                request.state.update(self._state, descriptors)
                self._state = request.state
            if request.group is not None:
                self._join(request.group)
            groups.extend_timeout(request.group_timeout)
        task, outline = request.content, None
        if isinstance(task, bytes):
            before = None if self._is_prepared else lambda: self._prepare(request.group)
            with checked.Received(task, descriptors) as received:
                task, outline = (received.duplicate() if request.is_unpacked_again else received).unpack(before)
                if request.is_unpacked_again:
                    task.payload = received.duplicate()
        self._has_unpacked = True
        task.set_up()
        sender, tracked = self._track(task, outline)
        self._unfinished = outline and (task, sender)
        try:
            with sender.releasing_sharded():
                return task.perform(sender, tracked, _pack)
        finally:
            output.flush_files()  # The caller may close or read its files as soon as the call has returned.
            display.show_open_figures()

    def _status(self) -> protocol.Status:
        """Frees what only the finished call needed, and returns what the caller must know for the next."""
        _context.process.reset()
        self._is_busy = False
        return protocol.Status(self._stopper.steps, regrouping.remember(), self._kept.finish_call())

    def _track(self, task: Task, outline: Outline | None) -> tuple[Sender, set[int]]:
        """Finds this rank's copies of the objects that are written back. Returns their `Sender` and their ids."""
        if outline is None:
            return Sender({}, None), set()
        inventory = Inventory.match(outline, roots := task.roots())
        # Every rank takes a snapshot, since after a failure any may have the last whole step. Only a trainer's state
        # always comes from rank 0.
        snapshot = None if outline.scope.everything and self._role.info.rank else CallSnapshot(inventory)
        return Sender(roots, outline.scope, snapshot), inventory.tracked()

    def _settle(self, parent: process_state.ProcessState) -> None:
        role = self._role
        _context.process.rank = role.info
        for name in [name for name in os.environ if name.startswith("TORCHELASTIC_")]:
            del os.environ[name]  # These describe the group of a parent that torchrun has started.
        defaults = {name: os.environ.get(name, value) for name, value in groups.NCCL_DEFAULTS.items()}
        process_state.override_environment(role.info.variables() | role.rendezvous.variables() | defaults)
        _context.process.state(signing.JobKey).value = role.rendezvous.key
        imports.update_cached_ranks(role.info.rank)
        threads.share(role.threads, parent)
        accelerator.choose(_context.device())
        debugging.install()
        display.set_up_rank(role.info.rank, in_notebook=role.in_notebook)

    def _join(self, change: protocol.GroupChange | None) -> None:
        """Joins the first default group, or with `change` makes all the groups again."""
        rendezvous, fd = self._role.rendezvous, next(iter(self._worker_ctx.descriptors), None)

        def join() -> None:
            with fork_safety.joining_group():
                # Each generation has its own keys, since the store still has old addresses.
                store = dist.PrefixStore(str(change.generation if change else 0), rendezvous.store(fd))
                groups.join(store, self._role.info, rendezvous.backend, rendezvous.timeout)

        if change is None:
            return join()
        regrouping.join_again(join, has_kept=change.has_kept)
        regrouping.remember()
        self._kept.clear_stale_gradients()
        if change.furthest is not None:
            regrouping.take_state_of(change.furthest, [value for _, value in sorted(self._kept.values.items())])

    def _prepare(self, change: protocol.GroupChange | None) -> None:
        # All ranks get one seed, so a random value that the script's top level draws is the same in all of them.
        rng.seed_in_use(rng.derive(self._role.rendezvous.key) % 2**32)
        never_undone = contextlib.ExitStack()  # The process is a rank for life.
        if _context.process.is_fork_of_caller:  # The caller's libraries are set up again, which takes the group.
            self._join(change)
        integrations.become_rank(never_undone, in_place=False)
        pending = _context.process.state(integrations.PendingGroup)
        pending.join = functools.partial(self._join, change)
        try:
            self._state.run_main(is_rank=True)
        except SystemExit as error:
            raise RuntimeError(f"The script called sys.exit({error.code!r}). {_IN_TOP_LEVEL}") from error
        except Exception as error:
            failures.add_note(error, _IN_TOP_LEVEL)
            raise
        pending.join = None
        if not dist.is_initialized():
            self._join(change)
        if not self._role.is_for_one_call:
            regrouping.remember()
        self._is_prepared = True

    def _follow_orders(self, pipe: int) -> None:
        # A buffered file has a lock, which this thread would hold when the rank flushes all its open files at the end.
        # The errors mean that the caller has gone.
        with contextlib.suppress(EOFError, OSError), open(pipe, "rb", buffering=0, closefd=False) as file:
            self._stopper.follow(iter(lambda: pickle.load(file), None), self._link.report)

    def _report_positions(self, thread: int) -> None:
        with contextlib.suppress(OSError, KeyError):
            while True:
                time.sleep(self._role.pulse)
                if self._is_busy:
                    self._link.report(stacks.position(thread))


def _has_lost_device() -> bool:
    """Returns whether the device is unusable. After a device-side assert, every later kernel of the process fails."""
    try:
        accelerator.synchronize_within(_context.device(), 0.1)
    except RuntimeError:
        return groups.is_sound()  # If the group was aborted, the error may come from that and not the device.
    return False


def _pack(outcome: Outcome, substitutes: dict[int, Reduced]) -> Payload:
    return checked.pack(outcome, Route.RESULT, outcome.roots, substitutes=substitutes, inline=True)
