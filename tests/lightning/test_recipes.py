"""Programs as Lightning's users write them give on two ranks what they give on one device."""

import csv
import hashlib

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.tuner import Tuner
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, random_split
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import GCNConv, global_mean_pool

import torchferry
from tests.lightning.parts import Line, rows, trainer
from tests.lightning.test_loaders import Required
from tests.support import alone

pytestmark = pytest.mark.slow


class Points(L.LightningDataModule):
    def __init__(self, batch_size, **options):
        super().__init__()
        self.batch_size, self.options = batch_size, options

    def setup(self, stage):
        generator = torch.Generator().manual_seed(2)
        points = torch.randn(32, 3, generator=generator)
        whole = TensorDataset(points, (points.sum(1) > 0).long())
        self.parts = random_split(whole, [16, 8, 8], generator)

    def loader(self, part):
        return DataLoader(self.parts[part], batch_size=self.batch_size, **self.options)

    def train_dataloader(self):
        return self.loader(0)

    def val_dataloader(self):
        return [self.loader(1), self.loader(2)]

    def test_dataloader(self):
        return self.loader(2)

    predict_dataloader = test_dataloader


class Classifier(L.LightningModule):
    def __init__(self, activation=lambda x: x.tanh(), lr=0.1):
        super().__init__()
        self.save_hyperparameters(logger=False, ignore="activation")
        torch.manual_seed(0)
        self.activation, self.body, self.head = activation, torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)
        scores = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=2)}
        scores["auroc"] = torchmetrics.AUROC("multiclass", num_classes=2)
        self.scores = torchmetrics.MetricCollection(scores)
        self.accuracy = scores["accuracy"].clone()

    def forward(self, points):
        return self.head(self.activation(self.body(points)))

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(logits := self(batch[0]), batch[1])
        self.accuracy(logits, batch[1])
        self.log("accuracy_in_training", self.accuracy, on_step=False, on_epoch=True)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, _, dataloader_idx):
        loss = torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log(f"val{dataloader_idx}", loss, add_dataloader_idx=False)

    def test_step(self, batch):
        self.scores.update(self(batch[0]), batch[1])
        self.log_dict(self.scores)

    def predict_step(self, batch):
        return {"logits": self(batch[0])}

    def configure_optimizers(self):
        return torch.optim.SGD(filter(lambda p: p.requires_grad, self.parameters()), self.hparams.lr, momentum=0.9)


def test_fit_stop_early_test_the_best_and_predict():
    class Patient(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val0"}}

    def story(devices):
        model, data = Patient(), Points(4 // devices)
        stop = callbacks.EarlyStopping("val1", patience=2, min_delta=0.1)
        best = callbacks.ModelCheckpoint(f"best{devices}", monitor="val0", save_top_k=2, save_last=True)
        table, rates = loggers.CSVLogger(f"table{devices}"), callbacks.LearningRateMonitor()
        options = {"enable_checkpointing": True, "logger": table, "log_every_n_steps": 1, "max_epochs": 30}
        fitter = trainer(devices, callbacks=[stop, best, rates], **options)
        fitter.fit(model, data)
        assert 1 < stop.stopped_epoch < 29 and fitter.optimizers[0].param_groups[0]["lr"] < 0.1
        fitted = fitter.current_epoch, dict(fitter.callback_metrics), rates.lrs, sorted(best.best_k_models.values())
        tested = fitter.test(datamodule=data, ckpt_path="best", verbose=False)
        predicted = torch.cat([each["logits"] for each in fitter.predict(datamodule=data, ckpt_path="last")])
        with open(f"{table.log_dir}/metrics.csv") as file:
            logged = [{name: float(text) for name, text in row.items() if text} for row in csv.DictReader(file)]
        loaded = Classifier.load_from_checkpoint(best.best_model_path)
        return fitted, tested, predicted, logged, model.state_dict(), loaded.state_dict()

    assert_close(story(2), story(1), atol=1e-5, rtol=1e-4)


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.body)

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.body, optimizer)


OPTIONS = {
    "accumulation": lambda: {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1},
    "bf16": lambda: {"precision": "bf16-mixed"},
    "checks within an epoch": lambda: {"val_check_interval": 2, "limit_train_batches": 3},
    "overfit": lambda: {"overfit_batches": 2},
    "moving average": lambda: {"callbacks": [callbacks.WeightAveraging()]},
    "pruning": lambda: {"callbacks": [callbacks.ModelPruning("l1_unstructured", amount=0.2)]},
    "unfreezing": lambda: {"callbacks": [Unfreezing()]},
}


NEWER = {"moving average": pytest.mark.min_version("lightning", "2.6", "WeightAveraging")}


@pytest.mark.parametrize("name", [pytest.param(name, marks=NEWER.get(name, ())) for name in OPTIONS])
def test_trainer_options_over_two_fits(name):
    def story(devices):
        fitter, model = trainer(devices, max_epochs=2, **OPTIONS[name]()), Classifier()
        fitter.fit(model, data := Points(4 // devices))
        fitter.fit_loop.max_epochs = 3
        fitter.fit(model, data)
        return model.state_dict(), fitter.global_step, fitter.callback_metrics.get("loss_epoch")

    assert_close(story(2), story(1), **({"atol": 0.03, "rtol": 0} if name == "bf16" else {}))


@pytest.mark.min_version("lightning", "2.6", "toggled_optimizer")
def test_two_optimizers_stepped_by_hand():
    class Adversaries(Line):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.critic = False, torch.nn.Linear(1, 1)

        def training_step(self, batch):
            for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
                with self.toggled_optimizer(optimizer):
                    optimizer.zero_grad()
                    self.manual_backward(sign * self.critic(self(batch)).tanh().mean())
                    optimizer.step()
            self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizers = [torch.optim.Adam(part.parameters(), 0.05) for part in (self.line, self.critic)]
            return optimizers, [torch.optim.lr_scheduler.OneCycleLR(optimizers[0], 0.1, total_steps=9)]

    def story(devices):
        model = Adversaries()
        fitter = trainer(
            devices, max_epochs=2, strategy="auto" if devices == 1 else "ferry_find_unused_parameters_true"
        )
        fitter.fit(model, rows(devices))
        states = [optimizer.state_dict()["state"] for optimizer in fitter.optimizers]
        return model.state_dict(), states, fitter.global_step, model.lr_schedulers().get_last_lr()

    assert_close(story(2), story(1))


def test_lambdas_among_the_hyperparameters():
    class Shaped(Line):
        def __init__(self, shape):
            super().__init__()
            self.save_hyperparameters()
            self.shape = shape

        def forward(self, batch):
            return self.shape(self.line(batch))

    shape = lambda x: x.tanh()
    trainer(2, logger=loggers.CSVLogger("table")).fit(two := Shaped(shape), rows(2))
    trainer(1).fit(one := Shaped(shape), rows(1))
    assert two.shape is shape and two.hparams == one.hparams
    assert_close(two.state_dict(), one.state_dict())


def test_loaders_with_workers():
    def story(devices, **options):
        fitter, model, data = trainer(devices, max_epochs=2), Classifier(), Points(4 // devices, **options)
        fitter.fit(model, data)
        return model.state_dict(), torch.cat([each["logits"] for each in fitter.predict(model, data)])

    assert_close(story(2, num_workers=1, persistent_workers=True), story(1))


def test_a_graph_network():
    class Graphs(Line):
        def __init__(self):
            super().__init__()
            self.convolution = GCNConv(2, 3)

        def forward(self, batch):
            return self.line(global_mean_pool(self.convolution(batch.x, batch.edge_index), batch.batch))

    graphs = [Data(torch.rand(2 + n, 2), torch.tensor([[0, 1], [1, 0]])) for n in range(8)]

    def story(devices):
        fitter, model = trainer(devices), Graphs()
        fitter.fit(model, GraphLoader(graphs, batch_size=4 // devices))
        return model.state_dict(), fitter.predict(model, GraphLoader(graphs, batch_size=3))

    assert_close(story(2), story(1))


def test_the_strategy_on_one_device():
    def story(strategy):
        fitter, model = trainer(1, strategy=strategy, max_epochs=2), Line()
        torch.manual_seed(3)
        fitter.fit(model, DataLoader(rows().dataset, 3, shuffle=True))
        return model.state_dict(), fitter.predict(model, rows())

    assert_close(story("ferry"), story("auto"))


def test_a_compiled_model():
    class Quiet(Line):
        def training_step(self, batch):
            return (self(batch) - 1).square().mean()

    trainer().fit(model := torch.compile(Quiet(), backend="eager"), rows())
    trainer(1).fit(alone := Quiet(), rows(1))
    assert_close(list(model.parameters()), list(alone.parameters()))


def test_ddp_spawn_averages_an_unfrozen_layer_too():
    class Comparing(Classifier):
        def on_train_end(self):
            assert_close(*self.all_gather(self.body.bias))

    before = (model := Comparing()).body.bias.detach().clone()
    with torchferry.install():
        trainer(strategy="ddp_spawn", max_epochs=2, callbacks=[Unfreezing()]).fit(model, Points(2))
    assert not torch.equal(model.body.bias, before)


def test_new_loaders_are_used_by_a_second_fit():
    def story(devices):
        fitter, model = trainer(devices), Line()
        fitter.fit(model, rows(devices))
        fitter.fit_loop.max_epochs = 2
        fitter.fit(model, rows(devices, count=16))
        return model.state_dict(), fitter.global_step

    assert_close(story(2), story(1))


def test_the_batch_size_finder_is_refused_as_for_any_ddp():
    with pytest.raises(ValueError, match="distributed"):
        Tuner(trainer()).scale_batch_size(Classifier(), datamodule=Points(2))


def test_values_logged_without_sync_dist_cover_all_batches():
    class Measuring(Line):
        def test_step(self, batch):
            batch = batch.float()
            self.log("mean", batch.mean())
            for reduce in (torch.sum, torch.max, torch.min):
                self.log(reduce.__name__, reduce(batch), reduce_fx=reduce)
            if batch[0] == 0:
                self.log("in one rank", 7.0)

    expected = [{"mean": 2.0, "sum": 10.0, "max": 4.0, "min": 0.0, "in one rank": 7.0}]
    assert trainer().test(Measuring(), Required(5), verbose=False) == expected
    assert trainer(use_distributed_sampler=False).test(Measuring(), Required(5), verbose=False) == expected


def test_the_advice_on_unused_parameters_names_this_strategy():
    model = Line()
    model.spare = torch.nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match=r"ferry_find_unused_parameters_true.*FerryStrategy\(find_unused"):
        trainer().fit(model, rows())


def test_steps_that_take_the_iterator():
    class Pulling(Line):
        def training_step(self, dataloader_iter):
            return (self(next(dataloader_iter)[0]) - 1).square().mean()

        def validation_step(self, dataloader_iter):
            batch = next(dataloader_iter)[0].float()
            self.log("mean", batch.mean(), batch_size=len(batch))

    def story(devices):
        fitter = trainer(devices)
        fitter.fit(model := Pulling(), rows(devices), Required(5))
        return model.state_dict(), fitter.callback_metrics

    assert_close(story(2), story(1))


@alone
def test_a_model_that_must_be_inherited():
    model, reference = Line(), Line()
    model.digest = digest = hashlib.md5()
    trainer().fit(model, rows())
    trainer(1).fit(reference, rows(1))
    assert_close(model.state_dict(), reference.state_dict())
    assert model.digest is digest
