"""Real layers and models stay split, and give one device's numbers."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.parallel.support import Net, assert_splits, compare, on_two
from torchferry._parallel import tensor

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
    "embedding": (lambda: nn.Embedding(9, 4, padding_idx=0), TOKENS),
    "gru, sequence first": (lambda: nn.GRU(4, 3), STEPS),
    "a table that is indexed": (lambda: Net(lambda self, x: self.lin.weight[self.lin(x).argmax(2)], lin=lin()), STEPS),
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
    "filling a new tensor": (lambda: of(lambda h: h.new_zeros(h.shape).add_(h)), STEPS),
    "complex numbers": (
        lambda: of(lambda h: torch.view_as_real(torch.view_as_complex(h.view(7, 5, 2, 2)) * 1j)),
        STEPS,
    ),
    "dropout and noise": (
        lambda: nn.Sequential(lin(), nn.Dropout(), of(lambda h: h + torch.randn_like(h)), nn.AlphaDropout()),
        STEPS,
    ),
    "a mask without a batch": (
        lambda: of(lambda h: F.scaled_dot_product_attention(h, h, h, torch.ones(2, 2, device=h.device).tril().bool())),
        (2, 3, 2, 4),
    ),
    "any and all": (
        lambda: of(lambda h: (h, (h > 0).any(dim=()), (h > 0).all(dim=()), (h > 2).any(0), (h < 9).all())),
        ROWS,
    ),
    "custom function": (lambda: of(Doubles.apply), ROWS),
    "noise for the whole batch": (lambda: of(lambda h: h + torch.randn(h.shape, device=h.device)), ROWS),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*(nested_tensor|requires_grad)")
@pytest.mark.parametrize("name", CASES)
def test_layers(name):
    torch.manual_seed(0)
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
    options = {"max_new_tokens": 3, "pad_token_id": 0, "do_sample": True}
    compare(make(), TOKENS, loop=lambda model, tokens: model.eval().generate(tokens, **options))


def test_a_language_model_trains_with_its_dropout_and_gives_its_hidden_states():
    def loop(model):
        output = model.train()(TOKENS, labels=TOKENS, output_hidden_states=True)
        return output.hidden_states, torch.autograd.grad(output.loss, list(model.parameters()))

    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    assert_splits(transformers.GPT2LMHeadModel(config), loop=loop)


def test_a_sparse_gradient():
    compare(nn.Embedding(9, 4, padding_idx=0, sparse=True), [TOKENS], [TOKENS])


def gradients(layer, inputs, of_output):
    output = layer(inputs)
    return torch.autograd.grad(output, list(layer.parameters()), of_output + 0 * output.detach())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.lin(x).sum(0),
        lambda self, x: self.lin(x).mean(0),
        lambda self, x: self.lin(x).T @ torch.ones_like(x),
        lambda self, x: gradients(self.lin, torch.ones_like(x), x),
        lambda self, x: gradients(self.conv, torch.ones_like(x)[..., None], x[..., None]),
        lambda self, x: gradients(self.embed, x[:, 0].long() * 0, x),
    ],
    ids=["sum", "mean", "product", "linear", "convolution", "embedding"],
)
def test_terms_of_a_sum_are_not_rounded_to_16_bits(function, dtype):
    """Each process's term is beyond float16, and needs more digits than bfloat16 has. The sum is small."""
    model = Net(function, lin=nn.Linear(1, 1), conv=nn.Conv1d(1, 1, 1), embed=nn.Embedding(1, 1)).to(dtype)
    nn.init.ones_(model.lin.weight), nn.init.zeros_(model.lin.bias)
    x = torch.tensor([[32768.0], [32768.0], [32768.0], [8.0], [-32768.0], [-32768.0], [-32768.0], [8.0]]).to(dtype)
    exact = copy.deepcopy(model).double()(x.double())
    torch.testing.assert_close(on_two(model)(x), exact, check_dtype=False, rtol=0, atol=0)


def test_a_gradient_that_overflows_under_autocast_does_so_as_on_one_device():
    def loop(model):
        with torch.autocast("cpu", torch.float16):
            output = model(torch.ones(8, 4))
        (output.float().sum() * 10_000).backward()
        return model.weight.grad

    assert assert_splits(lin(), loop=loop).weight.grad.isinf().all()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("has_layer_before", [False, True])
def test_an_encoder_that_evaluates_padded_rows_as_a_nested_tensor(mode, has_layer_before):
    def evaluate(model, x, padding):
        with mode():
            return model.eval()(x, padding)

    body = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    before = nn.Linear(4, 4) if has_layer_before else nn.Identity()
    model = Net(lambda self, x, pad: self.body(self.before(x), src_key_padding_mask=pad), body=body, before=before)
    compare(model, torch.randn(6, 5, 4), torch.arange(5) > torch.arange(6)[:, None], loop=evaluate)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_training_on_a_nested_tensor(layout):
    def step(model):
        rows = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=layout)
        (torch.nested.to_padded_tensor(model(rows) * 2, 0).sum()).backward()
        return [each.grad for each in model.parameters()]

    compare(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), loop=step)


def test_a_batch_that_comes_second_is_found_there_from_the_second_call_on():
    model, x = on_two(nn.TransformerEncoderLayer(4, 2, 8, 0.0)), torch.randn(5, 6, 4)
    model(x)
    assert tensor.placement_of(model(x)) == (1, (3, 3), 1)
