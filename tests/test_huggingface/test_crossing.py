"""Trainers, their arguments, tokenizers and models that are handed to `launch` or to a drop-in."""

import copy
import os
import textwrap

import pytest
import tokenizers
import torch
import torch.distributed as dist
from transformers import AutoModel, PreTrainedTokenizerFast, Trainer

import torchferry
from tests.support import cross, cross_twice
from tests.test_huggingface import parts
from tests.test_huggingface.parts import assert_same

pytestmark = pytest.mark.usefixtures("fork_and_template")


def launch(*args, **options):
    return torchferry.launch(*args, nprocs=2, device="cpu", **options)


def spawn(function, tmp_path):
    """What `function()` returns in two workers of the drop-in, which make their own group."""

    def work(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=rank, world_size=2)
        torch.save(function(), tmp_path / f"{rank}.pt")
        dist.barrier()

    torchferry.spawn(work, nprocs=2)
    return [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]


def place(arguments):
    return arguments.process_index, arguments.world_size, arguments.should_save


def run(trainer):
    trainer.train()
    return place(trainer.args), parts.weights(trainer.model)


PLACES = [(0, 2, True), (1, 2, False)]


def assert_ranks_equal(results, reference):
    assert [where for where, _ in results] == PLACES
    for _, weights in results:
        assert_same(weights, reference.model)


@pytest.mark.parametrize("way", ["argument", "closure", "spawn", "made inside", "arguments only"])
def test_a_trainer_trains_as_its_rank(tmp_path, way):
    reference = parts.alone(tmp_path, model=parts.t5, optim="sgd", built_with={"optimizer_cls_and_kwargs": None})
    arguments, model = parts.arguments(tmp_path, optim="sgd"), parts.t5()
    trainer = Trainer(model, arguments, train_dataset=parts.examples())

    def inside(arguments):
        return run(Trainer(parts.t5(), arguments, train_dataset=parts.examples()))

    results = {
        "argument": lambda: launch(run, trainer),
        "closure": lambda: launch(lambda: run(trainer)),
        "spawn": lambda: spawn(lambda: run(trainer), tmp_path),
        "made inside": lambda: launch(lambda: inside(parts.arguments(tmp_path, optim="sgd", use_cpu=False))),
        "arguments only": lambda: launch(inside, arguments),
    }[way]()
    assert_ranks_equal(results, reference)
    assert place(trainer.args) == (0, 1, True)
    if way != "spawn":  # whose workers share CPU tensors with the caller, as torch's do
        assert_same(model, reference.model if way in ("argument", "closure") else parts.t5())


def test_write_back_reaches_a_trainers_model(tmp_path):
    reference, trainer = parts.alone(tmp_path, model=parts.t5), parts.trainer(tmp_path, model=parts.t5)
    launch(Trainer.train, trainer, write_back=True)
    assert_same(trainer.model, reference.model)


def test_evaluation_counts_each_example_once(tmp_path):
    trainer = parts.trainer(tmp_path, per_device_eval_batch_size=2)
    expected = trainer.predict(parts.examples(5)).predictions
    for output in launch(Trainer.predict, trainer, parts.examples(5)):
        torch.testing.assert_close(output.predictions, expected)


def test_a_trainer_that_is_returned_works_alone(tmp_path):
    def work():
        trainer = parts.trainer(tmp_path)
        trainer.train()
        return trainer

    reference, (_, trainer) = parts.alone(tmp_path), launch(work)
    assert place(trainer.args) == (0, 1, True)
    data = parts.examples(4)
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(reference.evaluate(data)["eval_loss"], rel=1e-4)


def test_arguments_from_a_drop_in_do_not_say_that_a_rank_is_alone(tmp_path):
    arguments = parts.arguments(tmp_path)
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="Make it after init_process_group"):
        spawn(lambda: place(arguments), tmp_path)


def test_a_drop_ins_worker_without_a_group_trains_alone(tmp_path):
    reference, trainer = parts.alone(tmp_path), parts.trainer(tmp_path, 4)
    with torchferry.get_context().Pool(1) as pool:
        where, weights = pool.apply(run, (trainer,))
    assert where == (0, 1, True)
    assert_same(weights, reference.model)


def test_a_loaders_worker_can_hold_a_trainer(tmp_path):
    seen = cross_twice(parts.trainer(tmp_path), lambda trainer: (trainer.args.seed, dist.is_initialized()))
    assert seen == (42, False)


def test_a_model_that_is_spread_over_devices_is_refused(tmp_path):
    model = parts.gpt2()
    model.hf_device_map = {"transformer": 0, "lm_head": 1}
    [problem] = torchferry.explain(parts.trainer(tmp_path, model=lambda: model), name="trainer").problems
    assert problem.path == "trainer" and "inside the launched function" in problem.fix


def test_a_used_fast_tokenizer(capfd):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "_": 1, "a": 2, "b": 3}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", unk_token="?", padding_side="left")
    tokenizer.add_tokens(["new"])

    def encode(tokenizer):
        return tokenizer(["a b new c"] * 50 + ["b"], padding=True, truncation=True, max_length=3)

    expected = encode(tokenizer)  # a batch starts its threads, which a fork would lose
    assert expected["input_ids"][-2:] == [[2, 3, 4], [1, 1, 3]]
    for encoded in (cross(tokenizer, encode), cross_twice(tokenizer, encode)):
        assert encoded == expected and encoded.word_ids(0) == [0, 1, 2]
    assert "parallelism" not in capfd.readouterr().err


MODELING = """
    import torch, transformers
    from .helpers import twice

    class OwnConfig(transformers.PreTrainedConfig):
        model_type = "own"

    class OwnModel(transformers.PreTrainedModel):
        config_class = OwnConfig

        def __init__(self, config):
            super().__init__(config)
            self.layer = torch.nn.Linear(2, 1)
            self.post_init()

        def forward(self, inputs):
            return twice(self.layer(inputs))
"""


def test_a_model_whose_code_is_in_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)  # so that what transformers adds to the path is undone
    folder = tmp_path / "own-model.v1"
    folder.mkdir()
    (folder / "modeling.py").write_text(textwrap.dedent(MODELING))
    (folder / "helpers.py").write_text("def twice(x):\n    return 2 * x\n")
    classes = '{"AutoConfig": "modeling.OwnConfig", "AutoModel": "modeling.OwnModel"}'
    (folder / "config.json").write_text(f'{{"model_type": "own", "auto_map": {classes}}}')
    torch.save({"layer.weight": torch.ones(1, 2), "layer.bias": torch.zeros(1)}, folder / "pytorch_model.bin")
    model = AutoModel.from_pretrained(folder, trust_remote_code=True)

    def work(model):
        if torchferry.rank() == 0:
            model.save_pretrained(tmp_path / "saved")
        return model(torch.ones(2)).item(), copy.deepcopy(model)

    for answer, returned in launch(work, model):
        assert answer == 4 and type(returned) is type(model)
    assert {"modeling.py", "helpers.py"} <= set(os.listdir(tmp_path / "saved"))
    assert AutoModel.from_pretrained(tmp_path / "saved", trust_remote_code=True)(torch.ones(2)).item() == 4
