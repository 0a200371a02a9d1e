"""A worker takes on the parent's process state, and its output reaches the parent."""

import contextlib
import gzip
import hashlib
import io
import logging
import math
import os
import random
import sys
import threading
import warnings

import numpy as np
import pytest
import threadpoolctl
import torch

import torchferry
from tests.support import cross, without_greetings
from torchferry._compat import flags
from torchferry._workers import threads

pytestmark = pytest.mark.usefixtures("fork_and_template")


def test_environment_directory_path_flags_and_filters(start, tmp_path, monkeypatch):
    class Stale(Warning):
        pass

    monkeypatch.setenv("NEW_SETTING", "é")
    monkeypatch.delenv("HOME")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(logging.getLogger("quiet.library"), "level", logging.ERROR)
    warnings.simplefilter("error", Stale)
    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True, warn_only=True)

    def look():
        with pytest.raises(Stale):
            warnings.warn("old", Stale, stacklevel=1)
        return (
            (os.environ["NEW_SETTING"], os.environ.get("HOME"), os.getcwd(), sys.path[0], sys.argv),
            (torch.ones(1).dtype, torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark),
            (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), logging.getLogger("quiet.library").level),
        )

    try:
        with torch.no_grad(), torch.autocast("cpu"):
            assert torchferry.launch(look, nprocs=2, device="cpu") == [look()] * 2
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)


def test_the_compilers_settings_cross():
    import torch._dynamo

    with torch._dynamo.config.patch(cache_size_limit=3):
        assert cross(None, lambda _: torch._dynamo.config.cache_size_limit) == 3
    assert cross(None, lambda _: torch._dynamo.config.cache_size_limit) != 3


def test_torch_still_has_the_flags_that_matter_most():
    assert {
        "get_float32_matmul_precision",
        "backends.cudnn.allow_tf32",
        "backends.cuda.flash_sdp_enabled",
    } <= flags.capture().keys()


def draw(*_):
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_ranks_draw_alike_from_a_seed_that_the_parent_draws():
    torch.manual_seed(0)
    first, second = (torchferry.launch(draw, nprocs=2, device="cpu") for _ in range(2))
    torch.manual_seed(0)
    assert first[0] == first[1] != second[0] and torchferry.launch(draw, nprocs=2, device="cpu") == first


def test_the_workers_of_a_drop_in_draw_differently():
    draws = torch.zeros(2, 3)
    torchferry.spawn(lambda index, out: out[index].copy_(torch.tensor(draw())), (draws,), nprocs=2)
    assert (draws[0] != draws[1]).all()


def speak(*_):
    print("out", flush=True)
    logging.getLogger("project.train").info("step %d", 3, extra={"loss": 0.5})


def speak_from_a_fork():
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=speak, multiprocessing_context="fork")
    list(loader)


def speak_from_a_nested_worker():
    torchferry.spawn(speak)


@pytest.mark.parametrize(
    "run",
    [
        lambda: torchferry.launch(speak, nprocs=2, device="cpu"),
        lambda: torchferry.launch(speak_from_a_fork, nprocs=2, device="cpu"),
        lambda: torchferry.launch(speak_from_a_nested_worker, nprocs=2, device="cpu"),
        lambda: torchferry.spawn(speak, nprocs=2),
    ],
    ids=["rank", "fork of a rank", "worker of a rank", "drop-in"],
)
def test_output_and_records_reach_the_parents_streams_and_handlers_once(run, caplog):
    caplog.set_level(logging.INFO, "project")
    with contextlib.redirect_stdout(io.StringIO()) as captured:
        run()
    assert captured.getvalue() == "out\n" * 2
    assert [(record.getMessage(), record.loss) for record in caplog.records] == [("step 3", 0.5)] * 2


def test_native_output_reaches_the_parents_present_descriptor(capfd):
    cross(None, lambda _: os.write(1, b"native\n"))
    assert without_greetings(capfd.readouterr().out) == "native\n"


def test_a_drop_ins_worker_can_still_configure_logging_itself(tmp_path):
    def work(_):
        logging.basicConfig(filename=tmp_path / "own.log", format="%(message)s")
        logging.warning("mine")

    torchferry.spawn(work)
    assert (tmp_path / "own.log").read_text() == "mine\n"


KEPT = []


def test_files_left_open_are_written_out_and_exit_handlers_run(tmp_path):
    def work(_):
        import atexit

        KEPT.extend([open(tmp_path / "plain", "w"), gzip.open(tmp_path / "packed", "wt")])  # noqa: SIM115
        for file in KEPT:
            file.write("text")
        atexit.register((tmp_path / "exit").touch)

    cross(None, work)
    assert (tmp_path / "plain").read_text() == gzip.decompress((tmp_path / "packed").read_bytes()).decode() == "text"
    assert (tmp_path / "exit").exists()


def thread_counts():
    blas = {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}
    return torch.get_num_threads(), blas


def test_cores_are_divided_among_the_ranks(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 6)
    assert torchferry.launch(thread_counts, nprocs=2, device="cpu") == [(3, {3})] * 2


def test_a_worker_does_not_keep_the_blas_threads_of_an_earlier_rank(monkeypatch):
    def in_a_pool():
        with torchferry.get_context().Pool(1) as pool:
            return pool.apply(thread_counts)[1]

    before = in_a_pool()
    monkeypatch.setattr(threads, "usable_cores", lambda: max(before) + 1)
    assert torchferry.launch(in_a_pool, nprocs=1, device="cpu") == [{max(before) + 1}]
    assert in_a_pool() == before


@pytest.mark.slow
def test_limiting_blas_starts_no_threads_that_would_spin(monkeypatch):
    def count_threads(cores):
        monkeypatch.setattr(threads, "usable_cores", lambda: cores)
        return torchferry.launch(lambda: len(os.listdir("/proc/self/task")), nprocs=1, device="cpu")

    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    untouched = count_threads(1)
    monkeypatch.delenv("OPENBLAS_NUM_THREADS")
    assert count_threads(1) == untouched


def test_only_gloos_threads_have_the_batch_policy():
    def policies():
        return os.sched_getscheduler(0), {os.sched_getscheduler(int(task)) for task in os.listdir("/proc/self/task")}

    assert torchferry.launch(policies, nprocs=1, device="cpu") == [(os.SCHED_OTHER, {os.SCHED_OTHER, os.SCHED_BATCH})]


def test_the_users_own_number_of_threads_wins():
    usual = torch.get_num_threads()
    torch.set_num_threads(usual + 3)
    try:
        assert torchferry.launch(torch.get_num_threads, nprocs=2, device="cpu") == [usual + 3] * 2
    finally:
        torch.set_num_threads(usual)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "400000 100000\n"}, 4),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, 40),
        ({"proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/cpu.max": "50000 100000\n"}, 1),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/abc\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            4,
        ),
        ({}, 40),
    ],
)
def test_a_containers_quota_limits_the_usable_cores(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(40)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.usable_cores(tmp_path) == cores


def test_the_wait_at_exit_lasts_while_another_thread_works_and_no_longer():
    def probe(_):
        done = []
        threading.Thread(target=lambda: done.append(hashlib.pbkdf2_hmac("sha256", b"", b"", 500_000))).start()
        threads.wait_until_idle(math.inf)
        return len(done)

    assert cross(None, probe) == 1
