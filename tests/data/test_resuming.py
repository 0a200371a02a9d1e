import io
import itertools

import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from tests.data import helpers
from tests.data.helpers import ITEMS, Counting, Stream, Wrapper, batches, seed_all
from torchferry import shard

pytestmark = pytest.mark.filterwarnings("ignore:Every rank reads", "ignore:.*set_vital", "ignore:This DataLoader will")


class StatefulStream(data.IterableDataset):
    """Each pass goes on from the last."""

    reads = 0

    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at % 100 < 23:
            StatefulStream.reads += 1
            self.at += 1
            yield self.at - 1
        self.at += 77

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


LOADERS = {
    "shuffled": lambda: data.DataLoader(ITEMS, 2, shuffle=True),
    "lazy": lambda: data.DataLoader(ITEMS, 2, sampler=helpers.Lazy()),
    "shuffles_in_place": lambda: data.DataLoader(ITEMS, 2, sampler=helpers.ShufflesInPlace()),
    "counts_its_epochs": lambda: data.DataLoader(ITEMS, 2, sampler=helpers.CountsItsEpochs()),
    "is_told_its_epoch": lambda: data.DataLoader(ITEMS, 2, sampler=helpers.IsToldItsEpoch()),
    "distributed": lambda: data.DataLoader(ITEMS, 1, sampler=data.DistributedSampler(ITEMS, 5, 3)),
    "wrapper": lambda: Wrapper(data.DataLoader(ITEMS, 2, shuffle=True)),
    "stream": lambda: data.DataLoader(Stream(shuffle=True), 2),
    "torchdata": lambda: StatefulDataLoader(ITEMS, 2, shuffle=True),
    "torchdata_distributed": lambda: StatefulDataLoader(ITEMS, sampler=StatefulDistributedSampler(ITEMS, 5, 3)),
    "torchdata_stream": lambda: StatefulDataLoader(Stream(shuffle=True), 2),
    "torchdata_stateful_stream": lambda: StatefulDataLoader(StatefulStream(), 2),
}
WITH_WORKERS = {
    "workers": lambda: data.DataLoader(ITEMS, 2, shuffle=True, num_workers=2),
    "persistent": lambda: data.DataLoader(ITEMS, 2, shuffle=True, num_workers=1, persistent_workers=True),
    "torchdata_workers": lambda: StatefulDataLoader(ITEMS, 2, shuffle=True, num_workers=2),
    "torchdata_persistent": lambda: StatefulDataLoader(ITEMS, 2, True, num_workers=1, persistent_workers=True),
    "torchdata_stream_workers": lambda: StatefulDataLoader(Stream(shuffle=True), 2, num_workers=2),
}


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_resumes(build, stop):
    share = shard(build(), rank=3, world_size=5, seed=7, uneven="pad")
    batches(share), batches(share)
    running = iter(share)
    batches(itertools.islice(running, stop))
    state = through_a_file(share.state_dict())
    expected = [batches(running)] if stop < 99 else []
    expected.append(batches(share))

    seed_all(stop)
    resumed = shard(build(), rank=3, world_size=5, uneven="pad")
    for _ in range(2):  # first a fresh share, then a used one
        resumed.load_state_dict(state)
        resumed.load_state_dict(resumed.state_dict())
        assert [batches(resumed) for _ in expected] == expected


@pytest.mark.parametrize("stop", [0, 1, 2, 3, 99])
@pytest.mark.parametrize("name", LOADERS)
def test_the_remaining_batches_and_the_next_epoch_are_the_same(name, stop):
    check_resumes(LOADERS[name], stop)


@pytest.mark.parametrize("name", WITH_WORKERS)
def test_what_workers_have_loaded_ahead_is_not_lost(name):
    check_resumes(WITH_WORKERS[name], 1)


@pytest.mark.parametrize("name", ["shuffled", "lazy", "stream", "torchdata", "torchdata_stateful_stream"])
@pytest.mark.parametrize(("saver", "rank"), [(0, 2), (2, 0)])
def test_any_rank_can_load_anothers_state(name, saver, rank):
    saving, uninterrupted, resumed = (shard(LOADERS[name](), rank=n, world_size=3, seed=1) for n in (saver, rank, rank))
    next(iter(saving))
    resumed.load_state_dict(saving.state_dict())
    assert batches(resumed) == batches(uninterrupted)[1:]


@pytest.mark.parametrize("cls", [data.DataLoader, StatefulDataLoader])
def test_nothing_is_loaded_twice(cls):
    dataset = Counting()
    share, resumed = (shard(cls(dataset, 2, shuffle=True), rank=0, world_size=2) for _ in range(2))
    batches(itertools.islice(share, 4))
    resumed.load_state_dict(share.state_dict())
    batches(resumed)
    assert len(dataset.loaded) == len(set(dataset.loaded)) == 12


def test_a_stream_with_a_state_is_not_read_again():
    share, resumed = (shard(StatefulDataLoader(StatefulStream(), 2), rank=0, world_size=2) for _ in range(2))
    before = StatefulStream.reads
    batches(itertools.islice(share, 4))
    resumed.load_state_dict(share.state_dict())
    batches(resumed)
    assert StatefulStream.reads - before == 23


def test_setting_the_saved_epoch_keeps_the_place_and_another_starts_afresh():
    share = shard(LOADERS["shuffled"](), seed=1)
    share.set_epoch(4)
    next(iter(share))
    state = share.state_dict()
    for epoch, steps in ((4, 11), (5, 12)):
        share.load_state_dict(state)
        share.set_epoch(epoch)
        assert len(batches(share)) == steps


def test_a_state_that_does_not_fit_is_refused_and_nothing_is_lost():
    loader = data.DataLoader(ITEMS, 2)
    share = shard(loader, rank=0, world_size=2)
    next(iter(share))
    other = shard(loader, rank=0, world_size=3)
    with pytest.raises(ValueError, match="saved at world size 2, and the world size is now 3"):
        other.load_state_dict(share.state_dict())
    with pytest.raises(ValueError, match="pass of 12 batches, and this loader has 6"):
        shard(data.DataLoader(ITEMS, 4), rank=0, world_size=2).load_state_dict(share.state_dict())
    with pytest.raises(ValueError, match="not the state of a sharded loader"):
        other.load_state_dict(StatefulDataLoader(ITEMS).state_dict())
    assert batches(other) == batches(loader)[::3]


def test_the_place_in_a_stream_that_splits_itself_belongs_to_one_rank():
    loader = StatefulDataLoader(StatefulStream())
    loader.splits_by_rank = True
    first, second = helpers.shares(loader, 2)
    next(iter(first))
    with pytest.raises(ValueError, match="place of rank 0"):
        second.load_state_dict(first.state_dict())


def test_a_state_that_was_given_to_the_callers_loader_is_not_dropped_in_silence():
    loader = StatefulDataLoader(ITEMS)
    next(iter(loader))
    assert len(batches(shard(loader))) == 23
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="on the result of shard"):
        shard(loader)


def test_a_place_that_cannot_be_restored_is_reported():
    share = shard(Wrapper(shard(LOADERS["shuffled"]())))
    share.set_epoch(1)
    next(iter(share))
    with pytest.warns(UserWarning, match="does not hold the order of loader.loader"):
        share.load_state_dict(share.state_dict())


def test_a_stream_that_its_persistent_workers_shuffle_is_not_resumed_in_another_order():
    share, resumed = (shard(data.DataLoader(Stream(99, True), 9, num_workers=1, persistent_workers=True)) for _ in "ab")
    batches(share)
    next(iter(share))
    resumed.load_state_dict(share.state_dict())
    with pytest.raises(ValueError, match="does not begin as it did"):
        batches(resumed)


def test_a_loader_that_may_yield_out_of_order_resumes_too():
    check_resumes(lambda: data.DataLoader(ITEMS, 2, num_workers=2, in_order=False), 1)
