"""A `transformers.Trainer` that sees several GPUs must not multiply the batch and the loss of a parallel model."""

import pytest
import torch
import transformers

from tests.parallel.support import on_two, split_calls


def train(folder, gpus, prepare, *, after_building=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(20, (16, 6))]
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=4, save_strategy="no", max_steps=2)
    arguments._n_gpu = gpus  # what it has counted on such a machine
    trainer = transformers.Trainer(model if after_building else prepare(model), arguments, train_dataset=rows)
    if after_building:
        prepare(model)
    return trainer.train().training_loss, model


@pytest.mark.parametrize("after_building", [False, True])
def test_the_loss_is_one_devices(tmp_path, after_building):
    expected, _ = train(tmp_path, 1, lambda model: model)
    loss, model = train(tmp_path, 4, on_two, after_building=after_building)
    assert loss == pytest.approx(expected, rel=1e-5) and split_calls(model) == 2
