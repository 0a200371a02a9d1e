"""Each fact about another library's insides that `torchferry._compat.dataloader` relies on."""

import numpy as np
import pytest
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data.helpers import ITEMS, Stream, items
from torchferry import shard
from torchferry._compat import dataloader

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


def test_a_pass_changes_only_the_attributes_that_we_reset():
    loader = StatefulDataLoader(Stream())
    before = dict(vars(loader))
    assert {name: before[name] for name in dataloader.PASS_STATE} == dataloader.PASS_STATE
    list(loader)
    loader.load_state_dict(loader.state_dict())
    assert dataloader.has_loaded_state(loader)
    assert {name for name, value in vars(loader).items() if value is not before[name]} <= dataloader.PASS_STATE.keys()


@pytest.mark.parametrize("batch_size", [None, 2])
def test_where_a_loader_takes_its_indices(batch_size):
    loader = data.DataLoader(ITEMS, batch_size)
    assert getattr(loader, dataloader.index_source(loader)) is loader._index_sampler
    assert dataloader.iterates_plainly(loader)
    assert isinstance(iter(loader), dataloader.LoaderIterator)


def test_where_numpy_finds_a_seed(monkeypatch):
    monkeypatch.setitem(dataloader.numpy_entropy(np.random), "randbits", lambda bits: 7)
    assert np.random.default_rng().random() == np.random.default_rng(7).random()


def test_a_data_pipe_with_a_sharding_filter_splits_itself():
    loader = data.DataLoader(IterableWrapper(ITEMS).sharding_filter().map(abs))
    assert items(shard(loader, rank=0, world_size=2, uneven="exact")) == items(loader)


def test_where_a_sampler_keeps_its_rank():
    assert dataloader.stored_rank(data.DistributedSampler(ITEMS, 3, 1)) == (1, 3)
    assert dataloader.stored_rank(data.SequentialSampler(ITEMS)) == (None, None)
