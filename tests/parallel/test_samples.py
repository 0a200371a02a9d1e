"""torch's own samples of its operators and modules give one device's results, and between them run every rule."""

import copy
import importlib
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import torchferry
from tests.parallel import support, test_architectures, test_indexing, test_layers
from torchferry._parallel import operation, plans, replicas

pytestmark = pytest.mark.slow
aten = torch.ops.aten
#: Only a GPU has kernels for these. `tests/devices/test_gpu_kernels.py` runs their rules.
NEED_A_GPU = {
    name + way
    for name in (
        *(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
        *("_scaled_dot_product_fused_attention_overrideable", "cudnn_batch_norm", "miopen_batch_norm"),
        *("_cudnn_rnn", "miopen_rnn", "_thnn_fused_gru_cell", "cudnn_grid_sampler", "_fused_rms_norm"),
    )
    for way in ("", "_backward")
} | {"_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl"}
#: Their rules apply only in a compiled graph, where `test_compiled.py` runs them.
COMPILED = {
    f"prims::{name}"
    for name in ("fma", "rev", "_low_memory_max_pool_with_offsets", "_low_memory_max_pool_offsets_to_indices")
}
#: Their results are not defined, or not by their inputs.
UNDEFINED = ("empty", "resize", "jiterator", "as_strided")
SAMPLES = 6


def database(module, name):
    return getattr(importlib.import_module(f"torch.testing._internal.{module}"), name)


def tensors_in(value):
    return [each for each in tree_leaves(value) if torch.is_tensor(each)]


def through(function, args, kwargs):
    """A module that applies a weight to the first tensor, which splits it, and then calls the function."""

    def forward(self, args, kwargs):
        first = tensors_in((args, kwargs))[0]
        args, kwargs = tree_map_only(
            torch.Tensor, lambda each: each * self.one if each is first else each, (args, kwargs)
        )
        return self.inner(*args, **kwargs)

    one = nn.Parameter(torch.ones((), dtype=tensors_in((args, kwargs))[0].dtype), requires_grad=False)
    return support.Net(forward, one=one, inner=function)


def outcome(model, args, kwargs):
    torch.manual_seed(0)
    args, kwargs = tree_map_only(
        torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), (args, kwargs)
    )
    results = tensors_in(model(args, kwargs))
    outputs = [each.to_dense() for each in results if each.requires_grad]
    outputs and torch.autograd.backward([(each * torch.randn_like(each)).real.sum() for each in outputs])
    strides = [
        [step for n, step in zip(t.shape, t.stride(), strict=True) if n > 1]
        for t in results
        if t.layout is torch.strided
    ]
    gradients = [each.grad for each in (*tensors_in((args, kwargs)), *model.parameters())]
    return results, strides, gradients, list(model.buffers()), torch.rand(1)


def difference(function, args, kwargs, nprocs):
    try:
        expected = outcome(through(copy.deepcopy(function), args, kwargs), args, kwargs)
    except Exception:  # the sample is not one for autograd, or for this dtype
        return None
    model = torchferry.parallel(through(copy.deepcopy(function), args, kwargs), nprocs=nprocs, device="cpu")
    try:
        torch.testing.assert_close(outcome(model, args, kwargs), expected, equal_nan=True)
    except Exception as error:
        return f"{[list(each.shape) for each in tensors_in((args, kwargs))]} {kwargs!r:.100}: {error!r:.300}"
    return None


def with_rows(samples):
    """A few of those whose first tensor can be split, evenly spaced."""
    firsts = [(sample, next(iter(tensors_in(sample[1:])), torch.zeros(()))) for sample in samples]
    good = [sample for sample, t in firsts if t.layout is torch.strided and t.numel() and t.dim() and len(t) > 1]
    return good[:: -(-len(good) // SAMPLES) or 1]


def operator_samples():
    for info in database("common_methods_invocations", "op_db"):
        if torch.float64 in info.supported_dtypes("cpu") and not any(word in info.name for word in UNDEFINED):
            found = itertools.islice(info.sample_inputs_func(info, "cpu", torch.float64, info.supports_autograd), 40)
            samples = with_rows([(info.op, (each.input, *each.args), each.kwargs) for each in found])
            yield from ((info.full_name, *sample) for sample in samples)
            for _, args, kwargs in samples[:2] if info.inplace_variant else ():
                yield f"{info.full_name}_", info.inplace_variant, args, kwargs


def module_samples():
    for info, is_training in itertools.product(database("common_modules", "module_db"), (True, False)):
        found = info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=is_training)[:40]
        for made, args, kwargs in with_rows(
            [(s.constructor_input, s.forward_input.args, s.forward_input.kwargs) for s in found]
        ):
            yield info.name, info.module_cls(*made.args, **made.kwargs).double().train(is_training), args, kwargs


def attend(h):
    with torch.no_grad():
        rows = h[:, 0]
        return nn.MultiheadAttention(4, 2, batch_first=True).double().eval()(rows, rows, rows)


@torch.no_grad()
def as_compiled(h):
    """Only the compiler's graphs have these operators."""
    columns, mask = [None, torch.tensor([0, 2])], torch.tensor([True, False])[:, None, None]
    return (
        aten._unsafe_index(h, columns),
        aten._unsafe_index_put(h, columns, h[:, :2], True),
        aten._unsafe_masked_index(h, mask, columns, 0),
        aten._unsafe_masked_index_put_accumulate(h, mask, columns, h[:, :2]),
    )


def own_samples():
    """For the rules that torch's samples do not reach."""
    columns = torch.tensor([0, 2])
    functions = [
        lambda h: (aten.gelu_(h * 1), F.hardswish(h * 1, inplace=True), F.hardtanh_(h * 1), (h * 1).triu_()),
        lambda h: (torch.native_dropout(h, 0.5, True), torch.rand_like(h), h.detach().clone().random_(9)),
        lambda h: (h.new_full(h.shape, 2), aten.copy(h.detach() * 2, h.detach())),
        lambda h: (h * 1).scatter_add_(1, h.argsort(1), h).scatter_reduce_(2, h.argsort(2), h, "sum"),
        lambda h: aten.index_put_(h * 1, [None, columns], h[:, :2] * 2),
        lambda h: (h * 1).index_put_((torch.arange(5), torch.arange(5) % 4), h[:, 0] * 2, accumulate=True),
        lambda h: (h.renorm(2, 0, 1), F.interpolate(h, size=(3, 3), mode="bicubic", antialias=True)),
        lambda h: torch.searchsorted(h.detach().sort().values, h.detach() * 2),
        lambda h: torch.ormqr(*torch.geqrf(h.detach()), h),
        attend,
        as_compiled,
    ]
    rows = torch.randn(5, 4, 4, 4, dtype=torch.float64, requires_grad=True)
    for at, each in enumerate(functions):
        outcome(through(each, (rows,), {}), (rows,), {})  # `difference` would pass over one that raises
        yield f"own {at}", each, (rows,), {}


@pytest.fixture(scope="module")
def rules_run():
    return set()


def note_rules(rules_run):
    for found in replicas.running():
        for (operator, *_), plan in found.plans.items():
            if isinstance(plan, operation.Steps) or (isinstance(plan, plans.Compute) and plan.has_run):
                rules_run.add(operator.rule_name)
        found.plans.clear()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("samples", [operator_samples, module_samples, own_samples])
def test_samples_give_one_devices_results(samples, rules_run):
    torch.manual_seed(0)
    wrong = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for at, (name, *sample) in enumerate(samples()):
            if found := difference(*sample, nprocs=2 + at % 2):
                wrong[name] = found
            note_rules(rules_run)
    assert not wrong, "\n".join(f"{name}: {found}" for name, found in wrong.items())


@pytest.mark.filterwarnings("ignore")
def test_every_rule_has_run_or_needs_a_gpu(rules_run):
    for name in test_layers.CASES:
        test_layers.test_layers(name)
    for name in test_indexing.BY_INDEX:
        test_indexing.test_indices(name, 2)
    test_indexing.test_masks("masked_scatter", 2)
    test_indexing.test_batches_of_unequal_sizes_are_shared_out_anew()
    test_architectures.check("grouped_experts")
    note_rules(rules_run)
    missing = set(operation.RULES) - rules_run
    assert missing == NEED_A_GPU | COMPILED, " ".join(sorted(missing ^ (NEED_A_GPU | COMPILED)))
