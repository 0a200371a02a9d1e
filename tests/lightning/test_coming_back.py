"""After a call, the caller has what one device would have left."""

import collections
import csv
import dataclasses
import os
import random
import threading

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

import torchferry
from tests.lightning.parts import Line, everyones, rows, trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fork_and_template")]


class Scheduled(Line):
    def validation_step(self, batch, _):
        self.log("val", (self(batch) - 1).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def test_two_fits_and_a_checkpoint_equal_those_of_one_device():
    def story(devices):
        model, stop = Scheduled(), callbacks.EarlyStopping("val")
        best = callbacks.ModelCheckpoint(f"best{devices}", monitor="val")
        fitter = trainer(devices, max_epochs=2, callbacks=[best, stop], enable_checkpointing=True)
        weight = model.line.weight
        fitter.fit(model, rows(devices), rows(devices))
        fitter.fit_loop.max_epochs = 3
        fitter.fit(model, loader := rows(devices), rows(devices))
        assert model.line.weight is weight is fitter.optimizers[0].param_groups[0]["params"][0]
        assert model.optimizers().optimizer is fitter.optimizers[0] is model.lr_schedulers().optimizer
        assert model.trainer is fitter and fitter.train_dataloader is loader and fitter.state.finished
        assert fitter.checkpoint_callback is best and os.path.exists(best.best_model_path)
        fitter.save_checkpoint("whole.ckpt")
        saved = torch.load("whole.ckpt", weights_only=False)
        validated = fitter.validate(dataloaders=rows(devices), ckpt_path="best")
        numbers = [saved[key] for key in ("state_dict", "optimizer_states")], fitter.callback_metrics, weight.grad
        exact = [saved[key] for key in ("epoch", "global_step", "loops", "lr_schedulers")], sorted(vars(model))
        return (*numbers, fitter.logged_metrics, stop.best_score, best.best_model_score), (exact, validated)

    (two, two_exact), (one, one_exact) = story(2), story(1)
    assert_close(two, one)
    assert two_exact[0] == one_exact[0]
    assert_close(two_exact[1], one_exact[1])


def test_a_checkpoint_saved_by_the_caller_resumes_on_the_ranks():
    first = trainer()
    first.fit(Scheduled(), rows())
    first.save_checkpoint("first.ckpt")
    trainer(max_epochs=2).fit(resumed := Scheduled(), rows(), ckpt_path="first.ckpt")
    trainer(1, max_epochs=2).fit(straight := Scheduled(), rows(1))
    assert_close(resumed.state_dict(), straight.state_dict())
    assert resumed.global_step == 4


@dataclasses.dataclass(slots=True)
class Tally:
    steps: int = 0


class Busy(Line):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters()
        self.register_buffer("hidden", torch.zeros(2), persistent=False)
        self.register_buffer("growing", torch.zeros(0))
        self.register_buffer("late", None)
        self.frozen = torch.nn.Parameter(torch.zeros(2), requires_grad=False)
        self.history, self.counts, self.names = [], collections.defaultdict(int), set()
        self.recent, self.order = collections.deque(maxlen=1), collections.OrderedDict(a=1, b=2)
        self.nested = ({"tally": Tally()},)
        self.array, self.plain, self.doomed = np.zeros(2), torch.zeros(2), 1
        self.generators = [torch.Generator().manual_seed(0), random.Random(0), np.random.default_rng(0)]
        self.lock = threading.Lock()

    def on_train_batch_end(self, outputs, batch, index):
        self.hidden += 1
        self.frozen.data.add_(1)
        self.plain += 1
        self.array += 1
        self.history.append(index)
        self.recent.append(index)
        self.counts["steps"] += 1
        self.names.add(index)
        self.nested[0]["tally"].steps += 1

    def on_train_end(self):
        self.growing, self.late = torch.ones(3), torch.ones(1)
        self.order.move_to_end("a")
        self.hparams.found = 3
        self.summary = {"history": self.history, "layer": self.line, "lock": self.lock}
        self.head = torch.nn.Identity()
        self.line.bias.requires_grad_(False)
        self.line.eval()
        self.draw()
        del self.doomed

    def draw(self):
        return torch.rand(1, generator=self.generators[0]).item(), *(each.random() for each in self.generators[1:])


def test_every_kind_of_attribute_comes_back_into_the_callers_own_objects():
    def story(devices):
        model = Busy()
        history, tally, view, lock = model.history, model.nested[0]["tally"], model.plain[:1], model.lock
        trainer(devices).fit(model, rows(devices))
        assert model.summary["history"] is history is model.history and model.summary["layer"] is model.line
        assert model.summary["lock"] is lock is model.lock
        tensors = [each.tolist() for each in (*model.buffers(), model.frozen, model.array, view)]
        containers = history, model.recent, model.counts, model.names, list(model.order), dict(model.hparams)
        flags = hasattr(model, "doomed"), model.line.training, model.line.bias.requires_grad
        return tensors, containers, flags, tally, model.draw(), str(model)

    assert story(2) == story(1)


def test_layers_made_or_changed_in_the_ranks_come_back():
    class Late(Line):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.LazyLinear(3)
            self.scripted = torch.jit.script(torch.nn.Linear(3, 3))

        def setup(self, stage):
            torch.manual_seed(0)
            self.first(torch.zeros(1, 3))
            self.last = torch.nn.Linear(1, 1)
            torch.nn.utils.parametrizations.weight_norm(self.line)

        def forward(self, batch):
            return self.last(self.line(self.scripted(self.first(batch))))

    trainer(2, precision="64-true").fit(two := Late(), rows(2))
    trainer(1, precision="64-true").fit(one := Late(), rows(1))
    assert_close(two.state_dict(), one.state_dict())
    assert_close(two(torch.ones(3).double()), one(torch.ones(3).double()))
    assert type(two.first) is torch.nn.Linear and two.dtype is torch.float64


def test_a_data_module_is_set_up_once_and_keeps_its_state():
    class Data(L.LightningDataModule):
        train = None
        setups = 0

        def setup(self, stage):
            if self.train is None:
                self.train, self.setups = rows().dataset, self.setups + 1

        def train_dataloader(self):
            return DataLoader(self.train, batch_size=2)

        predict_dataloader = train_dataloader

        def state_dict(self):
            return {"setups": self.setups}

    fitter, model = trainer(), Line()
    fitter.fit(model, data := Data())
    assert fitter.datamodule is data and data.trainer is fitter and fitter.train_dataloader.dataset is data.train
    assert_close(torch.cat(fitter.predict(model, data)), model(data.train))
    fitter.save_checkpoint("data.ckpt")
    assert torch.load("data.ckpt")[Data.__qualname__] == {"setups": 1}


def test_the_default_trainer_and_its_loggers_go_on_in_the_same_files():
    board, table = loggers.TensorBoardLogger("board"), loggers.CSVLogger("table")
    options = {"enable_progress_bar": True, "enable_model_summary": True, "enable_checkpointing": True}
    fitter, model = trainer(logger=[board, table], log_every_n_steps=1, profiler="simple", **options), Line()
    fitter.fit(model, rows())
    fitter.fit_loop.max_epochs = 2
    fitter.fit(model, rows())
    assert os.listdir("board/lightning_logs") == os.listdir("table/lightning_logs") == ["version_0"]
    with open(f"{table.log_dir}/metrics.csv") as file:
        assert [row["step"] for row in csv.DictReader(file)] == ["0", "1", "2", "3"]
    assert [event.step for event in EventAccumulator(board.log_dir).Reload().Scalars("loss")] == [0, 1, 2, 3]
    assert len(fitter.profiler.recorded_durations["run_training_epoch"]) == 2


def test_what_cannot_come_back_is_named_and_the_rest_arrives():
    class Leaky(Line):
        def on_train_end(self):
            self.line.stream, self.done = (n for n in range(3)), True
            self.sampler = DistributedSampler(range(4))

    with pytest.warns(UserWarning, match=r"(?s)model\.sampler: It is one rank's.*model\.line\.stream"):
        trainer().fit(model := Leaky(), rows())
    assert model.done and not hasattr(model.line, "stream") and model.global_step == 2


def test_the_weights_survive_an_attribute_that_cannot_be_rebuilt():
    class Brittle:
        def __reduce__(self):
            return int, ("no number",)

    class Holder(Line):
        def on_train_end(self):
            self.brittle = Brittle()

    with pytest.raises(RuntimeError, match="the model has their weights"):
        trainer().fit(model := Holder(), rows())
    assert not torch.equal(model.line.weight, Line().line.weight)


def test_what_a_class_keeps_out_of_its_pickles_stays_unless_it_is_plain_data():
    class Careful(L.Callback):
        handle, cache = "the caller's", None

        def on_train_end(self, *_):
            self.handle, self.cache = threading.Lock(), {"seen": [1]}

        def __getstate__(self):
            return {"handle": None}

    trainer(callbacks=[careful := Careful()]).fit(Line(), rows())
    assert (careful.handle, careful.cache) == ("the caller's", {"seen": [1]})


def test_a_metric_that_was_not_reset_knows_all_the_batches_once():
    class Counting(Line):
        def __init__(self):
            super().__init__()
            self.total, self.all = torchmetrics.SumMetric(), torchmetrics.CatMetric()

        def test_step(self, batch, _):
            self.total.update(batch)
            self.all.update(batch)

    tester, model = trainer(), Counting()
    for calls in (1, 2):
        tester.test(model, DataLoader(torch.arange(6.0)))
        assert model.total.compute() == 15 * calls
        assert sorted(model.all.compute().tolist()) == sorted(list(range(6)) * calls)


def test_the_random_state_goes_out_and_comes_back():
    def draw():
        return torch.rand(1).item(), random.random(), np.random.rand()

    class Drawing(Line):
        def setup(self, stage):
            self.first = everyones(draw())

        def teardown(self, stage):
            with L.pytorch.utilities.seed.isolate_rng():
                self.next = draw()

    model = Drawing()
    with L.pytorch.utilities.seed.isolate_rng():
        expected = draw()
    trainer().fit(model, rows())
    assert model.first == [expected, expected] and model.next == draw()


def test_the_learning_rate_finder_reports_to_the_caller():
    model = Line()
    model.lr = 0.0
    finder = Tuner(trainer(max_epochs=20)).lr_find(model, rows(), num_training=20)
    assert model.lr == finder.suggestion() > 0
    assert_close(model.state_dict(), Line().state_dict())


def test_stock_callbacks_that_hold_models_and_optimizers():
    def story(devices):
        held = [callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1), callbacks.Timer()]
        fitter = trainer(
            devices, max_epochs=3, callbacks=[*held, callbacks.TQDMProgressBar()], enable_progress_bar=True
        )
        fitter.fit(model := Line(), rows(devices))
        assert held[1].time_elapsed("train") > 0
        return model.state_dict(), held[0].n_averaged

    assert_close(story(2), story(1))


def test_a_failure_is_raised_as_itself_and_leaves_the_last_whole_step():
    class Failing(Line):
        fails = True

        def on_train_epoch_end(self):
            if self.fails and self.global_rank == 0:
                raise KeyError("no such column")

    fitter, model = trainer(callbacks=[callbacks.OnExceptionCheckpoint(".")], enable_checkpointing=True), Failing()
    with pytest.raises(KeyError, match="no such column"):
        fitter.fit(model, rows())
    assert fitter.interrupted and fitter.global_step == 2
    assert_close(model.state_dict(), torch.load("on_exception.ckpt")["state_dict"])


def test_a_rebuildable_part_stays_the_callers_own():
    @torchferry.rebuildable
    class Engine:
        def __init__(self):
            self.pid = os.getpid()

    class Owner(Line):
        def on_train_end(self):
            self.engine.pid, self.alias = os.getpid(), self.engine

    model = Owner()
    model.engine = Engine()
    trainer().fit(model, rows())
    assert model.alias is model.engine and model.engine.pid == os.getpid()
