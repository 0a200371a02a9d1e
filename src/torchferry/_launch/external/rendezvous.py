"""Where an external launcher's ranks find each other: at torchrun's address, or on the first node of Slurm's step."""

import datetime
import errno
import functools
import ipaddress
import os
import re
import socket
import zlib
from typing import Any

import torch
import torch.distributed as dist

from torchferry import _context
from torchferry._compat import distributed
from torchferry._context import RankInfo

#: Below torch's usual 29500, and below the ports that the system hands out.
_PORTS = range(20000, 29400)


def address(here: RankInfo) -> tuple[str, int]:
    """Returns the store's host and port: `MASTER_ADDR` and `MASTER_PORT`, or values that all tasks derive alike."""
    variables = os.environ
    host, port = variables.get("MASTER_ADDR"), variables.get("MASTER_PORT")
    if not host:
        nodes = variables.get("SLURM_STEP_NODELIST") or variables.get("SLURM_JOB_NODELIST")
        if not (nodes or _is_one_machine(here)):
            raise RuntimeError("The ranks cannot find each other. Set MASTER_ADDR to the machine of rank 0.")
        host = "127.0.0.1" if _is_one_machine(here) else first_host(nodes or "")
    elif _is_one_machine(here) and not _has_agent_store() and not is_loopback(host):
        host = "127.0.0.1"  # A batch script usually names the machine, which would open the store to the network.
    if not port:
        reserved = re.match(r"\d+", variables.get("SLURM_STEP_RESV_PORTS", ""))
        return host, int(reserved[0]) if reserved else _PORTS[zlib.crc32(job().encode()) % len(_PORTS)]
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"MASTER_PORT must be a number from 1 to 65535, not {port!r}")
    return host, int(port)


def job() -> str:
    """Returns a name that is the same in all ranks, and differs in another job that happens to use their port."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun"
    return f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"


def first_host(nodes: str) -> str:
    """Returns the first name in a list of Slurm's, such as `rack[2-3]-gpu[07,09-12],login1`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]


def _is_one_machine(here: RankInfo) -> bool:
    return here.local_world_size == here.world_size


def loopback(here: RankInfo) -> str | None:
    """Returns the loopback address on which the ranks can reach each other, or None if they need the network."""
    if is_loopback(host := address(here)[0]) and host != "localhost":
        return host
    return "127.0.0.1" if host == "localhost" or _is_one_machine(here) else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # A name is not looked up, because Debian gives a machine's own name a loopback address.
        return host == "localhost"


def _has_agent_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def listen(host: str | None, port: int, backlog: int) -> socket.socket:
    """Returns a socket that listens on `host`, or with None on every interface."""
    everywhere = host is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if everywhere or ":" in (host or "") else socket.AF_INET
    return socket.create_server((host or "", port), family=family, backlog=backlog, dualstack_ipv6=everywhere)


def store(here: RankInfo, timeout: datetime.timedelta) -> Any:
    """Returns the store at `address`. If the script has made a group, that group's store has the port and is used."""
    if (kept := _context.process.state(_Kept)).store is None:
        kept.store = distributed.default_store() or _open_store(here, timeout)
        if "MASTER_ADDR" in os.environ and not dist.is_initialized():
            os.environ["MASTER_ADDR"] = address(here)[0]  # A group that the script makes later then shares this server.
    return kept.store


class _Kept:
    #: The store is never closed. A rank that is early for the next launch would otherwise reach a server that is
    #: closing.
    store: Any = None


def _open_store(here: RankInfo, timeout: datetime.timedelta) -> Any:
    """Connects to the store. Rank 0 serves it too, unless torchrun's agent does."""
    host, port = address(here)
    tcp_store = functools.partial(dist.TCPStore, host, port, timeout=timeout, wait_for_workers=False, multi_tenant=True)
    if here.rank or _has_agent_store():
        return tcp_store()
    try:
        # torch itself would listen on every interface, whatever the host.
        listener = listen(loopback(here), port, here.world_size)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise OSError(
            error.errno, f"Port {port} on {socket.gethostname()} is in use. Set MASTER_PORT to a free one."
        ) from None
    libuv = torch.__version__ >= "2.8"  # Before 2.8, only the older server can take over a listener.
    return tcp_store(is_master=True, master_listen_fd=listener.detach(), use_libuv=libuv)
