"""Each wrapper around a private name of transformers, in one process."""

import sys

import pytest
from transformers import GPT2Config, Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

from tests.test_huggingface import parts
from torchferry._compat import accelerate, transformers


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    for name in ("PartialState", "AcceleratorState", "GradientState"):
        accelerate.shared_state(name).clear()


class Config(GPT2Config):
    pass


def test_the_arguments_work_out_their_devices_again(tmp_path):
    arguments = parts.arguments(tmp_path)
    before = transformers.forget_devices(arguments)
    assert (len(before), transformers.forget_devices(arguments)) == (3, {})
    assert arguments.device.type == "cpu"
    assert transformers.forget_devices(arguments).keys() == before.keys()


def test_a_trainer_whose_constructor_raised_is_not_built(tmp_path):
    broken = Trainer.__new__(Trainer)
    with pytest.raises(RuntimeError, match="requires either a `model`"):
        broken.__init__(args=parts.arguments(tmp_path))
    assert [transformers.is_built(each) for each in (broken, parts.trainer(tmp_path))] == [False, True]


def test_a_trainer_works_again_once_its_device_is_set_up(tmp_path):
    trainer = parts.trainer(tmp_path, max_steps=1)
    vars(trainer).update(transformers.portable_state(trainer))
    with pytest.raises(AttributeError, match="NoneType"):
        trainer.train()
    transformers.set_up_device(trainer)
    assert trainer.train().global_step == 1


def test_the_training_loss_is_made_from_the_unlogged_one_at_the_end(tmp_path):
    trainer = parts.trainer(tmp_path, max_steps=1)
    usual = getattr(trainer, transformers.END_OF_TRAINING)
    finish = lambda *args: (transformers.unlogged_loss(trainer).fill_(7), usual(*args))[1]
    setattr(trainer, transformers.END_OF_TRAINING, finish)
    assert trainer.train().training_loss == 7


def test_the_loaders_are_made_anew(tmp_path):
    options = {"dataloader_persistent_workers": True, "dataloader_num_workers": 1}
    trainer = parts.trainer(tmp_path, built_with={"eval_dataset": parts.examples()}, **options)
    names, loader = set(vars(trainer)), trainer.get_eval_dataloader()
    assert trainer.get_eval_dataloader() is loader
    assert transformers.portable_state(trainer).keys() == names
    assert transformers.reset_loaders(trainer, 8) == 2
    assert trainer.get_eval_dataloader() is not loader
    assert len(trainer.get_train_dataloader()) == 2


@pytest.mark.parametrize(("options", "count"), [({}, 1), ({"num_return_sequences": 2, "num_beams": 2}, 2)])
def test_the_number_of_generated_sequences_is_read(tmp_path, options, count):
    trainer = Seq2SeqTrainer(parts.t5(), parts.arguments(tmp_path, cls=Seq2SeqTrainingArguments))
    trainer.evaluate(parts.examples(2), **options)
    assert transformers.outputs_per_example(trainer) == count


def test_the_mark_of_an_auto_class_is_read_and_set():
    modules = {__name__: sys.modules[__name__]}
    Config.register_for_auto_class("AutoConfig")
    assert transformers.auto_classes(modules) == {(__name__, "Config"): "AutoConfig"}
    transformers.set_auto_classes({(__name__, "Config"): "AutoModel", ("not_imported", "Config"): "AutoModel"})
    assert transformers.auto_classes(modules) == {(__name__, "Config"): "AutoModel"}
