"""The kernels that only a GPU has stay split. On the simulator they are the stand-ins of `gpu_kernels`."""

import functools
import importlib
import itertools
import traceback

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torchferry
from tests.devices.support import device, on_device, on_simulator, where
from tests.parallel import support
from tests.parallel.support import Net
from tests.parallel.test_samples import NEED_A_GPU, note_rules

aten = torch.ops.aten
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def attention(kind, dropout=0.0, mask=None):
    def forward(self, x):
        query, key, value = self.lin(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        bias = mask and self.bias.expand(*mask(len(x)), 8, 8)
        wants_logsumexp = [torch.is_grad_enabled()] * (kind in ("efficient_attention", "cudnn_attention"))
        more = [] if kind == "flash_attention" else [bias, *wants_logsumexp]
        return getattr(aten, f"_scaled_dot_product_{kind}")(query, key, value, *more, dropout, not mask)[0]

    model = Net(forward, lin=nn.Linear(4, 48))
    model.bias = nn.Parameter(torch.randn(8, 8), requires_grad=kind == "efficient_attention")
    return model


def batch_norm(kernel):
    def forward(self, x):
        norm = self.norm
        return kernel(
            self.conv(x), norm.weight, norm.bias, norm.running_mean, norm.running_var, self.training, 0.1, 1e-5
        )[0]

    return Net(forward, conv=nn.Conv1d(8, 4, 1, bias=False), norm=nn.BatchNorm1d(4))


def recurrent(library, kind, batch_first, dropout=0.0):
    def forward(self, x):
        if x.is_cuda:
            return self.rnn(x if batch_first else x.transpose(0, 1))
        weights, hx = list(self.rnn.parameters()), x.new_zeros(2, len(x), 3)
        options = 2, batch_first, dropout, self.training, False, [], self.state
        x, states = x if batch_first else x.transpose(0, 1), (hx, hx + 1 if kind is nn.LSTM else None)
        if library == "miopen":
            found = aten.miopen_rnn(x, weights, 4, *states, 2, 3, *options)
        else:
            buffer = torch.cat([each.detach().flatten() for each in weights])
            found = aten._cudnn_rnn(x, weights, 4, buffer, *states, 2, 3, 0, *options)
        return found[: 3 if kind is nn.LSTM else 2]

    model = Net(forward, rnn=kind(4, 3, 2, batch_first=batch_first, dropout=dropout))
    model.register_buffer("state", torch.zeros(8 * (library == "cudnn"), dtype=torch.uint8), persistent=False)
    return model


def cell(kind, bias):
    def forward(self, x):
        own, hx = self.cell, x.new_ones(len(x), 3)
        kernel, state = aten._thnn_fused_lstm_cell if kind is nn.LSTMCell else aten._thnn_fused_gru_cell, hx
        for step in x.unbind(1)[:3]:
            found = kernel(step @ own.weight_ih.T, hx @ own.weight_hh.T, state, own.bias_ih, own.bias_hh)
            hx, state = found[0], found[-2]
        return hx, state

    return Net(forward, cell=kind(4, 3, bias))


def sampler(self, x):
    h = self.lin(x)
    return aten.cudnn_grid_sampler(h[:, None], h.tanh().unflatten(-1, (2, 2)))


def cases(kind):
    """Functions that make models, for a kind of device. The simulator has every kernel."""
    libraries = {"sim": ["cudnn", "miopen"], "cuda": ["miopen" if torch.version.hip else "cudnn"]}.get(kind, [])
    found, partial = {"rms norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.RMSNorm(4, 1e-3))}, functools.partial
    if kind in ("sim", "xpu"):
        found["XPU's attention"] = partial(attention, "fused_attention_overrideable")
    if libraries:
        found["flash attention"] = partial(attention, "flash_attention")
        found["efficient attention"] = partial(attention, "efficient_attention")
        found["efficient attention with a bias"] = partial(attention, "efficient_attention", mask=lambda n: (n, 2))
        for each, bias in itertools.product((nn.LSTMCell, nn.GRUCell), (True, False)):
            found[f"{each.__name__}, {bias=}"] = partial(cell, each, bias)
    if "cudnn" in libraries:
        found["cudnn attention"] = partial(attention, "cudnn_attention")
        found["cudnn attention with one mask"] = partial(attention, "cudnn_attention", mask=lambda _: ())
        found["cudnn grid sampler"] = lambda: Net(sampler, lin=nn.Linear(4, 4))
    for library in libraries:
        found[f"{library} batch norm"] = partial(batch_norm, getattr(aten, f"{library}_batch_norm"))
        for each, batch_first in itertools.product((nn.LSTM, nn.GRU), (True, False)):
            found[f"{library} {each.__name__}, {batch_first=}"] = partial(recurrent, library, each, batch_first)
    return found


def placed(model, dtype):
    model.to(device(), dtype)
    for each in model.modules():
        if isinstance(each, nn.BatchNorm1d):
            each.float()
    return model


def has_kernel(name, dtype):
    if device().type == "sim":
        return True
    if "attention" in name:
        return dtype is not torch.float32 or name.startswith("efficient")
    return dtype is not torch.bfloat16 or not name.startswith(("cudnn", "miopen"))


@on_device
def test_each_kernel_is_split_and_gives_one_devices_numbers():
    keeps_the_replica = torchferry.parallel(nn.Linear(1, 1).to(device()), nprocs=2, device=where())
    keeps_the_replica(torch.ones(2, 1, device=device()))
    torch.backends.cudnn.allow_tf32 = False
    failed, rules_run = {}, set()
    for (name, make), dtype in itertools.product(cases(device().type).items(), DTYPES):
        torch.manual_seed(0)
        model, batches = placed(make(), dtype), [[torch.randn(5, 8, 4).to(device(), dtype)] for _ in range(2)]
        try:
            if has_kernel(name, dtype):
                support.assert_splits(model, *batches, device=where(), tolerance=max(2e-4, 4 * torch.finfo(dtype).eps))
        except Exception as error:
            failed[name, dtype] = "".join(traceback.format_exception(error, limit=-3))
        note_rules(rules_run)
    assert not failed, "\n".join(f"{case}: {error}" for case, error in failed.items())
    assert device().type != "sim" or rules_run >= NEED_A_GPU, NEED_A_GPU - rules_run


@on_simulator
def test_fused_dropout_differs_by_row_repeats_for_a_seed_and_has_the_right_gradient():
    kinds = "flash_attention", "efficient_attention", "cudnn_attention", "fused_attention_overrideable"
    models = [attention(kind, 0.5) for kind in kinds] + [
        recurrent(each, nn.GRU, True, 0.5) for each in ("cudnn", "miopen")
    ]
    x, direction = torch.randn(8, 4).expand(4, 8, 4).contiguous().to("sim:0"), torch.randn(4, 8, 4).to("sim:0")
    for model in [torchferry.parallel(each.to("sim:0"), nprocs=2) for each in models]:

        def output_for(x, model=model):
            torch.manual_seed(0)
            if hasattr(model, "state"):  # torch makes a new one after each seed
                model.state = torch.zeros_like(model.state)
            return tree_leaves(model(x))[0]

        output = output_for(leaf := x.clone().requires_grad_())
        assert support.own_rows(output)[0] == 2 and not torch.allclose(*output.cpu().chunk(2))
        assert output_for(x).equal(output)
        first, second = (torch.autograd.grad(output_for(leaf).sum(), leaf)[0] for _ in range(2))
        loss = output_for(leaf).sum()
        again = [torch.autograd.grad(loss, leaf, retain_graph=True)[0] for _ in range(2)]
        assert all(each.equal(first) for each in (second, *again))
        slopes = (output_for(x + direction / 100) - output_for(x - direction / 100)).flatten(1).sum(1) * 50
        torch.testing.assert_close((first * direction).sum((1, 2)).cpu(), slopes.cpu(), rtol=0.01, atol=0.01)


class Checking(TorchDispatchMode):
    """Compares each stand-in's results with its schema, and with torch's own account of their shapes."""

    def __init__(self, names):
        super().__init__()
        self.names, self.seen, self.compared = names, set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        if (name := operator.__name__.partition(".")[0]) in self.names:
            self.seen.add(name)
            listed = results if isinstance(results, tuple) else (results,)
            for result, declared in zip(listed, operator._schema.returns, strict=True):
                kinds = {"Tensor": (torch.Tensor, type(None)), "int": int, "List[Tensor]": list}
                assert isinstance(result, kinds[str(declared.type)]), (name, declared)
            try:
                expected = operator(*tree_map_only(torch.Tensor, lambda each: each.to("meta"), args), **kwargs or {})
            except (NotImplementedError, AttributeError):  # it has none, or none for a cell without a bias
                return results
            self.compared.add(name)
            for result, meta in zip(tree_leaves(results), tree_leaves(expected), strict=True):
                if torch.is_tensor(result) and torch.is_tensor(meta) and meta.numel():
                    assert (result.shape, result.dtype) == (meta.shape, meta.dtype), name
        return results


@on_simulator
def test_the_stand_ins_return_what_torch_declares():
    names = set(importlib.import_module("tests.devices.gpu_kernels").STAND_INS) - {"_cudnn_init_dropout_state"}
    assert names == NEED_A_GPU
    with Checking(names) as checking:
        for make in cases("sim").values():
            outputs = placed(make(), torch.float16)(torch.randn(5, 8, 4).to("sim:0", torch.float16))
            sum(each.sum() for each in tree_leaves(outputs)).backward()
    assert checking.seen == names and len(checking.compared) > len(names) / 2


@on_simulator
def test_the_recurrent_stand_ins_compute_what_torchs_layers_do():
    x = torch.randn(5, 8, 4)
    model = recurrent("cudnn", nn.GRU, True)
    torch.testing.assert_close(model(x), model.rnn(x))
    model = recurrent("miopen", nn.LSTM, True)
    output, states = model.rnn(x, (torch.zeros(2, 5, 3), torch.ones(2, 5, 3)))
    torch.testing.assert_close(model(x), (output, *states))
