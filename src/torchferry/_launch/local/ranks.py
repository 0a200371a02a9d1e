"""Runs a task in a new rank for each device. `launch` and the integrations are built on this. No rank outlives it."""

import contextlib
import datetime
import errno
import itertools
import os
import signal
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchferry import _context
from torchferry._diagnosis import CrossingError
from torchferry._launch import events, failures, groups, stacks, supervisor
from torchferry._launch.local.rank import RankRole
from torchferry._launch.local.rendezvous import Rendezvous
from torchferry._launch.task import Task
from torchferry._pickling import memory_file, tensors
from torchferry._pickling.pack_context import Route
from torchferry._transport import checked
from torchferry._workers import handle, ipc, process, start, threads
from torchferry._workers.dispatcher import Dispatcher
from torchferry._writeback.inventory import Inventory
from torchferry._writeback.transfer import Receiver

#: How long SIGTERM gets to work.
_TERMINATE = 1.5
#: How many launches may run inside one another. A function that launches itself would otherwise fill the machine.
MAX_NESTING = 3


def run(
    task: Task,
    names: checked.Roots,
    devices: Sequence[torch.device],
    backend: str,
    *,
    unsendable: checked.Unsendable = "error",
    timeout: float | None = None,
    group_timeout: datetime.timedelta | None = None,
) -> list[Any]:
    """Returns each rank's result, and writes back. `names` starts the path to anything that cannot be sent."""
    process.refuse_while_running_main()
    if _context.process.launch_depth >= MAX_NESTING:
        raise RuntimeError(f"Launches may be nested {MAX_NESTING} deep, and no more. Does the function launch itself?")
    groups.check_backend(backend)
    start.prepare()
    inventory = None if task.scope is None else Inventory.take(task.roots(), task.scope)
    sent, receiver = (task, inventory and inventory.outline), Receiver(inventory)

    def exception(rank: int, failure: events.Failed) -> BaseException:
        error = failure.raised.rebuild()
        is_vague = failure.while_unpacking and isinstance(error, CrossingError)
        return checked.explain_unpacking(error, sent, Route.LAUNCH, names) if is_vague else error  # type: ignore[arg-type]

    with _descriptors_explained(len(devices)), contextlib.ExitStack() as stack:
        payload = checked.pack(sent, Route.LAUNCH, names, unsendable=unsendable, fork_obstacle=start.fork_obstacle())
        stack.callback(payload.close)
        rendezvous = Rendezvous.open(backend, group_timeout, stack)
        size, count, depth = len(devices), threads.threads_for(len(devices)), _context.process.launch_depth + 1
        roles = []
        for number, device in enumerate(devices):
            stack.callback(os.close, stack_file := memory_file.anonymous_file())
            identity = process.ProcessIdentity.of(process.WorkerProcess(name=f"Rank-{number}", daemon=False))
            info = _context.RankInfo(number, number, size, size, str(device))
            roles.append(RankRole(identity, info, rendezvous, count, depth, supervisor.pulse(), stack_file))
        children = stack.enter_context(contextlib.closing(_Children([role.stack_file for role in roles])))
        children.workers += start.start_workers(payload, roles, children.dispatcher)
        payload.sent()
        verdict = supervisor.Supervisor(children, size, timeout).run()
        # Only now that the ranks have ended is their devices' memory free for their results.
        with receiver.receiving(), tensors.arriving_on(tensors.home(payload.ctx, devices[0])):
            outcomes = [] if verdict.has_failed else list(map(children.unpack, range(size)))
    if verdict.has_failed:
        raise verdict.blame(exception)[1]
    states, results, observations = zip(*outcomes, strict=True)
    receiver.finish(list(states), list(results))
    task.review(observations)
    return list(results)


class _Children:
    """The supervisor's transport to ranks that are this process's workers."""

    ranks_exit = True

    def __init__(self, stack_files: list[int]) -> None:
        self.dispatcher = Dispatcher(self._hear)
        self.workers: list[handle.Worker] = []
        self._stack_files = stack_files
        #: The descriptors of the outcomes that have yet to be unpacked.
        self._outcomes: dict[int, list[int]] = {}
        self._news: list[tuple[int, events.Event]] = []
        self._returned: set[int] = set()
        self._raised: set[int] = set()
        self._exitcodes: dict[int, int] = {}
        self._is_closing = False

    def _alive(self) -> dict[int, handle.Worker]:
        return {number: worker for number, worker in enumerate(self.workers) if number not in self._exitcodes}

    def poll(self, timeout: float | None) -> list[tuple[int, events.Event]]:
        self.dispatcher.serve(0 if self._news else timeout, list(self._alive().values()))
        for number, worker in self._alive().items():
            now = time.monotonic()
            if ipc.is_ready(worker.sentinel) and (code := worker.wait(0.1)) is not None:
                self._exitcodes[number] = code
                self.dispatcher.drain(worker)
                is_clean = code == 0 and number in self._returned
                dump = [] if is_clean else stacks.read_dump(self._stack_files[number])
                self._news.append((number, events.Ended(now, code, dump)))
        news, self._news = self._news, []
        return news

    def _hear(self, worker: handle.Worker, event: Any, descriptors: list[int]) -> None:
        if worker not in self.workers or self._is_closing:
            for fd in descriptors:
                os.close(fd)
            return
        number = self.workers.index(worker)
        if isinstance(event, events.Failed):
            self._raised.add(number)
        elif isinstance(event, events.Returned):
            self._outcomes[number] = descriptors
            self._returned.add(number)
            with contextlib.suppress(OSError):
                ipc.send(worker.connection, "taken")
            for other in self._alive().values() if len(self._returned) == len(self.workers) else ():
                with contextlib.suppress(OSError):
                    ipc.send(other.connection, "all have returned")
        self._news.append((number, event))

    def unpack(self, number: int) -> Any:
        try:
            return checked.unpack_file(self._outcomes.pop(number))
        except Exception as error:
            failures.annotate(error, number, {})
            raise

    def stacks(self, ranks: list[int]) -> dict[int, events.Stack]:
        """Asks by signal, which also works where native code keeps the interpreter's lock."""
        if stacks.SIGNAL is None:
            return {}
        for number in ranks:
            self.workers[number].signal(stacks.SIGNAL)
        sizes, deadline = None, time.monotonic() + 1
        while time.monotonic() < deadline:
            time.sleep(0.05)
            if sizes == (sizes := [os.fstat(self._stack_files[number]).st_size for number in ranks]) and all(sizes):
                break
        return {number: stacks.read_dump(self._stack_files[number]) for number in ranks}

    def close(self) -> None:
        """Asks, waits for one deadline, and kills. A rank that has raised is already writing out its files."""
        self._is_closing = True
        is_clean = len(self._returned) == len(self.workers) and not self._alive() and not any(self._exitcodes.values())
        try:
            for number, worker in self._alive().items():
                if number not in self._returned | self._raised:
                    worker.signal(signal.SIGTERM)
            deadline = time.monotonic() + _TERMINATE
            while self._alive() and (left := deadline - time.monotonic()) > 0:
                self.poll(left)
        finally:
            if not is_clean:
                handle.kill_descendants(worker.pid for worker in self.workers if worker.exitcode is None)
                for worker in self.workers:
                    worker.kill()
                    handle.kill_group(worker.pid)
                for worker in self.workers:
                    worker.wait(2)
            try:
                self.dispatcher.close()
            finally:
                for worker in self.workers:
                    worker.close()
                for fd in itertools.chain(*self._outcomes.values()):
                    os.close(fd)
                del self._news  # the dispatcher makes a cycle with this object, which would keep them


@contextlib.contextmanager
def _descriptors_explained(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE or "ulimit" in str(error) or getattr(error, "__notes__", None):
            raise
        advice = "Close files, or raise the limit with `ulimit -n`."
        raise OSError(errno.EMFILE, f"No file descriptors are left to start {size} ranks. {advice}") from error
