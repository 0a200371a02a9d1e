"""Under torchrun the ranks have no parent of ours, so a thread in rank 0 supervises them.

The thread gives every rank the same verdict. It cannot use the process group for that, since the function may have
broken the group, destroyed it, or left it in the middle of a collective. So each rank has a TCP connection of its own
to the thread. When one of those closes, it also tells which rank has died. `protocol` lists the messages.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import multiprocessing.connection
import pickle
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from torchferry._context import RankInfo
from torchferry._launch import failures, protocol, supervisor
from torchferry._launch.external import connections, rendezvous
from torchferry._sending import signing
from torchferry._util.user_warnings import named_ranks
from torchferry._workers import handle, ipc

_TIME_TO_ANSWER = 2.5

EVERY_RANK = "Under torchrun or srun, every rank must make the same launches, or run with --nprocs all."


def death() -> protocol.Ended:
    """Returns the event for a rank whose connection has closed. Its exit code cannot be known."""
    return protocol.Ended(time.monotonic(), handle.UNKNOWN, [])


def _key(purpose: str) -> str:
    return f"torchferry/{rendezvous.job()}/{purpose}"


def reach(store: Any, here: RankInfo, patience: float, purpose: str = "coordinator") -> ipc.Connection:
    """Connects to rank 0's `admit`. It keeps trying, since the store has no port or an old one until rank 0 comes."""
    host, began, pause = rendezvous.loopback(here) or rendezvous.address(here)[0], time.monotonic(), 0.001
    while time.monotonic() < began + patience:
        if store.check([_key(purpose)]) and (posted := store.get(_key(purpose))).isdigit():
            try:
                with socket.create_connection((host, int(posted)), connections.PATIENCE) as connected:
                    return connections.greet(connected)
            except signing.SignatureError:
                raise failures.RankError(f"rank {here.rank} has another key than rank 0. {signing.ADVICE}") from None
            except OSError:
                pass
        time.sleep(pause := min(pause * 1.5, 0.5))
    raise failures.RankTimeout(f"Rank {here.rank} could not reach rank 0 on {host} in {patience:g} s. {EVERY_RANK}")


def admit(
    store: Any, here: RankInfo, patience: float, purpose: str = "coordinator"
) -> tuple[dict[int, ipc.Connection], dict[int, protocol.Hello]]:
    """In rank 0: waits until each other rank has connected and said hello. Returns both, by rank."""
    began, refused, has_warned = time.monotonic(), math.inf, False
    admitted, hellos = {}, {}
    with rendezvous.listen(rendezvous.loopback(here), 0, here.world_size) as listener, contextlib.ExitStack() as stack:
        listener.settimeout(0.5)
        store.set(_key(purpose), str(listener.getsockname()[1]))
        while absent := [rank for rank in range(1, here.world_size) if rank not in admitted]:
            waited = time.monotonic() - began
            if waited > patience:
                raise failures.RankTimeout(f"{named_ranks(absent)} did not come in {patience:g} s. {EVERY_RANK}")
            if waited > refused + connections.PATIENCE:
                raise failures.RankError(f"{named_ranks(absent)} came with another key. {signing.ADVICE}")
            if waited > supervisor.PATIENCE and not has_warned:
                has_warned = True
                print(f"torchferry: still waiting for {named_ranks(absent)}. {EVERY_RANK}", file=sys.stderr)
            try:
                with listener.accept()[0] as peer:
                    hello = (connection := stack.enter_context(connections.admit(peer))).recv()
                admitted[hello.rank], hellos[hello.rank] = connection, hello
            except signing.SignatureError:
                refused = min(refused, waited)
            except (OSError, EOFError):
                pass
        store.set(_key(purpose), "-")
        stack.pop_all()
    return admitted, hellos


class Coordinator(threading.Thread):
    """The thread that runs the supervisor. It is also the supervisor's `Transport`."""

    ranks_exit = False

    def __init__(self, store: Any, here: RankInfo, patience: float, timeout: float | None) -> None:
        """Waits for all the ranks to arrive. Rank 0 takes part like any other, over `connection`."""
        super().__init__(name="torchferry coordinator", daemon=True)
        self._size, self._timeout = here.world_size, timeout
        self._connections, self._hellos = admit(store, here, patience) if self._size > 1 else ({}, {})
        self.connection, self._connections[0] = ipc.pair()

    def run(self) -> None:
        try:
            self._hellos[0] = self._connections[0].recv()
            self._tell(protocol.Welcome(secrets.token_hex(8), [self._hellos[rank] for rank in range(self._size)]))
            verdict = supervisor.Supervisor(self, self._size, self._timeout).run()
            if verdict.has_failed:
                verdict.outcomes = dict.fromkeys(verdict.outcomes)
            self._tell(verdict)
        finally:
            self._close()

    def poll(self, timeout: float | None) -> Iterator[tuple[int, protocol.Event]]:
        ranks = {connection: rank for rank, connection in self._connections.items() if not connection.closed}
        for rank in [ranks[connection] for connection in multiprocessing.connection.wait(ranks, timeout)]:
            try:
                event = self._connections[rank].recv()
            except (EOFError, OSError):
                self._connections[rank].close()
                event = death()
            if isinstance(event, protocol.Failed):  # Machines do not share a clock.
                event = dataclasses.replace(event, time=time.monotonic())
            yield rank, event

    def stacks(self, ranks: list[int]) -> dict[int, protocol.Stack]:
        self._tell(protocol.Where())
        found: dict[int, protocol.Stack] = {}
        deadline = time.monotonic() + _TIME_TO_ANSWER
        while set(ranks) - found.keys() and (left := deadline - time.monotonic()) > 0:
            found |= {rank: getattr(event, "stack", []) for rank, event in self.poll(left)}
        return found

    def _tell(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        # Rank 0 comes last: once it has the verdict it may exit, and this thread with it.
        for rank in sorted(self._connections, reverse=True):
            with contextlib.suppress(OSError):  # `poll` will find that the rank has died.
                if rank == 0:  # Its connection stays within this process, and is not signed.
                    self._connections[0].send_bytes(data)
                else:
                    self._connections[rank].send_pickled(data)

    def _close(self) -> None:
        for connection in self._connections.values():
            connection.close()
