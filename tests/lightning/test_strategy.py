"""The ways to ask for the strategy, and what it does with objects that cannot cross."""

import datetime
import os

import lightning as L
import lightning_fabric
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.testing import assert_close
from torch.utils.data import DataLoader

import torchferry
from tests.lightning.parts import Line, everyones, rows, trainer
from tests.lightning.test_loaders import ITEMS, Box, Recorder, Required
from tests.native import Engine
from torchferry.lightning import FerryStrategy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("package", [L, pl])
@pytest.mark.parametrize("by_name", [True, False])
def test_either_package_takes_the_name_and_the_class(package, by_name):
    class Model(package.LightningModule):
        forward, training_step, configure_optimizers = Line.forward, Line.training_step, Line.configure_optimizers

    model, alone = Model(), Line()
    model.line = Line().line
    fitter = trainer(package=package, strategy="ferry" if by_name else FerryStrategy())
    fitter.fit(model, rows())
    trainer(1).fit(alone, rows(1))
    assert isinstance(fitter.strategy, FerryStrategy) and fitter.global_step == 2
    assert_close(model.state_dict(), alone.state_dict())


def test_options_and_a_subclass_reach_the_ranks():
    class Mine(FerryStrategy):
        def setup(self, trainer):
            super().setup(trainer)
            self.found = self.model.find_unused_parameters, self._timeout, os.getpid()

    strategy = Mine(find_unused_parameters=True, timeout=datetime.timedelta(minutes=3), process_group_backend="gloo")
    fitter = trainer(strategy=strategy)
    fitter.fit(Line(), rows())
    assert fitter.strategy is strategy and isinstance(strategy, Mine)
    assert strategy.found[:2] == (True, datetime.timedelta(minutes=3)) and strategy.found[2] != os.getpid()


def test_bad_options_are_refused_at_once():
    with pytest.raises(ValueError, match='must be "error", "proxy" or "drop"'):
        FerryStrategy(unsendable="ignore")
    with pytest.raises(ValueError, match="leave out `start_method`"):
        FerryStrategy(start_method="fork")
    with pytest.raises(ValueError, match="torchrun or srun"):
        trainer(num_nodes=2)


class Drawing(Line):
    def __init__(self, draws=True):
        super().__init__()
        self.preview, self.draws = Engine(), draws

    def on_train_end(self):
        self.drawn = self.draws and self.preview.scale(torch.ones(1)).item()


def test_the_error_names_each_culprit_as_the_user_would(without_forks):
    callback, data = L.Callback(), L.LightningDataModule()
    callback.lines, data.lines = (line for line in "ab"), (line for line in "cd")
    with pytest.raises(torchferry.CrossingError) as caught:
        trainer(callbacks=[callback]).fit(Drawing(), data)
    paths = {problem.path for problem in caught.value.report.problems}
    assert paths == {"model.preview.handle", "datamodule.lines", "trainer.callbacks[0].lines"}

    with pytest.raises(torchferry.CrossingError, match=r"train_dataloaders\.dataset\[0\]"):
        trainer().fit(Line(), DataLoader([(line for line in "ab")]))


def test_a_proxied_part_runs_in_the_caller_and_stays_itself():
    model = Drawing()
    engine = model.preview
    trainer(strategy=FerryStrategy(unsendable="proxy")).fit(model, rows())
    assert (model.drawn, engine.calls()) == (2, 2) and model.preview is engine


def test_a_dropped_part_stays_itself_and_raises_if_used():
    trainer(strategy=FerryStrategy(unsendable="drop")).fit(model := Drawing(draws=False), rows())
    assert model.preview.gain == 2 and model.global_step == 2
    with pytest.raises(RuntimeError, match=r"model\.preview"):
        trainer(strategy=FerryStrategy(unsendable="drop")).fit(Drawing(), rows())


def test_install_takes_every_spelling_of_ddp_spawn_and_nothing_else():
    class Mine(DDPStrategy):
        pass

    def taken():
        asked = ["ddp_spawn", "ddp_spawn_find_unused_parameters_true", DDPStrategy(start_method="spawn")]
        owners = [trainer(strategy=each) for each in (*asked, Mine(start_method="forkserver"))]
        owners.append(trainer(package=pl, strategy="ddp_spawn"))
        owners += [each.Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn") for each in (L, lightning_fabric)]
        assert owners[1].strategy._ddp_kwargs == {"find_unused_parameters": True}
        assert isinstance(owners[3].strategy, Mine)
        return {isinstance(owner.strategy, FerryStrategy) for owner in owners}

    with torchferry.install():
        assert taken() == {True}
        others = [trainer(strategy=name) for name in ("auto", "ddp", "ddp_fork")]
        others.append(trainer(strategy="ddp_spawn", num_nodes=2))
        assert not any(isinstance(other.strategy, FerryStrategy) for other in others)
    assert taken() == {False}


def test_under_install_the_order_is_that_of_ddp_spawn_and_unsendable_is_installs():
    model = Recorder()
    model.preview = Engine()
    with torchferry.install(unsendable="drop"):
        trainer(strategy="ddp_spawn").fit(model, {"plain": DataLoader(ITEMS, 2), "odd": Required(8)})
    stock = [list(torch.utils.data.DistributedSampler(ITEMS, 2, rank)) for rank in (0, 1)]
    assert [seen["plain"] for seen in model.by_rank] == stock and model.together("odd") == ITEMS


@pytest.mark.parametrize("package", [L, lightning_fabric])
def test_fabric_launches_a_closure_and_splits_any_loader(package):
    scale = lambda: 2

    def train(fabric, model, *, loaders):
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
        fabric.backward(model(torch.full((1,), float(fabric.global_rank))).sum() * scale())
        seen = [[batch.tolist() for batch in loader] for loader in fabric.setup_dataloaders(*loaders)]
        whole = fabric.setup_dataloaders(loaders[1], use_distributed_sampler=False)
        [box] = boxes = fabric.setup_dataloaders(DataLoader(range(2), collate_fn=Box))
        assert boxes.device == fabric.device and optimizer.param_groups
        return model.weight.grad.item(), everyones(seen), len(whole), box.payload

    fabric = package.Fabric(accelerator="cpu", devices=2, strategy=FerryStrategy() if package is L else "ferry")
    seen = [[[[0, 2]], [[0, 1]]], [[[1, 3]], [[2, 3]]]]
    loaders = DataLoader(range(4), 2), Required(4)
    assert fabric.launch(train, torch.nn.Linear(1, 1), loaders=loaders) == (1.0, seen, 2, "moved")


def test_what_fabric_has_trained_comes_back_also_after_an_exception():
    def train(fabric, model, optimizer, fails):
        model, optimizer = fabric.setup(model, optimizer)
        optimizer.zero_grad()
        fabric.backward(model(torch.full((1,), 1.0 + fabric.global_rank)).sum())
        optimizer.step()
        fabric.barrier()
        assert not fails

    model = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.weight)
    state = model, torch.optim.SGD(model.parameters(), lr=1)
    L.Fabric(accelerator="cpu", devices=2, strategy="ferry").launch(train, *state, fails=False)
    assert model.weight.item() == -1.5
    with pytest.raises(AssertionError):
        L.Fabric(accelerator="cpu", devices=2, strategy="ferry").launch(train, *state, fails=True)
    assert model.weight.item() == -3


def test_fabric_runs_a_subclass_and_explains_what_it_cannot_do(without_forks):
    class Mine(L.Fabric):
        def run(self, engine):
            return self.all_gather(self.global_rank).tolist()

    fabric = Mine(accelerator="cpu", devices=2, strategy="ferry")
    assert fabric.run(None) == [0, 1]
    with pytest.raises(torchferry.CrossingError, match=r"engine\.handle"):
        fabric.run(Engine())
    with pytest.raises(TypeError, match=r"fabric\.launch\(train\)"):
        fabric.launch()


def test_a_slurm_batch_script_is_a_local_launch(monkeypatch):
    """Last, because Lightning reads these as it is imported, and the next launch needs a new template."""
    for name, value in {"NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_NAME": "train"}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    trainer().fit(model := Recorder(), {"plain": DataLoader(ITEMS, 2)})
    assert [seen["plain"] for seen in model.by_rank] == [ITEMS[::2], ITEMS[1::2]]
