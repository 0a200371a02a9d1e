"""Makes a process that torchrun or `srun` has started a rank of one launch: its variables, its device and its group."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchferry import _context
from torchferry._context import RankInfo
from torchferry._devices import accelerator
from torchferry._launch import failures, groups, integrations, protocol, supervisor
from torchferry._launch.external import client, coordinator, rendezvous, settings
from torchferry._sending import collectives, signing
from torchferry._workers import ipc, threads

T = TypeVar("T")

_TIME_TO_COME = datetime.timedelta(minutes=30)


@dataclasses.dataclass(frozen=True)
class Session:
    """The ranks of one launch, once all have come."""

    #: The `offer` that each rank has passed to `join`.
    offers: list[Any]
    classes: collectives.CommonClasses
    _client: client.RankClient
    #: The part of the store that belongs to this launch.
    _store: Any
    _join_group: Callable[[str], None]
    #: False where the script has made a group itself, which is then used and left as it is.
    _owns_group: bool

    def run(self, call: Callable[[], T]) -> list[T]:
        """Returns what `call()` returns in each rank. If one rank fails, every rank raises its exception."""

        def work() -> T:
            if self._owns_group:
                self._join_group("call")
            with integrations.become_rank(in_place=True):
                return call()

        groups.finish_aborts()
        try:
            results = self._client.run(work, disconnects=self._owns_group)
        except BaseException:
            groups.abort_in_background()
            groups.is_sound()  # This waits until the background thread has looked at the device.
            groups.abort()
            groups.leave()
            raise
        if self._owns_group:
            groups.leave()
        return results

    def meet_again(self, own: protocol.Standing) -> dict[int, protocol.Standing]:
        """After a failure, returns every rank's standing, or only this rank's if another has died or does not stop."""
        rank, keys = _context.rank(), [f"standing/{number}" for number in range(len(self.offers))]
        with contextlib.suppress(dist.DistError):  # The store may have gone with rank 0.
            self._store.set(keys[rank], json.dumps(own))
            deadline = time.monotonic() + (0 if self._client.has_lost_rank() else client.GRACE)
            while not (have_come := self._store.check(keys)) and time.monotonic() < deadline:
                time.sleep(0.01)
            # All ranks take the first rank's answer. A late one would otherwise wait in a group that the others never
            # join.
            if self._store.compare_set("have come", "", str(int(have_come))) == b"1":
                return {number: protocol.Standing(*json.loads(self._store.get(key))) for number, key in enumerate(keys)}
        return {rank: own}

    def all_gather(self, data: bytes) -> list[memoryview]:
        """Returns every rank's `data`, after `run`. It uses a group, since the coordinator would be a bottleneck."""
        if is_new := not dist.is_initialized():
            self._join_group("afterwards")
        try:
            received = collectives.all_gather_bytes(data)
            dist.barrier()  # A rank that left early would close connections that others still read from.
            return received
        finally:
            if is_new:
                groups.leave()


@contextlib.contextmanager
def join(
    here: RankInfo,
    device: torch.device,
    backend: str,
    offer: object,
    timeout: float | None,
    group_timeout: datetime.timedelta | None,
) -> Iterator[Session]:
    """Waits for the other ranks, and makes this process a rank of a launch until the block ends."""
    groups.check_backend(backend)
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (here.rank, here.world_size):
        raise RuntimeError(
            f"This process is rank {here.rank} of {here.world_size}, and has joined a group as rank {dist.get_rank()} "
            f"of {dist.get_world_size()}. Leave it to the launch to make the group."
        )
    here, classes = dataclasses.replace(here, device=str(device)), collectives.CommonClasses()
    _context.process.reset()
    client.forget_failure()
    groups.settle_at_exit()
    with contextlib.ExitStack() as stack:
        store, me = _meet(here, (set(classes.by_name), offer), timeout, stack)
        hellos = me.welcome.hellos
        classes.keep(hello.offer[0] for hello in hellos)
        stack.enter_context(settings.share_of_threads(sharers(hellos[here.rank], hellos)))
        stack.enter_context(_as_rank(here))

        store = dist.PrefixStore(f"torchferry/{me.welcome.name}", store)

        def join_group(purpose: str) -> None:
            groups.finish_aborts()
            own = dist.PrefixStore(purpose, store)
            groups.join(own, here.rank, here.world_size, device, backend, group_timeout)
            # The store may be in rank 0. If that died in its call now, gloo would leave the others waiting for good.
            own.add("joined", 1)
            while here.rank == 0 and own.add("joined", 0) < here.world_size:
                time.sleep(0.001)  # A signal can end this loop. It could not end the store's own `wait`.

        yield Session([hello.offer[1] for hello in hellos], classes, me, store, join_group, not dist.is_initialized())


def hello_of(here: RankInfo, offer: object) -> protocol.Hello:
    signing.key()  # If the key cannot be had, the error comes now and not after a long wait.
    node = os.environ.get("GROUP_RANK" if _context.is_torchrun() else "SLURM_NODEID", "")
    return protocol.Hello(here.rank, socket.gethostname(), node, threads.affinity(), offer)


def reach_rank_0(here: RankInfo, purpose: str = "coordinator") -> tuple[Any, ipc.Connection]:
    """In any other rank: returns the store and a connection to rank 0, once that has come."""
    host, port = rendezvous.address(here)
    text = f"torchferry: rank {here.rank} is still waiting for rank 0, at {host}:{port}. {coordinator.EVERY_RANK}"
    reminder = threading.Timer(supervisor.PATIENCE, lambda: print(text, file=sys.stderr))
    reminder.start()
    try:
        store = rendezvous.store(here, _TIME_TO_COME)
        return store, coordinator.reach(store, here, _TIME_TO_COME.total_seconds(), purpose)
    except dist.DistError as error:
        raise failures.RankError(f"rank 0 has gone, or is not at {host}:{port}. {coordinator.EVERY_RANK}") from error
    finally:
        reminder.cancel()


def await_others(here: RankInfo, purpose: str) -> tuple[Any, dict[int, ipc.Connection], dict[int, protocol.Hello]]:
    """In rank 0: returns the store, and each other rank's connection and hello, once all have come."""
    store = rendezvous.store(here, _TIME_TO_COME)
    return store, *coordinator.admit(store, here, _TIME_TO_COME.total_seconds(), purpose)


def _meet(
    here: RankInfo, offer: object, timeout: float | None, stack: contextlib.ExitStack
) -> tuple[Any, client.RankClient]:
    """Returns the store and this rank's client, once all ranks have come. Rank 0 starts the coordinator."""
    hello = hello_of(here, offer)
    if here.rank:
        store, connection = reach_rank_0(here)
        return store, client.RankClient(connection, hello)
    store = rendezvous.store(here, _TIME_TO_COME)
    thread = coordinator.Coordinator(store, here, _TIME_TO_COME.total_seconds(), timeout)
    thread.start()
    stack.callback(thread.join, 5)
    return store, client.RankClient(thread.connection, hello)


@contextlib.contextmanager
def _as_rank(here: RankInfo) -> Iterator[None]:
    host, port = rendezvous.address(here)
    values = here.variables() | {"MASTER_ADDR": host, "MASTER_PORT": str(port), _context.INSIDE_LAUNCH: "1"}
    values |= {name: os.environ.get(name, value) for name, value in groups.NCCL_DEFAULTS.items()}
    if rendezvous.loopback(here) and sys.platform == "linux":
        values |= {name: os.environ.get(name, "lo") for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    # This is never undone, because going back would open a context on GPU 0.
    accelerator.choose(torch.device(here.device or "cpu"))
    _context.process.rank = here
    _context.process.launch_depth += 1
    try:
        with settings.variables(values):
            yield
    finally:
        _context.process.launch_depth -= 1
        _context.process.rank = None


def sharers(me: protocol.Hello, hellos: list[protocol.Hello]) -> int:
    """Returns how many ranks may run on this rank's cores. Slurm may have bound it to cores of its own."""
    return sum((other.host, other.node) == (me.host, me.node) and bool(other.cores & me.cores) for other in hellos)
