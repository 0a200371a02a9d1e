"""After an error in a replica, its death or Ctrl-C, the caller lives with whole weights, and its next step works."""

import contextlib
import copy
import gc
import os
import random
import signal
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import torchferry
from tests.parallel.support import on_two, replicas_of
from tests.support import is_gone, until

ROWS = torch.linspace(-1, 1, 32).view(8, 4)


def kill(model, which=0):
    os.kill(pid := replicas_of(model).pids()[which], signal.SIGKILL)
    return pid


@pytest.mark.parametrize("tokens", [[0, 0, 0, 9], [9, 0, 0, 0], [9, 0, 0, 9]], ids=["replica", "caller", "both"])
def test_an_error_has_its_own_type_comes_once_and_spares_other_values(tokens):
    model, good = on_two(nn.Embedding(3, 2)), torch.tensor([0, 1, 2, 1])
    earlier = model(good)
    with pytest.raises(IndexError, match="out of range"):
        model(torch.tensor(tokens)).sum().item()
    model(good).sum().backward()
    assert earlier.equal(model.weight[good]) and model.weight.grad[:, 0].tolist() == [1, 2, 1]


def test_an_error_that_is_kept_does_not_spoil_later_steps():
    model = on_two(nn.Linear(4, 3))
    loss_of = lambda first: nn.functional.cross_entropy(model(ROWS), torch.tensor([first, *[0] * 7]))
    loss_of(0).backward()
    with pytest.raises(IndexError) as kept:
        loss_of(9)
    model.zero_grad()
    loss_of(0).backward()
    assert kept.value and model.bias.grad.sum().abs() < 1e-6


def test_an_error_comes_with_the_next_value_that_is_read_and_what_it_spoiled_says_so():
    model = on_two(nn.Embedding(3, 2))
    good, bad = model(torch.tensor([0, 1, 2, 1])), model(torch.tensor([0, 0, 0, 9]))
    with pytest.raises(IndexError) as caught:
        good.tolist()
    assert caught.value.__notes__ == ["Raised in replica 1."]
    assert len(good.tolist()) == 4
    for use in (lambda: bad.tolist(), lambda: (bad + good).mean().item(), lambda: good.add_(bad).tolist()):
        with pytest.raises(IndexError, match="out of range") as caught:
            use()
        assert "is lost" in caught.value.__notes__[-1]


def test_no_gradient_comes_of_a_forward_pass_that_has_failed_in_a_replica():
    model = on_two(nn.Sequential(nn.Embedding(3, 2), nn.BatchNorm1d(2), nn.Linear(2, 1)))
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), copy.deepcopy(list(model.parameters()))
    with pytest.raises(IndexError):
        model(torch.tensor([0, 1, 0, 9])).square().sum().backward()
    with pytest.raises(IndexError):
        optimizer.step()
    torch.testing.assert_close(list(model.parameters()), before)
    assert all(each.isfinite().all() for each in model.buffers())


def test_a_model_whose_gradients_are_lost_can_be_freed():
    def fail():
        model = on_two(nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 1)))
        with contextlib.suppress(IndexError):
            model(torch.tensor([0, 1, 0, 9])).sum().backward()
        assert model[1].weight.grad._ferry_storage.is_lost()
        return weakref.ref(model)

    left = fail()
    gc.collect()
    assert left() is None


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_replica_that_dies_before_the_backward_pass(set_to_none):
    model = torchferry.parallel(nn.Linear(4, 1), nprocs=4, device="cpu")
    kept, loss = model(ROWS), model(ROWS).exp().sum()
    pid = kill(model, 1)
    until(lambda: is_gone(pid))
    with pytest.raises(torchferry.RankError, match="replica 2 was killed by SIGKILL") as caught:
        loss.backward()
    assert (caught.value.rank, caught.value.exitcode) == (2, -signal.SIGKILL)
    with pytest.raises(torchferry.RankError, match=r"This tensor is lost.*replica 2 was killed"):
        kept.tolist()
    model.zero_grad(set_to_none)
    model(ROWS).sum().backward()
    assert model.bias.grad.tolist() == [8] and type(model.bias.grad) is torch.Tensor


class Trial:
    """Takes steps that may be cut short, and checks each one that is not against one device."""

    def __init__(self, nprocs):
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(0.2), nn.Linear(8, 3)
        self.alone = nn.Sequential(*layers).double()
        self.model = torchferry.parallel(copy.deepcopy(self.alone), nprocs=nprocs, device="cpu")
        self.steps = 0

    def gradients(self, model):
        torch.manual_seed(self.steps)
        model.zero_grad(self.steps % 3 > 0)
        output = model(torch.randn(8, 4, dtype=torch.float64))
        (loss := nn.functional.cross_entropy(output, torch.arange(8) % 3)).backward()
        return loss.item(), output.tolist(), [each.grad.clone() for each in model.parameters()]

    def check(self, found):
        torch.testing.assert_close(found, self.gradients(self.alone))
        self.steps += 1
        for model in (self.alone, self.model):
            for weight, gradient in zip(model.parameters(), found[2], strict=True):
                weight.data.sub_(gradient, alpha=0.01)

    def step(self):
        self.check(self.gradients(self.model))


@pytest.mark.parametrize("count", [30, pytest.param(300, marks=pytest.mark.soak)])
def test_no_wrong_step_follows_a_kill_at_a_random_moment(count):
    draw, trial = random.Random(0), Trial(4)
    for _ in range(count):
        trial.step()
        pid = replicas_of(trial.model).pids()[draw.randrange(3)]
        (timer := threading.Timer(draw.uniform(0, 0.02), os.kill, [pid, signal.SIGKILL])).start()
        with pytest.raises(torchferry.RankError, match="was killed by SIGKILL"):
            while True:
                trial.step()
        timer.join()
    trial.step()


@contextlib.contextmanager
def interrupt_at(event):
    """Sends Ctrl-C at the nth call or return in this thread. Yields a list that counts them."""
    seen = [0]

    def count(*_):
        seen[0] += 1
        if seen[0] == event:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(lambda frame, kind, _: kind in ("call", "c_return") and count())
    try:
        yield seen
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_no_wrong_step_follows_600_interrupts_and_no_value_is_lost():
    draw, trial = random.Random(0), Trial(3)
    trial.step(), trial.step()
    with interrupt_at(0) as events:
        found = trial.gradients(trial.model)
    trial.check(found)
    kept, pids = trial.model(ROWS.double()), replicas_of(trial.model).pids()
    expected, threads, interrupted = kept.tolist(), torch.get_num_threads(), 0
    for _ in range(600):
        try:
            with interrupt_at(draw.randrange(1, events[0])):
                found = trial.gradients(trial.model)
        except KeyboardInterrupt:
            interrupted += 1
            torch.set_grad_enabled(True)  # torch's own `no_grad` can be left on, as on one device
        else:
            trial.check(found)
        trial.step()
    assert interrupted > 400 and torch.get_num_threads() == threads
    assert kept.tolist() == expected and replicas_of(trial.model).pids() == pids


def test_ctrl_c_ends_a_wait_for_a_replica_that_is_stuck():
    trial = Trial(4)
    trial.step()
    [pid, *_] = replicas_of(trial.model).pids()
    os.kill(pid, signal.SIGSTOP)
    (timer := threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT])).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            trial.step()
    finally:
        os.kill(pid, signal.SIGCONT)
        timer.join()
    trial.step()
