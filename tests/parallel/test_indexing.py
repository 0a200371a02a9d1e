"""Masks, indices and joined batches stay shared out, whichever process has the rows that they name."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

from tests.parallel.support import Net, assert_shared_out, assert_splits, compare, on_two, own_rows, steps
from torchferry._parallel import tensor

pytestmark = pytest.mark.slow

ROWS = 12
INDICES = {
    "in order": [0, 2, 2, 5, 7, 8, 11],
    "few": [9, 1, 9, 4],
    "one": [10],
    "only the first process's": [3, 0, 1, 1, 2, 3, 0],
    "only the last process's": [11, 8, 9],
    "many": [*range(ROWS - 1, -1, -1), 3, 3, 7],
}
MASKS = {name: torch.isin(torch.arange(ROWS), torch.tensor(each)) for name, each in INDICES.items()}


def wide(index, h):
    return index[:, None, None].expand(-1, *h.shape[1:])


def put(h, index, accumulate):
    index = index if accumulate else index.unique().flip(0)
    return h.clone().index_put_((index,), h[index].sin(), accumulate)


def reduced(how, include_self):
    return lambda h, i: h.cos().scatter_reduce(0, wide(i, h), h[i].sin(), how, include_self=include_self)


BY_INDEX = {
    "index": lambda h, i: (h[i], h[i - ROWS], h[i, i % 3], h[i, :, i % 4], h.transpose(0, 1)[:, i]),
    "two dimensions": lambda h, i: h[torch.stack([i, i.flip(0)])],
    "index_select": lambda h, i: (h.index_select(0, i), h.permute(2, 0, 1).index_select(-2, i.int())),
    "gather": lambda h, i: h.gather(0, wide(i, h)),
    "index_add": lambda h, i: (h.index_add(0, i, h[i].sin(), alpha=2), h.sin().index_add_(0, i, h[i])),
    "into new zeros": lambda h, i: h.new_zeros(h.shape).index_add_(0, i.flip(0), h[i]),
    "into whole zeros": lambda h, i: (
        torch.zeros(5, 3, 4, dtype=h.dtype).index_add_(0, i % 5, h[i]),
        torch.ones(ROWS, 3, 4, dtype=h.dtype).scatter_add(0, wide(i, h), h[i]),
        torch.ones(5, 3, 4, dtype=h.dtype).index_put((i % 5,), h[i], True),
    ),
    "scatter_add": lambda h, i: h.sin().scatter_add_(0, wide(i, h), h[i]),
    "index_put": lambda h, i: (put(h, i, True), put(h, i, False), h.index_put((i, i % 3), h[0, 0].detach(), True)),
    "index_copy": lambda h, i: h.detach().index_copy(0, own := i.unique().flip(0), h[own].sin()),
    **{f"{how} {own}": reduced(how, own) for how in ("sum", "mean", "amax", "amin") for own in (True, False)},
}


def assign(h, mask, values):
    (h := h.clone())[mask] = values
    return h


BY_MASK = {
    "rows": lambda h, m: (h[m], h[m, 1], h.transpose(0, 1)[:, m]),
    "elements": lambda h, m: (h[(own := m[:, None, None] & (h > 0))], h[own[:, :, 0]], h.masked_select(own)),
    "assignment": lambda h, m: (assign(h, m, 2.0), assign(h, m, h[m].sin()), assign(h, h > 0, 0)),
    "masked_scatter": lambda h, m: h.sin().masked_scatter(m[:, None, None].expand_as(h), h[m]),
    "nonzero": lambda h, m: h[(m & (h[:, 0, 0] > -9)).nonzero(as_tuple=True)],
}


def after_a_layer(function):
    return Net(lambda self, x, *rest: function(self.lin(x), *rest), lin=nn.Linear(4, 4)).double()


def rows():
    return torch.randn(ROWS, 3, 4, dtype=torch.float64)


@pytest.mark.parametrize("nprocs", [2, 3])
@pytest.mark.parametrize("name", BY_INDEX)
def test_indices(name, nprocs):
    for index in INDICES.values():
        compare(after_a_layer(BY_INDEX[name]), *[(rows(), torch.tensor(index))] * 2, nprocs=nprocs)


@pytest.mark.parametrize("nprocs", [2, 3])
@pytest.mark.parametrize("name", BY_MASK)
def test_masks(name, nprocs):
    for mask in (*MASKS.values(), torch.zeros(ROWS, dtype=torch.bool)):
        compare(after_a_layer(BY_MASK[name]), *[(rows(), mask)] * 2, nprocs=nprocs)


@pytest.mark.parametrize("case", [each for each in INDICES if each != "one"])
def test_no_process_needs_the_whole_tensors(case):
    for name in ("index", "index_select", "gather", "index_add", "into new zeros", "scatter_add", "index_copy"):
        assert_splits(after_a_layer(BY_INDEX[name]), (rows(), torch.tensor(INDICES[case])))
    for function in BY_MASK.values():
        assert_splits(after_a_layer(function), (rows(), MASKS[case]))


def test_a_mask_leaves_each_process_its_own_count_and_evens_out_if_one_has_none():
    h = on_two(nn.Linear(4, 4).double())(rows())
    assert own_rows(h[torch.arange(ROWS) < 7]) == (6, 3, 4)
    assert own_rows(h[torch.arange(ROWS) >= 8]) == own_rows(h[torch.arange(ROWS) < 4]) == (2, 3, 4)


@pytest.mark.parametrize("index", [[0, ROWS], [*range(ROWS), ROWS], [5, -ROWS - 1]])
@pytest.mark.parametrize("name", ["index", "index_add", "index_put"])
def test_an_index_out_of_range_raises_although_no_process_has_that_row(name, index):
    model, index = on_two(after_a_layer(lambda h: h)), torch.tensor(index)
    uses = {
        "index": lambda h, i: h[i],
        "index_add": lambda h, i: h.index_add(0, i, torch.ones(len(i), 3, 4, dtype=h.dtype)),
        "index_put": lambda h, i: h.index_put((i,), torch.ones(4, dtype=h.dtype)),
    }
    uses[name](model(rows()), index.flip(0) % ROWS).sum().item()  # so that the wrong one meets a plan
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        uses[name](model(rows()), index).sum().item()


JOINED = {
    "two views": lambda h: (own := torch.cat([h, h.sin()])).chunk(2)[0] * own[ROWS:],
    "with whole rows": lambda h: torch.cat([torch.ones_like(h), h, torch.ones(ROWS * 2, 3, 4)]),
    "repeated": lambda h: (
        h.repeat(3, 1, 1),
        h.repeat_interleave(2, 0),
        h.repeat_interleave(torch.arange(ROWS) % 3, 0),
    ),
    "largest": lambda h: (h - h.amax(0), h / h.abs().max(), h.min(), h.logsumexp((0, 2)), h.norm(), h.detach().prod(0)),
    "counts": lambda h: (h.nansum(0) * h, h.count_nonzero(0), h.relu().count_nonzero((1, 2))),
    "matrices": lambda h: (torch.linalg.cholesky(own := h @ h.mT + torch.eye(3)), own.inverse(), own.logdet()),
    "a row's shape and an empty slice": lambda h: h * h[0].numel() * h.tensor_split([4], 2)[0],
    "fft": lambda h: torch.fft.irfft2(torch.fft.rfft2(h) * 2),
    "copies": lambda h: (torch.permute_copy(h, (2, 0, 1)), *torch.unbind_copy(h, 1), h.sin().cumsum_(1)),
}


@pytest.mark.parametrize("name", JOINED)
def test_what_joins_repeats_or_reduces_rows_stays_split(name):
    assert_splits(after_a_layer(JOINED[name]), (rows(),), (rows(),), nprocs=3)


def test_batches_of_unequal_sizes_are_shared_out_anew():
    model = Net(lambda self, x, y: torch.cat([self.lin(x), self.lin(y)]), lin=nn.Linear(4, 4))
    model, _ = compare(model, batch := (torch.randn(6, 4), torch.randn(10, 4)))
    assert own_rows(model(*batch)) == (8, 4)


@torch.no_grad()
def test_out_is_written_in_each_process():
    h = on_two(nn.Linear(4, 4))(torch.randn(ROWS, 4))
    own, whole, weight = h.new_empty(ROWS, 2), torch.empty(ROWS, 2), torch.randn(4, 2)
    assert torch.mm(h, weight, out=own) is own and torch.mm(h, weight, out=whole) is whole
    values, indices = torch.max(h, 1, out=(h.new_empty(ROWS), h.new_empty(ROWS, dtype=torch.long)))
    assert all(map(tensor.is_split, (h, own, values, indices)))
    plain = torch.tensor(h.tolist())
    torch.testing.assert_close((own, whole, values, indices), (plain @ weight, plain @ weight, *plain.max(1)))
    assert torch.add(h, 1, out=torch.empty(0)).equal(plain + 1)


@pytest.mark.parametrize("nprocs", [2, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 16, 2, dropout=0.5, bidirectional=True),
        lambda: nn.GRU(4, 16, 2, batch_first=True),
        lambda: nn.RNN(4, 16, bias=False),
        lambda: nn.LSTM(4, 16, proj_size=8),
    ],
    ids=["lstm", "gru", "rnn", "projection"],
)
def test_packed_sequences(make, nprocs):
    def forward(self, sequences):
        output, state = self.layer(rnn.pack_sequence(sequences, enforce_sorted=False))
        padded = rnn.pad_packed_sequence(output)[0]
        return F.softplus(padded).mean() + sum(
            each.mean((0, 2)).cumsum(0).sum() for each in [*state][:1] if each.dim() > 2
        )

    sequences = [torch.randn(length, 4, dtype=torch.float64) for length in (3, 9, 1, 5, 5, 7, 2, 4, 6, 8, 6, 7)]
    assert_shared_out(
        lambda: Net(forward, layer=make()).double(),
        lambda model: steps(model, lambda model: model(sequences)),
        nprocs=nprocs,
        warnings_about=["slice", "narrow"],  # padding only moves the rows
    )


def test_what_was_indexed_on_three_processes_decides_nothing_on_two():
    batch = rows(), torch.tensor(INDICES["many"])
    compare(after_a_layer(lambda h, i: h[i]), batch, nprocs=3)
    add = lambda h, i: torch.zeros(ROWS, 3, 4, dtype=h.dtype).index_add(0, i[:ROWS], h)
    compare(after_a_layer(add), batch, nprocs=2)


def test_a_packed_sequence_has_a_double_backward():
    def loop(model):
        output = model(rnn.pack_sequence([torch.randn(length, 4, dtype=torch.float64) for length in (5, 4, 4, 1)]))[0]
        [gradient] = torch.autograd.grad(output.data.sum(), model.weight_hh_l0, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), model.weight_ih_l0)

    compare(nn.GRU(4, 4).double(), loop=loop)


def test_determinants_of_a_slice_with_one_row_in_a_process_and_sparse_inputs():
    compare(after_a_layer(lambda h: h.flatten(1)[:, :4].view(-1, 2, 2).det()), (rows()[:3],), nprocs=3)
    sparse = torch.randn(6, 4).relu().to_sparse()
    compare(nn.Linear(4, 4), loop=lambda model: (model(sparse), sparse.to_sparse_csr() @ model.weight))


def test_an_index_error_that_was_caught_does_not_fail_the_next_step():
    model = on_two(nn.Linear(4, 6))
    for wrong in (
        lambda h: h.gather(0, torch.tensor([[0, 1], [3, 3], [-1, 2]])),
        lambda h: h[torch.tensor([0, 1, 7, 2])],
    ):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            wrong(model(torch.randn(7, 4))).sum().backward()
        model(torch.randn(7, 4)).sum().backward()
