"""A share of something that has indices, which a DataLoader then takes for its dataset."""

import numpy
import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader

import torchferry

pytestmark = pytest.mark.filterwarnings("ignore:Every rank reads all", "error:.*this Dataset")


class Rows:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return range(7)[index]


def table():
    return Dataset.from_dict({"id": list(range(7))})


def ids(rows):
    return [int(row["id"] if isinstance(row, dict) else row) for row in rows]


@pytest.mark.parametrize("make", [table, Rows, lambda: numpy.arange(7), lambda: torch.arange(7), lambda: range(7)])
@pytest.mark.parametrize(("uneven", "second"), [("pad", [1, 3, 5, 0]), ("exact", [1, 3, 5])])
def test_indices_length_and_iteration_agree(make, uneven, second):
    for rank, expected in enumerate([[0, 2, 4, 6], second]):
        share = torchferry.shard(make(), rank=rank, world_size=2, uneven=uneven)
        batches = DataLoader(share, 3, collate_fn=ids)
        assert [each for batch in batches for each in batch] == expected
        assert ids(share)[:3] == expected[:3] and len(ids(share)) == len(expected)  # a stream pads with its last items
        assert ids([share[-1]]) == expected[-1:]
        with pytest.raises(IndexError):
            share[len(expected)]


def test_what_would_give_the_rows_of_all_ranks_is_refused():
    share = torchferry.shard(table(), rank=1, world_size=2)
    with pytest.raises(TypeError, match="whole numbers as indices, not 'id'"):
        share["id"]
    with pytest.raises(TypeError, match=r"shuffle\(\) would work on the rows of all ranks"):
        share.shuffle()
    assert share.column_names == ["id"]


def test_a_loader_over_a_share_is_not_split_again():
    rows = torchferry.shard(table(), rank=1, world_size=2)
    assert list(torchferry.shard(DataLoader(rows, 2, collate_fn=ids), rank=1, world_size=2)) == [[1, 3], [5, 0]]
