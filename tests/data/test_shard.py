"""`shard` on DataLoaders, with the ranks played one after another in this process."""

import copy
import gc
import itertools
import operator
import pickle
import random
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from tests.data import helpers
from tests.data.helpers import ITEMS, Counting, Lazy, batches, draw_all, items, seed_all, shares, together
from torchferry import gather, shard
from torchferry._data import is_share, track_indices
from torchferry._data.batch_sampler import ShardedBatchSampler
from torchferry._data.gathering import by_step
from torchferry._devices.rng import derive

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader", "ignore:Every rank .* stream")

KINDS = {
    "sequential": lambda n, **options: data.DataLoader(range(n), **options),
    "shuffled": lambda n, **options: data.DataLoader(range(n), shuffle=n > 0, **options),
    "lazy": lambda n, **options: data.DataLoader(range(n), sampler=Lazy(size=n), **options),
    "stream": lambda n, **options: data.DataLoader(helpers.Stream(n, shuffle=True), **options),
    "wrapper": lambda n, **options: helpers.Wrapper(data.DataLoader(range(n), shuffle=n > 0, **options)),
    "list": lambda n, **options: list(data.DataLoader(range(n), **options)),
}


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from(list(KINDS)),
    size=st.integers(0, 40),
    batch_size=st.integers(1, 7),
    drop_last=st.booleans(),
    world_size=st.integers(1, 8),
    uneven=st.sampled_from(["pad", "drop", "exact"]),
    stop=st.integers(0, 6),
)
def test_the_ranks_see_one_pass(kind, size, batch_size, drop_last, world_size, uneven, stop):
    loader = KINDS[kind](size, batch_size=batch_size, drop_last=drop_last)
    whole = batches(shard(loader, seed=1))
    assert [len(batch) for batch in whole] == [len(batch) for batch in loader]
    assert len({n for batch in whole for n in batch}) == sum(map(len, whole))
    if kind in ("sequential", "list"):
        assert whole == batches(loader)

    rounds, rest = divmod(len(whole), world_size)
    for rank, share in enumerate(shares(loader, world_size, uneven=uneven)):
        seed_all(rank)
        mine, due = batches(share), whole[rank::world_size]
        assert isinstance(share, type(loader))
        assert len(mine) == {"pad": rounds + bool(rest), "drop": rounds, "exact": len(due)}[uneven]
        assert mine[: len(due)] == due[: len(mine)]
        assert all(batch in whole for batch in mine)
        if kind not in ("lazy", "stream"):
            assert len(share) == len(mine)

        share.set_epoch(0)
        taken = min(stop, len(mine))
        assert batches(itertools.islice(share, taken)) == mine[:taken]
        resumed = shard(loader, rank=rank, world_size=world_size, uneven=uneven)
        resumed.load_state_dict(share.state_dict())
        assert batches(resumed) == mine[taken:]


class Unseeded:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(23))


class ShufflesWhenTold:
    def __init__(self):
        self.order = list(ITEMS)

    def set_epoch(self, epoch):
        random.shuffle(self.order)

    def __iter__(self):
        return iter(self.order)


class ShufflesToCount:
    order = None

    def __len__(self):
        self.order = self.order or random.sample(ITEMS, 23)
        return len(self.order)

    def __iter__(self):
        len(self)
        order, self.order = self.order, None
        return iter(order)


SAMPLERS = {
    "shuffles_when_told": ShufflesWhenTold,
    "shuffles_to_count": ShufflesToCount,
    "torch_global": lambda: Lazy(lambda _, n: torch.randint(n, ())),
    "numpy_global": lambda: Lazy(lambda _, n: np.random.randint(n)),
    "random_global": Lazy,
    "torch_own": lambda: Lazy(lambda g, n: torch.randint(n, (), generator=g), torch.Generator()),
    "torch_default": lambda: Lazy(lambda g, n: torch.randint(n, (), generator=g), torch.default_generator),
    "numpy_own": lambda: Lazy(lambda g, n: g.integers(n), np.random.default_rng()),
    "numpy_legacy_own": lambda: Lazy(lambda g, n: g.randint(n), np.random.RandomState()),
    "numpy_unseeded_in_iter": Unseeded,
    "random_own": lambda: Lazy(lambda g, n: g.randrange(n), random.Random()),
    "system_random": lambda: Lazy(lambda g, n: g.randrange(n), random.SystemRandom()),
    "stock_with_generator": lambda: data.RandomSampler(ITEMS, generator=torch.Generator()),
    "subset": lambda: data.SubsetRandomSampler(ITEMS),
    "weighted": lambda: data.WeightedRandomSampler([1.0] * 23, 23, replacement=False),
    "in_place": helpers.ShufflesInPlace,
    "counts_its_epochs": helpers.CountsItsEpochs,
    "is_told_its_epoch": helpers.IsToldItsEpoch,
}


@pytest.mark.parametrize("seed", [1, None])
@pytest.mark.parametrize("name", SAMPLERS)
def test_any_generator_gives_one_order_and_a_new_one_each_epoch(name, seed):
    ranks = [
        shard(data.DataLoader(ITEMS, 2, sampler=SAMPLERS[name]()), rank=rank, world_size=3, seed=seed, uneven="exact")
        for rank in range(3)
    ]
    for rank, share in enumerate(ranks):
        seed_all(rank)
        operator.length_hint(share)
    first, second = together(ranks), together(ranks)
    assert sorted(first) == sorted(second) == ITEMS
    assert first != second


def test_a_sampler_that_no_seed_governs_is_reported():
    class Sampler:
        def __iter__(self):
            return iter(random.Random().sample(ITEMS, 23))

    with pytest.warns(UserWarning, match="its sampler does not give them one order"):
        list(shares(data.DataLoader(ITEMS, 4, sampler=Sampler()))[0])


def test_the_quick_path_gives_the_samplers_own_order():
    sharded = ShardedBatchSampler(data.BatchSampler(data.RandomSampler(ITEMS), 4, False))
    sharded.prepare(5)
    generator = torch.Generator().manual_seed(derive(5, 0))
    assert list(sharded) == list(data.BatchSampler(data.RandomSampler(ITEMS, generator=generator), 4, False))


def test_a_rank_loads_only_its_own_items():
    dataset = Counting()
    assert items(shares(data.DataLoader(dataset, 4, shuffle=True))[1]) == dataset.loaded
    assert len(dataset.loaded) == 8


def test_draws_with_replacement_keep_their_number_and_weights():
    sampler = data.WeightedRandomSampler([1.0, 1.0] + [0.0] * 21, 30)
    seen = together(shares(data.DataLoader(ITEMS, 4, sampler=sampler)))
    assert (len(seen), set(seen)) == (30, {0, 1})


def test_an_endless_sampler_is_read_as_it_goes():
    class Endless:
        def __iter__(self):
            return itertools.count()

    share = shares(data.DataLoader(range(10**9), 2, sampler=Endless()))[1]
    assert batches(itertools.islice(share, 2)) == [[2, 3], [8, 9]]


def test_a_batch_sampler_may_refill_one_list():
    class Refills:
        def __iter__(self):
            batch = []
            for n in range(12):
                batch.append(n)
                if len(batch) == 2:
                    yield batch
                    batch.clear()

    assert together(shares(data.DataLoader(ITEMS, batch_sampler=Refills()))) == list(range(12))


def test_set_epoch_overrides_and_later_passes_count_on():
    share = shares(data.DataLoader(ITEMS, 4, shuffle=True))[0]
    epochs = [items(share) for _ in range(3)]
    share.set_epoch(1)
    assert [items(share), items(share)] == epochs[1:]
    next(iter(share))
    share.sampler.set_epoch(0)
    assert items(share) == epochs[0]
    assert isinstance(share.sampler, data.RandomSampler)
    share.batch_sampler.sampler.set_epoch(1)
    assert items(share.batch_sampler) == epochs[1]


def test_a_pass_that_is_cut_short_is_an_epoch_too():
    share = shares(data.DataLoader(ITEMS, 6, shuffle=True))[0]
    assert next(iter(share)).tolist() != next(iter(share)).tolist()


def test_the_callers_loader_and_random_state_are_left_alone():
    generator, sampler = torch.Generator().manual_seed(3), helpers.ShufflesInPlace()
    loader = data.DataLoader(ITEMS, 4, sampler=sampler, generator=generator)
    before, state = dict(vars(loader)), generator.get_state()
    seed_all(0)
    expected = draw_all()
    seed_all(0)
    for share in shares(loader, seed=None):
        list(share)
        share.pin_memory = True
    assert draw_all() == expected
    assert vars(loader) == before
    assert torch.equal(generator.get_state(), state)
    assert [*sampler.buckets["low"], *sampler.buckets["high"]] == ITEMS


def test_what_the_caller_changes_between_epochs_is_followed():
    class Curriculum:
        def __init__(self):
            self.easy, self.hard, self.mask = [0, 1], [2], np.array([True, True, True, True, False])

        def __iter__(self):
            return (n for n in self.easy + self.hard if self.mask[n])

    sampler = Curriculum()
    ranks = shares(data.DataLoader(ITEMS, sampler=sampler))
    assert together(ranks) == [0, 1, 2]
    sampler.easy.append(3)
    sampler.hard = [4]
    sampler.mask[[0, 4]] = False, True
    assert together(ranks) == [1, 3, 4]


def test_an_epoch_that_is_set_on_the_callers_sampler_is_taken():
    sampler = helpers.IsToldItsEpoch()
    loader = data.DataLoader(ITEMS, sampler=sampler)
    share = shard(loader)
    for epoch in (5, 6, 2):
        sampler.set_epoch(epoch)
        assert items(share)[0] == items(shard(loader))[0] == epoch


def test_subclasses_are_not_constructed_or_registered():
    made = []

    class Base(data.DataLoader):
        def __init_subclass__(cls, *, name):
            made.append(name)

    class Loader(Base, name="loader"):
        __slots__ = ("offset",)

        def __init__(self, offset):
            made.append(offset)
            self.offset = offset
            super().__init__(Counting(), 4)

        def __iter__(self):
            return (batch + self.offset for batch in super().__iter__())

        def describe(self):
            return f"offset {self.offset}"

    loader = Loader(100)
    ranks = shares(loader)
    assert together(ranks) == [n + 100 for n in ITEMS]
    assert sorted(loader.dataset.loaded) == ITEMS
    assert made == ["loader", 100]
    assert (ranks[0].describe(), ranks[0].batch_size, ranks[0].dataset) == ("offset 100", 4, loader.dataset)


@pytest.mark.parametrize("generator", [random, random.Random()], ids=["global", "own"])
def test_a_subclass_shuffles_its_own_data_alike_and_augments_by_rank(generator):
    noise = []

    class Loader(data.DataLoader):
        def __iter__(self):
            self.source.shuffle(self.dataset)
            for batch in super().__iter__():
                noise.append(self.source.random())
                yield batch

    ranks = []
    for rank in range(3):
        loader = Loader(list(ITEMS), 4)
        loader.source = generator
        ranks.append(shard(loader, rank=rank, world_size=3, uneven="exact"))
    assert sorted(together(ranks)) == ITEMS
    assert len(set(noise)) == 6


def test_one_rank_follows_the_global_seed_and_reshuffles_for_each_call():
    loader = data.DataLoader(ITEMS, 4, shuffle=True)
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append([items(shard(loader)) for _ in range(2)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]
    assert gather(iter("abc")) == ["a", "b", "c"]


def test_one_rank_follows_the_loaders_own_generator():
    def two_epochs(seed):
        loader = data.DataLoader(ITEMS, 4, shuffle=True, generator=torch.Generator().manual_seed(seed))
        return items(shard(loader)), items(shard(loader))

    first, second = two_epochs(1)
    assert first != second
    assert two_epochs(1) == (first, second) != two_epochs(2)


class Noisy(data.Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return index, torch.rand(())


def test_persistent_workers_get_new_orders_own_seeds_and_end_with_the_share():
    loader = data.DataLoader(Noisy(), 4, shuffle=True, num_workers=1, persistent_workers=True)
    list(loader)
    ranks = shares(loader, 2)
    epochs = [[list(share) for share in ranks] for _ in range(2)]
    orders = [items(index for own in epoch for index, _ in own) for epoch in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == ITEMS
    assert orders[0] != orders[1]
    assert not torch.equal(epochs[0][0][0][1], epochs[0][1][0][1])
    assert sorted(items(index for index, _ in loader)) == ITEMS
    assert len(list(pickle.loads(pickle.dumps(ranks[0])))) == 3

    workers = [worker for share in ranks for worker in share._iterator._workers]
    assert all(worker.is_alive() for worker in workers)
    gc.disable()
    try:
        del ranks
        deadline = time.monotonic() + 10
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
        assert not any(worker.is_alive() for worker in workers)
    finally:
        gc.enable()


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda share: pickle.loads(pickle.dumps(share))])
@pytest.mark.parametrize("kind", ["shuffled", "lazy", "wrapper", "list"])
def test_a_used_share_can_be_copied(kind, clone):
    share = shares(KINDS[kind](23, batch_size=2), seed=None)[1]
    list(share)
    running = iter(share)
    next(running)
    other = clone(share)
    assert is_share(other)
    assert batches(other) == batches(share)


def test_a_share_is_never_split_twice():
    loader = data.DataLoader(ITEMS, 4)
    share = shard(loader, rank=1, world_size=4, uneven="exact")
    assert shard(share) is share
    assert shard(share, rank=1, world_size=4) is share
    assert batches(shard(share, rank=0, world_size=2)) == batches(loader)[::2]
    assert batches(shard(share, uneven="drop")) == batches(loader)[1:2]
    assert batches(shard(helpers.Wrapper(share), rank=1, world_size=4)) == batches(share)
    rebuilt = data.DataLoader(ITEMS, batch_sampler=share.batch_sampler)
    assert batches(shard(rebuilt, rank=1, world_size=4)) == batches(share)


def test_integrations_can_learn_the_indices_and_restore_the_order():
    from lightning.fabric.utilities.data import _set_sampler_epoch

    loader = data.DataLoader(ITEMS, 4, shuffle=True)
    ranks = shares(loader, 4)
    tracked = [track_indices(share) for share in ranks]
    for share in ranks:
        list(share)
        _set_sampler_epoch(share, 0)
    outputs = [batches(share) for share in ranks]
    assert outputs == tracked
    assert by_step(outputs) == batches(shard(loader, seed=1))
    assert track_indices(shard([1, 2])) is None


@pytest.mark.parametrize(
    ("loader", "options", "error", "phrase"),
    [
        ([], {"uneven": "repeat"}, ValueError, "'pad', 'drop' or 'exact'"),
        ([], {"rank": 2, "world_size": 2}, ValueError, "from 0 to 1"),
        ([], {"rank": -1, "world_size": 2}, ValueError, "from 0 to 1"),
        ([], {"rank": 1}, ValueError, "world_size is 1"),
        ([], {"world_size": 2}, ValueError, "needs a rank"),
        ([], {"rank": 0, "world_size": 0}, ValueError, "at least 1"),
        ([], {"seed": 0.5}, TypeError, "seed must be a whole number"),
        (Counting(), {}, TypeError, r"is a dataset\. Pass DataLoader"),
        (None, {}, TypeError, "not a NoneType"),
        ({"x": torch.ones(2)}, {}, TypeError, "not a dict"),
    ],
)
def test_bad_arguments_are_named(loader, options, error, phrase):
    with pytest.raises(error, match=phrase):
        shard(loader, **options)
