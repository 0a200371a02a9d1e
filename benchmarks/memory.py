"""The memory of a large dataset in a loader's workers, and of a spare worker."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import time
import unittest.mock

import psutil
import torch

import torchferry
from benchmarks.report import Row

MIB, ROWS, WORKERS = 1 << 20, 500_000, 8


@dataclasses.dataclass
class Sample:
    path: str
    label: int


KINDS = {"tuples": lambda *fields: fields, "dataclass instances": Sample}


class Index(torch.utils.data.Dataset):
    def __init__(self, kind, count):
        self.rows = [KINDS[kind](f"images/{number:08}.jpg", number) for number in range(count)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        path, label = row if type(row := self.rows[index]) is tuple else (row.path, row.label)
        return len(path) + label


def proportional_set(pid, *, with_root=True):
    """Of a process's descendants. A page that several processes share counts once."""
    root, total = psutil.Process(pid), 0
    for process in [root] * with_root + root.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def after_an_epoch(way, dataset, shuffle):
    context = torchferry.get_context() if way == "torchferry" else way
    options = {"num_workers": WORKERS, "multiprocessing_context": context, "persistent_workers": True}
    loader, began = torch.utils.data.DataLoader(dataset, 1024, shuffle, **options), time.perf_counter()
    assert sum(map(len, loader)) == len(dataset)
    return time.perf_counter() - began, proportional_set(os.getpid())


def added_by_dataset(way, kind, order):
    """The seconds of an epoch, and the mebibytes that all processes then hold beyond those for a tiny dataset."""
    _, (_, idle) = (after_an_epoch(way, Index(kind, 10), False) for _ in range(2))
    seconds, size = after_an_epoch(way, Index(kind, ROWS), order == "shuffled")
    return seconds, (size - idle) / MIB


def in_new_process(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-W", "ignore", "-m", __spec__.name, *arguments]))


def idle_worker():
    """What a worker that was forked ahead holds alone, and what the template does."""
    with unittest.mock.patch.dict(os.environ, TORCHFERRY_FORK="0"):
        torchferry.launch(int, nprocs=2, device="cpu")
    while not (spares := [each for each in psutil.Process().children(True) if each.name() == "ferry-spare"]):
        time.sleep(0.1)
    return spares[0].memory_full_info().uss / MIB, spares[0].parent().memory_info().rss / MIB


def measure():
    rows = []
    for kind in KINDS:
        for order in ("shuffled", "in order"):
            ours, forks = (in_new_process(way, kind, order) for way in ("torchferry", "fork"))
            work = f"{ROWS:,} {kind} in {WORKERS} loader workers, {order}"
            rows.append(Row(f"{work}: an epoch", ours[0], "`fork`", forks[0], "s"))
            rows.append(Row(f"{work}: memory", ours[1], "`fork`", forks[1], "MiB"))
    spare, template = idle_worker()
    return [*rows, Row("Memory of a spare worker", spare, "the template's", template, "MiB", 0.05)]


if __name__ == "__main__":
    print(json.dumps(added_by_dataset(*sys.argv[1:])))
