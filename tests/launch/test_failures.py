import atexit
import collections
import ctypes
import dataclasses
import os
import re
import signal
import sys
import time
import traceback

import pytest
import torch
import torch.distributed as dist

import torchferry
from tests.cluster.support import as_tasks
from tests.launch import faults
from tests.support import cross, is_gone
from torchferry._launch import supervisor


def launch(*args, **options):
    return torchferry.launch(*args, nprocs=2, device="cpu", **options)


def shown(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("stage", faults.STAGES)
@pytest.mark.parametrize("kind", faults.FAULTS)
def test_the_fault_matrix(kind, stage, victim):
    _, expected, words = faults.FAULTS[kind]
    with pytest.raises(expected, match=words) as raised:
        faults.provoke(kind, stage, victim)
    if kind == "hang":
        assert re.search(words, str(raised.value).split("\nrank ")[victim + 1])
    else:
        assert faults.blamed(raised.value) == victim


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("stage", faults.STAGES[1:])  # in place, no argument is unpacked
@pytest.mark.parametrize("kind", faults.FAULTS)
def test_the_fault_matrix_under_srun(kind, stage, victim):
    _, expected, words = faults.FAULTS[kind]
    errors = as_tasks(lambda: faults.provoke(kind, stage, victim), 3, raises=True)
    if kind not in ("raise", "hang"):  # only srun learns how a task has died
        assert errors.pop(victim) is None
        words = f"rank {victim} exited"
    for error in errors:
        assert isinstance(error, expected) and re.search(words, str(error)), error.text
        assert kind == "hang" or faults.blamed(error) == victim


def test_the_consequences_are_listed_though_the_cause_is_slow_to_exit():
    def work():
        if torchferry.rank() == 1:
            atexit.register(time.sleep, 1)
            faults.boom()
        dist.barrier()

    with pytest.raises(faults.Boom) as raised:
        launch(work)
    assert "As a consequence, rank 0" in raised.value.__notes__[0]


def test_the_first_cause_is_right_every_time():
    outcomes = collections.Counter()
    for victim in [0, 1] * 10:
        with pytest.raises(Exception, match="first cause") as raised:
            faults.provoke("raise", "running", victim, nprocs=2)
        outcomes[type(raised.value), faults.blamed(raised.value) == victim] += 1
    assert outcomes == {(faults.Boom, True): 20}


def test_an_exception_keeps_its_type_chain_and_lines_and_lists_its_consequences(start):
    class Diverged(ArithmeticError):
        def __init__(self, step):
            super().__init__(f"at step {step}")
            self.step = step

    def work():
        if torchferry.rank() == 0:
            dist.barrier()
        try:
            {}["loss"]
        except KeyError as error:
            raise Diverged(7) from error

    with pytest.raises(Diverged) as raised:
        launch(work)
    assert (str(raised.value), raised.value.step, type(raised.value.__cause__)) == ("at step 7", 7, KeyError)
    assert '{}["loss"]' in shown(raised.value) and "raise Diverged(7) from error" in shown(raised.value)
    assert raised.value.__notes__[0].startswith("Raised in rank 1.\nAs a consequence, rank 0 raised ")


def test_a_peers_own_error_on_top_of_a_lost_connection_is_still_a_consequence():
    def work():
        if torchferry.rank() == 1:
            dist.destroy_process_group()
            time.sleep(0.7)  # as saving a checkpoint in a `finally` would
            raise ValueError("the cause")
        try:
            dist.barrier()
        except RuntimeError as error:
            raise LookupError("step failed") from error

    with pytest.raises(ValueError, match="the cause"):
        launch(work)


def test_awkward_exceptions():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def fail(make):
        raise make()

    def holding_a_generator():
        error = ValueError("held", (n for n in ()))
        error.rows, error.step = (n for n in ()), 3
        return error

    with pytest.raises(ValueError, match="held") as raised:
        cross(holding_a_generator, fail)
    assert raised.value.step == 3
    with pytest.raises(KeyError) as raised:
        launch(fail, lambda: KeyError("x" * 1_000_000))
    assert raised.value.args == ("x" * 1_000_000,)
    with pytest.raises(Frozen):
        cross(lambda: Frozen(1), fail)


@pytest.mark.parametrize("leave", [lambda: sys.exit(0), lambda: os._exit(0)], ids=["sys.exit", "os._exit"])
def test_an_exit_with_no_result_is_a_failure(leave):
    with pytest.raises(torchferry.RankError, match=r"rank 0 .* without returning a result"):
        cross(leave, lambda leave: leave())


def test_a_rank_that_ignores_sigterm_is_gone_too():
    pids = torch.zeros(1, dtype=torch.long).share_memory_()

    def work():
        if torchferry.rank() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            pids[0] = os.getpid()
        dist.barrier()
        time.sleep(600) if torchferry.rank() == 0 else faults.boom()

    with pytest.raises(faults.Boom):
        launch(work)
    assert is_gone(pids.item())


def test_a_timeout_shows_every_stack_even_where_native_code_keeps_the_lock():
    def work():
        if torchferry.rank() == 0:
            dist.all_reduce(torch.ones(1))
        ctypes.PyDLL(None).system(b"sleep 600")

    with pytest.raises(TimeoutError, match=r"(?s)1 s.*rank 0 is at.*dist\.all_reduce.*rank 1 is at.*sleep 600"):
        launch(work, timeout=1)


def test_a_rank_that_returns_while_another_waits_for_it():
    def work():
        if torchferry.rank() == 1:
            dist.all_reduce(torch.ones(1))

    with pytest.raises(
        torchferry.RankError, match=r"(?s)rank 0 returned while rank 1 was waiting in all_reduce.*dist\.all_reduce"
    ):
        launch(work)


def test_a_rank_may_go_on_long_after_another_has_returned():
    assert launch(lambda: time.sleep(1.5) or "late" if torchferry.rank() else "early") == ["early", "late"]


@pytest.mark.parametrize("waits_in", ["dist.barrier()", "loss.backward()"])
def test_a_long_wait_is_reported_once_and_the_launch_goes_on(waits_in, monkeypatch, capsys):
    monkeypatch.setattr(supervisor, "PATIENCE", 0.4)

    def work():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        loss = model(torch.ones(1)).sum()
        if torchferry.rank() == 1:
            time.sleep(1.5)
        if waits_in.startswith("dist"):
            dist.barrier()
        else:
            loss.backward()
        return "done"

    assert launch(work) == ["done"] * 2
    said = capsys.readouterr().err
    assert said.count("rank 0 waited 0.4 s in a collective") == 1
    assert re.search(rf"(?s)rank 0 is at:.*{re.escape(waits_in)}.*rank 1 is at:.*time\.sleep\(1\.5\)", said)


def test_slow_steps_that_make_progress_are_not_reported(monkeypatch, capsys):
    monkeypatch.setattr(supervisor, "PATIENCE", 1.0)

    def work():
        for _ in range(16):
            time.sleep(0.1 * torchferry.rank())
            dist.barrier()

    launch(work)
    assert capsys.readouterr().err == ""
