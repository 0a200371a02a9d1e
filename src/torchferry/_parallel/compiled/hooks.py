"""Which of the compiler's graphs are split, and what keeps split tensors away from the code for the other ones."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchferry._compat import compiler, dispatch, layer_hook
from torchferry._parallel import report, tensor
from torchferry._parallel.calls import THIS_THREAD
from torchferry._parallel.compiled.graph import Graph, Unsupported
from torchferry._parallel.compiled.runner import GraphRunner
from torchferry._parallel.mode import SplitMode, note_whole
from torchferry._parallel.tensor import SplitTensor

#: Gives the parallel module that has a parameter, if any. It is also told the name of that module's class.
OwnerOf = Callable[[str, torch.nn.Parameter], torch.nn.Module | None]
#: Calls a function as if it were a module's forward pass: `(function, module, args, kwargs)`.
CallAs = Callable[[Callable[..., Any], torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]


def is_in_parallel_call() -> bool:
    return THIS_THREAD.is_in_call


def install(owner_of: OwnerOf, call_as: CallAs) -> None:
    def compile_graph(compile: Callable[..., Any], graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        compiler.guard(is_in_parallel_call)
        name = None if is_in_parallel_call() else compiler.outermost_module(graph)
        for at, each in enumerate(inputs if name else ()):
            if name and isinstance(each, torch.nn.Parameter) and (owner := owner_of(name, each)) is not None:
                return _as_call_of(owner, at, compile(_runner_for), inputs, call_as)
        is_split = is_in_parallel_call() or any(type(each) is SplitTensor for each in inputs)
        return compile(_runner_for if is_split else None)

    compiler.around_generated_code(_on_whole_tensors)
    if compiler.WORKS_UNDER_MODES:
        compiler.around_inductor(compile_graph)
        compiler.trace_as_plain(SplitTensor)


def _as_call_of(owner: torch.nn.Module, at: int, run: Any, examples: Sequence[Any], call_as: CallAs) -> Any:
    """Runs the graph of a script's function as a call of the parallel module whose parameter is its input `at`."""
    batch = [at for at, each in enumerate(examples) if torch.is_tensor(each) and not compiler.is_of_a_module(each)]
    is_stand_in = not any(each is examples[at] for each in owner.parameters())
    kept, parameter, module = owner if is_stand_in else None, weakref.ref(examples[at]), weakref.ref(owner)

    def call(*args: Any) -> Any:
        # The same graph serves the module's copies, which are not parallel.
        if (found := kept if is_stand_in else module() if args[at] is parameter() else None) is None:
            return run(*args)
        return call_as(lambda *_: run(*args), found, tuple(args[each] for each in batch), {})

    return call


def _runner_for(source: compiler.AtenGraph) -> GraphRunner | None:
    try:
        return GraphRunner(Graph(source))
    except Unsupported:
        return None


@dispatch.never_compile
def _on_whole_tensors(run: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
    """Runs a graph that is not split on whole tensors, with no mode. Its code takes the address of every tensor."""
    modes = dispatch.modes()
    mode = next((each for each in modes if isinstance(each, SplitMode)), None)
    if mode is not None and mode.call is not None:
        note_whole(mode, report.IS_ONE_GRAPH, [each for each in inputs if torch.is_tensor(each)], None)
    for at, each in enumerate(inputs):
        if type(each) is SplitTensor:
            inputs[at] = tensor.alias(each)
    with layer_hook.paused():
        return run(inputs) if mode is None else dispatch.without_modes(run, inputs)
