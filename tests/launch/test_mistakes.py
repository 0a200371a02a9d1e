"""A loop for one device with one edit missing. Each gets one warning, which names that edit."""

import functools
import gc
import math
import os
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

import torchferry
from torchferry import ddp, rank, shard

ROWS = torch.randn(44, 2, generator=torch.Generator().manual_seed(0))


def same(value):
    return value


def train(model, wrap=ddp, split=shard, schedule=None, after_epoch=None, takes_step=lambda: True):
    model, loader = model or nn.Linear(2, 1), DataLoader(ROWS, 4, shuffle=True)
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.01)
    scheduler = schedule and schedule(optimizer, loader)
    for epoch in range(3):
        for rows in split(loader):
            optimizer.zero_grad()
            loss = wrapped(rows).square().mean()
            loss.backward()
            if takes_step() or not epoch:
                optimizer.step()
            if scheduler and not after_epoch:
                scheduler.step()
        if after_epoch:
            after_epoch(scheduler, epoch)


def plateau(optimizer, loader):
    return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)


def linear_decay(optimizer, loader):
    total = 3 * len(loader)
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)


def warm_then_cosine(optimizer, loader):
    warm, cosine = lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 31)
    return lr_scheduler.SequentialLR(optimizer, [warm, cosine], [2])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def without_bias(model):
    model.bias.requires_grad_(False)
    wrapped = ddp(model)
    return lambda rows: (wrapped(rows), model.bias.requires_grad_())[0]


def bypassed(model):
    ddp(model)
    return model


CASES = {
    "no shard": ({"split": same}, "trained on the same batches"),
    "no shard, and a seed for each rank": (
        {"split": lambda loader: torch.manual_seed(rank()) and loader},
        "same batches",
    ),
    "no shard of a stream": ({"split": lambda _: DataLoader(Stream(), 4)}, "trained on the same batches"),
    "a layer unfrozen after wrapping": ({"wrap": without_bias}, "Wrap it again"),
    "no DDP": ({"wrap": same}, "gradients were not averaged"),
    "no DDP around a model of its own": ({"wrap": same, "model": None}, "gradients were not averaged"),
    "the module called in place of its wrapper": ({"wrap": bypassed}, "call that wrapper and not the module"),
    "one cycle": (
        {"schedule": lambda optimizer, loader: lr_scheduler.OneCycleLR(optimizer, 0.1, 3 * len(loader))},
        "OneCycleLR stopped at step 18 of its schedule, which has total_steps=33",
    ),
    "a lambda": ({"schedule": linear_decay}, "LambdaLR stopped at step 18 .* total=33"),
    "a sequence": ({"schedule": warm_then_cosine}, "CosineAnnealingLR stopped at step 16 .* T_max=31"),
    "a plateau of each rank's own": (
        {"schedule": plateau, "after_epoch": lambda scheduler, epoch: scheduler.step(epoch if rank() else -epoch)},
        "their learning rates differed.*all_reduce",
    ),
    "steps that one rank skips": ({"takes_step": lambda: rank() == 0}, "different numbers of steps"),
    "all is well": ({}, None),
    "a schedule for the share": (
        {"schedule": lambda optimizer, loader: lr_scheduler.OneCycleLR(optimizer, 0.1, 3 * len(shard(loader)))},
        None,
    ),
    "a schedule by epochs": (
        {"schedule": lambda opt, _: lr_scheduler.CosineAnnealingLR(opt, 20), "after_epoch": lambda s, _: s.step()},
        None,
    ),
    "a DistributedSampler": ({"split": lambda _: DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS))}, None),
    "batches cut by hand": ({"split": lambda loader: (rows.chunk(2)[rank()] for rows in loader)}, None),
    "a model for each rank": ({"wrap": same, "split": lambda _: DataLoader(ROWS + rank(), 4), "model": None}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_cause_is_named(case):
    options, cause = dict(CASES[case][0]), CASES[case][1]
    model = options.pop("model", nn.Linear(2, 1))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", torchferry.FerryWarning)
        torchferry.launch(functools.partial(train, **options), model, nprocs=2, write_back=model is not None)
    assert len(said) == bool(cause), [str(each.message) for each in said]
    if cause:
        with pytest.raises(torchferry.FerryWarning, match=cause):
            raise said[0].message


def test_a_model_that_has_been_trained_is_freed():
    def step():
        freed = []
        for _ in range(2):
            weakref.finalize((model := nn.Linear(2, 1)).weight, freed.append, True)
            train(model, wrap=same, split=lambda _: [ROWS], schedule=linear_decay)
            del model
            gc.collect()
        return freed

    assert torchferry.launch(step, nprocs=2) == [[True, True]] * 2


@pytest.mark.parametrize("timeout", [math.inf, 1e12])
def test_a_timeout_may_be_endless(timeout):
    assert torchferry.launch(dist.get_rank, nprocs=2, timeout=timeout) == [0, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"timeout": math.nan}, ValueError, "positive number of seconds, not nan"),
        ({"backend": 3}, TypeError, 'backend must be a name, such as "gloo"'),
        ({"lr": 1, "epochs": 2}, TypeError, r"argument 'lr'.*functools\.partial\(train, lr=\.\.\., epochs=\.\.\.\)"),
    ],
)
def test_a_bad_option_is_explained(options, error, message):
    with pytest.raises(error, match=message):
        torchferry.launch(train, **options)


def test_a_deleted_working_directory_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.rmdir(tmp_path)
    with pytest.raises(FileNotFoundError, match="working directory has been deleted"):
        torchferry.launch(int)
