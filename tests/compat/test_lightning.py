"""Each wrapper around a private name of Lightning or torchmetrics, on one device."""

import contextlib

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.trainer.states import TrainerFn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from tests.lightning import parts
from torchferry._compat import lightning
from torchferry._compat.lightning import Package

TRAINER, FABRIC = Package("lightning.pytorch"), Package("lightning.fabric")


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Model(parts.Line):
    def validation_step(self, rows, _, dataloader_idx=0):
        self.log("rows", float(len(rows)), reduce_fx="sum")

    test_step = validation_step


class ReadsTheIterator(parts.Line):
    def validation_step(self, dataloader_iter):
        next(dataloader_iter)


@contextlib.contextmanager
def recording(trainer, key, observe=lambda *args: args):
    """Lists what `observe` says at each call of one of the trainer's methods."""
    seen, trainer.state.fn = [], trainer.state.fn or TrainerFn.VALIDATING

    def wrapper(stock, *args, **kwargs):
        seen.append(observe(*args, *kwargs.values()))
        return stock(*args, **kwargs)

    with contextlib.ExitStack() as undo:
        lightning.intercept(undo, trainer, **{key: wrapper})
        yield seen


def test_an_object_is_traced_to_its_package():
    assert Package.of(Model()) == TRAINER
    assert Package.of(pytorch_lightning.LightningModule()).fabric == Package("lightning_fabric")
    assert Package.of(L.Fabric(accelerator="cpu")).is_fabric
    assert Package.of(object()) is None


@pytest.mark.parametrize(
    ("call", "key", "count"),
    [
        ("fit", "prepare_loader", 1),
        ("fit", "end_epoch", 1),
        ("validate", "evaluate", 2),
        ("test", "evaluate", 2),
        ("predict", "predict_batch", 2),
        ("predict", "batch_indices", 2),
    ],
)
def test_the_trainer_calls_each_method_that_is_intercepted_until_that_is_undone(call, key, count):
    class Writer(L.pytorch.callbacks.BasePredictionWriter):  # without one, the loop needs no indices
        def write_on_batch_end(self, *_): ...

    trainer = parts.trainer(1, callbacks=[Writer()])
    trainer.state.fn = TrainerFn(call)
    with recording(trainer, key) as seen:
        getattr(trainer, call)(Model(), parts.rows(1))
    assert len(seen) == count
    trainer.fit_loop.max_epochs = 2
    getattr(trainer, call)(Model(), parts.rows(1))
    assert len(seen) == count


@pytest.mark.parametrize("flag", [True, False])
def test_the_users_wish_about_samplers_is_read(flag):
    assert lightning.may_split_loaders(parts.trainer(1, use_distributed_sampler=flag)) is flag


def test_an_evaluation_step_is_placed_in_its_loader():
    trainer, first, second = parts.trainer(1), parts.rows(1), parts.rows(1, count=4)
    with recording(trainer, "evaluate", lambda *_: lightning.evaluation_position(TRAINER, trainer)) as seen:
        trainer.validate(Model(), [first, second])
        trainer.validate(ReadsTheIterator(), first)
    assert seen == [(first, 1), (first, 2), (second, 1), (first, 1), (first, 2)]


def test_the_loaders_are_exchanged_and_those_of_a_hook_are_dropped():
    class Hooked(Model):
        def val_dataloader(self):
            return parts.rows(1)

    trainer, given, other = parts.trainer(1), parts.rows(1), parts.rows(1)
    trainer.fit(Hooked(), given)
    lightning.exchange_loaders(trainer, lambda loader: other if loader is given else loader)
    assert list(map(lightning.loaders_of, lightning.loops_of(trainer))) == [[other], [None], [], [], []]
    assert trainer.train_dataloader is other


def test_a_loader_records_its_indices_and_the_predictions_can_be_taken():
    trainer, loader = parts.trainer(1), parts.rows(1)
    recorder = lightning.recording_indices(TRAINER, loader)
    list(recorder)
    assert recorder.batch_sampler.seen_batch_indices == [[0, 1, 2, 3], [4, 5, 6, 7]]
    predictions = trainer.predict(Model(), loader)
    assert lightning.exchange_predictions(trainer.predict_loop, [["other"]]) == [predictions]
    assert trainer.predict_loop.predictions == ["other"]


def test_the_arguments_of_a_loader_that_a_hook_made_are_found():
    class Hooked(Model):
        def val_dataloader(self):
            return DataLoader(torch.rand(4, 3), batch_size=2)

    trainer = parts.trainer(1)
    trainer.validate(Hooked())
    assert lightning.constructor_record(trainer.val_dataloaders) == {"batch_size": 2}


def test_an_unwrapped_model_averages_no_gradient(group):
    strategy, model, averaged = L.pytorch.strategies.DDPStrategy(), Model(), []
    strategy.model = wrapper = DistributedDataParallel(model)
    wrapper.register_comm_hook(None, lambda state, bucket: averaged.append(bucket))
    loss = wrapper(torch.ones(3)).sum()
    lightning.unwrap_ddp(strategy)
    loss.backward()
    assert (strategy.model, averaged) == (model, [])


def test_batches_move_through_one_function_of_a_module(monkeypatch):
    for package in (TRAINER, FABRIC):
        monkeypatch.setattr(lightning.moving_module(package), "move_data_to_device", lambda batch, device: batch * 0)
    assert not any(batch.any() for batch in L.Fabric(accelerator="cpu").setup_dataloaders(parts.rows(1)))
    model = Model()
    assert torch.allclose(torch.cat(parts.trainer(1).predict(model, parts.rows(1))), model.line.bias)


def test_a_launch_without_a_function_is_recognised():
    default = L.Fabric.launch.__defaults__[0]
    assert [lightning.is_bare_launch(FABRIC, function) for function in (default, print)] == [True, False]


def test_fabric_sets_up_its_loaders_through_the_interceptor():
    def set_up(fabric, stock, loader, use_distributed_sampler, move_to_device):
        split = lightning.with_distributed_sampler(fabric, loader, {"shuffle": False})
        return stock(split, use_distributed_sampler=False, move_to_device=False)

    fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric._launched = True
    lightning.intercept_fabric_loaders(fabric, set_up)
    loader = fabric.setup_dataloaders(DataLoader(range(4), batch_size=2, shuffle=True))
    assert isinstance(loader.sampler, DistributedSampler)
    assert [batch.tolist() for batch in loader] == [[0, 2]]


def test_a_logged_value_is_read_and_set_at_the_end_of_the_epoch():
    def overwrite():
        for accumulator in lightning.logged_over_epoch(trainer).values():
            totals.append((accumulator.value.item(), list(lightning.initial_states(accumulator))))
            lightning.set_epoch_value(accumulator, torch.tensor(-1.0))

    trainer, totals = parts.trainer(1), []
    with recording(trainer, "end_epoch", overwrite):
        assert trainer.validate(Model(), parts.rows(1)) == [{"rows": -1.0}]
    assert totals[0] == (8.0, ["value"])


def test_a_synced_metric_keeps_its_states_and_takes_further_updates(group):
    metric = torchmetrics.CatMetric()
    metric.update(torch.tensor([1.0, 2.0]))
    assert lightning.adds_up(metric)
    assert not lightning.adds_up(torchmetrics.CatMetric(sync_on_compute=False))
    metric.sync()
    assert not lightning.adds_up(metric)
    lightning.keep_synced(metric, 5)
    metric.update(torch.tensor([3.0]))
    assert (metric.compute().tolist(), metric.update_count) == ([1.0, 2.0, 3.0], 6)
