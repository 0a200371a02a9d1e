"""Makes calls in ranks that this process starts. `Ranks`, `launch` and the Lightning integration are built on this.

`LocalRanks.call` is the path of one call. It lists the objects that are to be written back, packs the task once, starts
any rank that is missing, and sends the request. It then supervises the ranks, and writes their changes back.

`submit` and `collect` give a single rank a task of its own, for `map` and for `error.debug()`.
"""

import contextlib
import datetime
import errno
import functools
import itertools
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchferry import _context
from torchferry._diagnosis import CrossingError
from torchferry._graph import unchanging
from torchferry._launch import debugging, display, failures, groups, protocol, rescue, supervisor, table
from torchferry._launch.access import Access
from torchferry._launch.keep import handles
from torchferry._launch.local import starting
from torchferry._launch.local.processes import RankProcess, RankProcesses
from torchferry._launch.local.rank_main import RankRole
from torchferry._launch.local.rendezvous import Rendezvous
from torchferry._launch.task import Task
from torchferry._pickling import memory_file, tensors
from torchferry._pickling.pack_context import Route
from torchferry._pickling.packing import Payload
from torchferry._sending import checked
from torchferry._state.destination import Destination
from torchferry._util import interrupts
from torchferry._util.collection import gc_paused
from torchferry._workers import late_imports, process, process_state, start, threads
from torchferry._writeback import transfer
from torchferry._writeback.inventory import Inventory
from torchferry._writeback.links import Scope

#: How many launches may run inside one another. A function that launches itself would otherwise fill the machine.
MAX_NESTING = 3


def run(
    task: Task,
    names: checked.Roots,
    devices: Sequence[torch.device],
    backend: str,
    *,
    unsendable: checked.Unsendable = "error",
    group_timeout: datetime.timedelta | None = None,
) -> list[Any]:
    """Makes one call in new ranks, which exit with it, and returns each rank's result."""
    with contextlib.closing(LocalRanks(devices, backend, unsendable)) as ranks:
        return ranks.call(task, names, groups.TimeLimits(collective=group_timeout), is_last=True)


class LocalRanks:
    """One rank for each device. They start with the first call, so what cannot be sent is named before any exists."""

    def __init__(self, devices: Sequence[torch.device], backend: str, unsendable: checked.Unsendable) -> None:
        groups.check_backend(backend)
        self.devices, self._backend, self._unsendable = devices, backend, unsendable
        self.size, self.destination, self.access = len(devices), Destination(), Access(self.close)
        #: The kept values, by the number of their handle.
        self.records: dict[int, handles.KeptRecord] = {}
        self._rendezvous: Rendezvous | None = None
        self._resources = contextlib.ExitStack()
        with _descriptors_explained(self.size):
            self.children = self._resources.enter_context(contextlib.closing(RankProcesses(self.records)))
        self._numbers, self._generations = itertools.count(), itertools.count(1)
        #: The caller's `ProcessState` at the last call, pickled.
        self._last_state = b""
        #: The rank that has taken the most optimizer steps in a failed call, if the ranks differ in that.
        self._furthest: int | None = None
        #: For each rank that has been given a task by `submit`, the function to call when that task ends.
        self._submitted: dict[int, Callable[[Any], object]] = {}
        #: Opens the frame of the last error. That error's `debug` works for as long as this is held.
        self._open_failure: Callable[[], None] | None = None

    def close(self) -> None:
        self._resources.close()

    def call(self, task: Task, names: checked.Roots, limits: groups.TimeLimits, *, is_last: bool) -> list[Any]:
        """Returns each rank's result, and writes back. `names` starts the path to anything that cannot be sent."""
        self._get_ready()
        self.children.ranks_exit = is_last
        with unchanging.block(), gc_paused():  # both the inventory and the packing search all that the task reaches
            inventory = None if task.scope is None else Inventory.take(task.roots(), task.scope)
            if inventory is not None and not transfer.is_needed(inventory):
                task.scope = inventory = None
            sent, receiver = (task, inventory and inventory.outline), transfer.Receiver(inventory)
            # A fork can never free the caller's own objects. Once on a GPU, they would fill it for all later calls.
            copies = task.unpacks_again or (not is_last and self.devices[0].type != "cpu")
            records = [receiver, inventory] if inventory else []
            with _descriptors_explained(self.size):
                payload = self.pack(sent, names, copies=copies, records=records)
        with _descriptors_explained(self.size), contextlib.closing(payload):
            arriving = functools.partial(tensors.arriving_on, tensors.home(payload.ctx, self.devices[0]))
            try:
                request = protocol.Request(next(self._numbers), payload.data, task.unpacks_again, limits.collective)
                self._send_to_all(payload, request)
                verdict = supervisor.Supervisor(self.children, self.size, limits.call, self.children.turns.clock).run()
            except BaseException as error:
                is_interrupt = isinstance(error, KeyboardInterrupt)
                if not is_last or (is_interrupt and task.scope):
                    self.children.stop(at_one_step=is_interrupt)
                    self._compare_steps(error)
                if is_interrupt and task.scope and self.children.by_rank:
                    self._rescue(task.scope, receiver, arriving, error)
                raise
            if not verdict.has_failed:
                # After a last call the ranks have exited by now, so their devices have room for the results.
                with receiver.receiving(), arriving():
                    states, results, observations = zip(*map(self.children.unpack, range(self.size)), strict=True)
                withheld = receiver.finish(states, list(results))
            else:
                if task.scope or not is_last:
                    self.children.stop(at_one_step=task.scope is not None)
                notes = Exception()  # It collects the notes for the real error, which is made later.
                if task.scope and not any(getattr(each, "while_unpacking", 0) for each in verdict.failures.values()):
                    self._rescue(task.scope, receiver, arriving, notes)
                if is_last:
                    # End the ranks first. Until they exit they may call proxied objects, which the payload keeps alive.
                    self.close()
        if verdict.has_failed:
            raise failures.with_notes_of(notes, self.blame(verdict, sent, names))
        late_imports.remember(observations[0].imported)
        task.review(observations, withheld)
        return list(results)

    def _rescue(
        self, scope: Scope, receiver: transfer.Receiver, arriving: Callable[[], Any], error: BaseException
    ) -> None:
        """Writes back the last whole step of a call that has been stopped, or says in a note why not."""
        children, standings = self.children, self.children.standings()
        # A rank that has returned has sent its changes only if it is the first.
        offered = {n: each for n, each in standings.items() if n == 0 or not children.by_rank[n].has_returned}
        if (source := rescue.choose_source(offered, scope, error)) is not None:
            children.fetch_states(source)
            states = ((n, children.unpack(n).state) for n in standings if children.by_rank[n].outcome)
            with arriving():
                rescue.apply(receiver, states, standings, source, error)

    def catch_up(self) -> None:
        """Lets submitted tasks finish, and learns of the ranks that have died since the last call."""
        self.collect(0)
        while self._submitted:
            self.collect(None)
        self.children.remove_ended()

    def _get_ready(self) -> None:
        self.catch_up()
        running = len(self.children.by_rank)
        self.destination.has_running, self.destination.has_new = running > 0, running < self.size
        if self.destination.has_new:
            process.refuse_while_running_main()
            if _context.process.launch_depth >= MAX_NESTING:
                raise RuntimeError(
                    f"Launches may be nested {MAX_NESTING} deep, and no more. Does the function launch itself?"
                )

    def _addressed(self) -> contextlib.AbstractContextManager[None]:
        """Returns a block in which packing is for these ranks. Those that exit with the call need no such record."""
        return contextlib.nullcontext() if self.children.ranks_exit else self.destination.addressed()

    def pack(self, sent: object, names: checked.Roots, *, copies: bool = False, records: Sequence[Any] = ()) -> Payload:
        """Packs for the ranks. `copies` and `records` are for `starting.pack`, and matter only if no rank runs yet."""
        pickled = functools.partial(checked.pack, sent, Route.LAUNCH, names, unsendable=self._unsendable, inline=True)
        with self._addressed():
            if self.children.by_rank:  # `map` packs its items once its first call has started the ranks.
                payload = pickled(fork_obstacle=lambda any_threads: "the ranks are running already")
            else:
                pickled = functools.partial(pickled, fork_obstacle=start.fork_obstacle())
                payload = starting.pack(sent, names, self._unsendable, pickled, copies=copies, records=list(records))
        try:
            handles.check_used(payload.ctx)
        except BaseException:
            payload.close()
            raise
        return payload

    def _send_to_all(self, payload: Payload, request: protocol.Request) -> None:
        """Sends `request` to the running ranks, and starts the missing ranks with it."""
        children, is_last = self.children, self.children.ranks_exit
        if children.is_group_broken:
            furthest = None if self.destination.has_new else self._furthest
            request.group = protocol.GroupChange(next(self._generations), bool(self.records), furthest)
        children.is_collective, children.is_group_broken = True, False
        running, descriptors, self._furthest = dict(children.by_rank), payload.descriptors, None
        children.news.clear()
        if self.destination.has_new:
            try:
                with self._addressed():
                    self._start(payload, request)
            except BaseException:
                children.is_group_broken = True
                raise
        if not is_last:
            # This also flushes the streams. What the caller has printed must come before what the ranks print.
            state = process_state.ProcessState()
            before, self._last_state = self._last_state, pickle.dumps(state)
            if running and before != self._last_state:
                request.state, descriptors = state, [*state.stream_descriptors(), *descriptors]
        with interrupts.Postponed():
            for number, child in running.items():
                child.begin(request, descriptors)
                children.news.append((number, protocol.Ready()))
        held = [] if is_last else payload.ctx.held()
        for child in children.by_rank.values():
            child.held = held
        payload.sent()

    def _start(self, payload: Payload, request: protocol.Request) -> None:
        """Starts a process for each rank that has none, with `request` as its first."""
        if self._rendezvous is None:
            self._rendezvous = Rendezvous.open(self._backend, request.group_timeout, self._resources)
        size, depth = self.size, _context.process.launch_depth + 1
        shared = self._rendezvous, threads.threads_for(size), depth, supervisor.pulse(), self.children.ranks_exit
        roles, pipes = [], []
        with contextlib.ExitStack() as far_ends, contextlib.ExitStack() as near_ends:
            for number in sorted(set(range(size)) - self.children.by_rank.keys()):
                near_ends.callback(os.close, stack_file := memory_file.anonymous_file())
                far, near = os.pipe()
                far_ends.callback(os.close, far)
                near_ends.callback(os.close, near)
                identity = process.ProcessIdentity.of(process.WorkerProcess(name=f"Rank-{number}", daemon=False))
                info = _context.RankInfo(number, number, size, size, str(self.devices[number]))
                roles.append(RankRole(identity, info, *shared, stack_file, far, display.has_cells(), request))
                pipes.append(near)
            workers = start.start_workers(payload, roles, self.children.dispatcher)
            for role, worker, pipe in zip(roles, workers, pipes, strict=True):
                self.children.by_rank[role.info.rank] = RankProcess(worker, role.stack_file, pipe, request.number)
            near_ends.pop_all()

    def idle(self) -> list[int]:
        return [number for number in self.children.alive() if number not in self._submitted]

    def submit(self, rank: int, work: Payload | Task, on_end: Callable[[Any], object]) -> int:
        """Gives an idle rank its own task, and returns its size. `collect` calls `on_end` with its last event."""
        child, self.children.is_collective = self.children.by_rank[rank], False
        content, descriptors = (work, []) if isinstance(work, Task) else (work.data, work.descriptors)
        with interrupts.Postponed():
            self._submitted[rank] = on_end
            size = child.begin(protocol.Request(next(self._numbers), content), descriptors)
        if isinstance(work, Payload):
            child.held = work.ctx.held()
            return checked.Received(work.data, work.descriptors).size()
        return size

    def collect(self, timeout: float | None) -> None:
        try:
            self.children.serve(0 if self.children.news else timeout)
            self._pass_on_news()
        except BaseException:
            self.stop_submitted()
            raise

    def stop_submitted(self) -> None:
        try:
            self.children.stop(at_one_step=False)
        finally:
            self._pass_on_news()

    def _pass_on_news(self) -> None:
        while self.children.news:
            with interrupts.Postponed():  # Ctrl-C in here would lose an event, for which the next call would wait.
                rank, event = self.children.news.pop(0)
                if rank in self._submitted and not isinstance(event, (protocol.Ready, protocol.Position)):
                    self._submitted.pop(rank)(event)

    def _debug(self, rank: int, request: int) -> None:
        """Opens the debugger in the frame where `request` has failed, and returns when the user leaves it."""
        ends: list[protocol.Event] = []
        with self.access:
            self.catch_up()
            if rank not in self.children.by_rank:
                raise RuntimeError(debugging.FRAME_IS_GONE)
            self.submit(rank, debugging.PostMortem(request), ends.append)
            self.catch_up()
        if isinstance(ends[0], protocol.Failed):
            raise ends[0].raised.rebuild()

    def release(self, numbers: list[int]) -> None:
        for number in numbers:
            self.records.pop(number, None)
        with interrupts.Postponed():
            for child in self.children.by_rank.values():
                child.send(protocol.Release(numbers))

    def blame(self, verdict: failures.Verdict, sent: object = None, names: checked.Roots = dict) -> BaseException:
        """Returns the exception for a failed call. `sent` is searched for the object at fault if unpacking failed."""

        def exception(rank: int, failure: protocol.Failed) -> BaseException:
            error = failure.raised.rebuild()
            if failure.while_unpacking and isinstance(error, CrossingError) and sent is not None:
                with self._addressed():
                    return checked.explain_unpacking(error, sent, Route.LAUNCH, names)
            return error

        rank, error = verdict.blame(exception)
        has_frames = isinstance(verdict.failures.get(rank), protocol.Failed) or verdict.overdue
        child = self.children.by_rank.get(rank)
        self._open_failure = functools.partial(self._debug, rank, child.request) if has_frames and child else None
        if self.children.is_collective:
            self._compare_steps(error)
        debugging.attach(error, self._open_failure)
        return error

    def rows(self) -> list[table.Row]:
        pids = {number: child.worker.pid for number, child in self.children.by_rank.items() if not child.fate}
        return [table.row(n, device, pids.get(n), self.records.values()) for n, device in enumerate(self.devices)]

    def _compare_steps(self, error: BaseException) -> None:
        """If the ranks stopped at different steps, says so on `error`, and has the next call make them equal."""
        reports = {number: child.report for number, child in self.children.by_rank.items() if child.report}
        steps = {number: report.status.steps for number, report in reports.items() if report.status}
        if self.records and len(set(steps.values())) > 1:
            self._furthest = max(steps, key=steps.__getitem__)
            counts = ", ".join(f"{count} in rank {number}" for number, count in steps.items())
            failures.add_note(
                error,
                f"The call had taken different numbers of optimizer steps: {counts}. At the next call, kept DDP "
                f"wrappers and their optimizers take the state of rank {self._furthest}. Other kept values may differ.",
            )


@contextlib.contextmanager
def _descriptors_explained(size: int) -> Iterator[None]:
    """Replaces the system's bare "Too many open files" with an error that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE or "ulimit" in str(error) or getattr(error, "__notes__", None):
            raise
        advice = "Close files, or raise the limit with `ulimit -n`."
        raise OSError(errno.EMFILE, f"No file descriptors are left to start {size} ranks. {advice}") from error
