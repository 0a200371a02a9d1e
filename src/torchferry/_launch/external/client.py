"""A rank's side of the coordinator: it reports, and stops the call when the verdict is that the launch has failed."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from typing import TypeVar

from torchferry._launch import devices, events, failures, groups, stacks, stopping, supervisor
from torchferry._launch.external import coordinator
from torchferry._workers import ipc, output

T = TypeVar("T")

#: How long a failed launch waits for native code to return before it ends the process.
GRACE = 30.0


class _Stopped(BaseException):
    """Unwinds the function of a launch that has failed elsewhere."""


class RankClient:
    def __init__(self, connection: ipc.Connection, hello: coordinator.Hello) -> None:
        self._connection, self._rank = connection, hello.rank
        self._thread = threading.get_ident()
        self._sending = threading.Lock()
        self._verdict = failures.Verdict(failures={0: coordinator.death()})
        self._has_verdict, self._has_ended = threading.Event(), threading.Event()
        self._is_running = self._can_interrupt = self._is_interrupted = False
        self._raised: BaseException | None = None
        try:
            connection.send(hello)
            self.welcome: coordinator.Welcome = connection.recv()
        except (EOFError, OSError):
            connection.close()
            raise failures.RankError(f"rank 0 gave up before all ranks had come. {coordinator.EVERY_RANK}") from None

    def run(self, call: Callable[[], T], *, disconnects: bool) -> list[T]:
        """What `call` returns in each rank. With `disconnects`, a peer that then waits for this rank is told."""
        listener = threading.Thread(target=self._listen, name="torchferry client", daemon=True)
        with self._connection, self._interruptible():
            listener.start()
            try:
                self._attempt(call)
                if not self._has_verdict.wait(groups.LINGER) and disconnects and self._raised is None:
                    groups.disconnect()
                self._has_verdict.wait()
            except BaseException:  # Ctrl-C. The listener's read keeps the connection open until it is shut down.
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as same:
                    same.shutdown(socket.SHUT_RDWR)
                raise
            finally:
                self._has_ended.set()
                listener.join()
        if self._verdict.has_failed:
            try:
                raise self._error()
            finally:
                self._raised = None  # its traceback holds this object
        return [self._verdict.outcomes[rank] for rank in sorted(self._verdict.outcomes)]

    def has_lost_rank(self) -> bool:
        """Ctrl-C ends a rank's connection too, and then that rank lives on."""
        has_ended = any(isinstance(each, events.Ended) for each in self._verdict.failures.values())
        return has_ended and not self._is_interrupted

    def _attempt(self, call: Callable[[], object]) -> None:
        pid = os.getpid()
        self._send(events.Ready())
        try:
            try:
                self._is_running = True
                result = call()
            finally:
                self._is_running = False
        except _Stopped:
            return
        except BaseException as error:
            if os.getpid() != pid:  # a fork that the user's code made is leaving
                raise
            self._raised = error
            self._send(events.Failed.of(error))
        else:
            self._send(groups.returned(result))

    def _send(self, event: object) -> None:
        if not self._has_verdict.is_set():
            with self._sending, contextlib.suppress(OSError):  # the listener finds that the coordinator has gone
                self._connection.send(event)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = self._connection.recv() if self._connection.poll(supervisor.pulse()) else coordinator.Where()
                if isinstance(message, failures.Verdict):
                    self._verdict = message
                    break
                if self._is_running:
                    self._send(stacks.position(self._thread))
        self._has_verdict.set()
        if self._verdict.has_failed:
            self._stop()

    def _stop(self) -> None:
        """A signal ends a sleep or a loop, and a collective ends once its connections are broken."""
        deadline = time.monotonic() + GRACE
        while not self._has_ended.is_set():
            if self._can_interrupt:
                signal.pthread_kill(self._thread, stacks.SIGNAL or 0)
            if self._is_running:
                groups.disconnect()
                groups.abort_in_background()
            if not self._has_ended.wait(GRACE / 6) and self._can_interrupt and time.monotonic() > deadline:
                traceback.print_exception(self._error())
                print(f"torchferry: rank {self._rank} does not stop, so its process is ended.", file=sys.stderr)
                output.flush()
                os._exit(1)

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        def interrupt(number: int, frame: types.FrameType | None) -> None:
            if number == signal.SIGINT:
                self._is_interrupted = True
                stopping.stopper().raise_between_steps(KeyboardInterrupt(), frame)
            elif self._is_running and self._has_verdict.is_set():
                stopping.stopper().raise_between_steps(_Stopped(), frame)

        if stacks.SIGNAL is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        before, self._can_interrupt = signal.signal(stacks.SIGNAL, interrupt), True
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) is interrupt:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(stacks.SIGNAL, before or signal.SIG_DFL)

    def _error(self) -> BaseException:
        """The same exception in every rank, so that a script which catches it stays in step."""

        def exception(rank: int, failure: events.Failed) -> BaseException:
            return self._raised if rank == self._rank and self._raised is not None else failure.raised.rebuild()

        hosts = [hello.host for hello in self.welcome.hellos]
        rank, error = self._verdict.blame(exception, hosts)
        if advice := devices.advice_on(error):
            failures.add_note(error, advice)
        if sys.version_info < (3, 11) and not self._verdict.overdue:  # where a traceback does not show notes
            print(f"torchferry: rank {rank} on {hosts[rank]} failed.", file=sys.stderr)
        _tell_torchrun(error, f"Rank {rank} on {hosts[rank]} failed", is_cause=rank == self._rank)
        return error


def _tell_torchrun(error: BaseException, headline: str, *, is_cause: bool) -> None:
    """Writes the file that torchrun's summary is made from."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # The root cause is taken to be the failure with the earliest stamp, and stamps are whole seconds.
        details = {
            "py_callstack": f"{headline}:\n{''.join(traceback.format_exception(error))}",
            "timestamp": str(int(time.time()) + (0 if is_cause else 2)),
        }
        message = f"{headline}: {traceback.format_exception_only(error)[0].strip()}"
        with contextlib.suppress(OSError):
            with open(f"{path}.new", "w") as file:
                json.dump({"message": {"message": message, "extraInfo": details}}, file)
            os.replace(file.name, path)  # torchrun may kill this rank at any moment, and cannot read half a file


def forget_failure() -> None:
    """A script that launches again has dealt with the last failure, which must not be blamed for its end."""
    with contextlib.suppress(KeyError, OSError):
        os.remove(os.environ["TORCHELASTIC_ERROR_FILE"])
