"""The caller's side of its replicas: it starts them, streams instructions to them, and notices when one has died.

Ctrl-C may come between any two lines of the caller. Adding an instruction to the queue is atomic. Writing a batch, and
entering the collective that it ends with, are done in `_atomically`, which puts the interrupt off. Waiting is not, and
an interrupted wait can simply be repeated. So an interrupt loses no value.

A replica's death ends them all, since the group cannot be mended. The object then only says what has been lost, and the
next call makes a new one if it can.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from torchferry import _context
from torchferry._compat import flags
from torchferry._devices import accelerator
from torchferry._launch import failures, groups
from torchferry._parallel import protocol, replica
from torchferry._parallel.group import PATIENCE, AnyGroup, Group
from torchferry._parallel.peers import Devices, LocalPeers
from torchferry._parallel.shared_memory import SharedMemoryGroup
from torchferry._parallel.totals import Totals
from torchferry._util import interrupts
from torchferry._workers import fork_safety
from torchferry._workers.errors import CapturedError
from torchferry._workers.process_state import changed_variables

T = TypeVar("T")

#: Held while a thread runs a split operator or moves a split tensor. It keeps the instructions in one order.
LOCK = threading.RLock()
#: Shared memory that has grown to this size is used again, even if the caller has to wait for that.
_MOST_SHARED_BYTES = 1 << 30
#: A batch is sent once it has this much work, or this many instructions. Sending takes as long as a few operators.
_WORK_AT_ONCE, _INSTRUCTIONS_AT_ONCE = 1 << 20, 128


class Replicas:
    """The replicas on some devices, for all modules there. They end when no module and no split tensor needs them."""

    _numbers_of_groups = itertools.count()

    def __init__(self, devices: Devices) -> None:
        self.devices, self.device, self.size = devices, devices.each[0], len(devices.each)
        self.number = next(self._numbers_of_groups)
        #: The instructions that have yet to be sent.
        self.queue: list[Any] = []
        #: The numbers of the storages that have become whole since the last batch.
        self.freed: list[int] = []
        self._has_caught_up = False
        #: Why the replicas are gone, once they are.
        self.fate: str | None = None
        #: A measure of the work that has been shared out, in elements read and written.
        self.work = self._work_sent = 0
        self._next_number, self._serials = 0, itertools.count()
        #: The objects that have a number, and those of them that have since been dropped. The weak references' callback
        #: is native code, because Python prints and ignores a Ctrl-C that comes during a callback written in Python.
        self._numbered: dict[weakref.ref[Any], int] = {}
        self._dropped: list[weakref.ref[Any]] = []
        self._flags: dict[str, object] = {}
        #: What has been worked out for each operator and each form of its operands.
        self.plans: dict[object, Any] = {}
        self._states: dict[type, Any] = {}
        self._peers = devices.running or LocalPeers(devices)
        self._close = weakref.finalize(self, self._peers.close)
        self._close.atexit = False  # an exit handler may still read a split tensor, and replicas end with their caller
        self._totals = _context.process.state(Totals)
        try:
            with self._totals.timing("starting"):
                self.group = self._start()
        except BaseException:
            self._close()
            raise

    def _start(self) -> AnyGroup:
        join_group = self._peers.start()
        if self.device.type == "cpu":
            replica.keep_freed_memory()
        self._hear_all(lambda message: isinstance(message, protocol.Started))

        def join() -> None:
            try:
                accelerator.choose(self.device)
                group = join_group()
            except BaseException as error:
                joined.set_exception(error)
            else:
                joined.set_result(group)

        # The group is joined in a thread, because nothing interrupts that call, and it would wait without end for a
        # replica that has just died.
        joined: concurrent.futures.Future[AnyGroup] = concurrent.futures.Future()
        with fork_safety.unused_in_forks(self._peers.resources):
            _context.start_hidden_thread(join)
            while not concurrent.futures.wait([joined], PATIENCE.total_seconds()).done:
                self._listen(0)
        with self._watching():
            self._peers.group = group = joined.result()
        if isinstance(group, Group):
            groups.settle_at_exit()
            if group.is_native:
                _context.start_hidden_thread(self._peers.abort_after_a_death, group)
        return group

    def state(self, kind: type[T]) -> T:
        """Returns the one instance of `kind`, in which another file keeps state for as long as these replicas live."""
        state: T = self._states[kind] if kind in self._states else self._states.setdefault(kind, kind())
        return state

    def pids(self) -> list[int]:
        return [worker.pid for worker in self._peers.workers] if isinstance(self._peers, LocalPeers) else []

    @property
    def is_usable(self) -> bool:
        return self.fate is None and self._peers.pid == os.getpid()

    def number_for(self, owner: object) -> int:
        """Returns a new number. The replicas free what they keep under it once `owner` has gone."""
        self._next_number = number = self._next_number + 1
        self._numbered[weakref.ref(owner, self._dropped.append)] = number
        return number

    def numbered(self) -> Iterator[Any]:
        """Yields the owners of numbers that still exist, the newest first."""
        return (owner for ref in reversed(list(self._numbered)) if (owner := ref()) is not None)

    def follow_flags(self) -> None:
        """Has the replicas take on torch's settings as they are now."""
        found = flags.capture(of_compiler=False)
        # Each step carries its own default dtype, and each replica has its own number of threads.
        del found["get_default_dtype"], found["get_num_threads"]
        if found != self._flags:
            self.queue.append(protocol.SetFlags(found))
            self._flags = found

    def follow_environment(self) -> None:
        """Has the replicas take on the variables that have changed. Only the user's own functions need that."""
        if (now := dict(os.environ)) != (known := self._peers.environment):
            changed = changed_variables(known, now)
            self.queue.append(protocol.SetEnvironment({name: now.get(name) for name in changed}))
            self._peers.environment = now

    def check(self) -> None:
        if self.fate is not None:
            raise failures.RankError(f"This tensor is lost. Some of it was in the replicas, and {self.fate}")

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Raises a replica's death in place of the broken connection or the failed collective that it has caused."""
        try:
            yield
        except (OSError, RuntimeError):
            if self.fate is None:
                self._listen(1)
            raise

    def submit(self, instruction: list[int], work: int) -> None:
        """Queues an operator that the caller is about to run. The replicas must not start much later than it does."""
        self.queue.append(instruction)
        self.work += work
        self._totals.operators += 1
        if self.work - self._work_sent >= _WORK_AT_ONCE or len(self.queue) > _INSTRUCTIONS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if self.queue or self._dropped or self.freed:
            self._atomically(self._write)

    def enter(self, instruction: object, collective: Callable[[], T], *, only_sends: bool = False) -> T:
        """Has the replicas enter a collective, and calls `collective` to enter it here."""
        shared = self.group if isinstance(self.group, SharedMemoryGroup) else None
        is_full = shared is not None and shared.used > _MOST_SHARED_BYTES and shared.can_rewind()
        if is_full and not self._has_caught_up and (error := self.confirm([])[0]):
            raise error

        def enter() -> T:
            if shared is not None and self._has_caught_up and shared.can_rewind():
                self.queue.append(protocol.Rewind())
                shared.rewind()
            self._has_caught_up = False
            # What the caller has only written to shared memory lies ready whenever the replicas come to it.
            self.queue.append(instruction) if shared is not None and only_sends else self._write(instruction)
            return collective()

        return self._atomically(enter)

    def _write(self, *last: object) -> None:
        batch, freed, dropped = [*self.queue, *last], self.freed, self._dropped
        self.queue, self.freed, self._work_sent = [], [], self.work
        freed += [self._numbered.pop(dropped.pop()) for _ in range(len(dropped))]
        # This comes last, since the other instructions may still name those numbers.
        if freed:
            batch.append(protocol.Free(freed))
        self._peers.send(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))

    def _atomically(self, function: Callable[[], T]) -> T:
        """Calls a function with Ctrl-C put off. If an error stops it halfway, the replicas are given up."""
        self.check()
        with interrupts.Postponed(), self._totals.timing("communicating"):
            try:
                return function()
            except BaseException as error:
                try:
                    with self._watching():
                        raise
                finally:
                    self._give_up(f"a {type(error).__name__} left them out of step with this process.")

    def wait(self, work: Any) -> None:
        """Waits until this process's later operators can use what a collective has written."""
        self.check()
        with self._watching(), self._totals.timing("communicating"):
            self.group.wait(work, self.check_alive)

    def confirm(self, numbers: Sequence[int]) -> tuple[BaseException | None, dict[int, BaseException]]:
        """Waits until the replicas have caught up, so that a value may reach the script.

        Returns the first error that they have not reported yet, and the error of each of these tensors that has one.
        """
        self.queue.append(protocol.Confirm(serial := next(self._serials), list(numbers)))
        self.flush()
        with self._totals.timing("communicating"):
            answers = self._hear_all(lambda each: isinstance(each, protocol.Confirmation) and each.serial == serial)
        self._has_caught_up = True
        new = next((self._rebuilt(status.error, rank) for rank, status in answers if status.error), None)
        return new, {n: self._rebuilt(error, rank) for rank, status in answers for n, error in status.failed.items()}

    def synchronize(self) -> None:
        """Waits for the device, and raises if a replica has died.

        An aborted collective leaves wrong values silently.
        """
        if self.group.is_native:
            with self._watching(), self._totals.timing("computing"):
                accelerator.synchronize(self.device)
            self._listen(0)

    def check_alive(self) -> None:
        self._listen(0)

    def _hear_all(self, is_awaited: Callable[[Any], bool]) -> list[tuple[int, Any]]:
        messages = self._peers.messages
        while len(answers := [(rank, each) for rank, each in messages if is_awaited(each)]) < self.size - 1:
            self._listen(None)
        messages.clear()
        return sorted(answers, key=lambda answer: answer[0])

    def _listen(self, timeout: float | None) -> None:
        """Takes the replicas' messages. Raises if one has died."""
        if self._peers.listen(timeout):
            self._raise_death()

    def _raise_death(self) -> NoReturn:
        with interrupts.Postponed():
            rank, code, text, outlook = self._peers.death()
            last = [each for at, each in self._peers.messages if at == rank and isinstance(each, protocol.Leaving)]
            self._give_up(f"{self._peers.name_of(rank)} raised {last[0].error.summary}" if last else text)
        error = failures.RankError(f"{text} The weights are whole, and {outlook}.")
        error.rank, error.exitcode = rank, code
        raise self._rebuilt(last[0].error, rank) if last else error from None

    def _rebuilt(self, error: CapturedError, rank: int) -> BaseException:
        failures.add_note(rebuilt := error.rebuild(), f"Raised in {self._peers.name_of(rank)}.")
        return rebuilt

    def _give_up(self, fate: str) -> None:
        self.fate = self.fate or fate
        self._close()
        self.queue.clear()


class _Running(weakref.WeakValueDictionary[Devices, Replicas]):
    have_started = False
    kept: Replicas | None = None


_RUNNING = _context.process.state(_Running)


def have_started() -> bool:
    """Whether this process has ever had replicas."""
    return _RUNNING.have_started


def running() -> list[Replicas]:
    return [each for each in _RUNNING.values() if each.is_usable]


def raise_if_aborted() -> None:
    """Raises a replica's death, which may be the cause of an error that a device has reported in any later operator."""
    for each in running():
        if each.group.is_native:
            each.check_alive()


def on(devices: Devices) -> Replicas:
    """Returns the replicas on these devices, which are started if need be."""
    if (found := _RUNNING.get(devices)) is None or not found.is_usable:
        _RUNNING.have_started = True
        _RUNNING[devices] = found = Replicas(devices)
        if devices.running is not None:  # They could not be started again, so they must outlive the modules.
            _RUNNING.kept = found
    return found
