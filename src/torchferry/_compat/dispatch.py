"""The insides of torch's dispatcher, of autograd and of a module's call, as `parallel` needs them."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._mode_utils import no_dispatch as no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

#: The attribute through which `Module.compile` redirects a module's calls. Copies and pickles leave it out.
CALL_OVERRIDE = "_compiled_call_impl"
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
_modules: Any = importlib.import_module("torch.nn.modules.module")


class EagerMode(TorchDispatchMode):
    """For use where the compiler is already switched off. torch would switch it off again for every operation."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Schema(NamedTuple):
    #: Such as "add_", for any overload of `aten.add_`. Other namespaces keep theirs in front.
    name: str
    arguments: list[str]
    defaults: dict[str, Any]
    written: list[str]
    is_view: bool


def schema_of(operator: Any) -> Schema:
    schema = operator._schema
    return Schema(
        schema.name.removeprefix("aten::"),
        [each.name for each in schema.arguments],
        {each.name: each.default_value for each in schema.arguments},
        [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write],
        any(each.alias_info and not each.alias_info.is_write for each in schema.arguments),
    )


def make_wrapper(cls: Any, shape: Iterable[int], strides: Iterable[int] | None, like: torch.Tensor) -> Any:
    """A tensor without memory. Native code that asks for its address gets an error, and not a null pointer."""
    wrapper = torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=like.dtype, device=like.device)  # type: ignore[arg-type]
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def storage_id(tensor: torch.Tensor) -> int:
    return int(torch._C._storage_id(tensor)) if torch._C._has_storage(tensor) else 0  # type: ignore[attr-defined]


def is_intercepted() -> bool:
    """Whether a tracer, a transform, a dispatch mode or a checkpoint is watching this thread's operations."""
    saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
        or (saved_tensor_hooks(False) if saved_tensor_hooks else _has_saved_tensor_hooks())
    )


def _has_saved_tensor_hooks() -> bool:
    with contextlib.suppress(RuntimeError), torch.autograd.graph.disable_saved_tensors_hooks(""):
        return False
    return True


def call_directly(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With its hooks, and without `CALL_OVERRIDE`."""
    return module._call_impl(*args, **kwargs)


def forward_hooks(modules: Iterable[Any]) -> list[Any]:
    """Those of these modules, and the global ones."""
    tables = [table for each in modules for table in (each._forward_hooks, each._forward_pre_hooks)]
    return [hook for table in (*tables, *global_hook_tables()) for hook in table.values()]


def global_hook_tables() -> list[dict[int, Any]]:
    return [_modules._global_forward_hooks, _modules._global_forward_pre_hooks]


def backward_hooks(modules: Iterable[Any]) -> list[Any]:
    tables = [table for each in modules for table in (each._backward_hooks, each._backward_pre_hooks)]
    tables += _modules._global_backward_hooks, _modules._global_backward_pre_hooks
    return [hook for table in tables for hook in table.values()]


@contextlib.contextmanager
def without_gradient_hooks(leaves: Iterable[Any]) -> Iterator[None]:
    tables = [table for each in leaves for table in (each._backward_hooks, each._post_accumulate_grad_hooks) if table]
    saved = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


def next_node_number() -> int:
    return int(torch.autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def retains_graph() -> bool:
    """During a backward pass: its `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())
