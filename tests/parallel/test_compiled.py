"""`torch.compile` under `parallel`."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._inductor.async_compile import AsyncCompile

import torchferry
from tests.parallel import test_layers
from tests.parallel.support import Net, on_two, own_rows, split_calls, train
from tests.parallel.test_run import run
from tests.support import output_of
from torchferry._compat import compiler
from torchferry._parallel import copies, program, storage
from torchferry._parallel.compiled import segments

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not compiler.WORKS_UNDER_MODES, reason="this torch compiles nothing under a dispatch mode"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
with_inductor = pytest.mark.needs("c++")
ROWS = torch.linspace(-1, 1, 48).view(6, 8)


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()
    # Inductor starts these threads for code that is not in its cache, and they would count as left behind.
    if AsyncCompile.pool.cache_info().currsize:
        AsyncCompile.pool().shutdown()
        AsyncCompile.pool.cache_clear()


def run_uncompiled(description, inputs, *, rank, device):
    return segments.function_for(description, rank, device)([program.for_rank(each, rank) for each in inputs])


@pytest.fixture
def uncompiled_segments(monkeypatch):
    """All but inductor's own work, which takes seconds for each segment. Replicas find this function by its name."""
    monkeypatch.setattr(segments, "run", run_uncompiled)
    with torch._inductor.config.patch(fallback_random=True):
        yield


def compare_with_eager(model, *batches, loop=train, nprocs=2):
    """Returns the warnings."""
    together = torchferry.parallel(torch.compile(copy.deepcopy(model)), nprocs=nprocs, device="cpu")
    torch.manual_seed(0)
    expected = loop(model, *batches)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torchferry.FerryWarning)
        torch.manual_seed(0)
        torch.testing.assert_close(loop(together, *batches), expected, rtol=2e-4, atol=2e-4)
    assert split_calls(together)
    return [str(each.message) for each in caught if issubclass(each.category, torchferry.FerryWarning)]


@pytest.mark.usefixtures("uncompiled_segments")
@pytest.mark.parametrize("name", [each for each in test_layers.CASES if not each.startswith(("lstm", "gru"))])
def test_layers_stay_split(name):
    torch.manual_seed(0)
    make, *inputs = test_layers.CASES[name]
    batches = [[each if torch.is_tensor(each) else torch.randn(each) for each in inputs] for _ in range(2)]
    with torch.no_grad():
        model = make()
    warned = compare_with_eager(model, *batches, nprocs=2 + len(name) % 2)
    # torch copies the gradient of an output with unusual strides into a whole tensor.
    assert not warned or (name, len(warned)) == ("time and batch merged", 1)


def language_loop(model, *batches):
    seen = []
    for tokens in batches:
        model.zero_grad()
        mask = (torch.arange(tokens.shape[1]) <= torch.arange(len(tokens))[:, None] + 2).long()
        (loss := model(tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100)).loss).backward()
        seen.append([loss.item(), [each.grad for each in model.parameters()]])
    return seen


@pytest.mark.usefixtures("uncompiled_segments")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_language_model_with_new_lengths_and_a_last_batch(kind):
    config = transformers.AutoConfig.for_model(
        kind, **test_layers.SMALL, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    batches = [torch.randint(9, shape) for shape in ((4, 4), (4, 6), (4, 8), (4, 5), (3, 7), (1, 5))]
    assert not compare_with_eager(transformers.AutoModelForCausalLM.from_config(config), *batches, loop=language_loop)


@pytest.mark.usefixtures("uncompiled_segments")
def test_what_cannot_be_split_runs_whole_and_the_rest_goes_on():
    def forward(self, x):
        h = self.a(x).flip(0)
        torch._dynamo.graph_break()
        return self.b(h.tanh()).cumsum(0)

    model = Net(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    assert {each.split("`")[3] for each in compare_with_eager(model, [ROWS], [ROWS])} == {"prims::rev", "cumsum"}


@pytest.mark.usefixtures("uncompiled_segments")
@pytest.mark.parametrize("nprocs", [2, 3])
def test_the_compilers_own_operators_stay_split(nprocs):
    pool, to_indices, fma, reverse = (
        compiler.operator_named(f"prims.{name}.default")
        for name in ("_low_memory_max_pool_with_offsets", "_low_memory_max_pool_offsets_to_indices", "fma", "rev")
    )

    def forward(self, x):
        h, window = self.lin(x), ([2, 2], [2, 2], [0, 0], [1, 1])
        pooled, offsets = pool(h, *window, False)
        return pooled, to_indices(offsets, window[0], [4, 4], *window[1:]), fma(h, h, h), reverse(h, [1])

    model = Net(forward, lin=nn.Linear(4, 4))
    loop = torch.no_grad()(lambda model, batch: model(*batch))
    assert not compare_with_eager(model, [torch.randn(6, 3, 4, 4)], loop=loop, nprocs=nprocs)


@pytest.mark.usefixtures("uncompiled_segments")
def test_inputs_that_are_aliases_stay_so():
    def write_and_read(one, other):
        one.mul_(2)
        return other + 1

    model = on_two(nn.Linear(8, 8))
    with torch.no_grad():
        output, expected = model(ROWS), model(ROWS) * 2 + 1
        torch.testing.assert_close(torch.compile(write_and_read)(output, output.detach()), expected)


@pytest.mark.usefixtures("uncompiled_segments")
def test_gradients_are_added_up_while_a_compiled_backward_pass_goes_on(monkeypatch):
    events, start, segment = [], storage.Sum.__init__, program.Program.run
    monkeypatch.setattr(copies, "BUCKET_BYTES", 500)
    monkeypatch.setattr(storage.Sum, "__init__", lambda *args, **kwargs: events.append("sum") or start(*args, **kwargs))
    monkeypatch.setattr(program.Program, "run", lambda *args: events.append("kernel") or segment(*args))
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(8, 8), nn.Tanh())))
    assert not compare_with_eager(model, [ROWS])
    loss = on_two(torch.compile(model))(ROWS).sum()
    events.clear()
    loss.backward()
    assert events[events.index("sum") :].count("kernel") >= 2


class Gated(nn.Linear):
    def forward(self, x):
        return F.dropout(F.silu(y := super().forward(x)) * y, 0.3, self.training)


def compiled_in_every_way(model):
    on_copy = lambda: copy.deepcopy(model)
    yield (together := on_two(torch.compile(on_copy()))), together
    yield torch.compile(together := on_two(on_copy())), together
    (together := on_two(on_copy())).compile()
    yield together, together
    together = on_two(on_copy())
    yield torch.compile(lambda x: together(x), fullgraph=True), together


@with_inductor
def test_the_processes_run_compiled_code_and_draw_what_it_draws_on_one_device():
    def step(call, model):
        torch.manual_seed(0)
        with torch.profiler.profile() as profile:
            (output := call(ROWS)).sum().backward()
        return output, model.weight.grad, torch.rand(1), {each.name for each in profile.events()}

    model = Gated(8, 8)
    alone = torch.compile(copy.deepcopy(model))
    *expected, _ = step(alone, alone)
    for call, together in compiled_in_every_way(model):
        step(call, together), together.zero_grad()
        output, *rest, operators = step(call, together)
        assert own_rows(output) == (3, 8) and "aten::addmm" in operators and not {"aten::silu", "aten::mul"} & operators
        torch.testing.assert_close([output, *rest], expected)
    assert type(alone(ROWS)) is torch.Tensor


@with_inductor
def test_a_new_length_is_not_compiled_again():
    model, counts = on_two(torch.compile(nn.Sequential(nn.Linear(8, 8), nn.Softmax(1)))), []
    for length in range(3, 9):
        with torch.no_grad():
            x = torch.randn(4, length, 8)
            torch.testing.assert_close(output := model(x), F.linear(x, *model.parameters()).softmax(1))
        counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert counts[2] == counts[-1] and type(output) is not torch.Tensor


@with_inductor
def test_a_graph_with_control_flow_runs_on_one_device_and_says_so():
    def branch(h):
        return torch.cond(h.sum() > 0, torch.sin, torch.cos, [h @ h.T])

    compiled = torch.compile(branch, fullgraph=True)
    model = Net(lambda self, x: compiled(self.lin(x)), lin=nn.Linear(8, 8))
    with torch.no_grad(), pytest.warns(torchferry.NotSplitWarning, match="a compiled graph has control flow"):
        expected = branch(model.lin(ROWS))
        torch.testing.assert_close(on_two(model)(ROWS), expected)


SCRIPT = """
    import torch
    from torch import nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        with torch.profiler.profile() as profile:
            (loss := model(torch.randn(6, 8)).square().mean()).backward()
        optimizer.step()
        print(round(loss.item(), 4))
    print("aten::silu" in {each.name for each in profile.events()})
"""


@with_inductor
@pytest.mark.timeout(400)
def test_run_compiles_a_script_with_the_same_numbers(tmp_path):
    plain = output_of(run(tmp_path, script=SCRIPT))
    done = run(tmp_path, "--compile", "--nprocs", "2", "--device", "cpu", script=SCRIPT)
    assert output_of(done) == plain.replace("True", "False") != plain and "split: model, 3 calls" in done.stderr
    assert output_of(run(tmp_path, "--compile", script=SCRIPT)) == output_of(done)


@with_inductor
def test_run_finds_the_model_in_a_function_that_the_script_compiles(tmp_path):
    script = SCRIPT.replace("model(torch.randn(6, 8))", "step(torch.randn(6, 8))").replace("nn.Dropout(), ", "")
    script = script.replace("    optimizer =", "    step = torch.compile(lambda x: model(x))\n    optimizer =")
    done = run(tmp_path, "--nprocs", "2", "--device", "cpu", script=script)
    assert output_of(done).endswith("False\n") and "split: Sequential, 3 calls" in done.stderr
    done = run(tmp_path, "--nprocs", "2", "--device", "cpu", script=script, split="auto")
    assert output_of(done) and "is too small to gain" in done.stderr and "split:" not in done.stderr
