"""An error, an interrupt or a time limit ends the call, and the next one goes on with the kept values."""

import contextlib
import os
import pickle
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import torchferry
from tests.ranks.support import assert_as_one_process, build, interrupt_once_there_is, steps, steps_taken
from torchferry import rank
from torchferry._launch.local import processes


def total(group=None):
    dist.all_reduce(value := torch.ones(1), group=group)
    return value.item()


def failing(place, culprit):
    return lambda when, step: 1 / 0 if (when, step, rank()) == (place, 2, culprit) else None


@pytest.mark.parametrize("culprit", [0, 1])
def test_one_rank_raises_while_the_other_waits_in_a_backward_pass(ranks, culprit):
    pids, state = ranks.run(os.getpid), ranks.keep(build)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError) as caught:
            ranks.run(steps, state, 5, failing("forward", culprit))
        assert caught.value.__notes__[0].startswith(f"Raised in rank {culprit}.")
    ranks.run(steps, state, 2)
    assert_as_one_process(state, 6)
    assert ranks.run(os.getpid) == pids and pickle.loads(pickle.dumps(caught.value)).args == caught.value.args


def test_a_rank_that_missed_a_step_takes_the_others_state(ranks):
    state = ranks.keep(build)
    with pytest.raises(ZeroDivisionError) as caught:
        ranks.run(steps, state, 5, failing("step", 0))
    assert "2 in rank 0, 3 in rank 1" in caught.value.__notes__[-1]
    ranks.run(steps, state, 1)
    assert_as_one_process(state, 4)


@pytest.mark.parametrize(
    ("mishap", "error"),
    [
        (lambda: rank() and total(), torchferry.RankError),
        (lambda: total() if rank() else time.sleep(60), TimeoutError),
        (lambda: total() if rank() else exit(3), torchferry.RankError),
        (lambda: total() if rank() else (n for n in ()), Exception),
        (dist.destroy_process_group, None),
    ],
    ids=["returned early", "timeout", "exit", "unsendable result", "destroyed"],
)
def test_kept_groups_and_meshes_work_afterwards(ranks, mishap, error):
    held = ranks.keep(lambda: {"group": dist.new_group([0, 1]), "mesh": init_device_mesh("cpu", (2, 1))})
    with pytest.raises(error) if error else contextlib.nullcontext():
        ranks.run(mishap, timeout=0.5 if error is TimeoutError else 30)
    totals = lambda: [total(each) for each in (None, held["group"], held["mesh"].get_group(0), dist.new_group())]
    assert ranks.run(totals) == [[2] * 4] * 2


@pytest.mark.parametrize("is_asleep", [False, True], ids=["training", "asleep beside a collective"])
def test_after_ctrl_c_all_ranks_are_at_the_same_whole_step(ranks, tmp_path, is_asleep):
    def hook(when, step):
        if (when, step, rank()) == ("forward", 5, 1):
            (tmp_path / "now").touch()
            time.sleep(60 * is_asleep)

    state, thread = ranks.keep(build), interrupt_once_there_is(tmp_path / "now")
    with pytest.raises(KeyboardInterrupt):
        ranks.run(steps, state, 10**6, hook)
    thread.join()
    count, other = ranks.run(steps_taken, state)
    assert count == other >= 5
    ranks.run(steps, state, 1)
    assert_as_one_process(state, count + 1)


@pytest.mark.parametrize("is_idle", [False, True], ids=["in a call", "between calls"])
def test_a_rank_that_died_is_started_again_and_its_values_are_lost(ranks, is_idle):
    pids, handle = ranks.run(os.getpid), ranks.keep(lambda: [rank()])
    if is_idle:
        os.kill(pids[1], signal.SIGKILL)
        time.sleep(0.2)
    else:
        with pytest.raises(torchferry.RankError, match="rank 1 was killed by SIGKILL"):
            ranks.run(lambda: os.kill(os.getpid(), signal.SIGKILL) if rank() else total())
    for use in (lambda: handle.fetch(1), lambda: ranks.run(len, handle)):
        with pytest.raises(torchferry.RankError, match="list is lost, because rank 1 was killed by SIGKILL"):
            use()
    assert handle.fetch(0) == [0] and ranks.run(total) == [2, 2]
    first, second = ranks.run(os.getpid)
    assert first == pids[0] and second != pids[1]


def test_a_rank_that_will_not_stop_is_killed(ranks, monkeypatch):
    def stubborn():
        with contextlib.suppress(KeyboardInterrupt):
            time.sleep(60)
        time.sleep(60 * rank())

    monkeypatch.setattr(processes, "PATIENCE", 0.5)
    handle = ranks.keep(rank)
    with pytest.raises(TimeoutError):
        ranks.run(stubborn, timeout=0.2)
    with pytest.raises(torchferry.RankError, match=r"rank 1 was killed: it had not stopped 0\.5 s after"):
        handle.fetch(1)
    assert ranks.run(total) == [2, 2]


def test_an_interrupted_launch_writes_back_the_last_whole_step(tmp_path):
    def train(model, optimizer):
        steps((torchferry.ddp(model), optimizer), 10**6, lambda _, step: step == 5 and (tmp_path / "now").touch())

    state, thread = build(), interrupt_once_there_is(tmp_path / "now")
    with pytest.raises(KeyboardInterrupt):
        torchferry.launch(train, *state, nprocs=2, device="cpu", write_back=True)
    thread.join()
    assert steps_taken(state) >= 5
    steps(alone := build(), steps_taken(state))
    torch.testing.assert_close(state[0].state_dict(), alone[0].state_dict())
