"""Under torchrun the ranks have no parent of ours, so a thread in rank 0 supervises them.

The thread gives every rank the same verdict. It cannot use the process group for that, since the function may have
broken the group, destroyed it, or left it in the middle of a collective. So each rank has a TCP connection of its own
to the thread. When one of those closes, it also tells which rank has died. `protocol` lists the messages.
"""

import contextlib
import multiprocessing.connection
import pickle
import secrets
import threading
import time
from collections.abc import Iterator

from torchferry._launch import protocol, supervisor
from torchferry._launch.external.connections import SignedConnection
from torchferry._workers import handle, ipc

_TIME_TO_ANSWER = 2.5

EVERY_RANK = "Under torchrun or srun, every rank must make the same launches, or run with --nprocs all."


def death() -> protocol.Ended:
    """Returns the event for a rank whose connection has closed. Its exit code cannot be known."""
    return protocol.Ended(time.monotonic(), handle.UNKNOWN, [])


class Coordinator(threading.Thread):
    """The thread that runs the supervisor. It is also the supervisor's `Transport`."""

    ranks_exit = False

    def __init__(self, others: dict[int, ipc.Connection], hellos: dict[int, protocol.Hello], timeout: float | None):
        """Takes the other ranks' connections and hellos. Rank 0 takes part like any other, over `connection`."""
        super().__init__(name="torchferry coordinator", daemon=True)
        self._connections, self._hellos, self._timeout = others, hellos, timeout
        self.connection, self._connections[0] = ipc.pair()

    def run(self) -> None:
        try:
            self._hellos[0] = self._connections[0].recv()
            self._tell(protocol.Welcome(secrets.token_hex(8), [hello for _, hello in sorted(self._hellos.items())]))
            verdict = supervisor.Supervisor(self, len(self._hellos), self._timeout).run()
            if verdict.has_failed:
                verdict.outcomes = dict.fromkeys(verdict.outcomes)
            self._tell(verdict)
        finally:
            for connection in self._connections.values():
                connection.close()

    def poll(self, timeout: float | None) -> Iterator[tuple[int, protocol.Event]]:
        ranks = {connection: rank for rank, connection in self._connections.items() if not connection.closed}
        for rank in [ranks[connection] for connection in multiprocessing.connection.wait(ranks, timeout)]:
            try:
                event = self._connections[rank].recv()
            except (EOFError, OSError):
                self._connections[rank].close()
                event = death()
            if isinstance(event, protocol.Failed):  # Machines do not share a clock.
                event = event._replace(time=time.monotonic())
            yield rank, event

    def stacks(self, ranks: list[int]) -> dict[int, protocol.Stack]:
        self._tell(protocol.Where())
        found: dict[int, protocol.Stack] = {}
        deadline = time.monotonic() + _TIME_TO_ANSWER
        while set(ranks) - found.keys() and (left := deadline - time.monotonic()) > 0:
            found |= {rank: getattr(event, "stack", []) for rank, event in self.poll(left)}
        return found

    def _tell(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)  # A verdict holds every result, so it is pickled once.
        # Rank 0 comes last: once it has the verdict it may exit, and this thread with it.
        for _, connection in sorted(self._connections.items(), reverse=True):
            # Rank 0's connection stays within this process, and is not signed.
            send = connection.send_pickled if isinstance(connection, SignedConnection) else connection.send_bytes
            with contextlib.suppress(OSError):  # `poll` will find that the rank has died.
                send(data)
