"""`evaluate` and `predict`, and the modules and metrics that a trainer holds beside its model."""

import numpy
import pytest
import torch
import torchmetrics
from torch.optim.swa_utils import AveragedModel
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainerCallback

import torchferry
from tests.test_huggingface import parts
from torchferry.huggingface import evaluate, predict, train

pytestmark = pytest.mark.filterwarnings("error::torchferry.FerryWarning")


def score(prediction):
    return {"rows": len(prediction.label_ids), "sum": int(prediction.predictions.argmax(-1).sum())}


def test_they_give_what_one_process_does(tmp_path):
    given = {"compute_metrics": score, "eval_dataset": parts.examples(8)}
    trainer = parts.trainer(tmp_path, per_device_eval_batch_size=2, built_with=given)
    found, expected = evaluate(trainer, nprocs=2), trainer.evaluate()
    assert [found[name] for name in ("eval_loss", "eval_sum")] == pytest.approx(
        [expected["eval_loss"], expected["eval_sum"]]
    )
    assert evaluate(trainer, parts.examples(7), metric_key_prefix="odd", nprocs=2)["odd_rows"] == 7
    assert ["odd_rows" in entry for entry in trainer.state.log_history] == [False, False, True]
    output = predict(trainer, parts.examples(7), nprocs=2)
    numpy.testing.assert_allclose(output.predictions, trainer.predict(parts.examples(7)).predictions, atol=1e-6)


@pytest.mark.parametrize("count", [1, 5, 7, 12])
def test_the_loss_is_that_of_one_process_with_a_short_last_batch_and_ragged_labels(tmp_path, count):
    trainer, rows = parts.trainer(tmp_path, per_device_eval_batch_size=4), parts.ragged()[:count]
    trainer.model.lm_head.weight.data.mul_(50)  # the examples' losses must differ
    assert evaluate(trainer, rows, nprocs=2)["eval_loss"] == pytest.approx(trainer.evaluate(rows)["eval_loss"])


@pytest.mark.parametrize("model", [parts.gpt2, parts.t5])
def test_the_training_loss_covers_all_ranks_although_nothing_was_logged(tmp_path, model):
    given = {"eval_dataset": parts.examples(3)}
    options = {"max_steps": 2, "logging_steps": 9, "eval_on_start": True, "model": model, "built_with": given}
    found = train(parts.trainer(tmp_path, **options), nprocs=2).training_loss
    assert found == pytest.approx(parts.trainer(tmp_path, 4, **options).train().training_loss, rel=1e-5)


def test_options_for_generating_reach_the_trainer(tmp_path):
    arguments = parts.arguments(tmp_path, cls=Seq2SeqTrainingArguments, predict_with_generate=True)
    trainer, rows = Seq2SeqTrainer(parts.t5(), arguments), parts.examples(3)
    output = predict(trainer, rows, max_length=4, nprocs=2)
    assert output.predictions.tolist() == trainer.predict(rows, max_length=4).predictions.tolist()


def test_bad_input_is_refused_before_any_rank_starts(tmp_path):
    trainer = parts.trainer(tmp_path)
    with pytest.raises(ValueError, match="nothing to evaluate"):
        evaluate(trainer)
    with pytest.raises(TypeError, match=r"predict\(\) got an unexpected keyword argument 'procs'"):
        predict(trainer, parts.examples(), procs=2)
    with pytest.raises(TypeError, match=r"evaluate\(\) takes a transformers.Trainer"):
        evaluate(trainer.model)


class Average(TrainerCallback):
    def __init__(self, model):
        self.model = AveragedModel(model)

    def on_step_end(self, args, state, control, model, **_):
        self.model.update_parameters(model)


class Counting(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.rows.update(len(inputs["labels"]))
        return super().compute_loss(model, inputs, *args, **kwargs)


def test_a_subclass_is_not_shown_the_last_batch_twice_and_the_repeats_are_named(tmp_path):
    trainer = parts.trainer(tmp_path, cls=Counting, per_device_eval_batch_size=2)
    trainer.rows = torchmetrics.SumMetric()
    with pytest.warns(torchferry.FerryWarning, match="loss of this Counting differs .* batch size that divides 3"):
        evaluate(trainer, parts.examples(3), nprocs=2)
    assert trainer.rows.compute() == 4  # accelerate fills the last batch up


def test_a_subclass_has_the_loss_of_one_process_if_the_batch_size_divides_the_data(tmp_path):
    trainer, rows = parts.trainer(tmp_path, cls=Counting, per_device_eval_batch_size=2), parts.ragged()[:6]
    trainer.rows = torchmetrics.SumMetric()
    assert evaluate(trainer, rows, nprocs=2)["eval_loss"] == pytest.approx(trainer.evaluate(rows)["eval_loss"])


def test_an_averaged_model_and_a_metric_come_back(tmp_path):
    def run(batch_size, how):
        trainer = parts.trainer(tmp_path, batch_size, cls=Counting)
        trainer.add_callback(average := Average(trainer.model))
        trainer.rows = torchmetrics.SumMetric()
        trainer.rows.update(100)
        how(trainer)
        return average.model, trainer.rows.compute().item()

    (averaged, rows), (expected, _) = run(2, lambda trainer: train(trainer, nprocs=2)), run(4, Trainer.train)
    parts.assert_same(averaged, expected)
    assert (averaged.n_averaged, rows) == (6, 124)


class WithHead(Trainer):
    def compute_loss(self, model, inputs, **_):
        self.seen.append(inputs["labels"].tolist())
        return self.loss(model(**inputs).logits).square().mean()


def test_a_head_that_ddp_does_not_wrap_is_averaged_and_comes_back(tmp_path):
    model, head = parts.gpt2(), torch.nn.Linear(parts.WORDS, 1)
    optimizer, before = torch.optim.SGD([*model.parameters(), *head.parameters()], 0.1), head.weight.detach().clone()
    trainer = WithHead(model, parts.arguments(tmp_path), train_dataset=parts.examples(), optimizers=(optimizer, None))
    trainer.loss, trainer.seen = head, []
    with pytest.warns(torchferry.WriteBackWarning) as said:
        train(trainer, nprocs=2)
    assert [line.split()[:4] for line in sorted(str(said[0].message).splitlines()[1:])] == [
        ["trainer.seen:", "You", "have", "rank"],
    ]
    assert not torch.equal(head.weight, before) and len(trainer.seen) == 6
