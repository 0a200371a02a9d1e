"""Random programs, and all that they can observe.

A program is a list of statements over a pool of tensors. Stretches of it run inside a module's call, and the rest
outside. A statement may well be wrong for the tensors that it gets. Its error is then part of what is observed.
"""

import copy
import io
import pickle
import random
import re
import threading
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchferry
from torchferry._parallel import tensor

# `a` and `b` are tensors of the pool, `d` and `e` are dimensions of `a`, and `n` is the size of every dimension.
MODULES = [
    *("m.lin(a)", "m.lin(a)", "m.lin(a).relu_()", "m.norm(a)", "m.layer_norm(a)", "m.conv(a)", "m.drop(a)"),
    *(
        "m.embed(coarse(a).argmax(-1) % n)",
        "a @ m.lin.weight",
        "m.attend(a, b, b)[0]",
        "m.hooked(a)",
        "m.head[m.task](a)",
    ),
    *("checkpoint(m.block, a, use_reentrant=False)", "checkpoint(m.block, a, use_reentrant=True)"),
    *("Scale.apply(a, log)", "ThroughNumpy.apply(a)"),
]
ARITHMETIC = [
    *(
        "a + b",
        "a * b.tanh()",
        "a.softmax(d)",
        "a.cumsum(d) / n",
        "a.flip(d)",
        "a.roll(1, d)",
        "coarse(a).sort(d)[0] * a",
    ),
    *(
        "a - a.mean(d, keepdim=True)",
        "a.sum(d) / n",
        "a.mean()",
        "a.sum((d, e)) + 1",
        "a * a.logsumexp(d, keepdim=True).tanh()",
    ),
    *("a / (1 + a.var())", "a @ b.transpose(-1, -2) / n", "a.tril()", "torch.cat([a, b], d)", "torch.stack([a, b], d)"),
    *(
        "a.where(a > 0.1, b)",
        "a.take_along_dim(coarse(a).argsort(dim=d, stable=True), e)",
        "a + (a > 0.1).sum(d)",
        "a * (a > 1).any(d)",
    ),
    *("F.pad(a, (1, 0))[..., :-1]", "a * 2 if a.sum() > 0.1 else a - 1", "a[a > 0.1]", "a.repeat(2, 1, 1)[::2]"),
    *("attend(a.view(n, 1, n, n), b.view(n, 1, n, n), x[0].detach())", "a.new_zeros(a.shape)"),
    *(
        "F.cross_entropy(a, coarse(a).argmax(1))",
        "F.mse_loss(a, b.detach())",
        "a.clone()",
        "a.float().double()",
        "-a + x",
    ),
    *("a[torch.arange(n), torch.arange(n).flip(0)]", "torch.ones_like(a)", "a.contiguous()", "a * (a < 9).all()"),
]
VIEWS = [
    *("a.transpose(d, e)", "a.select(d, 1)", "a.narrow(d, 1, 1)", "a[..., ::2]", "a.flatten()", "a.flatten(0, 1)"),
    *("a.view(n, n, n)", "a.reshape(n, -1)", "a.unsqueeze(d)", "a.squeeze()", "a.diagonal(0, d, e)", "a.detach()"),
    *("a.unbind(d)[1]", "a.chunk(2, d)[0]", "a.unfold(d, 2, 1)[..., 0]", "a.movedim(d, e)", "a.data", "a[:]"),
    *(
        "a.narrow(d, 0, 1).expand_as(a)",
        "a.view(n, n, n).as_strided((n, n), (n * n, 1))",
        "a.view(torch.int64).view(a.dtype)",
    ),
]
WRITES = [
    *(
        "a.mul_(0.5)",
        "a.add_(b.detach().clone())",
        "a.copy_(b.clone())",
        "a.select(d, 0).zero_()",
        "a.clamp_(-0.5, 0.7)",
    ),
    *(
        "a.data.mul_(-1)",
        "setattr(a, 'data', coarse(a.data).sign())",
        "a.transpose_(d, e)",
        "a.unsqueeze_(d).squeeze_(d)",
    ),
    *(
        "a.masked_fill_(a > 0.5, 0.25)",
        "a.__setitem__(a < -0.5, 0.125)",
        "torch.tanh(b.detach().clone(), out=a.detach())",
    ),
    *("m.lin.weight.data.mul_(0.9)", "m.state.copy_(a.detach())", "setattr(m.state, 'data', a.detach().clone())"),
    *("setattr(m, 'state', a.detach())", "x.mul_(0.9)", "a + m.state", "a.cpu().detach().numpy().__imul__(0.5)"),
    *("weights.__setitem__(0, weights[0] + 0.25)", "a.detach().sub_(a.detach().mean())"),
]
DRAWS = [
    *(
        "F.dropout(a, 0.3)",
        "a + torch.randn_like(a)",
        "a * torch.rand(n, device=a.device)",
        "a.detach().clone().normal_()",
    ),
    *(
        "torch.bernoulli(a.sigmoid())",
        "a.flatten(1).softmax(1).multinomial(1).double()",
        "torch.normal(a.detach(), 1.0)",
    ),
    *("a.detach().uniform_()", "torch.poisson(coarse(a).abs())", "torch.native_dropout(a, 0.5, True)[0]"),
    *("log.append(torch.randperm(5).tolist())", "F.dropout1d(a, 0.3)"),
]
EFFECTS = [
    *("log.append(a)", "log.append(a.tolist())", "log.append(float(a.detach().sum()))", "log.append(a.stride())"),
    *("log.append(printed(a))", "setattr(m, 'task', 1 - m.task)", "a * next(m.counter)"),
    *("setattr(a, 'tag', n)", "log.append(vars(a).copy())", "pickle.loads(pickle.dumps(a.cpu()))", "saved(a)"),
    *("copy.deepcopy(a.detach())", "in_thread(lambda: a * 2)", "m.train(not m.training)"),
    *("a.grad_fn and a.register_hook(lambda g: log.append(g) or g * 2)", "a.retain_grad()", "log.append(a.grad)"),
    *("a.detach().requires_grad_()", "log.append(a.data_ptr() > 0)", "without_grad(lambda: m.lin(a))"),
    *("inferred(lambda: m.block(a)).clone()", "log.append(m.lin.bias.grad)"),
]
BACKWARD = [
    *("loss(a).backward(retain_graph=True)", "loss(a).backward(retain_graph=True)", "loss(a).backward()"),
    *("torch.autograd.grad(loss(a), b, create_graph=True)[0]", "a.mean().backward(retain_graph=True)"),
    *("torch.autograd.grad(loss(a), m.lin.weight, create_graph=True)[0]", "m.zero_grad()", "m.zero_grad(False)"),
    *("optimizer.step()", "torch.autograd.grad(loss(a), x, retain_graph=True)[0]"),
]
KINDS = [MODULES, MODULES, ARITHMETIC, ARITHMETIC, VIEWS, WRITES, DRAWS, EFFECTS, BACKWARD]


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, log):
        ctx.log = log
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        ctx.log.append("backward")
        return gradient * ctx.saved_tensors[0].cos() / len(ctx.log), None


class ThroughNumpy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.from_numpy(2 * x.detach().cpu().numpy()).to(x.device))
    backward = staticmethod(
        lambda ctx, gradient: torch.tensor(gradient.tolist(), dtype=gradient.dtype).to(gradient.device) * 2
    )


class Model(nn.Module):
    def __init__(self, n, log):
        super().__init__()
        self.lin, self.hooked, self.conv = nn.Linear(n, n), nn.Linear(n, n), nn.Conv1d(n, n, 1)
        self.norm, self.layer_norm, self.drop = nn.BatchNorm1d(n), nn.LayerNorm(n), nn.Dropout(0.4)
        self.embed, self.attend = nn.Embedding(n, n), nn.MultiheadAttention(n, 1, dropout=0.2)
        self.block = nn.Sequential(nn.Linear(n, n), nn.Dropout(0.2), nn.Tanh())
        self.head, self.task, self.counter = nn.ModuleList([nn.Linear(n, n), nn.Linear(n, n)]), 0, iter(range(1, 999))
        self.register_buffer("state", torch.zeros(n, n, n))
        self.hooked.register_forward_hook(lambda module, inputs, output: log.append(output))
        self.hooked.register_full_backward_hook(lambda module, inputs, outputs: log.append(outputs))
        self.hooked.bias.register_post_accumulate_grad_hook(lambda bias: log.append(bias.grad.clone()))

    def forward(self, x, body):
        body()


def loss(a):
    return (a.sin() * torch.linspace(1, 2, a.numel(), dtype=a.dtype).view(a.shape).to(a.device)).sum()


def coarse(a):
    """For what is not continuous, where rounding must not break a tie."""
    return a.detach().round(decimals=6)


def attend(a, b, mask):
    return F.scaled_dot_product_attention(a, a, b, mask)[:, 0]


def printed(a):
    """Without the digits, and the node's name, which for a subclass's view is that of the operator that made it."""
    return re.sub(r"[-+\d.e\s]|<\w+>", "", f"{a}")


def saved(a):
    torch.save(a.cpu(), file := io.BytesIO())
    assert b"torchferry" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue())).to(a.device)


def in_thread(function):
    results = []
    (thread := threading.Thread(target=lambda: results.append(function()))).start()
    thread.join()
    return results[0]


def without_grad(function):
    with torch.no_grad():
        return function()


def inferred(function):
    with torch.inference_mode():
        return function()


def make(seed, leaving_out=()):
    """The size, the number of processes, and the stretches: whether each is inside the module, and its statements."""
    draw = random.Random(seed)

    def statement():
        source = draw.choice([each for each in draw.choice(KINDS) if not any(word in each for word in leaving_out)])
        return source, *(draw.choice([0, 0, 0, 1, 1, 2, 3, 5]) for _ in "ab"), *draw.sample(range(3), 2)

    size, nprocs = draw.choice([(2, 2), (3, 3), (4, 2), (5, 2), (2, 3), (4, 3), (7, 3)])
    stretches = [(at % 2 == 0, [statement() for _ in range(draw.randint(1, 7))]) for at in range(draw.choice([2, 4]))]
    for is_inside, statements in stretches:
        statements.insert(0 if is_inside else len(statements), ("m.lin(a)" if is_inside else BACKWARD[0], 0, 0, 0, 1))
    return size, nprocs, stretches


def run(size, stretches, device, prepare):
    """Returns all that the program can observe, and how many of its results were split."""
    torch.manual_seed(0)
    log, split = [], []
    model = prepare(Model(size, log).double().to(device))
    x = torch.randn(size, size, size, dtype=torch.float64).to(device).requires_grad_()
    pool, optimizer = [x * 1, x.detach().flip(0)], torch.optim.SGD(model.parameters(), lr=0.01)
    # A view of a weight's memory that is older than any call.
    weights = model.lin.bias.detach().numpy() if device.type == "cpu" else model.lin.bias.data
    names = globals() | {"m": model, "x": x, "n": size, "log": log, "optimizer": optimizer, "weights": weights}
    names |= {"F": F, "copy": copy, "pickle": pickle, "checkpoint": checkpoint}

    def execute(statements):
        for source, one, other, d, e in statements:
            a, b = pool[-1 - one % len(pool)], pool[-1 - other % len(pool)]
            try:
                result = eval(source, names | {"a": a, "b": b, "d": d % max(a.dim(), 1), "e": e % max(a.dim(), 1)})
            except Exception as error:
                # torch names the subclass, and the operator that it has chosen to make a view with.
                log.append((source, type(error), re.sub(r"\b[tT]ensor\b|Output \d+ of \w+", "", str(error))[:14]))
            else:
                if isinstance(result, torch.Tensor) and result.numel() < 10_000:
                    pool.append(result)
                    split.append(tensor.is_split(result))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for is_inside, statements in stretches:
            model(x, lambda statements=statements: execute(statements)) if is_inside else execute(statements)
        own = [*model.parameters(), *model.buffers(), x]
        kinds = [(type(each), type(each.grad)) for each in own]
        everything = [*pool, *own]
        found = [log, kinds, [(each, each.grad) for each in everything], torch.rand(2, device=device), torch.rand(2)]
        seen = _plain(found)
        storages = [each.untyped_storage().data_ptr() if each.numel() else 0 for each in everything]
    return [seen, [storages.index(each) for each in storages]], sum(split)


def _plain(value):
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    strides = [step for size, step in zip(value.shape, value.stride(), strict=True) if size > 1]
    about = value.shape, strides, value.storage_offset(), value.dtype, value.requires_grad, vars(value)
    return [repr(about), value.detach().cpu().tolist()]


def differences(found, expected, path="seen"):
    if isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        for at, pair in enumerate(zip(found, expected, strict=True)):
            yield from differences(*pair, f"{path}[{at}]")
    elif isinstance(expected, float) and isinstance(found, float):
        if not (abs(found - expected) <= 1e-6 * (1 + abs(expected)) or repr(found) == repr(expected)):
            yield f"{path} is {found}, not {expected}"
    elif found != expected:
        yield f"{path} is {found!r:.300}, not {expected!r:.300}"


def check(seed, device, where, leaving_out=(), nprocs=None):
    """Returns how many of the program's results were split."""
    size, drawn, stretches = make(seed, leaving_out)
    nprocs = nprocs or drawn
    expected, _ = run(size, stretches, device, lambda model: model)
    found, split = run(size, stretches, device, lambda model: torchferry.parallel(model, nprocs=nprocs, device=where))
    difference = next(differences(found, expected), None)
    assert difference is None, f"seed {seed}, size {size} on {nprocs}: {difference}\n" + "\n".join(map(str, stretches))
    return split
