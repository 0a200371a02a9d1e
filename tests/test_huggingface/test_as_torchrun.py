"""A trainer that was built in one process, beside the same script under torchrun."""

import dataclasses
import os

import pytest
import torch
import transformers
import trl

import torchferry
from tests.cluster.support import ROOT, torchrun
from tests.test_huggingface import parts, recipes
from tests.test_huggingface.test_in_place import in_tasks
from torchferry.huggingface import _arguments, evaluate, train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::torchferry.FerryWarning")]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    variables = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    [(_, output)] = torchrun("-m", recipes.__name__, folder, nodes=1, ranks=2, env=variables)
    assert len(list(folder.glob("*/final.pt"))) == len(recipes.RECIPES), output  # gloo may abort a rank at its exit
    return folder


def batches(folder):
    return [(folder / f"rank{rank}").read_text().splitlines() for rank in range(2)]


def assert_as_torchrun(name, folder, loss, weights, reference):
    first, second = batches(folder / name)
    assert [first, second] == batches(reference / name)
    assert len(first) >= 4 and first != second and "_ids" in first[0]
    expected_loss, expected_weights = torch.load(reference / name / "final.pt")
    assert loss == pytest.approx(expected_loss, abs=1e-6)
    parts.assert_same(weights, expected_weights)


@pytest.mark.parametrize("name", recipes.RECIPES)
def test_each_rank_gets_the_same_batches_and_the_weights_are_equal(name, tmp_path, reference):
    trainer = recipes.build(name, tmp_path)
    before, arguments = parts.weights(trainer.model), dict(vars(trainer.args))
    output = train(trainer, nprocs=2)
    assert_as_torchrun(name, tmp_path, output.training_loss, trainer.model, reference)
    assert any(not torch.equal(before[key], tensor) for key, tensor in trainer.model.state_dict().items())
    assert vars(trainer.args) == arguments


def test_as_tasks_of_srun(tmp_path, reference):
    def script():
        trainer = recipes.build("grpo", tmp_path)
        return train(trainer).training_loss, parts.weights(trainer.model), trainer.args.generation_batch_size

    for loss, weights, size_afterwards in in_tasks(script):
        assert_as_torchrun("grpo", tmp_path, loss, weights, reference)
        assert size_afterwards == 4


def test_the_ranks_sample_differently_in_a_plain_launch(tmp_path):
    def draw(trainer):
        trainer.train()
        return torch.rand(1).item()

    assert len(set(torchferry.launch(draw, recipes.grpo(tmp_path, max_steps=1), nprocs=2))) == 2


def test_a_second_run_samples_anew_in_every_rank(tmp_path):
    trainer = recipes.grpo(tmp_path, max_steps=1, learning_rate=0.0)
    for _ in range(2):
        train(trainer, nprocs=2)
    assert [len(set(lines)) for lines in batches(tmp_path)] == [4, 4]


def test_a_sentence_transformer_can_be_launched_again_and_evaluates_rows_that_fill_no_batch(tmp_path):
    train(trainer := recipes.build("sentences", tmp_path), nprocs=2)
    with pytest.warns(torchferry.FerryWarning, match="repeated examples that fill up the last batch"):
        assert evaluate(trainer, trainer.train_dataset.select(range(3)), nprocs=2)["eval_loss"] > 0


def test_the_package_itself_crosses_after_it_has_replaced_its_module(without_forks):
    earlier = type(transformers)("transformers", transformers.__file__, {frozenset(): {}})
    assert earlier is not transformers and torchferry.launch(lambda: earlier.get_scheduler.__name__) == [
        "get_scheduler"
    ]


def unrecorded(arguments):
    """As if torchferry had been imported after it was made."""
    del torchferry._context.process.state(_arguments._Constructions)[id(arguments)]
    return arguments


def sizes(arguments):
    return torchferry.launch(lambda: (arguments.generation_batch_size, arguments.steps_per_generation), nprocs=2)[1]


def test_what_was_given_stays_and_what_was_derived_follows(tmp_path):
    def config(**options):
        return recipes.arguments(trl.GRPOConfig, tmp_path, num_generations=2, **options)

    assert sizes(config(steps_per_generation=4)) == (16, 4)
    assert sizes(config(generation_batch_size=8, gradient_accumulation_steps=4)) == (8, 2)
    assert sizes(unrecorded(config(gradient_accumulation_steps=2))) == (8, 2)
    with pytest.warns(torchferry.FerryWarning, match="whether you set generation_batch_size or steps_per_generation"):
        assert sizes(unrecorded(config(steps_per_generation=4))) in [(16, 4), (8, 2)]
    with pytest.raises(torchferry.CrossingError, match=r"must be divisible by the global batch size \(4\)"):
        sizes(unfit := config(generation_batch_size=6))
    assert torchferry.launch(torchferry.rank, nprocs=2) == [0, 1] and unfit.generation_batch_size == 6


@dataclasses.dataclass
class Scaled(transformers.TrainingArguments):
    layers: str = "1,2"

    def __post_init__(self):
        super().__post_init__()
        self.layers = self.layers.split(",")
        self.learning_rate *= 3 * self.world_size
        self.total = self.per_device_train_batch_size * int(os.environ.get("WORLD_SIZE", 1))
        self.name = f"rank{self.process_index}"


def test_a_post_init_that_cannot_run_twice(tmp_path):
    arguments = parts.arguments(tmp_path, cls=Scaled, learning_rate=1.0)
    arguments.name = "set since"
    found = torchferry.launch(lambda: (arguments.learning_rate, arguments.total, arguments.name), nprocs=2)
    assert found == [(6.0, 4, "set since")] * 2
    with pytest.warns(torchferry.FerryWarning, match="Scaled depends on the number of ranks"):
        torchferry.launch(len, [unrecorded(arguments)], nprocs=2)


class Deriving(transformers.Trainer):
    def __init__(self, *args, factor=1, **kwargs):
        super().__init__(*args, **kwargs)
        count = self.accelerator.num_processes
        self.total = count * self.args.per_device_train_batch_size
        self.twice = 2 * self.total
        self.is_first = self.is_world_process_zero()
        self.label = f"rank {self.args.process_index}"
        self.unrelated = []


class DerivingFromAnArgument(Deriving):
    def __init__(self, *args, factor=1, **kwargs):
        super().__init__(*args, **kwargs)
        self.scaled = factor * self.args.world_size


def test_what_a_constructor_derives_is_made_again_or_named(tmp_path):
    trainer = parts.trainer(tmp_path, cls=Deriving)
    trainer.label = "set since"
    trainer.unrelated.append(1)
    found = torchferry.launch(lambda t: (t.total, t.twice, t.is_first, t.label, t.unrelated), trainer, nprocs=2)
    assert found == [(4, 8, True, "set since", [1]), (4, 8, False, "set since", [1])]
    assert (trainer.total, trainer.is_first) == (2, True)
    with pytest.warns(
        torchferry.FerryWarning, match="constructor of DerivingFromAnArgument made `scaled` for one process"
    ):
        torchferry.launch(id, parts.trainer(tmp_path, cls=DerivingFromAnArgument), nprocs=2)
