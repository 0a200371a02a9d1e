"""`torchferry.huggingface.train`."""

import hashlib
import importlib
import os
import sys
import threading

import peft
import pytest
import torch
from transformers import (
    EarlyStoppingCallback,
    GPT2LMHeadModel,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
)

import torchferry
from tests.support import alone, cross
from tests.test_huggingface import parts
from tests.test_huggingface.parts import assert_same
from torchferry.huggingface import train


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_trained_alike(trainer, reference):
    assert_same(trainer.model, reference.model)
    assert_same(trainer.optimizer.state_dict()["state"], reference.optimizer.state_dict()["state"])
    assert trainer.lr_scheduler.get_last_lr() == reference.lr_scheduler.get_last_lr()
    assert (trainer.state.global_step, trainer.state.epoch) == (reference.state.global_step, reference.state.epoch)
    assert losses(trainer) == pytest.approx(losses(reference), rel=1e-4)


@alone
def test_a_dataset_that_must_be_inherited(tmp_path):
    class Native(list):
        pass

    rows = Native(parts.examples())
    trainer = parts.trainer(tmp_path, built_with={"train_dataset": rows})
    rows.handle = hashlib.md5()
    train(trainer, nprocs=2, device="cpu")
    assert_trained_alike(trainer, parts.alone(tmp_path))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(parts.examples())


def with_lora():
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return parts.seeded(peft.get_peft_model, parts.gpt2(), config)


@pytest.mark.parametrize(
    "options",
    [
        {"built_with": {"train_dataset": parts.ragged()}},
        {"use_cpu": torch.cuda.is_available(), "seed": 7},
        {"gradient_accumulation_steps": 2, "warmup_steps": 2},
        {"model": with_lora},
        {"dataloader_num_workers": 1, "max_steps": 4},
        {"built_with": {"train_dataset": Stream()}},
        {"built_with": {"train_dataset": parts.ragged()}, "model": with_lora, "label_smoothing_factor": 0.1},
        {"model": None, "built_with": {"model_init": parts.t5}, "gradient_accumulation_steps": 2},
    ],
    ids=["ragged", "any device", "accumulation", "peft", "loader workers", "stream", "smoothing", "model_init"],
)
def test_two_ranks_equal_one(tmp_path, options):
    reference, trainer = parts.alone(tmp_path, **options), parts.trainer(tmp_path, **options)
    model, before = trainer.model, parts.weights(trainer.model)
    output = train(trainer, nprocs=2)
    assert_trained_alike(trainer, reference)
    assert trainer.model is model and any(not value.equal(before[name]) for name, value in model.state_dict().items())
    assert output.global_step == reference.state.global_step
    assert output.training_loss == pytest.approx(reference.state.log_history[-1]["train_loss"], rel=1e-4)


def test_seq2seq_equals_one_and_generates(tmp_path):
    def build(batch_size):
        arguments = parts.arguments(
            tmp_path,
            batch_size,
            Seq2SeqTrainingArguments,
            optim="sgd",
            predict_with_generate=True,
            generation_max_length=4,
            eval_strategy="steps",
            eval_steps=6,
            per_device_eval_batch_size=2,
        )
        return Seq2SeqTrainer(
            parts.t5(),
            arguments,
            train_dataset=parts.examples(),
            eval_dataset=parts.examples(5),
            compute_metrics=lambda seen: {"rows": len(seen.predictions), "sum": int(seen.predictions.sum())},
        )

    reference = build(4)
    reference.train()
    trainer = build(2)
    train(trainer, nprocs=2)
    assert_trained_alike(trainer, reference)
    ours, theirs = (each.state.log_history[-2] for each in (trainer, reference))
    assert (ours["eval_rows"], ours["eval_sum"]) == (5, theirs["eval_sum"])
    assert ours["eval_loss"] == pytest.approx(theirs["eval_loss"], rel=0.1)  # a mean over other batches
    assert trainer.evaluate()["eval_loss"] == pytest.approx(theirs["eval_loss"], rel=1e-4)

    several = {"num_beams": 2, "num_return_sequences": 2}
    expected = reference.predict(parts.examples(5), **several).predictions
    [output, _] = torchferry.launch(lambda: trainer.predict(parts.examples(5), **several), nprocs=2, device="cpu")
    assert len(expected) == 10 and output.predictions[:10].tolist() == expected.tolist()


def test_a_subclass_keeps_its_constructor_its_methods_and_its_counts(tmp_path):
    class Scaled(Trainer):
        def __init__(self, *args, scale, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale, self.calls, self.lock = scale, 0, threading.Lock()

        def compute_loss(self, *args, **kwargs):
            with self.lock:
                self.calls += 1
            return super().compute_loss(*args, **kwargs) * self.scale()

        def train(self):
            return super().train()

    options = {"cls": Scaled, "built_with": {"scale": lambda: 0.5}}
    reference, trainer = parts.alone(tmp_path, **options), parts.trainer(tmp_path, **options)
    train(trainer, nprocs=2)
    assert_trained_alike(trainer, reference)
    assert trainer.calls == 6


def test_the_callers_optimizer_and_scheduler_are_updated(tmp_path):
    def build(batch_size):
        model = parts.gpt2()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        pair = optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        return Trainer(model, parts.arguments(tmp_path, batch_size), train_dataset=parts.examples(), optimizers=pair)

    reference = build(4)
    reference.train()
    trainer = build(2)
    optimizer, scheduler = trainer.optimizer, trainer.lr_scheduler
    train(trainer, nprocs=2)
    assert trainer.optimizer is optimizer and trainer.lr_scheduler is scheduler and scheduler.last_epoch == 6
    assert_trained_alike(trainer, reference)


def test_only_rank_0_writes(tmp_path, capfd):
    class Apart(TrainerCallback):
        def on_train_begin(self, args, *_, **__):
            args.output_dir = str(tmp_path / "other" if args.process_index else tmp_path)

    trainer = parts.trainer(tmp_path, built_with={"callbacks": [Apart()]}, save_strategy="steps", save_steps=6)
    train(trainer, nprocs=2)
    assert os.listdir(tmp_path / "other" / "checkpoint-6") == ["rng_state_1.pth"]
    assert capfd.readouterr().out.count("train_runtime") == 1
    assert_same(GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-6"), trainer.model)
    trainer.save_model(tmp_path / "final")  # the caller is still the one who may write
    assert_same(GPT2LMHeadModel.from_pretrained(tmp_path / "final"), trainer.model)
    assert b"torchferry" not in (tmp_path / "checkpoint-6" / "training_args.bin").read_bytes()


def test_training_again_goes_on_from_there(tmp_path):
    reference, trainer = parts.trainer(tmp_path, 4), parts.trainer(tmp_path)
    for count in (1, 2, 2, 1):
        reference.train()
        trainer.args.per_device_train_batch_size = trainer._train_batch_size = 4 // count
        train(trainer, nprocs=2) if count == 2 else trainer.train()
    assert_trained_alike(trainer, reference)


def test_resuming(tmp_path):
    reference = parts.alone(tmp_path)
    train(parts.trainer(tmp_path, save_strategy="steps", save_steps=3), nprocs=2)
    trainer = parts.trainer(tmp_path, model=lambda: GPT2LMHeadModel(reference.model.config))
    train(trainer, nprocs=2, resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_same(trainer.model, reference.model)
    assert_same(trainer.optimizer.state_dict()["state"], reference.optimizer.state_dict()["state"])


def test_callbacks_stop_early_and_the_best_model_comes_back(tmp_path):
    class History(TrainerCallback):
        def __init__(self, steps):
            self.steps = steps

        def on_step_end(self, args, state, control, **_):
            self.steps.append(state.global_step)

    steps, stopping = [], EarlyStoppingCallback(2)
    built_with = {"callbacks": [History(steps), stopping], "eval_dataset": parts.examples(4)}
    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    first_is_best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = parts.trainer(tmp_path, 8, built_with=built_with, **every_step, **first_is_best)
    train(trainer, nprocs=2)
    assert steps == [1, 2, 3] and stopping.early_stopping_patience_counter == 2
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-1")
    assert_same(GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-1"), trainer.model)


def test_mixed_precision_also_after_a_run_in_the_caller(tmp_path):
    class Noting(Trainer):
        def compute_loss(self, *args, **kwargs):
            hook = self.model.lm_head.register_forward_hook(lambda _, __, out: self.seen.append(str(out.dtype)))
            with hook:
                return super().compute_loss(*args, **kwargs)

    trainer = parts.trainer(tmp_path, cls=Noting, bf16=True, max_steps=1)
    trainer.seen = []
    trainer.train()
    train(trainer, nprocs=2)
    assert trainer.seen == ["torch.bfloat16"] * 2


def test_dropout_differs_from_run_to_run_only_by_the_seed(tmp_path):
    def with_dropout():
        model = parts.gpt2()
        model.transformer.drop.p = 0.5
        return model

    train(first := parts.trainer(tmp_path, model=with_dropout), nprocs=2)
    train(second := parts.trainer(tmp_path, model=with_dropout), nprocs=2)
    assert_same(first.model, second.model)


def test_a_failure_leaves_the_last_whole_step(tmp_path):
    class Failing(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if args.process_index == 1:
                raise FloatingPointError("bad batch")

    trainer = parts.trainer(tmp_path, built_with={"callbacks": [Failing()]})
    with pytest.raises(FloatingPointError, match="bad batch"):
        train(trainer, nprocs=2)
    assert trainer.state.global_step == 1
    assert not torch.equal(trainer.model.lm_head.weight, parts.gpt2().lm_head.weight)
    assert trainer.train().global_step == 6


def test_a_culprit_is_named_from_the_trainer(tmp_path, without_forks):
    trainer = parts.trainer(tmp_path)
    trainer.ticks = (tick for tick in range(3))
    with pytest.raises(torchferry.CrossingError) as caught:
        train(trainer, nprocs=2)
    assert [problem.path for problem in caught.value.report.problems] == ["trainer.ticks"]
    assert train(trainer, nprocs=2, unsendable="drop").global_step == 6


def test_mistakes_in_the_call(tmp_path):
    with pytest.raises(TypeError, match="already built, not the class Trainer"):
        train(Trainer)
    with pytest.raises(TypeError, match="unexpected keyword argument 'num_processes'"):
        train(parts.trainer(tmp_path), num_processes=2)
    with pytest.raises(ValueError, match="pass it a `train_dataset`"):
        train(parts.trainer(tmp_path, built_with={"train_dataset": None}))


def test_a_missing_package_says_what_to_install():
    def without(package, action):
        sys.modules[package] = None
        with pytest.raises(ModuleNotFoundError) as caught:
            action()
        return caught.value.name, str(caught.value).partition(": ")[2]

    def import_again():
        importlib.reload(importlib.import_module("torchferry.huggingface"))

    answers = cross(None, lambda _: [without("transformers", lambda: train(None)), without("accelerate", import_again)])
    assert answers == [(name, "pip install transformers accelerate") for name in ("transformers", "accelerate")]
