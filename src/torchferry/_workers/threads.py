"""Divides the cores among the ranks, for torch and for BLAS.

Each of these libraries starts a thread for every core. N ranks would start N times as many threads as there are cores,
and those spin while they wait for each other. A number that the user has chosen is always left alone.
"""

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
    #: In the template: the number of threads that each library started with, by its file.
    initial: dict[str, int] = dataclasses.field(default_factory=dict)


def wait_until_idle(seconds: float) -> None:
    """Waits for up to `seconds` until all other threads stay asleep. Only Linux can tell, so elsewhere it sleeps."""
    deadline, before = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        now = dict(_activity())
        if sys.platform == "linux" and now == before and all(state == b"S" for state, *_ in now.values()):
            return
        before = now
        time.sleep(min(sys.getswitchinterval() * 1.2, seconds))  # A thread that waits for the GIL wakes by then.


def _activity() -> Iterator[tuple[str, list[bytes]]]:
    """Yields each other thread's state and its counts of context switches. gloo's polling thread is left out."""
    for task in pathlib.Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # The thread has just ended.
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
    """Returns the smaller of this process's affinity and its container's quota."""
    return max(1, min([len(affinity()), *map(math.floor, cgroups.cpu_quotas(root))]))


def threads_for(local_ranks: int) -> int:
    return max(1, usable_cores() // local_ranks)


def find_pools() -> Any:
    """Returns threadpoolctl's controller. The search takes milliseconds, so it is repeated only after an import."""
    pools = _context.process.state(_ThreadPools)
    if pools.module_count != len(sys.modules):
        before = dict(os.environ)
        import threadpoolctl

        # The import sets a variable that switches off a check in Intel's OpenMP.
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        pools.controller = threadpoolctl.ThreadpoolController()
        pools.module_count = len(sys.modules)
    return pools.controller


def blas_pools() -> list[Any]:
    """Returns the thread pools of BLAS libraries, except those that the user has sized by the library's variable."""
    pools = (_context.process.state(_ThreadPools).controller or find_pools()).lib_controllers
    return [p for p in pools if p.user_api == "blas" and f"{p.internal_api.upper()}_NUM_THREADS" not in os.environ]


def for_worker(count: int | None) -> int | None:
    """Returns how many threads BLAS is to have in a new worker, or None to leave it as it starts.

    A rank passes its share as `count`. Any other worker gets the number of the rank that starts it.
    """
    given = _context.process.state(_ThreadPools).given
    return given if count is None or any(name in os.environ for name in _CHOSEN_BY) else count


def preset(count: int | None) -> None:
    """In the template: sizes OpenBLAS's pool before a fork.

    If it were sized after the fork, OpenBLAS would first start a thread for each core, and they would all spin.
    """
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
    # A fork has the parent's number, so torch's default must be worked out.
    is_fork = _context.process.is_fork_of_caller
    usual = (physical_cores(), len(affinity())) if is_fork else (torch.get_num_threads(),)
    chosen = parents if isinstance(parents, int) and parents not in usual else None
    if chosen is None and any(name in os.environ for name in _CHOSEN_BY):
        return
    torch.set_num_threads(chosen or count)
    if "OMP_NUM_THREADS" not in os.environ:
        _context.process.state(_ThreadPools).given = given = chosen or count
        # The variable is for libraries that are yet to be loaded.
        process_state.override_environment({"OMP_NUM_THREADS": str(given)})
        for pool in blas_pools():
            _resize(pool, given)
            if is_fork:  # Nobody has called `preset`, so OpenBLAS has just started threads that would spin.
                third_party_objects.stop_openblas_threads(pool.dynlib)
