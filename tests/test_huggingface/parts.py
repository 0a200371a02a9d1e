"""Tiny models, without dropout, and trainers around them."""

import torch
from accelerate.state import AcceleratorState, GradientState
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainingArguments,
)

WORDS = 20


def forget_accelerate():
    """accelerate keeps one state for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def seeded(make, *args):
    with torch.random.fork_rng([]):  # a trainer takes the order of its data from the global seed
        torch.default_generator.manual_seed(0)
        return make(*args)


def gpt2():
    sizes = {"vocab_size": WORDS, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return seeded(GPT2LMHeadModel, GPT2Config(**sizes, **dropouts, bos_token_id=1, eos_token_id=1))


def t5():
    sizes = {"vocab_size": WORDS, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return seeded(T5ForConditionalGeneration, T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))


def examples(count=16):
    rows = torch.randint(2, WORDS, (count, 6), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


def ragged():
    """With these, the ranks have different numbers of labels in a step."""
    hidden = [torch.arange(6) < index % 5 for index in range(16)]
    return [
        row | {"labels": row["labels"].masked_fill(mask, -100)} for row, mask in zip(examples(), hidden, strict=True)
    ]


def arguments(folder, batch_size=2, cls=TrainingArguments, **options):
    usual = {"max_steps": 6, "learning_rate": 0.1, "max_grad_norm": 0.0, "logging_steps": 2, "save_strategy": "no"}
    quiet = {"disable_tqdm": True, "dataloader_pin_memory": False, "ddp_find_unused_parameters": False}
    return cls(str(folder), per_device_train_batch_size=batch_size, **usual | quiet | {"use_cpu": True} | options)


def trainer(folder, batch_size=2, *, cls=Trainer, model=gpt2, built_with=None, **options):
    """It steps by SGD, which unlike Adam shows a gradient of the wrong size."""
    parts = {"train_dataset": examples(), "optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.5})}
    return cls(model and model(), arguments(folder, batch_size, **options), **parts | (built_with or {}))


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def alone(folder, **options):
    """A trainer that has trained in this process, with the batch of two ranks."""
    reference = trainer(folder / "alone", 4, **options)
    reference.train()
    return reference


def assert_same(model, other):
    actual, expected = (each if isinstance(each, dict) else each.state_dict() for each in (model, other))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
