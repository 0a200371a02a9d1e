"""Runs one call in place, in a process that torchrun or `srun` has started as a rank.

engine     the device and the group of a rank, for as long as the call lasts
  settings its variables and its threads
  meeting  the store through which the ranks find the hub and make their group
  hub      in rank 0: hears how every rank has ended, and gives all the same verdict
  member   in each rank: reports to the hub, and stops the call when it has failed elsewhere
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchferry import _context
from torchferry._context import RankInfo
from torchferry._launch import devices, failures, groups, integrations, supervisor
from torchferry._launch.class_identity import Twins
from torchferry._launch.external import client, coordinator, rendezvous, settings

T = TypeVar("T")

_TIME_TO_COME = datetime.timedelta(minutes=30)


def choose(here: RankInfo, nprocs: int | None, device: str | int | torch.device | None) -> tuple[torch.device, str]:
    """This rank's device, and the backend that suits it."""
    name = "torchrun" if _context.is_torchrun() else "srun"
    if nprocs is not None and (not isinstance(nprocs, int) or isinstance(nprocs, bool)):
        raise TypeError(f"nprocs must be a whole number, not {nprocs!r}")
    if nprocs is not None and nprocs != here.world_size:
        raise ValueError(
            f"nprocs={nprocs} contradicts {name}, which has started {here.world_size} "
            f"rank{'s' * (here.world_size > 1)} in all. Leave nprocs out, or have {name} start {nprocs}."
        )
    wanted, gpus = None if device is None else torch.device(device), torch.cuda.device_count()
    # With --gpus-per-task or --gpu-bind, Slurm shows each task only its own GPUs.
    if (
        name == "srun"
        and {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"} & os.environ.keys()
        and 0 < gpus < here.local_world_size
    ):
        places, backend = devices.spread(1, wanted, gpus)
        return places[0], backend
    places, backend = devices.spread(here.local_world_size, wanted, gpus)
    return places[here.local_rank], backend


@dataclasses.dataclass(frozen=True)
class Team:
    """The ranks of one launch, once all have come."""

    place: RankInfo
    #: What each rank offered.
    offers: list[Any]
    twins: Twins
    _member: client.Member
    _join: Callable[[str], None]
    #: False where the script has made a group itself, which is then used and left as it is.
    _owns_group: bool

    def run(self, call: Callable[[], T]) -> list[T]:
        """What `call()` returns in each rank. Where one fails, every rank raises its exception."""

        def work() -> bytes:
            if self._owns_group:
                self._join("call")
            with integrations.become_rank(in_place=True):
                return self.twins.pack(call())

        try:
            results = self._member.run(work, hangs_up=self._owns_group)
        except BaseException:
            groups.break_off()
            groups.leave()
            raise
        if self._owns_group:
            groups.leave()
        return [self.twins.unpack(data) for data in results]

    def from_first(self, data: bytes) -> Any:
        """What rank 0 has packed, after `run`. It goes over a group: the hub would send it once for each rank."""
        if is_new := not dist.is_initialized():
            self._join("afterwards")
        try:
            received = self.twins.unpack(groups.from_first(data, _context.device()))
            dist.barrier()  # a rank that left early would close connections that others still read from
            return received
        finally:
            if is_new:
                groups.leave()


@contextlib.contextmanager
def assembled(
    here: RankInfo,
    device: torch.device,
    backend: str,
    *,
    offer: object = None,
    timeout: float | None = None,
) -> Iterator[Team]:
    """Waits for the other ranks, and makes this process a rank of a launch until the block ends."""
    for part in backend.split(","):
        if not dist.is_backend_available(part.rpartition(":")[2].lower()):
            raise ValueError(f"The backend {backend!r} is not available in this build of torch.")
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (here.rank, here.world_size):
        raise RuntimeError(
            f"This process is rank {here.rank} of {here.world_size}, and has joined a group as rank {dist.get_rank()} "
            f"of {dist.get_world_size()}. Leave it to the launch to make the group."
        )
    here, twins = dataclasses.replace(here, device=str(device)), Twins()
    client.forget_failure()
    groups.settle_at_exit()
    with contextlib.ExitStack() as stack:
        store, me = _meet(here, (set(twins.classes), offer), timeout, _TIME_TO_COME, stack)
        hellos = me.welcome.hellos
        twins.keep_common(hello.offer[0] for hello in hellos)
        stack.enter_context(settings.share_of_threads(_sharers(hellos[here.rank], hellos)))
        stack.enter_context(_as_rank(here))

        def join(purpose: str) -> None:
            own = dist.PrefixStore(f"torchferry/{me.welcome.name}/{purpose}", store)
            groups.join(own, here.rank, here.world_size, device, backend, timeout=None)

        yield Team(here, [hello.offer[1] for hello in hellos], twins, me, join, not dist.is_initialized())


def _meet(
    here: RankInfo, offer: object, timeout: float | None, patience: datetime.timedelta, stack: contextlib.ExitStack
) -> tuple[Any, client.Member]:
    host, port = rendezvous.address(here)
    node = os.environ.get("GROUP_RANK" if _context.is_torchrun() else "SLURM_NODEID", "")
    hello = coordinator.Hello(here.rank, socket.gethostname(), node, settings.cores(), offer)
    if here.rank == 0:
        store = rendezvous.store(here, patience)
        thread = coordinator.Hub(store, here, patience.total_seconds(), timeout)
        thread.start()
        stack.callback(thread.join, 5)
        return store, client.Member(thread.line, hello)
    text = f"torchferry: rank {here.rank} is still waiting for rank 0, at {host}:{port}. {coordinator.EVERY_RANK}"
    reminder = threading.Timer(supervisor.PATIENCE, lambda: print(text, file=sys.stderr))
    reminder.start()
    try:
        store = rendezvous.store(here, patience)
        line = coordinator.reach(store, here, patience.total_seconds())
    except dist.DistError as error:
        raise failures.RankError(f"rank 0 has gone, or is not at {host}:{port}. {coordinator.EVERY_RANK}") from error
    finally:
        reminder.cancel()
    return store, client.Member(line, hello)


@contextlib.contextmanager
def _as_rank(here: RankInfo) -> Iterator[None]:
    host, port = rendezvous.address(here)
    values = here.variables() | {"MASTER_ADDR": host, "MASTER_PORT": str(port), _context.INSIDE_LAUNCH: "1"}
    if rendezvous.loopback(here) and sys.platform == "linux":
        values |= {name: os.environ.get(name, "lo") for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    if torch.device(here.device or "cpu").type == "cuda":
        torch.cuda.set_device(here.device)  # for good: going back would open a context on GPU 0
    _context.process.rank = here
    _context.process.launch_depth += 1
    try:
        with settings.variables(values):
            yield
    finally:
        _context.process.launch_depth -= 1
        _context.process.rank = None


def _sharers(me: coordinator.Hello, hellos: list[coordinator.Hello]) -> int:
    """A rank that Slurm has bound to cores of its own shares them with nobody."""
    return sum((other.host, other.node) == (me.host, me.node) and bool(other.cores & me.cores) for other in hellos)
