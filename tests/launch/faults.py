"""The fault matrix for ranks: what goes wrong, when, and where. The soak runs it too."""

import ctypes
import os
import signal
import time

import torch.distributed as dist

import torchferry


class Boom(Exception):
    pass


def boom():
    raise Boom("the first cause")


#: How each fault is made, and the type and the words of the error that it must give.
FAULTS = {
    "raise": (boom, Exception, "the first cause"),
    "exit": (lambda: os._exit(3), torchferry.RankError, "exited with code 3"),
    "segfault": (lambda: ctypes.string_at(0), torchferry.RankError, r"(?s)SIGSEGV.*ctypes\.string_at\(0\)"),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), torchferry.RankError, "SIGKILL.*out of memory"),
    "hang": (lambda: time.sleep(600), TimeoutError, r"time\.sleep\(600\)"),
}
STAGES = ("unpacking", "running", "returning")


def strike(kind, victim):
    if torchferry.world_size() > 1 and torchferry.rank() == victim:
        FAULTS[kind][0]()


class OnUnpacking:
    def __init__(self, *fault):
        self.fault = fault

    def __reduce__(self):
        return strike, self.fault


class OnPacking(OnUnpacking):
    def __reduce__(self):
        strike(*self.fault)
        return int, ()


def _work(stage, fault, _):
    try:
        if stage == "running":
            strike(*fault)
        dist.barrier()
        dist.barrier()
    finally:
        dist.destroy_process_group()
    return OnPacking(*fault) if stage == "returning" else None


def provoke(kind, stage, victim, nprocs=3):
    cargo = OnUnpacking(kind, victim) if stage == "unpacking" else None
    torchferry.launch(
        _work, stage, (kind, victim), cargo, nprocs=nprocs, device="cpu", timeout=1.5 if kind == "hang" else 60
    )


def blamed(error):
    """The rank that an error names first."""
    if isinstance(error, torchferry.RankError):
        return error.rank
    return int(error.__notes__[0].removeprefix("Raised in rank ").partition(".")[0])
