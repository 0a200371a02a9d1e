"""Each rank gets its share of any loader, and `predict` puts the shares together again."""

import datetime
import warnings

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    default_collate,
)
from torch_geometric.data import TemporalData
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.loader import TemporalDataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import SumMetric

import torchferry
from tests.lightning.parts import Line, everyones, rows, trainer
from torchferry._data import is_share

pytestmark = pytest.mark.slow

ITEMS = list(range(8))


class Required(DataLoader):
    def __init__(self, count, size=2):
        super().__init__(range(count), batch_size=size)


class Forgetful(DataLoader):
    def __init__(self, dataset, shift=100, **options):
        options.pop("collate_fn", None)
        super().__init__(dataset, collate_fn=lambda items: default_collate(items) + shift, **options)


class Remembering(Forgetful):
    def __init__(self, dataset, shift=100, **options):
        super().__init__(dataset, shift, **options)
        self.shift = shift


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader

    def __len__(self):
        return len(self.loader)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ITEMS)


class OwnPart(IterableDataset):
    def __iter__(self):
        return iter(ITEMS[torchferry.rank() :: 2])


class Recorder(Line):
    """Notes what each rank gets from each loader, in every stage."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def note(self, name, batch):
        self.seen.setdefault(name, []).extend(getattr(batch, "src", batch).tolist())

    def training_step(self, batches, _):
        for name, batch in batches.items():
            self.note(name, batch)
        return self.line.weight.sum() + self.line.bias.sum()

    def on_train_end(self):
        self.shared = {name for name, loader in self.trainer.train_dataloader.items() if is_share(loader)}

    def validation_step(self, batch, _, dataloader_idx=0):
        self.note(dataloader_idx, batch)

    test_step = validation_step

    def predict_step(self, batch, _, dataloader_idx=0):
        return getattr(batch, "src", batch).tolist()

    def teardown(self, stage):
        self.by_rank, self.seen = everyones(self.seen), {}

    def together(self, name):
        return sorted(item for seen in self.by_rank for item in seen[name])


def kept():
    return {
        "plain": DataLoader(ITEMS, 2),
        "shuffled": DataLoader(ITEMS, 2, True),
        "graph": GraphLoader(ITEMS, batch_size=2),
        "stateful": StatefulDataLoader(ITEMS, batch_size=2),
        "remembering": Remembering(ITEMS, shift=0, batch_size=2),
    }


def shared():
    events = torch.tensor(ITEMS)
    return {
        "required": Required(8),
        "own generator": DataLoader(ITEMS, 2, True, generator=torch.Generator().manual_seed(5)),
        "forgetful": Forgetful(ITEMS, shift=0, batch_size=2),
        "listed": DataLoader(ITEMS, batch_sampler=[[0], [1, 2, 3], [4, 5], [6, 7]]),
        "batch sampler": DataLoader(range(20), batch_sampler=BatchSampler(ITEMS, 2, False)),
        "subset": DataLoader(range(20), 2, sampler=SubsetRandomSampler(ITEMS)),
        "temporal": TemporalDataLoader(TemporalData(src=events, dst=events, t=events), batch_size=2),
        "wrapper": Wrapper(DataLoader(ITEMS, 2)),
    }


def test_fit_gives_each_item_to_one_rank_and_lightning_keeps_what_it_gets_right():
    loaders = kept() | shared()
    fewer = DataLoader(range(20), 2, sampler=RandomSampler(range(20), num_samples=8))
    trainer().fit(model := Recorder(), loaders | {"fewer": fewer})
    assert {name: model.together(name) for name in loaders} == dict.fromkeys(loaders, ITEMS)
    assert len(set(model.together("fewer"))) == 8
    assert model.shared == {*shared(), "fewer"}
    assert [seen["plain"] for seen in model.by_rank] == [ITEMS[::2], ITEMS[1::2]], "shuffle=False is respected"


@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.min_version("lightning", "2.6", "2.5.0 refuses a list of batches on one device too")
def test_evaluation_gives_each_item_to_one_rank(stage):
    loaders = list((kept() | shared()).values())
    getattr(trainer(), stage)(model := Recorder(), loaders, verbose=False)
    assert [model.together(number) for number in range(len(loaders))] == [ITEMS] * len(loaders)


def test_loaders_made_in_a_hook_are_split_and_reshuffled_each_epoch():
    class Hooked(Recorder):
        def train_dataloader(self):
            return {"positional": DataLoader(ITEMS, 2, True), "keyword": DataLoader(ITEMS, 2, shuffle=True)}

    trainer(max_epochs=3).fit(model := Hooked())
    assert model.shared == {"positional"}
    for name in ("positional", "keyword"):
        epochs = [[item for seen in model.by_rank for item in seen[name][at : at + 4]] for at in (0, 4, 8)]
        assert all(sorted(epoch) == ITEMS for epoch in epochs) and len(set(map(tuple, epochs))) > 1


def test_a_combined_loader_can_be_used_twice():
    fitter, combined = trainer(), CombinedLoader({"plain": DataLoader(ITEMS, 2), "odd": Required(8)})
    members = list(combined.flattened)
    for epochs in (1, 2):
        fitter.fit_loop.max_epochs = epochs
        fitter.fit(model := Recorder(), combined)
        assert model.together("plain") == model.together("odd") == ITEMS
    assert combined.flattened == members


def test_nothing_is_split_when_the_user_says_so():
    fitter = trainer(use_distributed_sampler=False)
    fitter.fit(model := Recorder(), {"plain": DataLoader(ITEMS, 2), "odd": Required(8)})
    assert model.by_rank == [{"plain": ITEMS, "odd": ITEMS}] * 2
    assert fitter.predict(model, Required(5)) == [[0, 1], [2, 3], [4]]


def test_nothing_is_split_twice():
    class Own(Recorder):
        def train_dataloader(self):
            batches = BatchSampler(DistributedSampler(ITEMS), 2, False)
            return {
                "sampler": DataLoader(ITEMS, 2, sampler=DistributedSampler(ITEMS)),
                "batches": DataLoader(ITEMS, batch_sampler=batches),
                "share": torchferry.shard(DataLoader(ITEMS, 2)),
            }

    trainer().fit(model := Own())
    assert [model.together(name) for name in ("sampler", "batches", "share")] == [ITEMS] * 3


def test_a_stream_is_split_and_its_cost_is_said():
    with pytest.raises(UserWarning, match="Every rank reads all of this"), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is a stream")
        trainer().fit(Recorder(), {"stream": DataLoader(Stream(), 2)})
    trainer().fit(model := Recorder(), {"stream": DataLoader(Stream(), 2)})
    assert model.together("stream") == ITEMS


def test_the_batches_that_pad_a_share_do_not_count():
    class Measuring(Line):
        def __init__(self):
            super().__init__()
            self.total = SumMetric()

        def validation_step(self, batch, _):
            self.all_gather(torch.zeros(1))  # it would hang if the ranks took different numbers of steps
            self.total.update(batch)
            self.log("mean", batch.float().mean(), sync_dist=True, batch_size=len(batch))
            self.log("total", self.total)
            self.log("own", 1.0, batch_size=len(batch))

        def on_validation_end(self):
            assert self.trainer.callback_metrics["own"] == 1, "early stopping looks at it in every rank"

    for count in (1, 5):
        [measured] = trainer().validate(Measuring(), Required(count), verbose=False)
        assert measured == {"mean": (count - 1) / 2, "total": sum(range(count)), "own": 1}


def test_a_checkpoint_of_a_shared_loader_resumes_on_one_device():
    class Odd(DataLoader):
        def __init__(self, size):
            super().__init__(rows().dataset, batch_size=size)

    fitter = trainer(max_steps=1, enable_checkpointing=True)
    fitter.fit(Line(), Odd(2))
    resumed = trainer(1, max_steps=2, max_epochs=2)
    resumed.fit(Line(), Odd(4), ckpt_path=fitter.checkpoint_callback.best_model_path)
    assert resumed.global_step == 2


def test_the_callers_checkpoint_holds_the_state_of_rank_zeros_loader():
    class Counting(Required):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

        def state_dict(self):
            return {"passes": self.passes}

        def load_state_dict(self, state):
            self.passes = state["passes"]

    fitter = trainer(max_epochs=2, use_distributed_sampler=False)
    fitter.fit(Recorder(), {"counting": Counting(4)})
    fitter.save_checkpoint("whole.ckpt")
    assert torch.load("whole.ckpt")["loops"]["fit_loop"]["state_dict"]["combined_loader"] == [{"passes": 2}]


def test_predict_returns_what_one_device_would():
    loaders = [DataLoader(range(7), 2), DataLoader(range(7), 2, drop_last=True), Required(1), DataLoader(Stream(), 3)]
    expected = [[[0, 1], [2, 3], [4, 5], [6]]] * 2 + [[[0]], [[0, 1, 2], [3, 4, 5], [6, 7]]]
    predictor = trainer(3)
    assert predictor.predict(Recorder(), loaders) == expected
    assert predictor.predict(Recorder(), Required(1)) == [[0]]
    assert predictor.predict(Recorder(), Required(3), return_predictions=False) is None


def test_predict_keeps_all_of_a_stream_that_splits_itself():
    with pytest.warns(UserWarning, match="order is not known"):
        assert trainer().predict(Recorder(), DataLoader(OwnPart())) == [[item] for item in ITEMS]


@pytest.mark.parametrize("split", [True, False])
def test_a_prediction_writer_is_told_the_indices(split):
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, model, predictions, indices):
            self.written = everyones((predictions, indices[0]))

    predictor = trainer(callbacks=[writer := Writer("epoch")], use_distributed_sampler=split)
    predictor.predict(Recorder(), Required(5))
    expected = [[[0, 1], [4]], [[2, 3]]] if split else [[[0, 1], [2, 3], [4]]] * 2
    assert writer.written == [(batches, batches) for batches in expected]


class Payload:
    def to(self, device):
        return "moved"


class Box:
    def __init__(self, items):
        self.payload = Payload()


@pytest.mark.parametrize("overrider", [None, "model", "datamodule"])
def test_batches_move_through_to_device_unless_the_hook_is_overridden(overrider):
    class Data(L.LightningDataModule):
        def predict_dataloader(self):
            return DataLoader(range(1), collate_fn=Box)

    class Looking(Line):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [getattr(batch, "payload", batch)]

        def predict_step(self, batch):
            return batch

    classes = {"model": Looking, "datamodule": Data}
    if overrider:
        classes[overrider].transfer_batch_to_device = lambda *_: "own"
    assert trainer().predict(Looking(), Data()) == [["own" if overrider else "moved"]]


def test_evaluation_drops_the_items_that_one_device_drops():
    trainer().test(model := Recorder(), DataLoader(range(13), 4, drop_last=True))
    assert set(model.together(0)) == set(range(12))


class AlikeAtFirst(IterableDataset):
    def __iter__(self):
        return iter([0] * 20 + [1 + torchferry.rank()])


class OwnDays(IterableDataset):
    def __iter__(self):
        return (datetime.date(2020, 1, day) for day in range(1 + torchferry.rank(), 5, 2))


class Echo(Line):
    def predict_step(self, batch, _):
        return batch


@pytest.mark.parametrize(
    ("stream", "expected"),
    [(AlikeAtFirst, [0] * 40 + [1, 2]), (OwnDays, [datetime.date(2020, 1, day) for day in range(1, 5)])],
)
def test_predict_notices_any_difference_between_the_ranks_batches(stream, expected):
    with pytest.warns(UserWarning, match="order is not known"):
        assert trainer().predict(Echo(), DataLoader(stream(), None)) == expected


class Shift(datetime.timedelta):
    """Its value is kept in C, beside an empty `__dict__`."""

    def __call__(self, items):
        return default_collate(items) + self.days


class Native(DataLoader):
    def __init__(self, dataset, days=100, **options):
        super().__init__(dataset, **options | {"collate_fn": Shift(days)})


def test_a_rebuilt_loader_that_differs_in_native_state_is_not_used():
    trainer().fit(model := Recorder(), {"native": Native(ITEMS, days=0, batch_size=2)})
    assert model.together("native") == ITEMS
