"""Makes a process that torchrun or `srun` has started a rank of one launch.

It meets the other ranks, and gets its variables, its device and its group.
"""

import contextlib
import datetime
import json
import math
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
from torchferry._data.agreement import poll
from torchferry._devices import accelerator
from torchferry._launch import failures, groups, integrations, protocol, supervisor
from torchferry._launch.external import client, connections, coordinator, rendezvous, settings
from torchferry._launch.external.coordinator import EVERY_RANK
from torchferry._sending import collectives, signing
from torchferry._util import temporarily
from torchferry._util.user_warnings import named_ranks
from torchferry._workers import ipc, threads

T = TypeVar("T")

_TIME_TO_COME = datetime.timedelta(minutes=30)


class Session:
    """The ranks of one launch. Making one waits for the others, and makes this process a rank until `undo` closes."""

    def __init__(
        self, here: RankInfo, backend: str, limits: groups.TimeLimits, offer: object, undo: contextlib.ExitStack
    ) -> None:
        #: False where the script has made a group itself, which is then used and left as it is.
        self._owns_group = not dist.is_initialized()
        if not self._owns_group and (dist.get_rank(), dist.get_world_size()) != (here.rank, here.world_size):
            raise RuntimeError(
                f"This process is rank {here.rank} of {here.world_size}, and has joined a group as rank "
                f"{dist.get_rank()} of {dist.get_world_size()}. Leave it to the launch to make the group."
            )
        self._here, self._backend, self._limits, self.classes = here, backend, limits, collectives.CommonClasses()
        _context.process.reset()
        client.forget_failure()
        groups.settle_at_exit()
        hello = hello_of(here, (set(self.classes.by_name), offer))
        if here.rank:
            store, connection = reach_rank_0(here, "coordinator")
        else:
            store, others, their_hellos = await_others(here, "coordinator")
            thread = coordinator.Coordinator(others, their_hellos, limits.call)
            thread.start()
            undo.callback(thread.join, 5)
            connection = thread.connection
        self._client = client.RankClient(connection, hello)
        hellos = self._client.welcome.hellos
        self.classes.keep(each.offer[0] for each in hellos)
        #: The `offer` of each rank.
        self.offers = [each.offer[1] for each in hellos]
        #: The part of the store that belongs to this launch.
        self._store = dist.PrefixStore(f"torchferry/{self._client.welcome.name}", store)
        undo.enter_context(settings.share_of_threads(sharers(hello, hellos)))
        undo.enter_context(_as_rank(here))

    def _join_group(self, purpose: str) -> None:
        groups.finish_aborts()
        store = dist.PrefixStore(purpose, self._store)
        groups.join(store, self._here, self._backend, self._limits.collective)
        # The store may be in rank 0. If that died in its call now, gloo would leave the others waiting for good.
        store.add("joined", 1)
        while self._here.rank == 0 and store.add("joined", 0) < self._here.world_size:
            time.sleep(0.001)  # A signal can end this loop. It could not end the store's own `wait`.

    def run(self, call: Callable[[], T]) -> list[T]:
        """Returns what `call()` returns in each rank. If one rank fails, every rank raises its exception."""

        def work() -> T:
            if self._owns_group:
                self._join_group("call")
            with contextlib.ExitStack() as undo:
                integrations.become_rank(undo, in_place=True)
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
            have_come = poll(lambda: self._store.check(keys), 0 if self._client.has_lost_rank() else client.GRACE)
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


def hello_of(here: RankInfo, offer: object) -> protocol.Hello:
    signing.key()  # If the key cannot be had, the error comes now and not after a long wait.
    node = os.environ.get("GROUP_RANK" if _context.is_torchrun() else "SLURM_NODEID", "")
    return protocol.Hello(here.rank, socket.gethostname(), node, threads.affinity(), offer)


def _key(purpose: str) -> str:
    """Returns the key under which rank 0 posts the port that it listens on."""
    return f"torchferry/{rendezvous.job()}/{purpose}"


def reach_rank_0(here: RankInfo, purpose: str) -> tuple[Any, ipc.Connection]:
    """In any other rank: returns the store and a connection to rank 0, once that has come."""
    (host, port), patience, pause = rendezvous.address(here), _TIME_TO_COME.total_seconds(), 0.001
    text = f"torchferry: rank {here.rank} is still waiting for rank 0, at {host}:{port}. {EVERY_RANK}"
    reminder = threading.Timer(supervisor.PATIENCE, lambda: print(text, file=sys.stderr))
    reminder.start()
    try:
        store, target = rendezvous.store(here, _TIME_TO_COME), rendezvous.loopback(here) or host
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:  # Until rank 0 comes, the store has no port or an old one.
            if store.check([_key(purpose)]) and (posted := store.get(_key(purpose))).isdigit():
                place = target, int(posted)
                with contextlib.suppress(OSError), socket.create_connection(place, connections.PATIENCE) as connected:
                    return store, connections.greet(connected)
            time.sleep(pause := min(pause * 1.5, 0.5))
    except signing.SignatureError:
        raise failures.RankError(f"rank {here.rank} has another key than rank 0. {signing.ADVICE}") from None
    except dist.DistError as error:
        raise failures.RankError(f"rank 0 has gone, or is not at {host}:{port}. {EVERY_RANK}") from error
    finally:
        reminder.cancel()
    raise failures.RankTimeout(f"Rank {here.rank} could not reach rank 0 on {target} in {patience:g} s. {EVERY_RANK}")


def await_others(here: RankInfo, purpose: str) -> tuple[Any, dict[int, ipc.Connection], dict[int, protocol.Hello]]:
    """In rank 0: returns the store, and each other rank's connection and hello, once all have come."""
    store, patience = rendezvous.store(here, _TIME_TO_COME), _TIME_TO_COME.total_seconds()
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
    return store, admitted, hellos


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
        with temporarily.environment(values):
            yield
    finally:
        _context.process.launch_depth -= 1
        _context.process.rank = None


def sharers(me: protocol.Hello, hellos: list[protocol.Hello]) -> int:
    """Returns how many ranks may run on this rank's cores. Slurm may have bound it to cores of its own."""
    return sum((other.host, other.node) == (me.host, me.node) and bool(other.cores & me.cores) for other in hellos)
