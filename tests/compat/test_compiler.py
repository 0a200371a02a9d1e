"""The insides of `torch.compile`. The hooks last for the whole process, and `parallel/test_compiled.py` has those."""

import pytest
import torch
from torch import nn

from torchferry._compat import compiler

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def captured(function, *args, inspect=lambda graph, inputs: graph, **options):
    """What `inspect` finds in each graph, while the compiler is at work on it."""
    found = []

    def backend(graph, inputs):
        found.append(inspect(graph, inputs))
        return graph

    torch.compile(function, backend=backend, **options)(*args)
    return found


def targets(graph, _):
    return [node.target for node in graph.graph.nodes if node.op == "call_function"]


def test_a_pause_hides_one_function_from_the_compiler_but_not_what_it_is_given():
    def around(inner, x):
        return torch.cos(inner(x))

    def inner(x):
        return torch.sin(x)

    assert captured(compiler.paused, around, inner, torch.ones(2), inspect=targets) == [[torch.sin]]


def test_code_with_a_guard_is_compiled_again_when_the_condition_changes():
    state, graphs = [0], []

    def condition():
        return state[0]

    def backend(graph, _):
        compiler.guard(condition)
        graphs.append(state[0])
        return graph

    function = torch.compile(lambda x: x.sin(), backend=backend)
    for state[0] in (0, 0, 1, 0, 1):
        function(torch.ones(2))
    assert graphs == [0, 1]


def test_the_compiler_is_at_work_only_while_it_compiles():
    assert captured(lambda x: x.sin(), torch.ones(2), inspect=lambda *_: compiler.is_at_work()) == [True]
    assert not compiler.is_at_work()


def test_a_graph_shows_its_module_and_which_inputs_are_that_modules():
    def inspect(graph, inputs):
        return compiler.outermost_module(graph), sorted(map(compiler.is_of_a_module, inputs))

    model = nn.Sequential(nn.BatchNorm1d(2)).eval()
    assert captured(lambda x: model(x), torch.ones(3, 2), inspect=inspect) == [("Sequential", [False, *[True] * 4])]


def test_the_original_of_a_compiled_module():
    model = nn.Linear(2, 2)
    assert compiler.original(torch.compile(model, backend="eager")) is model and compiler.original(model) is None


def test_sizes_that_vary_and_sizes_that_depend_on_data():
    def inspect(graph, _):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        sizes = [each.shape[0] for each in values if torch.is_tensor(each)]
        return [(compiler.expression_of(each) is not None, compiler.depends_on_data(each)) for each in sizes]

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = captured(lambda x: x.nonzero(), torch.ones(3), inspect=inspect, dynamic=True)
    assert found == [[(True, False), (True, True)]] and compiler.expression_of(3) is None


def test_operators_are_found_by_name():
    assert compiler.operator_named("aten._to_copy.default")(torch.ones(1), dtype=torch.int8).dtype is torch.int8
    assert compiler.operator_named("prims.fma.default")(*torch.tensor([2.0, 3.0, 4.0])) == 10
