"""Divides the cores among the ranks, for torch and for BLAS."""

import _thread
import contextlib
import dataclasses
import functools
import math
import os
import pathlib
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import psutil

from torchferry import _context
from torchferry._compat import third_party_objects
from torchferry._util import cgroups
from torchferry._workers import process_state

_CHOSEN_BY = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@dataclasses.dataclass
class _ThreadPools:
    #: What threadpoolctl has found, and how many modules were loaded when it looked.
    controller: Any = None
    module_count: int = 0
    #: In a rank: the number of threads that `share` gave BLAS.
    given: int | None = None
    #: In the template: the number that each library started with.
    initial: dict[str, int] = dataclasses.field(default_factory=dict)


def wait_until_idle(seconds: float) -> None:
    """Waits until the other threads sleep and stay asleep, or for so long. Only Linux tells, so elsewhere it waits."""
    deadline, before = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        now = dict(_activity())
        if sys.platform == "linux" and now == before and all(state == b"S" for state, *_ in now.values()):
            return
        before = now
        time.sleep(sys.getswitchinterval() * 1.2)  # a thread that waits for Python's lock wakes within that interval


def _activity() -> Iterator[tuple[str, list[bytes]]]:
    """Each other thread's state, and how often it has stopped running. gloo's network thread wakes to no purpose."""
    for task in pathlib.Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it has just ended
            status = (task / "status").read_bytes()
            if int(task.name) != _thread.get_native_id() and b"\tgloo_tcp_loop\n" not in status:
                yield task.name, re.findall(rb"(?:State|ctxt_switches):\s*(\w+)", status)


def affinity() -> frozenset[int]:
    """Returns the cores that this process may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


@functools.cache
def physical_cores() -> int | None:
    return psutil.cpu_count(logical=False)


def usable_cores(root: pathlib.Path = cgroups.ROOT) -> int:
    """The smaller of this process's affinity and its container's quota."""
    return max(1, min([len(affinity()), *map(math.floor, cgroups.cpu_quotas(root))]))


def threads_for(local_ranks: int) -> int:
    return max(1, usable_cores() // local_ranks)


def find_pools() -> Any:
    """The thread pools of the native libraries that are loaded. Looking takes milliseconds, so the template does it."""
    pools = _context.process.state(_ThreadPools)
    if pools.module_count != len(sys.modules):
        before = dict(os.environ)
        import threadpoolctl

        for name in os.environ.keys() - before.keys():  # its import switches off a check of Intel's OpenMP
            del os.environ[name]
        pools.controller = threadpoolctl.ThreadpoolController()
        pools.module_count = len(sys.modules)
    return pools.controller


def blas_pools() -> list[Any]:
    """Those whose size the user has not chosen by their own variable."""
    pools = (_context.process.state(_ThreadPools).controller or find_pools()).lib_controllers
    return [p for p in pools if p.user_api == "blas" and f"{p.internal_api.upper()}_NUM_THREADS" not in os.environ]


def for_worker(count: int | None) -> int | None:
    """BLAS's threads in a new worker: its `count` if it is a rank, or this rank's. None leaves them as they start."""
    given = _context.process.state(_ThreadPools).given
    return given if count is None or any(name in os.environ for name in _CHOSEN_BY) else count


def preset(count: int | None) -> None:
    """In the template, before a fork. If told after it, OpenBLAS starts a thread for each core, and they all spin."""
    for pool in blas_pools():
        if pool.internal_api == "openblas" and pool.threading_layer == "pthreads":
            initial = _context.process.state(_ThreadPools).initial.setdefault(pool.filepath, pool.num_threads)
            _resize(pool, count or initial)


def _resize(pool: Any, count: int) -> None:
    if pool.num_threads != count:
        pool.set_num_threads(count)


def share(count: int, process: process_state.ProcessState) -> None:
    """Gives a new rank `count` threads, unless the user has chosen another number, by a variable or in the parent."""
    import torch

    # The parent's number is the user's choice if it is not what torch starts with.
    parents = process.torch_flags.pop("get_num_threads", None)
    is_fork = _context.process.is_fork_of_caller  # then it has never had another number than the parent's
    usual = (physical_cores(), len(affinity())) if is_fork else (torch.get_num_threads(),)
    chosen = parents if isinstance(parents, int) and parents not in usual else None
    if chosen is None and any(name in os.environ for name in _CHOSEN_BY):
        return
    torch.set_num_threads(chosen or count)
    if "OMP_NUM_THREADS" not in os.environ:
        _context.process.state(_ThreadPools).given = given = chosen or count
        process_state.override_environment({"OMP_NUM_THREADS": str(given)})  # for libraries that are yet to be loaded
        for pool in blas_pools():
            _resize(pool, given)
            if is_fork:  # nobody has called `preset`, so OpenBLAS has just started its threads
                third_party_objects.stop_openblas_threads(pool.dynlib)
