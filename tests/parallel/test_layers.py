"""Real layers and models stay split, and give one device's numbers."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.parallel.support import Net, assert_splits, compare, split_calls

ROWS, STEPS, IMAGES, TOKENS = (7, 4), (7, 5, 4), (7, 4, 6, 6), torch.randint(9, (7, 5), generator=torch.Generator())
PADDING = torch.arange(5) >= torch.tensor([5, 5, 4, 4, 3, 2, 1])[:, None]
lin = lambda: nn.Linear(4, 4)


def after(*layers):
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), *layers)


def of(function):
    return Net(lambda self, x, *rest: function(self.lin(x), *rest), lin=lin())


def write_in_place(h):
    h = h.clone()
    h[:, 0] = h[:, 1] * 2
    h.transpose(0, 1)[2].mul_(3)
    copy = h.transpose(1, 2).contiguous().add_(1)
    return h.unsqueeze_(0).relu_(), copy


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


CASES = {
    "batch norms": (
        lambda: after(
            nn.BatchNorm2d(4),
            nn.ReLU(True),
            nn.BatchNorm2d(4, momentum=None, affine=False),
            nn.Flatten(2),
            nn.BatchNorm1d(4, track_running_stats=False),
        ),
        IMAGES,
    ),
    "other norms": (
        lambda: after(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.LayerNorm(6), nn.RMSNorm(6)),
        IMAGES,
    ),
    "pools": (
        lambda: after(
            nn.MaxPool2d(2),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.AvgPool2d(2),
            nn.Upsample(scale_factor=3),
            nn.AdaptiveAvgPool2d(4),
            nn.AdaptiveMaxPool2d(2),
        ),
        IMAGES,
    ),
    "pads": (
        lambda: after(
            nn.ReflectionPad2d(1), nn.ZeroPad2d(1), nn.ConvTranspose2d(4, 4, 2), nn.PixelShuffle(2), nn.Unfold(2)
        ),
        IMAGES,
    ),
    "channels last": (
        lambda: after(nn.BatchNorm2d(4), nn.PReLU(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(
            memory_format=torch.channels_last
        ),
        IMAGES,
    ),
    "activations": (
        lambda: nn.Sequential(
            lin(),
            nn.ELU(),
            nn.GELU(),
            nn.SiLU(),
            nn.Mish(),
            nn.Softplus(),
            nn.Hardswish(),
            nn.LeakyReLU(),
            nn.LogSigmoid(),
            nn.ReLU6(),
            nn.SELU(),
            nn.GLU(),
            nn.Softmax(1),
        ),
        STEPS,
    ),
    "lstm": (lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), STEPS),
    "lstm, sequence first": (lambda: nn.LSTM(4, 3), STEPS),
    "gru": (lambda: nn.GRU(4, 3, batch_first=True), STEPS),
    "transformer": (
        lambda: Net(
            lambda self, x, pad: self.body(x, x, src_key_padding_mask=pad), body=nn.Transformer(4, 2, 1, 1, 8, 0.0)
        ),
        (5, 7, 4),
        PADDING,
    ),
    "encoder layer": (
        lambda: Net(
            lambda self, x, pad: self.body(x, None, pad),
            body=nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True),
        ),
        STEPS,
        PADDING,
    ),
    "sparse embedding": (lambda: nn.Embedding(9, 4, padding_idx=0, sparse=True), TOKENS),
    "weight norm": (
        lambda: nn.Sequential(nn.utils.weight_norm(lin()), nn.utils.parametrizations.spectral_norm(lin())),
        ROWS,
    ),
    "checkpoints": (
        lambda: Net(
            lambda self, x: checkpoint(self.b, checkpoint(self.a, x, use_reentrant=True), use_reentrant=False),
            a=lin(),
            b=lin(),
        ),
        ROWS,
    ),
    "sums over rows": (
        lambda: of(
            lambda h: (h - h.mean(0), h.sum() / len(h), h.T @ h, h + torch.arange(len(h), device=h.device)[:, None])
        ),
        ROWS,
    ),
    "losses": (
        lambda: of(
            lambda h, y: (
                F.mse_loss(h, y),
                F.l1_loss(h, y, reduction="sum"),
                F.huber_loss(h, y),
                F.binary_cross_entropy_with_logits(h, y.sigmoid()),
                F.binary_cross_entropy(h.sigmoid(), y.sigmoid().detach()),
            )
        ),
        ROWS,
        ROWS,
    ),
    "padded targets": (
        lambda: of(
            lambda h, y: (
                F.cross_entropy(h.transpose(1, 2), y, torch.arange(1.0, 5, device=h.device)),
                F.cross_entropy(h.flatten(0, 1), y.flatten(), label_smoothing=0.1),
            )
        ),
        STEPS,
        (TOKENS % 4).masked_fill(PADDING, -100),
    ),
    "indexing": (
        lambda: of(
            lambda h, at: (
                h[torch.arange(len(h)), at[:, 0] % 5],
                h[:, torch.arange(2, device=h.device)],
                h.gather(1, at[..., None] % 5),
                h.topk(2)[0],
                h.flip(1).cumsum(2).roll(1, 1),
            )
        ),
        STEPS,
        TOKENS,
    ),
    "time and batch merged": (
        lambda: of(
            lambda h: (h.transpose(0, 1).reshape(-1, 4).tanh(), h.repeat(2, 1, 1), torch.einsum("bti,bsi->tsb", h, h))
        ),
        STEPS,
    ),
    "in place": (lambda: of(write_in_place), STEPS),
    "filling a new tensor": (lambda: of(lambda h: torch.zeros(h.shape, device=h.device).add_(h)), STEPS),
    "custom function": (lambda: of(Doubles.apply), ROWS),
    "noise for the whole batch": (lambda: of(lambda h: h + torch.randn(h.shape, device=h.device)), ROWS),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*(nested_tensor|requires_grad)")
@pytest.mark.parametrize("name", CASES)
def test_layers(name):
    make, *inputs = CASES[name]
    batches = [[each if torch.is_tensor(each) else torch.randn(each) for each in inputs] for _ in range(2)]
    with torch.no_grad():
        model = make()
    assert_splits(model, *batches, nprocs=2 + len(name) % 2)


T5 = {"vocab_size": 9, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0}
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_key_value_heads=1)),
        lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(**T5)),
    ],
    ids=["llama", "t5"],
)
def test_language_models_train_and_generate(make):
    def loop(model, tokens):
        loss = model.eval()(tokens, attention_mask=(~PADDING).long(), labels=tokens.masked_fill(PADDING, -100)).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_splits(make(), TOKENS, loop=loop)
    compare(make(), TOKENS, loop=lambda model, tokens: model.eval().generate(tokens, max_new_tokens=3, pad_token_id=0))


#: On (rows, rows, rows), so that no size tells the dimensions apart. `d` and `e` are any two of them.
OPERATIONS = [
    *(
        "self.lin(h)",
        "h.transpose(d, e)",
        "h.softmax(d)",
        "h.cumsum(d) / 4",
        "h.flip(d)",
        "h.roll(1, d)",
        "h.sort(d)[0]",
    ),
    *("h - h.mean(d, keepdim=True)", "h + h.sum(d) / 9", "h * h.amax((d, e), keepdim=True).tanh()", "h / h.std()"),
    *("self.norm(h)", "h @ h.transpose(d, e) / 9", "h + x", "h * h.select(d, 1)", "h.reshape(-1).view(h.shape).sin()"),
    *("h.flatten(0, 1).tanh().view_as(h)", "h.permute(2, 0, 1).reshape(len(h), -1).view_as(h)", "h.tril()"),
    *("torch.cat(h.tensor_split(2, d)[::-1], d)", "torch.stack(h.unbind(d), e)", "h.where(h > h.median(), -h)"),
    *("h.index_select(d, h.argmax(2)[0, 0].new_tensor([1] * len(h)))", "h.take_along_dim(h.argsort(d), e)"),
    *("F.layer_norm(h, h.shape[d:])", "F.pad(h, (1, 0) * 3)[:-1, :-1, :-1]", "h * 2 if h.sum() > 0 else h - 1"),
    *("h.clone().index_fill_(d, torch.tensor([0]), 1)", "torch.zeros_like(h).add_(h.transpose(d, e))", "h * len(h)"),
    *("torch.zeros(h.shape, dtype=h.dtype).add_(h)", "h + (h > 0).sum(d)", "h[(h[:, 0, 0] > -9).nonzero()[:, 0] * 0]"),
    *("F.scaled_dot_product_attention(h[None], h[None], h[None])[0]", "h + h.diagonal(0, 0, 1)", "self.conv(h)"),
]


def run_program(self, x):
    h = x
    for source, d, e in self.program:
        h = eval(source, {"torch": torch, "F": F}, {"self": self, "x": x, "h": h, "d": d, "e": e})
    return h


@pytest.mark.parametrize(
    "seeds", [[*range(25), 54], pytest.param(range(25, 500), marks=pytest.mark.slow)], ids=["quick", "long"]
)
def test_random_models_give_the_numbers_of_one_process(seeds):
    split = 0
    for seed in seeds:
        draw = random.Random(seed)
        size, nprocs = draw.choice([(2, 2), (3, 3), (4, 2), (5, 2), (7, 3)])
        program = [(each, *draw.sample(range(3), 2)) for each in draw.choices(OPERATIONS, k=draw.randint(1, 4))]
        program.insert(draw.randrange(2), ("self.lin(h)", 0, 0))
        layers = {"lin": nn.Linear(size, size), "norm": nn.BatchNorm1d(size), "conv": nn.Conv1d(size, size, 1)}
        batches = [[torch.randn(size, size, size, dtype=torch.float64)] for _ in range(2)]
        try:
            model, warned = compare(Net(run_program, program=program, **layers).double(), *batches, nprocs=nprocs)
            assert len(warned) <= 1 and "raised" not in str(warned) and "replica" not in str(warned), warned
        except Exception as error:
            raise AssertionError(f"seed {seed}: {program}") from error
        split += "Net" in split_calls(model)
    assert len(seeds) > split > len(seeds) / 3
