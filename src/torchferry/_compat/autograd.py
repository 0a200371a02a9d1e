"""The insides of autograd's engine, as `parallel` needs them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from torchferry._compat.diagnosis import has_hooks as has_hooks

_C: Any = torch._C
_engine_callers: Any = torch.autograd
_current_node = _C._current_autograd_node
_ACCUMULATE = _C._functions.AccumulateGrad


def around_backward(wrapper: Callable[..., Any]) -> None:
    """Has `backward` and `grad` call `wrapper(run, roots, inputs)`, which is to return what `run()` does.

    `inputs` are the tensors whose gradients `grad` returns, and None under `backward`.
    """
    usual = _engine_callers._engine_run_backward

    @functools.wraps(usual)
    def run_engine(roots: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = None if kwargs.get("accumulate_grad", True) else args[3]
        return wrapper(functools.partial(usual, roots, *args, **kwargs), roots, inputs)

    _engine_callers._engine_run_backward = run_engine


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def accumulating_leaf() -> torch.Tensor | None:
    """Returns the tensor whose `.grad` this thread's engine is setting or adding to at this moment, or None."""
    node = _current_node()
    return node.variable if type(node) is _ACCUMULATE else None


def next_node_number() -> int:
    """Returns the number that this thread's next autograd node will get. Each thread counts for itself."""
    return int(_C._autograd._get_sequence_nr())


def current_node_number() -> int | None:
    """Returns the number of the node whose backward function this thread is running, or None."""
    return None if (node := _current_node()) is None else int(node._sequence_nr())


def current_node_name() -> str | None:
    return None if (node := _current_node()) is None else str(node.name())


def keeps_graph() -> bool:
    """Whether the running backward pass was asked to retain its graph."""
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def version_of(tensor: torch.Tensor) -> int:
    """Returns a number that grows whenever one of torch's operators writes to the tensor."""
    return 0 if tensor.is_inference() else int(tensor._version)


def has_saved_tensor_hooks() -> bool:
    """Whether a checkpoint, `save_on_cpu` or the like is handed what operators save for the backward pass."""
    return _pack_hook() is not None


def without_saved_tensor_hooks() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which operators keep what they save themselves."""
    if not has_saved_tensor_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda each: each)


def moves_saved_tensors() -> bool:
    """Whether saved tensors may go to a hook other than a checkpoint's, which only drops and recomputes them."""
    return (hook := _pack_hook()) is not None and getattr(hook, "__module__", None) != "torch.utils.checkpoint"


def _pack_hook() -> object:
    if top := getattr(_C._autograd, "_top_saved_tensors_default_hooks", None):
        return (top(False) or [None])[0]
    try:  # an older torch shows that there are hooks only by refusing to disable them
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return None
    except RuntimeError:
        return object()
