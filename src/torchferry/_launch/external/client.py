"""An engine's rank in one launch: it reports to the hub, and stops when the verdict is that the launch has failed."""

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
from collections.abc import Callable, Iterator

from torchferry._launch import events, failures, groups, stacks
from torchferry._launch.external import coordinator
from torchferry._launch.local.rank import STACK_SIGNAL
from torchferry._workers import errors, ipc, output

#: How long a rank that has returned keeps its connections for peers that are still reading from them.
_LINGER = 1.0
#: How long a failed launch waits for native code to return before it ends the process.
_GRACE = 30.0


class _Stopped(BaseException):
    """Unwinds the function of a launch that has failed elsewhere."""


class Member:
    def __init__(self, line: ipc.Connection, hello: coordinator.Hello) -> None:
        self._line, self._rank = line, hello.rank
        self._thread = threading.get_ident()
        self._sending = threading.Lock()
        self._verdict = coordinator.Verdict(failures={0: coordinator.death()})
        self._has_verdict, self._has_ended = threading.Event(), threading.Event()
        self._is_running = self._can_interrupt = False
        self._raised: BaseException | None = None
        try:
            line.send(hello)
            self.welcome: coordinator.Welcome = line.recv()
        except (EOFError, OSError):
            line.close()
            raise failures.RankError(f"rank 0 gave up before all ranks had come. {coordinator.EVERY_RANK}") from None

    def run(self, call: Callable[[], bytes], *, hangs_up: bool) -> list[bytes]:
        """What `call` returns in each rank. With `hangs_up`, a peer that waits for this rank after that is told."""
        listener = threading.Thread(target=self._listen, name="torchferry member", daemon=True)
        with self._line, self._interruptible():
            listener.start()
            try:
                self._attempt(call)
                if not self._has_verdict.wait(_LINGER) and hangs_up and self._raised is None:
                    groups.hang_up()
                self._has_verdict.wait()
            except BaseException:  # Ctrl-C. The listener's read keeps the line open until it is shut down.
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._line.fileno())) as same:
                    same.shutdown(socket.SHUT_RDWR)
                raise
            finally:
                self._has_ended.set()
                listener.join()
        if self._has_failed():
            try:
                raise self._error()
            finally:
                self._raised = None  # its traceback holds this object
        return [data for _, data in sorted(self._verdict.results.items())]

    def _attempt(self, call: Callable[[], bytes]) -> None:
        pid = os.getpid()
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
            self._raised, exited = error, isinstance(error, SystemExit)
            code = repr(error.code) if isinstance(error, SystemExit) else None
            self._send(events.Failed(0.0, errors.CapturedError.capture(error), False, code, exited))
        else:
            self._send(result)

    def _send(self, event: object) -> None:
        if not self._has_verdict.is_set():
            with self._sending, contextlib.suppress(OSError):  # the listener finds that the hub has gone
                self._line.send(event)

    def _has_failed(self) -> bool:
        return bool(self._verdict.failures) or self._verdict.late is not None

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while isinstance(message := self._line.recv(), coordinator.Where):
                if self._is_running:
                    calls = traceback.walk_stack(sys._current_frames()[self._thread])
                    stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in calls]
                    self._send(events.Position(stack[::-1], 0))
            self._verdict = message
        self._has_verdict.set()
        if self._has_failed():
            self._stop()

    def _stop(self) -> None:
        """A signal ends a sleep or a loop, and a collective ends once its connections are broken."""
        deadline = time.monotonic() + _GRACE
        while not self._has_ended.is_set():
            if self._can_interrupt:
                signal.pthread_kill(self._thread, STACK_SIGNAL or 0)
            if self._is_running:
                groups.break_off()
            if not self._has_ended.wait(_GRACE / 6) and self._can_interrupt and time.monotonic() > deadline:
                traceback.print_exception(self._error())
                print(f"torchferry: rank {self._rank} does not stop, so its process is ended.", file=sys.stderr)
                output.flush()
                os._exit(1)

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        def interrupt(*_: object) -> None:
            if self._is_running and self._has_verdict.is_set():
                raise _Stopped

        if STACK_SIGNAL is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        before, self._can_interrupt = signal.signal(STACK_SIGNAL, interrupt), True
        try:
            yield
        finally:
            signal.signal(STACK_SIGNAL, before or signal.SIG_DFL)

    def _error(self) -> BaseException:
        """The same exception in every rank, so that a script which catches it stays in step."""
        verdict, hellos = self._verdict, self.welcome.hellos
        if verdict.late is not None:
            where = {number: f"on {hello.host} {_whereabouts(number, verdict)}" for number, hello in enumerate(hellos)}
            number = next((n for n in where if n not in verdict.results), 0)
            error: BaseException = failures.timed_out(verdict.timeout, where)
        else:
            number = failures.first_cause(verdict.failures)
            failure = verdict.failures[number]
            if isinstance(failure, events.Failed) and failures.is_consequence(failure) and verdict.results:
                error = failures.left_waiting(sorted(verdict.results), number, failure)
                number = min(verdict.results)
            else:
                is_own = number == self._rank and not isinstance(self._raised, (SystemExit, type(None)))
                error = self._raised if is_own and self._raised else failures.error_for(number, failure)
                failures.annotate(error, number, verdict.failures)
            vars(error).setdefault("__notes__", []).append(f"Rank {number} ran on {hellos[number].host}.")
            if sys.version_info < (3, 11):  # where a traceback does not show notes
                print(f"torchferry: rank {number} on {hellos[number].host} failed.", file=sys.stderr)
        _tell_torchrun(error, f"Rank {number} on {hellos[number].host} failed", is_cause=number == self._rank)
        return error


def _whereabouts(rank: int, verdict: coordinator.Verdict) -> str:
    if rank in verdict.results:
        return "has returned."
    stack = (verdict.late or {}).get(rank)
    return f"is at:\n{stacks.render(stack)}" if stack else "does not answer."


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
