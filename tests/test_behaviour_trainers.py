"""The trainers as ways to reach ranks, for the table in `test_behaviour`, and how they take an interrupt.

They have a file of their own, so that the ranks of a plain launch need not import them.
"""

import os
import signal

import lightning as L
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import torchferry.huggingface
import torchferry.lightning
from tests import test_behaviour
from tests.lightning.parts import QUIET
from tests.test_huggingface.parts import arguments, forget_accelerate


@pytest.fixture(autouse=True)
def _apart(in_empty_folder):
    yield
    forget_accelerate()


class Host(L.LightningModule):
    """What a trainer trains. The model under test only rides along."""

    def __init__(self, step, model):
        super().__init__()
        self.own, self.step, self.models = nn.Parameter(torch.ones(1)), step, [model]

    def forward(self, rows):
        return {"loss": (self.own * rows).sum()}

    def training_step(self, rows, _):
        return self(rows)

    def configure_optimizers(self):
        return torch.optim.SGD([self.own], lr=0.1)

    def on_train_end(self):
        self.result = self.step(self.models[0])


class StepTrainer(transformers.Trainer):
    def train(self):
        super().train()
        return self.model.step(self.model.models[0])


def with_lightning(step, model):
    trainer = L.Trainer(strategy="ferry", devices=2, accelerator="cpu", max_steps=1, **QUIET)
    trainer.fit(host := Host(step, model), DataLoader(torch.ones(2, 1)))
    return host.result


def with_transformers(step, model):
    rows = [{"rows": torch.ones(1)}] * 4
    trainer = StepTrainer(Host(step, model), arguments("out", max_steps=1), train_dataset=rows)
    return torchferry.huggingface.train(trainer, nprocs=2)


@pytest.mark.slow
@pytest.mark.parametrize("run", [with_lightning, with_transformers])
def test_on_the_portable_start(run, monkeypatch):
    monkeypatch.setenv("TORCHFERRY_START", "fresh")
    test_behaviour.test_changes_of_structure_come_back(lambda case: case(run))


class Interrupts(Host):
    def forward(self, rows):
        if self.own.item() < 0.75 and torchferry.rank() == 0 and (caller := self.models.pop() if self.models else 0):
            os.kill(caller, signal.SIGINT)
        return {"loss": self.own.sum()}

    def on_train_end(self):
        pass


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_trainer_that_is_interrupted_comes_back_at_a_whole_step_and_can_go_on(framework, tmp_path):
    model = Interrupts(None, os.getpid())
    if framework == "lightning":
        trainer = L.Trainer(strategy="ferry", devices=2, accelerator="cpu", max_steps=10**6, **QUIET)
        fit, steps = lambda: trainer.fit(model, DataLoader(torch.ones(8, 1))), lambda: trainer.global_step
    else:
        options = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "learning_rate": 0.1}
        rows = [{"rows": torch.ones(1)}] * 8
        trainer = transformers.Trainer(model, arguments(tmp_path, max_steps=10**6, **options), train_dataset=rows)
        fit, steps = lambda: torchferry.huggingface.train(trainer, nprocs=2), lambda: trainer.state.global_step
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises((KeyboardInterrupt, SystemExit)):  # Lightning exits
            fit()
    finally:
        signal.signal(signal.SIGINT, before)
    assert steps() >= 3 and model.own.item() == pytest.approx(1 - 0.1 * steps(), rel=1e-3, abs=1e-5)
    reached, model.models = model.own.item(), []
    if framework == "lightning":
        trainer.fit_loop.epoch_loop.max_steps = steps() + 2
    else:
        trainer.args.max_steps = 2
    fit()
    assert model.own.item() == pytest.approx(reached - 0.2, rel=1e-3, abs=1e-5)
