"""What a module or a callback counts or collects for itself, with items that two ranks cannot share evenly."""

import lightning as L
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler

import torchferry.lightning
from tests.lightning.parts import QUIET

pytestmark = pytest.mark.filterwarnings("error::torchferry.FerryWarning")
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


def test_a_list_that_a_hook_uses_up_is_named_unless_the_ranks_join_it():
    with pytest.warns(torchferry.FerryWarning, match=r"model\.outputs held only one rank's batches"):
        trainer().validate(Listing(), DataLoader(ROWS[:32], 4))
    assert trainer().validate(Gathering(), DataLoader(ROWS[:32], 4), verbose=False) == [{"mean": 15.5}]


def test_repeats_that_must_count_are_named():
    class Splitting(Scoring):
        def val_dataloader(self):
            return DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, shuffle=False))

    for call in [(Gathering(), DataLoader(ROWS, 4)), (Splitting(),)]:
        with pytest.raises(torchferry.FerryWarning, match="repeats 1 of these 35 items"):
            trainer().validate(*call)


def test_what_a_callback_collects_and_what_a_global_does_are_named():
    batches = []

    class Collecting(L.Callback):
        def __init__(self):
            self.rows = []

        def on_validation_batch_end(self, trainer, model, outputs, *_):
            self.rows += outputs.tolist()
            batches.append(outputs)

    with pytest.warns(torchferry.WriteBackWarning) as said:
        trainer(Collecting()).validate(Scoring(), DataLoader(ROWS, 4), verbose=False)
    [message] = [str(each.message) for each in said if each.category is torchferry.WriteBackWarning]
    assert "trainer.callbacks[0].rows: You have rank 0's value" in message
    assert "-> batches: The ranks changed their copies" in message and len(message.splitlines()) == 3


def test_a_list_that_the_module_gathers_itself_may_differ():
    class Keeping(Gathering):
        def on_validation_epoch_end(self):
            self.total = self.joined().sum().item()

    trainer().validate(model := Keeping(), DataLoader(ROWS[:32], 4), verbose=False)
    assert (model.total, len(model.outputs)) == (496, 4)


def test_a_total_that_a_hook_resets_is_named():
    class Adding(Scoring):
        total = 0

        def validation_step(self, rows):
            self.total += rows.sum()

        def on_validation_epoch_end(self):
            self.log("total", self.total)
            self.total = 0

    with pytest.warns(torchferry.FerryWarning, match=r"model\.total held only one rank's batches"):
        trainer().validate(Adding(), DataLoader(ROWS[:32], 4))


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
