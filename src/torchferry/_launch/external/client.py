"""A rank's connection to the coordinator. It reports how the call goes, and stops it if the launch has failed."""

import contextlib
import functools
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

from torchferry import _context
from torchferry._launch import devices, failures, groups, protocol, stacks, stopper, supervisor
from torchferry._launch.external import coordinator
from torchferry._workers import ipc, output

T = TypeVar("T")

#: The seconds that a rank gets to stop after the launch has failed. Its process is then ended.
GRACE = 30.0
#: A `Stopper` knows each call by a number. Here no order can outlive its call, so one number serves for all.
_REQUEST = 0


class RankClient:
    """Serves one launch. Making a client says hello to the coordinator, and waits until all ranks have."""

    def __init__(self, connection: ipc.Connection, hello: protocol.Hello) -> None:
        self._connection, self._rank = connection, hello.rank
        self._thread, self._stopper = threading.get_ident(), stopper.here()
        self._sending = threading.Lock()
        #: If the connection ends before a verdict comes, rank 0 has died.
        self._verdict = failures.Verdict(failures={0: coordinator.death()})
        self._has_verdict, self._has_ended = threading.Event(), threading.Event()
        self._raised: BaseException | None = None
        try:
            connection.send(hello)
            self.welcome: protocol.Welcome = connection.recv()
        except (EOFError, OSError):
            connection.close()
            raise failures.RankError(f"rank 0 gave up before all ranks had come. {coordinator.EVERY_RANK}") from None

    def run(self, call: Callable[[], T], *, disconnects: bool) -> list[T]:
        """Returns what `call` returns in each rank, or raises the launch's failure.

        With `disconnects`, a rank that has returned soon closes gloo's connections. A peer that still waits for it in a
        collective then raises, as it would if a local rank had exited.
        """
        self._stopper.begin(_REQUEST)
        follow = functools.partial(self._stopper.follow, self._orders(), lambda answer: None)
        listener = threading.Thread(target=follow, name="torchferry client", daemon=True)
        with self._connection, self._stopper.handling_signals(with_ctrl_c=True):
            listener.start()
            try:
                self._attempt(call)
                if not self._has_verdict.wait(groups.LINGER) and disconnects and self._raised is None:
                    groups.disconnect()
                self._has_verdict.wait()
            except BaseException:  # This is Ctrl-C, and the listener is still reading.
                ipc.shut_down(self._connection)
                raise
            finally:
                self._stopper.end()
                self._has_ended.set()
                listener.join()
        if self._verdict.has_failed:
            try:
                raise self._error()
            finally:
                self._raised = None  # The exception's traceback holds this object, which would make a cycle.
        return [self._verdict.outcomes[rank] for rank in sorted(self._verdict.outcomes)]

    def has_lost_rank(self) -> bool:
        """Returns whether some rank has died. After Ctrl-C, a closed connection does not mean that."""
        has_ended = any(isinstance(each, protocol.Ended) for each in self._verdict.failures.values())
        return has_ended and not self._stopper.had_ctrl_c

    def _attempt(self, call: Callable[[], object]) -> None:
        pid = os.getpid()
        self._send(protocol.Ready())
        try:
            try:
                self._stopper.is_running = True
                result = call()
            finally:
                self._stopper.end()
        except BaseException as error:
            if os.getpid() != pid:  # This is a fork that the user's code has made, and it is exiting.
                raise
            self._raised = error
            self._send(protocol.Failed.of(error))
        else:
            self._send(groups.returned(result))

    def _send(self, event: object) -> None:
        if not self._has_verdict.is_set():
            with self._sending, contextlib.suppress(OSError):  # The listener will find that the coordinator has gone.
                self._connection.send(event)

    def _orders(self) -> Iterator[protocol.Stop]:
        """Reports this rank's position until the verdict comes, and then yields a `Stop` if the launch has failed."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = self._connection.recv() if self._connection.poll(supervisor.pulse()) else protocol.Where()
                if isinstance(message, failures.Verdict):
                    self._verdict = message
                    break
                if self._stopper.is_running:
                    self._send(stacks.position(self._thread))
        self._has_verdict.set()
        if self._verdict.has_failed:
            if self._stopper.can_signal:
                _context.start_hidden_thread(self._exit_unless_stopped)
            # The other ranks wait for this one for only GRACE seconds, so it must be interrupted well before that.
            yield protocol.Stop(_REQUEST, grace=min(self._stopper.grace(), GRACE / 3))

    def _exit_unless_stopped(self) -> None:
        """No parent of ours can kill a rank that does not stop, so the rank ends its own process."""
        if not self._has_ended.wait(GRACE):
            traceback.print_exception(self._error())
            print(f"torchferry: rank {self._rank} does not stop, so its process is ended.", file=sys.stderr)
            output.flush()
            os._exit(1)

    def _error(self) -> BaseException:
        """Returns the exception to raise. It is the same in every rank, so a script that catches it stays in step."""

        def exception(rank: int, failure: protocol.Failed) -> BaseException:
            return self._raised if rank == self._rank and self._raised is not None else failure.raised.rebuild()

        hosts = [hello.host for hello in self.welcome.hellos]
        rank, error = self._verdict.blame(exception, hosts)
        if advice := devices.advice_on(error):
            failures.add_note(error, advice)
        # Python 3.10's tracebacks do not show the note that names the rank.
        if sys.version_info < (3, 11) and not self._verdict.overdue:
            print(f"torchferry: rank {rank} on {hosts[rank]} failed.", file=sys.stderr)
        _tell_torchrun(error, f"Rank {rank} on {hosts[rank]} failed", is_cause=rank == self._rank)
        return error


def _tell_torchrun(error: BaseException, headline: str, *, is_cause: bool) -> None:
    """Writes the file that torchrun's summary is made from."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # torchrun takes the failure with the earliest stamp to be the root cause, and stamps are whole seconds.
        details = {
            "py_callstack": f"{headline}:\n{''.join(traceback.format_exception(error))}",
            "timestamp": str(int(time.time()) + (0 if is_cause else 2)),
        }
        message = f"{headline}: {traceback.format_exception_only(error)[0].strip()}"
        with contextlib.suppress(OSError):
            with open(f"{path}.new", "w") as file:
                json.dump({"message": {"message": message, "extraInfo": details}}, file)
            os.replace(file.name, path)  # torchrun may kill this rank at any moment, and cannot read half a file.


def forget_failure() -> None:
    """Removes torchrun's error file. A script that launches again has dealt with the failure that it describes."""
    with contextlib.suppress(KeyError, OSError):
        os.remove(os.environ["TORCHELASTIC_ERROR_FILE"])
