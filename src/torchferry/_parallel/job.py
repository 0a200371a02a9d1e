"""`torchferry run --nprocs all` under torchrun or `srun`: rank 0 runs the script, and the others are its replicas.

The ranks meet as those of a `launch` do, and the replicas then follow the same instructions as local ones. What differs
is that no parent of ours can watch or kill them. A machine that is cut off closes no connection, and a replica that is
stuck in a collective reads no message. So each replica has two signed connections to rank 0:

    instructions   carries `protocol`, and may be full for as long as the replica computes or compiles
    presence       stays idle, so that the system can probe it. It ends when either process or the link does

A thread in the replica waits on the second, and exits with the script's exit code once rank 0 has gone. It must not
exit earlier, even after a failure: torchrun and `srun --kill-on-bad-exit` would kill the script before it had saved.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import multiprocessing.connection
import os
import secrets
import signal
import sys
import sysconfig
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from torchferry import _context
from torchferry._context import RankInfo
from torchferry._launch import devices
from torchferry._launch.external import rendezvous, session, settings
from torchferry._launch.external.connections import SignedConnection
from torchferry._launch.protocol import Hello
from torchferry._parallel import protocol, replica
from torchferry._parallel.group import AnyGroup, Group
from torchferry._parallel.peers import Death, Devices, Peers
from torchferry._util import interrupts
from torchferry._version import VERSION
from torchferry._workers import ipc, output

#: The seconds for which a machine may not answer before it counts as lost.
SILENCE = 20
#: A job's signals go to all its processes. They are for the script, which may need its replicas to finish a step.
_FOR_THE_SCRIPT = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class _Admission(NamedTuple):
    """Rank 0's answer to a replica's hello."""

    #: Why the job cannot run, or None.
    refusal: str | None
    #: The part of the store that belongs to this run. After a restart the store still has the last one's keys.
    prefix: str
    backend: str
    #: The address at which the other machines can reach the replica's, or None if there are no others.
    address: str | None
    sharers: int


def _join(store: Any, rank: int, size: int, device: torch.device, given: _Admission) -> AnyGroup:
    return Group(dist.PrefixStore(given.prefix, store), rank, size, device, given.backend, given.address)


def enter(here: RankInfo, wanted: str | None) -> Job:
    """Meets the other ranks. In rank 0 it returns, and any other rank becomes a replica.

    Raises:
        ValueError: The ranks' versions or devices differ.
    """
    on_node, backend = devices.of_node(here, None, wanted)
    device = on_node[here.local_rank]
    # These are plain text, which any version can read.
    versions = {"torchferry": VERSION, "torch": str(torch.__version__), "Python": sysconfig.get_python_version()}
    hello = session.hello_of(here, versions | {"the device": device.type, "the backend": backend})
    if here.rank:
        _be_a_replica(here, device, hello)
    return Job(here, device, backend, hello)


# In a replica


class _LinkToRank0(NamedTuple):
    connection: SignedConnection

    def report(self, event: object) -> None:
        self.connection.send(event)

    def next_bytes(self) -> memoryview:
        return self.connection.recv_pickled()


def _be_a_replica(here: RankInfo, device: torch.device, hello: Hello) -> NoReturn:
    store, presence = session.reach_rank_0(here, "presence")
    presence.send(hello)
    _, instructions = session.reach_rank_0(here, "instructions")
    instructions.send(dataclasses.replace(hello, offer=instructions.own_address()))
    for each in (presence, instructions):
        each.end_after_silence(SILENCE)
    try:
        given: _Admission = instructions.recv()
    except EOFError:
        raise ConnectionError("rank 0 gave up before all ranks had come.") from None
    if given.refusal is not None:
        raise ValueError(given.refusal)
    for name in _FOR_THE_SCRIPT:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)

    def serve() -> None:
        with contextlib.suppress(EOFError, OSError), instructions, settings.share_of_threads(given.sharers):
            instructions.recv()  # It comes when the script first splits a call, if it ever does.
            join = functools.partial(_join, store, here.rank, here.world_size, device, given)
            replica.serve(_LinkToRank0(instructions), device, bool, join)

    (watcher := threading.Thread(target=_exit_with_rank_0, args=(presence, here.rank))).start()
    serve()
    watcher.join()
    raise AssertionError("That thread ends the process.")


def _exit_with_rank_0(presence: SignedConnection, rank: int) -> NoReturn:
    code = None
    with contextlib.suppress(EOFError, OSError):
        while True:
            code = presence.recv()
    if code is None:
        print(f"torchferry: replica {rank} ends, because rank 0 has died or cannot be reached.", file=sys.stderr)
    output.flush()
    os._exit(1 if code is None else code)


# In rank 0


class Job(Peers):
    """The job's other processes. They start once, so after a failure the script goes on with one device."""

    def __init__(self, here: RankInfo, device: torch.device, backend: str, hello: Hello) -> None:
        super().__init__()
        self.size, self._device, self._is_closed = here.world_size, device, False
        self._store, self._presence, others = session.await_others(here, "presence")
        _, self._instructions, addressed = session.await_others(here, "instructions")
        self._hellos = [hello, *(others[rank] for rank in range(1, self.size))]
        #: The ranks whose presence has ended, in that order, and those that have closed their instructions.
        self._lost: list[int] = []
        self._left: list[int] = []
        self._has_lost, self._has_failed = threading.Event(), threading.Event()
        refusal, prefix = _difference(self._hellos), f"torchferry/{secrets.token_hex(8)}"
        # A rank on rank 0's machine may have come by loopback, as where a machine's own name stands for that.
        own = (each.own_address() for each in self._instructions.values())
        public = None if rendezvous.loopback(here) else min(own, key=rendezvous.is_loopback)
        for rank, each in enumerate(self._hellos):
            address = addressed[rank].offer if rank and not rendezvous.is_loopback(addressed[rank].offer) else public
            given = _Admission(refusal, prefix, backend, public and address, session.sharers(each, self._hellos))
            if rank:
                self._presence[rank].end_after_silence(SILENCE)
                self._instructions[rank].send(given)
            else:
                self._own = given
        if refusal is not None:
            raise ValueError(refusal)
        self.keep_group_for_ever()  # Its destructor would wait for a collective with a machine that is cut off.
        self.resources.enter_context(settings.share_of_threads(self._own.sharers))
        _context.start_hidden_thread(self._watch)

    @property
    def devices(self) -> Devices:
        """The replicas choose their own devices, so only their kind is known here."""
        return Devices((self._device,) * self.size, running=self)

    def beside(self, own: torch.device) -> Devices | None:
        return self.devices if own == self._device and not self._is_closed else None

    def report_exit(self, code: int) -> None:
        """Tells the replicas the code to exit with, once this process has."""
        for connection in self._presence.values() if os.getpid() == self.pid else ():
            with contextlib.suppress(OSError):
                connection.send(code)

    def follow_sudden_exit(self) -> None:
        """Has `os._exit` report its code too. It runs no handler, and the replicas would take it for a crash."""
        usual = os._exit

        def exit_now(status: int) -> NoReturn:
            self.report_exit(status)
            usual(status)

        os._exit = exit_now

    def _watch(self) -> None:
        ranks = {connection: rank for rank, connection in self._presence.items()}
        self._lost += (ranks[each] for each in multiprocessing.connection.wait(ranks))
        self._has_lost.set()
        self._has_failed.set()
        self._shut_down()

    def _shut_down(self) -> None:
        for connection in self._instructions.values():
            ipc.shut_down(connection)

    def start(self) -> Callable[[], AnyGroup]:
        for connection in self._instructions.values():
            with contextlib.suppress(OSError):  # `listen` will find that the replica has gone.
                connection.send(None)
        return functools.partial(_join, self._store, 0, self.size, self._device, self._own)

    def send(self, data: bytes) -> None:
        for connection in self._instructions.values():
            connection.send_pickled(data)

    def listen(self, timeout: float | None) -> bool:
        ranks = {connection: rank for rank, connection in self._instructions.items() if rank not in self._left}
        ready: list[Any] = multiprocessing.connection.wait(ranks, 0 if self._left else timeout)
        for connection in ready:
            with interrupts.Postponed():
                try:
                    self.messages.append((ranks[connection], connection.recv()))
                except (EOFError, OSError):
                    self._left.append(ranks[connection])
        return bool(self._left or self._lost) or any(type(each) is protocol.Leaving for _, each in self.messages)

    def death(self) -> Death:
        outlook = "later calls run on this process's device alone"
        # A replica leaves when it loses a peer, so one that has gone altogether is the cause.
        if self._has_lost.wait(1):
            self.messages.clear()
            text = f"{self.name_of(self._lost[0])} has died, or has not answered for {SILENCE} seconds."
            return Death(self._lost[0], None, text, outlook)
        rank = next((rank for rank, each in self.messages if type(each) is protocol.Leaving), None) or self._left[0]
        return Death(rank, None, f"{self.name_of(rank)} has left.", outlook)

    def abort_after_a_death(self, group: Group) -> None:
        self._has_failed.wait()
        group.abort()

    def name_of(self, rank: int) -> str:
        return f"replica {rank} on {self._hellos[rank].host}"

    def close(self) -> None:
        if os.getpid() == self.pid:
            self._is_closed = True
            self._has_failed.set()
            self._shut_down()


def _difference(hellos: Sequence[Hello]) -> str | None:
    first = hellos[0]
    for other in hellos[1:]:
        for name, value in first.offer.items():
            if other.offer.get(name) != value:
                return (
                    f"the machines differ in {name}: rank 0 on {first.host} has {value}, and rank {other.rank} on "
                    f"{other.host} has {other.offer.get(name)}. Give all of them the same environment."
                )
    return None
