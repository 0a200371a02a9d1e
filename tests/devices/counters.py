"""What the simulated accelerator counts: the costs that a CPU hides. Unlike times, counts are the same in every run.

Each device has a row in the file that SIM_COUNTERS names, so a test can read what other processes' devices have done.
"""

import ctypes
import functools
import mmap
import os
import weakref

import torch
from torch.utils._pytree import tree_leaves

DEVICES = 8


class Counters(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("host_bytes", "waits", "link_bytes", "collectives", "memory", "peak_memory", "is_busy")
    )


#: The names of this process's kernels and collectives, in order, while a test has put a list here.
trace = None


@functools.cache
def of_devices():
    table = Counters * DEVICES
    if "SIM_COUNTERS" not in os.environ:
        return table()
    with open(os.environ["SIM_COUNTERS"], "a+b") as file:
        file.truncate(ctypes.sizeof(table))
        return table.from_buffer(mmap.mmap(file.fileno(), 0))


def reset():
    for each in of_devices():
        each.host_bytes = each.waits = each.link_bytes = each.collectives = 0
        each.peak_memory = each.memory


def wait(index):
    """Waiting for a device that has nothing to do costs nothing."""
    counters = of_devices()[index]
    counters.waits, counters.is_busy = counters.waits + counters.is_busy, False


def _enqueue(index, name):
    of_devices()[index].is_busy = True
    if trace is not None:
        trace.append(name)


def run(index, operator, operands):
    if not operator.name().startswith("aten::empty"):
        _enqueue(index, operator.name())
    of_devices()[index].host_bytes += sum(each.nbytes for each in operands if each.is_cpu and each.dim())
    is_masked = "index" not in operator.name() or any(each.dtype is torch.bool for each in operands)
    if torch.Tag.data_dependent_output in operator.tags or (
        torch.Tag.dynamic_output_shape in operator.tags and is_masked
    ):
        wait(index)


def copy(source, target):
    """Between the host and a device, a copy from ordinary memory waits for the device."""
    index = (source if target.is_cpu else target).device.index
    if source.is_cpu or target.is_cpu:
        of_devices()[index].host_bytes += target.nbytes
        wait(index)
    else:
        _enqueue(index, "copy")
        of_devices()[index].link_bytes += target.nbytes * (source.device != target.device)


def enter_collective(operator, args):
    """In a ring, each device moves a tensor's bytes once for a broadcast or a sum, and twice for a sum that all get."""
    if tensors := [each for each in tree_leaves(args) if torch.is_tensor(each) and not each.is_cpu]:
        _enqueue(index := tensors[0].device.index, operator.name())
        of_devices()[index].link_bytes += tensors[0].nbytes * (2 if "allreduce" in operator.name() else 1)
        of_devices()[index].collectives += 1


def allocate(index, storage):
    counters = of_devices()[index]
    counters.memory += (nbytes := storage.nbytes())
    counters.peak_memory = max(counters.peak_memory, counters.memory)
    weakref.finalize(storage, lambda: setattr(counters, "memory", counters.memory - nbytes)).atexit = False
