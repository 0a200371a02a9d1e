"""What a module or a callback counts or collects for itself, with items that two ranks cannot share evenly."""

import collections

import lightning as L
import numpy
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler

import torchferry.lightning
from tests.lightning.parts import QUIET

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::torchferry.FerryWarning")]
ROWS = torch.arange(35.0)


def trainer(*callbacks, **options):
    return L.Trainer(accelerator="cpu", devices=2, strategy="ferry", callbacks=list(callbacks), **QUIET | options)


class Scoring(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.area = torch.nn.Parameter(torch.ones(1)), torchmetrics.AUROC("binary")

    def validation_step(self, rows):
        self.area.update(rows.sin().sigmoid(), (rows % 3 == 0).long())
        self.log_dict({"mean": rows.mean(), "area": self.area}, batch_size=len(rows))
        return rows


class Counting(L.Callback):
    def __init__(self):
        self.rows = torchmetrics.SumMetric()

    def on_validation_batch_end(self, trainer, model, outputs, *_):
        self.rows.update(len(outputs))


@pytest.mark.parametrize("batch_size", [4, 64], ids=["nine batches", "one batch"])
def test_each_item_counts_once(batch_size):
    [found] = trainer(counting := Counting()).validate(Scoring(), DataLoader(ROWS, batch_size), verbose=False)
    area = torchmetrics.functional.auroc(ROWS.sin().sigmoid(), (ROWS % 3 == 0).long(), "binary")
    assert found == pytest.approx({"mean": 17, "area": area.item()})
    assert counting.rows.compute() == 35


def test_a_limit_counts_the_batches_of_each_rank():
    trainer(counting := Counting(), limit_val_batches=2).validate(Scoring(), DataLoader(ROWS, 4), verbose=False)
    assert counting.rows.compute() == 2 * 2 * 4


class Listing(Scoring):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def validation_step(self, rows):
        self.outputs.append(rows)

    def on_validation_epoch_end(self):
        self.log("mean", self.joined().mean())
        self.outputs.clear()

    def joined(self):
        return torch.cat(self.outputs)


class Gathering(Listing):
    def joined(self):
        return self.all_gather(torch.cat(self.outputs))


def test_a_list_covers_all_ranks_unless_they_join_it_themselves():
    assert trainer().validate(Listing(), DataLoader(ROWS, 4), verbose=False) == [{"mean": 17}]
    assert trainer().validate(Gathering(), DataLoader(ROWS[:32], 4), verbose=False) == [{"mean": 15.5}]


def test_repeats_that_must_count_are_named():
    class Splitting(Scoring):
        def val_dataloader(self):
            return DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, shuffle=False))

    for call in [(Gathering(), DataLoader(ROWS, 4)), (Splitting(),)]:
        with pytest.raises(torchferry.FerryWarning, match="repeats 1 of these 35 items"):
            trainer().validate(*call)


def test_a_callback_has_all_rows_in_order_and_a_global_is_named():
    batches = []

    class Collecting(L.Callback):
        def __init__(self):
            self.rows = []

        def on_validation_batch_end(self, trainer, model, outputs, *_):
            self.rows += outputs.tolist()
            batches.append(outputs)

    with pytest.warns(torchferry.WriteBackWarning) as said:
        trainer(collecting := Collecting()).validate(Scoring(), DataLoader(ROWS, 4), verbose=False)
    [message] = [str(each.message) for each in said if each.category is torchferry.WriteBackWarning]
    assert collecting.rows == ROWS.tolist()
    assert "-> batches: The ranks changed their copies" in message and len(message.splitlines()) == 2


def test_a_list_that_the_module_gathers_itself_may_differ():
    class Keeping(Gathering):
        def on_validation_epoch_end(self):
            self.total = self.joined().sum().item()

    trainer().validate(model := Keeping(), DataLoader(ROWS[:32], 4), verbose=False)
    assert (model.total, len(model.outputs)) == (496, 4)


def test_a_running_total_covers_all_ranks():
    class Adding(Scoring):
        total = 0

        def validation_step(self, rows):
            self.total += rows.sum()

        def on_validation_epoch_end(self):
            self.log("total", self.total)
            self.total = 0

    assert trainer().validate(Adding(), DataLoader(ROWS, 4), verbose=False) == [{"total": ROWS.sum()}]


@pytest.mark.parametrize("is_made_anew", [False, True])
def test_a_counter_covers_all_ranks(is_made_anew):
    class Tallying(Scoring):
        def on_validation_epoch_start(self):
            self.counts = collections.Counter() if is_made_anew else self.counts

        def validation_step(self, rows):
            self.counts.update((rows**2 % 7).tolist())

        def on_validation_epoch_end(self):
            self.found = dict(self.counts)
            self.counts.clear()

    (model := Tallying()).counts = collections.Counter()
    trainer().validate(model, DataLoader(ROWS, 4), verbose=False)
    assert model.found == collections.Counter((ROWS**2 % 7).tolist())


def test_a_meter_that_a_hook_empties_is_named():
    class Meter:
        count = 0

        def update(self, count):
            self.count += count

    class Metering(Scoring):
        def validation_step(self, rows):
            self.meter.update(len(rows))

        def on_validation_epoch_end(self):
            self.log("rows", float(self.meter.count))
            self.meter.count = 0

    (model := Metering()).meter = Meter()
    with pytest.warns(torchferry.FerryWarning, match=r"model\.meter\.count held only one rank's batches"):
        trainer().validate(model, DataLoader(ROWS, 4), verbose=False)


class Recording(Scoring):
    def __init__(self):
        super().__init__()
        self.by_kind, self.by_row, self.losses, self.epochs = collections.defaultdict(list), {}, [], []

    def training_step(self, rows):
        self.losses.append(loss := (self.weight * 0 + rows).sum())
        return loss

    def on_train_epoch_end(self):
        self.epochs.append(torch.stack(self.losses).tolist())
        self.losses.clear()

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], 0.1)

    def predict_step(self, rows):
        for row in rows.tolist():
            self.by_kind[row // 4].append(row)
            self.by_row[row] = -row


@pytest.mark.parametrize("batch_size", [4, 64], ids=["nine batches", "one batch"])
def test_what_predictions_leave_in_dictionaries_is_that_of_one_device(batch_size):
    trainer().predict(model := Recording(), DataLoader(ROWS, batch_size))
    assert list(model.by_row) == ROWS.tolist()
    assert list(model.by_kind.items()) == [(at, rows.tolist()) for at, rows in enumerate(ROWS.split(4))]


def test_a_training_hook_sees_the_steps_of_all_ranks():
    trainer(max_epochs=2).fit(model := Recording(), DataLoader(ROWS[:4], 1))
    assert model.epochs == [[0, 1, 2, 3]] * 2


def test_a_hook_that_writes_a_file_for_each_rank_keeps_its_own_rows(tmp_path):
    class Writing(Listing):
        def on_validation_epoch_end(self):
            torch.save(self.joined(), tmp_path / f"{self.global_rank}.pt")
            self.outputs.clear()

    with pytest.warns(torchferry.FerryWarning, match=r"model\.outputs held only one rank's batches"):
        trainer().validate(Writing(), DataLoader(ROWS[:32], 4))
    assert [len(torch.load(tmp_path / f"{rank}.pt")) for rank in range(2)] == [16, 16]


def test_a_schedule_for_the_whole_loader_is_named():
    class Fitting(Scoring):
        def training_step(self, rows):
            return (self.weight * rows).mean()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD([self.weight], 0.1)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 18), "interval": "step"}
            ]

    with pytest.warns(torchferry.FerryWarning, match="stopped at step 10 .*estimated_stepping_batches"):
        trainer(max_epochs=2).fit(Fitting(), DataLoader(ROWS, 4))


class Collecting(L.LightningModule):
    """Collects in many ways at once, over two loaders."""

    def __init__(self):
        super().__init__()
        self.weight, self.matrix = torch.nn.Parameter(torch.ones(1)), torchmetrics.ConfusionMatrix("binary")

    def on_validation_epoch_start(self):
        self.total, self.count, self.by_name, self.table = 0, 0, collections.defaultdict(float), torch.zeros(2)
        self.joined, self.array, self.queue = None, numpy.empty(0), collections.deque()
        self.by_loader, self.nested = [[], []], {"val": {"rows": []}}

    def validation_step(self, rows, _, dataloader_idx):
        loader = dataloader_idx
        self.total = self.total + rows.sum().item()
        self.count += len(rows)
        self.by_name[f"loader {loader}"] += len(rows)
        self.table[loader] += 1
        self.joined = rows if self.joined is None else torch.cat([self.joined, rows])
        self.array = numpy.append(self.array, rows)
        self.queue.append(rows)
        self.by_loader[loader] += rows.tolist()
        self.nested["val"]["rows"].extend(rows.tolist())

    def on_validation_epoch_end(self):
        self.matrix.update(self.joined % 2, self.joined % 2)
        arrays = self.table, self.joined, self.array, torch.cat([*self.queue]), self.matrix.compute()
        self.matrix.reset()
        self.found = (
            self.total / self.count,
            {**self.by_name},
            self.by_loader,
            self.nested,
            [x.tolist() for x in arrays],
        )


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_way_to_collect_gives_what_one_device_has(ranks):
    loaders = DataLoader(ROWS[:13], 2), DataLoader(ROWS[30:], 4)
    L.Trainer(accelerator="cpu", **QUIET).validate(alone := Collecting(), loaders, verbose=False)
    ferry = L.Trainer(accelerator="cpu", devices=ranks, strategy="ferry", **QUIET)
    ferry.validate(model := Collecting(), loaders, verbose=False)
    assert model.found == alone.found


class ByItsOwnCount(Scoring):
    def on_validation_epoch_start(self):
        self.total, self.counts = 0, {}

    def validation_step(self, rows):
        self.total += len(rows)
        self.counts["rows"] = self.counts.get("rows", 0) + len(rows)

    def on_validation_epoch_end(self):
        self.log("ratio", self.total / self.counts["rows"], sync_dist=True)


class ByTheBatches(ByItsOwnCount):
    def validation_step(self, rows):
        self.total += 1

    def on_validation_epoch_end(self):
        self.log("ratio", self.total / self.trainer.num_val_batches[0], sync_dist=True)


@pytest.mark.parametrize("cls", [ByItsOwnCount, ByTheBatches])
def test_half_of_a_ratio_is_never_merged(cls):
    assert trainer().validate(cls(), DataLoader(ROWS[:32], 4), verbose=False) == [{"ratio": 1}]


def test_training_merges_the_totals_that_a_hook_sets_back_and_no_counter():
    class Averaging(Recording):
        steps = rows = 0

        def training_step(self, rows):
            self.steps += 1
            self.rows += len(rows)
            return super().training_step(rows)

        def on_train_epoch_end(self):
            self.epochs.append(((sum(self.losses) / self.rows).item(), self.steps))
            self.rows, self.losses = 0, []

    trainer(max_epochs=2).fit(model := Averaging(), DataLoader(ROWS[:8], 2))
    assert model.epochs == [(3.5, 2), (3.5, 4)]


@pytest.mark.parametrize("batch_size", [4, 64], ids=["nine batches", "one batch"])
def test_a_writer_that_knows_nothing_of_ranks_gets_all_predictions(batch_size, tmp_path):
    class Predicting(Scoring):
        def predict_step(self, rows):
            return rows

    class Writer(L.pytorch.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, model, predictions, indices):
            if trainer.is_global_zero:
                torch.save((torch.cat(predictions), indices), tmp_path / "all.pt")

    returned = trainer(Writer("epoch")).predict(Predicting(), DataLoader(ROWS, batch_size))
    written, [indices] = torch.load(tmp_path / "all.pt")
    assert written.tolist() == torch.cat(returned).tolist() == [n for batch in indices for n in batch] == ROWS.tolist()
