"""With no `uneven`, a pass that trains is padded and any other is exact. Random numbers differ only within a pass."""

import dataclasses
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.utils import data

import torchferry
from tests.cluster.support import as_tasks
from tests.data import helpers
from tests.data.helpers import draw_all
from torchferry import gather, rank, shard

pytestmark = pytest.mark.filterwarnings("error::torchferry.FerryWarning", "ignore:Every rank reads")


@pytest.fixture(scope="module")
def ranks():
    with torchferry.Ranks(3, timeout=60) as running:
        running.run(int)
        yield running


class OwnRows(data.IterableDataset):
    splits_by_rank = True

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(rank(), self.size, 3))


LOADERS = {
    "indices": lambda size: data.DataLoader(range(size), shuffle=True),
    "no length": lambda size: data.DataLoader(range(size), sampler=helpers.Lazy(size=size)),
    "wrapper": lambda size: helpers.Wrapper(data.DataLoader(range(size))),
    "list": lambda size: list(torch.arange(size).split(1)),
    "stream": lambda size: data.DataLoader(helpers.Stream(size)),
    "stream that splits itself": lambda size: data.DataLoader(OwnRows(size)),
}
each_loader = pytest.mark.parametrize("kind", LOADERS)


def wrapped():
    return torchferry.ddp(nn.Sequential(nn.Linear(1, 1), nn.LayerNorm(1)))


@each_loader
@pytest.mark.parametrize("size", [1, 7])
def test_an_evaluation_counts_each_item_once_however_it_is_written(ranks, kind, size):
    def work(loader):
        model, seen = wrapped(), []

        def plain(batch):
            return model(batch[:, None].float())

        def saliency(batch):
            torch.autograd.grad(model.module(rows := batch[:, None].float().requires_grad_()).sum(), rows)

        with torch.no_grad():
            seen.append([int(batch) for batch in shard(loader)])
        model.eval()
        for step in (plain, torch.no_grad()(plain), saliency):
            seen.append([(step(batch), int(batch))[1] for batch in shard(loader)])
        return seen

    for by_rank in zip(*ranks.run(work, LOADERS[kind](size)), strict=True):
        assert sorted(each for own in by_rank for each in own) == list(range(size))


def with_optimizer(model, optimizer, step):
    optimizer.step()


def by_hand(model, optimizer, step):
    for weight in model.parameters():
        weight.data -= weight.grad


@each_loader
@pytest.mark.parametrize(("size", "update"), [(7, with_optimizer), (4, by_hand), (2, with_optimizer)])
def test_a_pass_that_trains_has_equal_steps(ranks, kind, size, update):
    def work(loader):
        model, step = wrapped(), 0
        optimizer = torch.optim.SGD(model.parameters())
        for step, batch in enumerate(shard(loader), 1):
            model(batch[:, None].float()).sum().backward()
            update(model, optimizer, step)
        return step

    size += size < 3 and kind == "stream that splits itself"  # a rank needs a batch of its own to repeat
    assert ranks.run(work, LOADERS[kind](size)) == [-(-size // 3)] * 3


def test_training_that_averages_by_hand_is_padded_too(ranks):
    def work():
        warnings.filterwarnings("ignore", ".*No optimizer has stepped")  # it might be evaluating an attack
        weight, steps = torch.ones(1, requires_grad=True), 0
        for batch in shard(LOADERS["indices"](4)):
            (weight * batch).sum().backward()
            dist.all_reduce(weight.grad)
            steps += 1
        return steps

    assert ranks.run(work) == [2] * 3


def test_batches_that_are_collected_for_a_training_model_are_padded_with_a_warning(ranks):
    def work():
        model = wrapped()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            return (
                len(list(shard(LOADERS["indices"](4)))),
                any("count twice" in str(each.message) for each in said),
                model,
            )

    assert [each[:2] for each in ranks.run(work)] == [(2, False), (2, True), (2, True)]


def test_the_length_is_that_of_the_pass(ranks):
    def work():
        share = shard(LOADERS["indices"](7))
        for_training = len(share)
        with torch.no_grad():
            lengths = len(share), sum(1 for _ in share)
        return for_training, *lengths, len(share)

    assert ranks.run(work) == [(3, 3, 3, 3), (3, 2, 2, 2), (3, 2, 2, 2)]


@each_loader
@pytest.mark.parametrize(("size", "uneven"), [(1, None), (4, "exact")])
def test_a_collective_in_a_step_that_some_ranks_lack_is_an_error(ranks, kind, size, uneven):
    @torch.no_grad()
    def work(loader):
        for _ in shard(loader, uneven=uneven):
            dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1))  # with which it would be matched in silence

    with pytest.raises(RuntimeError, match=r"ranks \[1, 2\] do not have.*after the loop.*uneven='pad'"):
        ranks.run(work, LOADERS[kind](size))


def test_a_collective_after_a_counted_loop_or_under_join_is_none(ranks):
    def work(loader):
        batches = iter(share := shard(loader, uneven="exact"))
        outputs = []
        for _ in range(len(share)):
            outputs.append(int(next(batches)))
        joined, model = gather(outputs), nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        with Join([model]):
            for batch in shard(loader, uneven="exact"):
                model(batch[:, None].float()).sum().backward()
        return joined

    assert ranks.run(work, data.DataLoader(range(4))) == [[0, 1, 2, 3]] * 3


def test_the_ranks_differ_within_a_pass_and_agree_between_passes(ranks):
    def work(loader):
        within, between = [], []
        if rank() == 0:
            next(iter(shard(loader)))
        for _ in range(2):
            for _ in shard(loader, seed=1):
                within += [draw_all() for _ in range(rank() + 1)]
            between.append(draw_all())
        return within, between

    within, between = zip(*ranks.run(work, data.DataLoader(range(7))), strict=True)
    numbers = [number for own in within for draws in own for number in draws]
    assert len(set(numbers)) == len(numbers)
    assert len(set(map(tuple, between))) == 1 and between[0][0] != between[0][1]


def test_a_pass_that_is_resumed_with_its_random_state_goes_on_as_it_would_have(ranks):
    def work(loader):
        def draws(share, at=None):
            for step, _ in enumerate(share):
                yield torch.rand(()).item()
                if step == at:
                    saved.extend([share.state_dict(), torch.get_rng_state()])
            yield torch.rand(()).item()

        saved = []
        whole = [*draws(share := shard(loader), 0), *draws(share)]
        (share := shard(loader)).load_state_dict(saved[0])
        torch.set_rng_state(saved[1])
        return [*draws(share), *draws(share)] == whole[1:]

    assert ranks.run(work, data.DataLoader(range(9), shuffle=True)) == [True] * 3


class Noisy(data.Dataset):
    def __init__(self):
        python = random.Random(0)
        self.generator, self.transforms = np.random.default_rng(0), [lambda: python.random()]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index, self.generator.random(), self.transforms[0]()


class ByTheDatasetsGenerator:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(self.dataset.generator.permutation(6).tolist())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_datasets_own_generators_differ_by_rank_and_still_give_one_order(ranks, workers):
    def work(dataset):
        share = shard(data.DataLoader(dataset, None, sampler=ByTheDatasetsGenerator(dataset), num_workers=workers))
        return [*share, *share], dataset[0]

    items, afterwards = zip(*ranks.run(work, Noisy()), strict=True)
    indices, *draws = zip(*(each for own in items for each in own), strict=True)
    assert sorted(indices) == sorted([*range(6)] * 2) and len({*draws[0], *draws[1]}) == 24
    assert len(set(afterwards)) == 1


class Files(data.Dataset):
    def __init__(self, names):
        self.samples = [(f"/scratch{rank()}/{name}.png", 0) for name in names]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return index


SPLITS = {
    "random_split": lambda: data.random_split(range(100), [80, 20])[0],
    "a mask, which gives other lengths": lambda: data.TensorDataset(torch.arange(900)[torch.rand(900) < 0.8]),
    "shuffled files": lambda: Files(random.sample(range(100), 80)),
    "numpy": lambda: np.random.permutation(100)[:80],
}


def test_tasks_that_hold_different_data_are_told_to_set_a_seed():
    def script():
        def read(dataset):
            return len(list(shard(data.DataLoader(dataset, 10), uneven="pad")))

        for make in SPLITS.values():
            helpers.seed_all(rank())
            with pytest.raises(ValueError, match="set a seed"):
                torchferry.launch(read, make())
            helpers.seed_all(0)
            assert len(set(torchferry.launch(read, make()))) == 1

    as_tasks(script)


@dataclasses.dataclass
class Example:
    text: str


class Windows(data.Dataset):
    def __init__(self):
        self.series, self.cache = torch.rand(90), [None] * 80

    def __len__(self):
        return 80

    def __getitem__(self, index):
        self.cache[index] = self.series[index : index + 10]
        return index


LOADED = {
    "objects": lambda: data.DataLoader([Example(f"{n}") for n in random.sample(range(99), 80)], 10, collate_fn=len),
    "folders": lambda: data.DataLoader([f"/disk{rank()}/{n}/scan.png" for n in random.sample(range(99), 80)], 10),
    "windows and a cache": lambda: data.DataLoader(Windows(), 10),
    "a sampler": lambda: data.DataLoader(range(99), 10, sampler=data.SubsetRandomSampler(torch.randperm(99)[:80])),
}


def test_other_kinds_of_split_are_compared_too():
    def script():
        def read(loader):
            return [len(list(shard(loader))) for _ in range(2)]

        for make in LOADED.values():
            helpers.seed_all(rank())
            with pytest.raises(ValueError, match="set a seed"):
                torchferry.launch(read, make())
            helpers.seed_all(0)
            assert torchferry.launch(read, make()) == [[4, 4]] * 2

    as_tasks(script)


def test_a_collective_is_an_error_also_where_a_helper_fetches_the_batch(ranks):
    @torch.no_grad()
    def work(loader):
        batches = iter(shard(loader))
        while (lambda: next(batches, None))() is not None:
            dist.all_reduce(torch.ones(1))
        dist.barrier()

    with pytest.raises(RuntimeError, match=r"ranks \[1, 2\] do not have"):
        ranks.run(work, data.DataLoader(range(4)))


def said_by(action):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        action()
    return " ".join(str(each.message) for each in said)


def test_padding_is_named_also_where_the_loop_counts_its_steps(ranks):
    def work(loader):
        model = wrapped()
        return "count twice" in said_by(lambda: list(itertools.islice(shard(loader), 2))), model.training

    assert ranks.run(work, data.DataLoader(range(4))) == [(False, True), (True, True), (True, True)]


def test_a_share_that_trains_has_one_length_in_all_ranks_or_says_so(ranks):
    def work(loader):
        share, optimizer = shard(loader), torch.optim.SGD([torch.ones(1)])
        lengths, said = [], []
        for _ in range(2):
            torch.no_grad()(list)(share)
            lengths.append(len(share))
            said.append("differed by rank" in said_by(lambda: [optimizer.step() for _ in share]))
        return lengths, said

    assert ranks.run(work, data.DataLoader(range(4))) == [([2, 2], [False] * 2), *[([1, 2], [True, False])] * 2]
