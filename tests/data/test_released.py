"""What version 0.1 saved and drew. A checkpoint outlives the code that wrote it, so these literals must not change."""

import numpy as np
import pytest
import torch
from torch.utils import data

from tests.data import helpers
from tests.data.helpers import ITEMS, draw_all, items
from torchferry import shard
from torchferry._data import contents
from torchferry._data.batch_sampler import Isolated
from torchferry._devices import rng

pytestmark = pytest.mark.filterwarnings("ignore:Every rank reads")

#: Rank 1 of 2, after one whole pass and two steps of the next.
STATE = {
    "world_size": 2,
    "rank": 1,
    "seed": 5,
    "epoch": 1,
    "steps": 2,
    "batches": None,
    "history": [],
    "own_state": None,
    "read": 0,
}
#: The loader, its state, and the items that its share went on to yield in that pass and in the next.
SAVED = {
    "shuffled, between passes": (
        lambda: data.DataLoader(ITEMS, 2, shuffle=True),
        STATE | {"steps": 0, "batches": 12},
        [0, 13, 12, 8, 20, 19, 22, 1, 14, 10, 16],
        [22, 18, 20, 17, 9, 16, 15, 19, 21, 6, 8],
    ),
    "shuffled": (
        lambda: data.DataLoader(ITEMS, 2, shuffle=True),
        STATE | {"batches": 12},
        [20, 19, 22, 1, 14, 10, 16],
        [22, 18, 20, 17, 9, 16, 15, 19, 21, 6, 8],
    ),
    "lazy sampler": (
        lambda: data.DataLoader(ITEMS, 2, sampler=helpers.Lazy()),
        STATE | {"history": [[0, 7]]},
        [3, 1, 8, 15, 5, 19, 12],
        [2, 7, 13, 11, 0, 20, 5, 14, 21, 4, 10],
    ),
    "sampler that shuffles in place": (
        lambda: data.DataLoader(ITEMS, 2, sampler=helpers.ShufflesInPlace()),
        STATE | {"history": [[0, 7]]},
        [10, 11, 21, 15, 13, 17, 22],
        [1, 7, 8, 9, 14, 18, 12, 15, 19, 21, 17],
    ),
    "stream": (
        lambda: data.DataLoader(helpers.Stream(shuffle=True), 2),
        STATE,
        [19, 14, 11, 21, 4, 7, 18],
        [17, 15, 16, 0, 5, 12, 22, 4, 11, 13, 20],
    ),
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_released_state_resumes_where_it_was_saved(kind):
    make, state, rest, following = SAVED[kind]
    share = shard(make(), rank=1, world_size=2)
    share.load_state_dict(state)
    assert [items(share), items(share)] == [rest, following]


def test_a_seed_gives_the_numbers_that_it_gave():
    torch.manual_seed(3)
    rng.seed_by_rank(1)
    assert draw_all() == (0.333560704771271, 0.3387546628656437, 0.20184916257858276)
    with Isolated(7):
        assert draw_all() == (0.32383276483316237, 0.07630828937395717, 0.5349225401878357)
        assert np.random.default_rng().random() == 0.2795395498409454


def test_the_digest_of_a_first_batch_is_the_one_that_states_hold():
    batch = {"x": torch.arange(4), "name": ["a", "b"], "y": np.ones(2), "range": (1, 2.5)}
    assert contents.digest([batch], as_saved=True) == 3254834730295477791
