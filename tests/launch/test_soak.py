"""What takes minutes to show."""

import collections
import ctypes
import gc
import itertools
import os
import pathlib
import tempfile

import psutil
import pytest
import torch

import torchferry
from tests.launch import faults
from tests.support import cross

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]


def step(model, number):
    torch.nn.parallel.DistributedDataParallel(model)(torch.ones(2, 600)).sum().backward()
    if number % 50 == 49 and torchferry.rank():
        raise faults.Boom
    return model.weight.grad


def launches(count):
    for number in range(count):
        try:
            results = torchferry.launch(step, torch.nn.Linear(600, 600), number, nprocs=2, device="cpu")
        except faults.Boom:
            assert number % 50 == 49
        else:
            assert [gradient.sum().item() for gradient in results] == [2 * 600 * 600] * 2
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps tens of MiB of freed tensors, which would pass for a leak


def test_a_thousand_launches_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    launches(50)
    both = psutil.Process(), psutil.Process(cross(None, lambda _: os.getppid()))

    def counts():
        files = {*tmp_path.rglob("*"), *pathlib.Path("/dev/shm").iterdir()}
        threads = [process.num_threads() for process in both]
        return [process.num_fds() for process in both], len(both[0].children(True)), threads, files, dict(os.environ)

    launches(1)
    before, memory = counts(), [process.memory_info().rss for process in both]
    launches(1000)
    growth = [(process.memory_info().rss - was) / 2**20 for process, was in zip(both, memory, strict=True)]
    print(f"The parent grew by {growth[0]:.1f} MiB, and the template by {growth[1]:.1f} MiB.")
    assert counts() == before
    assert max(growth) < 20  # one payload and its results are 4 MiB


def test_the_first_cause_is_right_100_times_out_of_100():
    kinds = [kind for kind in faults.FAULTS if kind != "hang"]
    wrong = collections.Counter()
    for case in itertools.islice(itertools.cycle(itertools.product(kinds, faults.STAGES, (0, 2))), 100):
        _, expected, words = faults.FAULTS[case[0]]
        with pytest.raises(expected, match=words) as caught:
            faults.provoke(*case)
        wrong[case] += faults.blamed(caught.value) != case[2]
    assert not +wrong
