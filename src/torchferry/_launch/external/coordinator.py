"""A thread in an engine's rank 0 that stands in for the parent: it hears every rank, and gives all one verdict.

    rank ---- Hello ----> hub ---- Welcome ----> rank ---- Outcome ----> hub ---- Verdict ----> rank

The lines are not the process group's, which the function may have broken, destroyed or left in mid-collective.
A line that closes tells which rank has died.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hmac
import json
import multiprocessing.connection
import pickle
import secrets
import socket
import sys
import threading
import time
from typing import Any

from torchferry._context import RankInfo
from torchferry._launch import events, failures, stacks, supervisor
from torchferry._launch.external import rendezvous
from torchferry._workers import handle, ipc

#: After a failure: the time for the others to report, and for a cause to follow its consequences.
_NOTICE, _AWAIT_CAUSE = 0.3, 2.5
_GREETING = 10.0
_SECRET = 16

EVERY_RANK = "Under torchrun or srun, every rank must make the same launches."


@dataclasses.dataclass(frozen=True)
class Hello:
    rank: int
    host: str
    #: The same in the ranks that the engine counts as local to each other.
    node: str
    cores: frozenset[int]
    #: What the caller wants the others to know before the call.
    offer: Any


@dataclasses.dataclass(frozen=True)
class Welcome:
    #: Keeps this launch's keys apart from those of earlier launches and restarts, which the store still holds.
    name: str
    hellos: list[Hello]


@dataclasses.dataclass(frozen=True)
class Where:
    """Asks a rank for its `Position`."""


@dataclasses.dataclass
class Verdict:
    results: dict[int, bytes] = dataclasses.field(default_factory=dict)
    failures: dict[int, failures.Failure] = dataclasses.field(default_factory=dict)
    #: Set when the time is up: where each rank is that has not returned.
    late: dict[int, events.Stack] | None = None
    timeout: float = 0.0


def death() -> failures.Died:
    return failures.Died(time.monotonic(), handle.UNKNOWN, [], had_returned=False)


def _key() -> str:
    return f"torchferry/{rendezvous.job()}/hub"


def _line(connected: socket.socket) -> ipc.Connection:
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connected.setblocking(True)
    return ipc.private(multiprocessing.connection.Connection(connected.detach()))


def _hears(peer: socket.socket, secret: bytes) -> bool:
    """Nothing is unpickled from a peer until it has shown that it can read the job's store."""
    peer.settimeout(_GREETING)
    with peer.makefile("rb", buffering=0) as stream:
        heard = b""
        while len(heard) < len(secret) and (more := stream.read(len(secret) - len(heard))):
            heard += more
    return hmac.compare_digest(heard, secret)


def reach(store: Any, place: RankInfo, patience: float) -> ipc.Connection:
    """A line to the hub. Until rank 0 is here the store has no address, or the dead one of an earlier attempt."""
    host, began, pause = rendezvous.loopback(place) or rendezvous.address(place)[0], time.monotonic(), 0.001
    while time.monotonic() < began + patience:
        if store.check([_key()]) and (posted := store.get(_key())) != b"-":
            port, knock, answer = json.loads(posted)
            with contextlib.suppress(OSError), socket.create_connection((host, port), _GREETING) as connected:
                connected.sendall(bytes.fromhex(knock))
                if _hears(connected, bytes.fromhex(answer)):
                    return _line(connected)
        time.sleep(pause := min(pause * 1.5, 0.5))
    raise failures.RankTimeout(f"Rank {place.rank} could not reach rank 0 on {host} in {patience:g} s. {EVERY_RANK}")


class Hub(threading.Thread):
    def __init__(self, store: Any, place: RankInfo, patience: float, timeout: float | None) -> None:
        """Waits for all the ranks to arrive. Rank 0 takes part like any other, over `line`."""
        super().__init__(name="torchferry hub", daemon=True)
        self._size, self._timeout = place.world_size, timeout
        self._lines: dict[int, ipc.Connection] = {}
        self._hellos: dict[int, Hello] = {}
        self._verdict = Verdict(timeout=timeout or 0.0)
        if self._size > 1:
            try:
                self._admit(store, place, patience)
            except BaseException:
                self._close()
                raise
        self.line, self._lines[0] = ipc.pair()

    def _admit(self, store: Any, place: RankInfo, patience: float) -> None:
        knock, answer, began = secrets.token_bytes(_SECRET), secrets.token_bytes(_SECRET), time.monotonic()
        has_warned = False
        with rendezvous.listen(rendezvous.loopback(place), 0, self._size) as listener:
            listener.settimeout(0.5)
            store.set(_key(), json.dumps([listener.getsockname()[1], knock.hex(), answer.hex()]))
            while absent := [rank for rank in range(1, self._size) if rank not in self._lines]:
                waited = time.monotonic() - began
                if waited > patience:
                    raise failures.RankTimeout(f"{stacks.named(absent)} did not come in {patience:g} s. {EVERY_RANK}")
                if waited > supervisor.PATIENCE and not has_warned:
                    has_warned = True
                    print(f"torchferry: still waiting for {stacks.named(absent)}. {EVERY_RANK}", file=sys.stderr)
                with contextlib.suppress(OSError, EOFError), listener.accept()[0] as peer:
                    if _hears(peer, knock):
                        peer.sendall(answer)
                        line = _line(peer)
                        hello = line.recv()
                        self._lines[hello.rank], self._hellos[hello.rank] = line, hello
            store.set(_key(), "-")

    def run(self) -> None:
        try:
            self._hellos[0] = self._lines[0].recv()
            self._tell(Welcome(secrets.token_hex(8), [self._hellos[rank] for rank in range(self._size)]))
            self._judge()
            self._tell(self._verdict)
        finally:
            self._close()

    def _judge(self) -> None:
        verdict, end = self._verdict, None if self._timeout is None else time.monotonic() + self._timeout
        while self._running() and not verdict.failures and self._hear(end):
            pass
        began = time.monotonic()
        if self._running() and not verdict.failures:
            verdict.late = {}
            self._tell(Where())
            while set(self._running()) - verdict.late.keys() and self._hear(began + _AWAIT_CAUSE):
                pass
        while self._running() and verdict.failures:
            has_cause = not all(map(failures.is_consequence, verdict.failures.values()))
            if not self._hear(began + (_NOTICE if has_cause or verdict.results else _AWAIT_CAUSE)):
                break
        if verdict.failures or verdict.late is not None:
            verdict.results = dict.fromkeys(verdict.results, b"")

    def _running(self) -> list[int]:
        return list(self._lines.keys() - self._verdict.results.keys() - self._verdict.failures.keys())

    def _hear(self, deadline: float | None) -> bool:
        """False once the deadline has passed in silence."""
        ranks = {line: rank for rank, line in self._lines.items() if not line.closed}
        ready = multiprocessing.connection.wait(ranks, None if deadline is None else deadline - time.monotonic())
        for line in ready:
            rank = ranks[line]
            try:
                event = self._lines[rank].recv()
            except (EOFError, OSError):
                self._lines[rank].close()
                self._verdict.failures.setdefault(rank, death())
                continue
            if isinstance(event, events.Failed):  # machines do not share a clock
                self._verdict.failures[rank] = dataclasses.replace(event, time=time.monotonic())
            elif isinstance(event, bytes):
                self._verdict.results[rank] = event
            elif self._verdict.late is not None:
                self._verdict.late[rank] = event.stack
        return bool(ready)

    def _tell(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        # Rank 0 comes last: once it has the verdict it may exit, and this thread with it.
        for rank in sorted(self._lines, reverse=True):
            with contextlib.suppress(OSError):  # `_hear` finds that it has died
                self._lines[rank].send_bytes(data)

    def _close(self) -> None:
        for line in self._lines.values():
            line.close()
