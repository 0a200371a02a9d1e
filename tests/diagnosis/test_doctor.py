import json
import resource
import shutil
import types

import pytest

from torchferry._cli import doctor, main
from torchferry._workers import threads


def test_it_runs_a_real_all_reduce(capsys):
    assert main(["doctor", "--json"]) == 0
    findings = {finding["name"]: finding for finding in json.loads(capsys.readouterr().out)["findings"]}
    assert list(findings) == ["versions", "GPUs", "cores", "descriptors", "shared memory", "start", "all-reduce"]
    assert findings["all-reduce"]["value"].startswith("right, on ")
    assert findings["cores"]["value"].startswith(f"{threads.usable_cores()} usable")


def test_a_launch_that_fails_is_reported_among_the_rest(capsys, monkeypatch):
    monkeypatch.setenv("TORCHFERRY_START", "[/nothing]")
    monkeypatch.setenv("TORCHFERRY_FORK", "0")  # a fork of the caller would not be started in that way
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert "ok   versions" in printed
    assert "FAIL all-reduce     ValueError: TORCHFERRY_START must be 'template' or 'fresh', not '[/nothing]'" in printed


def test_a_low_limit_on_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        value, advice = doctor.descriptors()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert value == "at most 512 open"
    assert "ulimit -n" in advice


@pytest.mark.parametrize(("size", "is_advised"), [(64 << 20, True), (8 << 30, False)])
def test_the_shared_memory_of_a_container(monkeypatch, tmp_path, size, is_advised):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: types.SimpleNamespace(free=size, total=size))
    assert ("--shm-size" in doctor.shared_memory(str(tmp_path))[1]) is is_advised


def test_too_many_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4096")
    value, advice = doctor.cores(2)
    assert "4096 threads for each of 2 ranks" in value
    assert "Unset it" in advice


def test_the_start_path(start):
    value, advice = doctor.start_path()
    assert value.startswith(start)
    assert bool(advice) is (start == "fresh")
