"""`shard` on streams, wrappers, lists, and loaders that are distributed already."""

import collections
import gc
import itertools
import random
import warnings

import pytest
import torch
from torch.utils import data

from tests.data.helpers import ITEMS, Counting, Stream, Wrapper, batches, items, shares, together
from torchferry import shard

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")


def read_whole(loader, reason, world_size=3, **options):
    with pytest.warns(UserWarning, match=f"Every rank reads all .* because {reason}") as caught:
        ranks = shares(loader, world_size, **options)
    assert [each.filename.rpartition("/")[2] for each in caught] == ["helpers.py"] * world_size
    assert all(isinstance(share, type(loader)) for share in ranks)
    return ranks


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_a_shuffled_stream_is_read_alike_and_says_so_once(options):
    ranks = read_whole(data.DataLoader(Stream(shuffle=True), 2, **options), "its dataset is a stream", 2)
    for share in ranks:
        next(iter(share))
    first, second = together(ranks), together(ranks)
    assert sorted(first) == sorted(second) == ITEMS
    assert first != second


def test_a_streams_own_generator_and_epoch_are_set():
    class Own(data.IterableDataset):
        def __init__(self):
            self.generator, self.offset = random.Random(), 0

        def set_epoch(self, epoch):
            self.offset = 100 * epoch

        def __iter__(self):
            return (self.offset + n for n in self.generator.sample(ITEMS, 23))

    with pytest.warns(UserWarning, match="Every rank reads"):
        ranks = [shard(data.DataLoader(Own(), 2), rank=rank, world_size=2, uneven="exact") for rank in range(2)]
    assert sorted(together(ranks)) == ITEMS
    assert sorted(together(ranks)) == [100 + n for n in ITEMS]


def test_an_epoch_in_shared_memory_reaches_persistent_workers_and_not_the_caller():
    class Shared(data.IterableDataset):
        def __init__(self):
            self.counter = torch.tensor(0).share_memory_()

        epoch = property(lambda self: int(self.counter))

        def set_epoch(self, epoch):
            self.counter.fill_(epoch)

        def __iter__(self):
            yield self.epoch

    stream = Shared()
    share = shard(data.DataLoader(stream, num_workers=1, persistent_workers=True))
    assert (items(share), items(share), stream.epoch) == ([0], [1], 0)
    stream.set_epoch(7)
    assert items(share) == [7]


def test_a_method_that_loops_over_the_loader_gets_the_share():
    class Loader(data.DataLoader):
        def forever(self):
            while True:
                yield from self

    share = read_whole(Loader(Stream(4)), "its dataset is a stream", 2)[1]
    assert items(itertools.islice(share.forever(), 5)) == [1, 3, 1, 3, 1]


def test_one_rank_reads_a_stream_in_silence():
    assert items(shard(data.DataLoader(Stream(), 4))) == ITEMS


def test_a_stream_may_refill_one_buffer():
    class Refills:
        def __iter__(self):
            buffer = torch.zeros(1)
            return (buffer.fill_(n) for n in ITEMS)

    assert together(read_whole(Refills(), "no DataLoader")) == ITEMS


def test_a_stream_that_goes_on_where_it_stopped_stays_in_step():
    with pytest.warns(UserWarning, match="Every rank reads"):
        ranks = [shard(([n] for n in itertools.count()), rank=rank, world_size=3) for rank in range(3)]
    seen = [n for _ in range(2) for share in ranks for n in items(itertools.islice(share, 2))]
    assert sorted(seen) == list(range(12))
    assert [next(ranks[1]), next(ranks[1])] == [[13], [16]]


@pytest.mark.parametrize("loader", [range(5), torch.arange(5), collections.deque(range(5))], ids=type)
def test_any_iterable_keeps_its_class(loader):
    assert [int(n) for n in read_whole(loader, "no DataLoader", 2)[1]] == [1, 3]


@pytest.mark.parametrize("cls", [list, tuple, type("Batches", (list,), {})])
def test_a_list_holds_its_own_batches(cls):
    loader = cls("abcde")
    assert shard(loader, rank=1, world_size=2) == cls("bd")
    share = shard(loader, rank=1, world_size=2, uneven="pad")
    assert isinstance(share, cls)
    assert (share, list(share), len(share), share[1], share.count("c")) == (cls("bda"), list("bda"), 3, "d", 0)
    assert loader == cls("abcde")


def test_each_loader_in_a_list_or_dictionary_is_sharded():
    loader = data.DataLoader(ITEMS, 4)
    assert [batches(each) for each in shard([loader, loader], rank=1, world_size=2)] == [batches(loader)[1::2]] * 2
    assert batches(shard({"a": loader}, rank=1, world_size=2)["a"]) == batches(loader)[1::2]


class Prefetcher(Wrapper):
    """Its own iterator, one batch ahead."""

    def __iter__(self):
        self.running = iter(self.loader)
        self.ahead = next(self.running, None)
        return self

    def __next__(self):
        if self.ahead is None:
            raise StopIteration
        batch, self.ahead = self.ahead, next(self.running, None)
        return batch


@pytest.mark.parametrize("wrap", [Wrapper, Prefetcher, lambda loader: Wrapper(Prefetcher(loader))])
def test_a_wrapped_loader_loads_only_its_own_items(wrap):
    dataset = Counting()
    assert sorted(together(shares(wrap(data.DataLoader(dataset, 2, shuffle=True))))) == ITEMS
    assert sorted(dataset.loaded) == ITEMS


def test_a_wrapper_that_was_used_in_one_rank_gives_the_same_order():
    used, fresh = (Prefetcher(data.DataLoader(ITEMS, 2, shuffle=True)) for _ in range(2))
    next(iter(used))
    ranks = [read_whole(used, "loader.running is an iterator", 2)[0], shares(fresh, 2)[1]]
    assert sorted(together(ranks)) == ITEMS
    assert len([*iter(lambda: next(used, None) is None, True)]) == 11


def test_a_wrapper_with_its_own_length_is_read_whole():
    class FirstFew(Wrapper):
        def __len__(self):
            return 4

        def __iter__(self):
            return itertools.islice(self.loader, 4)

    assert together(read_whole(FirstFew(data.DataLoader(ITEMS, 2)), "its length does not follow")) == ITEMS[:8]


def test_a_wrapper_of_two_loaders_is_read_whole():
    class Chain:
        def __init__(self, *loaders):
            self.loaders = loaders

        def __iter__(self):
            return itertools.chain(*self.loaders)

    halves = (data.DataLoader(half, 2, shuffle=True) for half in (ITEMS[:9], ITEMS[9:]))
    assert sorted(together(read_whole(Chain(*halves), "it holds 2 DataLoaders"))) == ITEMS


class UsesItsSampler(data.DataLoader):
    def __iter__(self):
        order = list(self.sampler)
        return (order[4 * step : 4 * step + 4] for step in range(len(self)))


class HasItsOwnIterator(data.DataLoader):
    def _get_iterator(self):
        return iter(torch.randperm(23).split(4))


class ClosesOverTheLoader(Wrapper):
    def __init__(self, *args, **options):
        super().__init__(loader := data.DataLoader(*args, **options))
        self.begin = lambda: iter(loader)

    def __iter__(self):
        return self.begin()


@pytest.mark.parametrize("cls", [UsesItsSampler, HasItsOwnIterator, ClosesOverTheLoader])
def test_a_loader_that_ignores_its_indices_is_not_passed_through(cls):
    ranks = shares(cls(ITEMS, 4, shuffle=True), 8)
    with pytest.warns(UserWarning, match="its batches do not come from its sampler"):
        assert sorted(together(ranks)) == ITEMS
    assert sorted(together(ranks)) == ITEMS


def test_an_endless_iterator_is_begun_again_and_the_callers_is_not_advanced():
    class Forever:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    class Loader(data.DataLoader):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            object.__setattr__(self, "batch_sampler", Forever(self.batch_sampler))
            self.iterator = super().__iter__()

        def __len__(self):
            return len(self.batch_sampler.sampler)

        def __iter__(self):
            for _ in range(len(self)):
                yield next(self.iterator)

    loader = Loader(ITEMS, 4, shuffle=True)
    begun = next(iter(loader)).tolist()
    ranks = read_whole(loader, "loader.iterator is an iterator")
    first, second = together(ranks), together(ranks)
    assert sorted(first) == sorted(second) == ITEMS
    assert first != second
    assert sorted(begun + items(itertools.islice(loader, 5))) == ITEMS


def test_the_end_of_a_share_closes_nothing_of_the_callers():
    closed = []

    class Owner(Wrapper):
        def __del__(self):
            closed.append(True)

    loader = Owner(data.DataLoader(ITEMS, 4))
    assert together(shares(loader)) == ITEMS
    gc.collect()
    assert not closed


def distributed(rank, world_size=2, size=24):
    return data.DistributedSampler(range(size), world_size, rank)


@pytest.mark.parametrize(
    "build",
    [
        lambda sampler: data.DataLoader(range(24), 4, sampler=sampler),
        lambda sampler: data.DataLoader(range(24), batch_sampler=data.BatchSampler(sampler, 4, False)),
        lambda sampler: Wrapper(data.DataLoader(range(24), 4, sampler=Wrapper(sampler))),
    ],
)
def test_a_distributed_sampler_anywhere_inside_is_kept_and_told_the_epoch(build):
    sampler = distributed(1)
    share = shard(build(sampler), rank=1, world_size=2)
    epochs = [items(share), items(share)]
    assert (len(share), sampler.epoch) == (3, 0)
    for epoch, seen in enumerate(epochs):
        sampler.set_epoch(epoch)
        assert seen == list(sampler)


def test_a_distributed_sampler_for_one_replica_is_split():
    assert sorted(together(shares(data.DataLoader(ITEMS, 4, sampler=distributed(0, 1, 23))))) == ITEMS


@pytest.mark.parametrize(
    ("sampler", "phrase"),
    [(distributed(0), "made for rank 0 of 2, and this is rank 1 of 2"), (distributed(1, size=23), "cannot be exact")],
)
def test_a_distributed_sampler_that_does_not_fit_is_reported(sampler, phrase):
    with pytest.warns(UserWarning, match=phrase):
        shard(data.DataLoader(range(24), sampler=sampler), rank=1, world_size=2, uneven="exact")


def test_a_half_distributed_loader_is_refused():
    both = Wrapper([data.DataLoader(range(24), sampler=distributed(0)), data.DataLoader(ITEMS)])
    with pytest.raises(ValueError, match=r"loader\.loader\[1\] is not"):
        shard(both, rank=0, world_size=2)


def test_a_stream_can_say_whether_it_splits_itself():
    def share(**attributes):
        vars(stream := Stream(4)).update(attributes)
        return items(shard(data.DataLoader(stream), rank=1, world_size=2, uneven="exact"))

    assert share(splits_by_rank=True) == [0, 1, 2, 3]
    with pytest.warns(UserWarning, match="has a rank and a world size"):
        assert share(rank=1, world_size=2) == [0, 1, 2, 3]
    with pytest.warns(UserWarning, match="Every rank reads"):
        assert share(rank=1, world_size=2, splits_by_rank=False) == [1, 3]


def test_without_a_group_a_stream_that_splits_itself_cannot_be_evened():
    loader = data.DataLoader(Stream())
    loader.splits_by_rank = True
    with pytest.warns(UserWarning, match="cannot agree on when to stop"):
        list(shard(loader, rank=0, world_size=2, uneven="pad"))


@pytest.mark.parametrize("dataset", [list(range(24)), Stream(24)], ids=["map", "stream"])
def test_a_loader_from_accelerate_is_not_split_again(dataset):
    from accelerate.data_loader import prepare_data_loader

    prepared = prepare_data_loader(data.DataLoader(dataset, 4), num_processes=2, process_index=1)
    assert shard(prepared, rank=1, world_size=2) is prepared
    assert batches(shard(Wrapper(prepared), rank=1, world_size=2)) == batches(prepared)
    assert len(batches(prepared)) == 3


def test_pytorch_geometrics_loaders():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch_geometric import loader as pyg
        from torch_geometric.data import Data, TemporalData

    graphs = [Data(x=torch.full((1 + n % 3,), n), y=torch.tensor([n]), num_nodes=1 + n % 3) for n in ITEMS]
    numbers = torch.arange(23)
    loaders = [
        pyg.DataLoader(graphs, 4, True),
        pyg.DataLoader(graphs, batch_sampler=pyg.DynamicBatchSampler(graphs, max_num=7, shuffle=True)),
        pyg.TemporalDataLoader(TemporalData(src=numbers, dst=numbers, t=numbers, y=numbers), batch_size=2),
        pyg.RandomNodeLoader(Data(y=numbers, edge_index=numbers.repeat(2, 1), num_nodes=23), 5, shuffle=True),
        pyg.PrefetchLoader(pyg.DataLoader(graphs, 12), "cpu"),
        pyg.CachedLoader(pyg.DataLoader(graphs, 4, True)),
    ]
    for loader in loaders:
        ranks = shares(loader)
        for _ in range(2):
            assert sorted(items(batch.y for share in ranks for batch in share)) == ITEMS

    for _ in loaders[-1]:  # the cache now holds every rank's batches
        pass
    with pytest.warns(UserWarning, match="its batches do not come from its sampler"):
        assert sorted(items(batch.y for share in ranks for batch in share)) == ITEMS


class Shuffling(data.IterableDataset):
    def __init__(self, own):
        self.own, self.generator = own, random.Random()

    def __iter__(self):
        return iter(self.generator.sample(self.own, len(self.own)))


def test_every_stream_in_a_long_chain_is_copied_and_seeded():
    streams = [Shuffling(range(first, first + 3)) for first in range(0, 3300, 3)]
    before = streams[-1].generator.getstate()
    ranks = read_whole(data.DataLoader(data.ChainDataset(streams), 2), "its dataset is a stream", 2)
    assert sorted(together(ranks)) == list(range(3300))
    assert streams[-1].generator.getstate() == before
