"""The threads of a rank that runs in place, which are changed only for as long as the call lasts."""

import contextlib
import os
from collections.abc import Iterator

import psutil
import torch

from torchferry import _context
from torchferry._util import temporarily
from torchferry._workers import threads


def likely_sharers(here: _context.RankInfo) -> int:
    """Guesses how many ranks share this rank's cores, before it has heard from them.

    That is all the ranks on this machine, unless Slurm has given this one cores of its own.
    """
    return 1 if os.environ.get("SLURM_CPUS_PER_TASK") == str(len(threads.affinity())) else here.local_world_size


@contextlib.contextmanager
def share_of_threads(sharers: int) -> Iterator[None]:
    """Divides this rank's cores among the `sharers` that may run on them."""
    count = torch.get_num_threads()
    with contextlib.ExitStack() as stack:
        if not _user_chose_threads(len(threads.affinity())):
            stack.callback(torch.set_num_threads, count)
            count = threads.threads_for(sharers)
            if (granted := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
                count = max(1, min(count, int(granted)))
            threads.find_pools()
            for pool in threads.blas_pools():
                stack.callback(pool.set_num_threads, pool.num_threads)
                pool.set_num_threads(count)
            torch.set_num_threads(count)
        # accelerate would choose again where it finds no variable.
        with temporarily.environment({"OMP_NUM_THREADS": str(count)}):
            yield


def _user_chose_threads(cores: int) -> bool:
    """Returns whether torch's number of threads is the user's choice, and not torch's or torchrun's default."""
    if "MKL_NUM_THREADS" in os.environ:
        return True
    if "OMP_NUM_THREADS" not in os.environ:
        return torch.get_num_threads() not in (cores, cores // 2 or 1, min(cores, psutil.cpu_count(False) or cores))
    # torchrun sets it to 1 where the user has not, which leaves most cores idle.
    is_torchruns = (
        _context.is_torchrun()
        and os.environ["OMP_NUM_THREADS"] == "1"
        and os.environ.get("LOCAL_WORLD_SIZE") != "1"
        and "OMP_NUM_THREADS" not in _context.initial_environment(os.getppid())
    )
    return not is_torchruns or torch.get_num_threads() != 1
