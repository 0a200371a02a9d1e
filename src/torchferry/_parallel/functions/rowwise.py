"""`rowwise`: which of a function's arguments have rows, and when the function is called whole after all."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Sized
from typing import Any, ParamSpec, TypeVar, overload

import torch

from torchferry._compat import autograd, dispatch
from torchferry._graph import edges
from torchferry._parallel import calls, mode, registry, report, starts, tensor
from torchferry._parallel.calls import ModuleCall
from torchferry._parallel.functions.kernels import NotRowwise
from torchferry._parallel.functions.splitting import SplitCall
from torchferry._parallel.placement import Rows
from torchferry._parallel.replicas import LOCK, Replicas, have_started
from torchferry._parallel.tensor import SplitTensor
from torchferry._util.walk import Walk

P = ParamSpec("P")
T = TypeVar("T")
#: Nothing is known of such a function's work. It is taken to be that of this many passes over its rows.
_PASSES = 64


@overload
def rowwise(function: Callable[P, T], /, *, shared: str | Iterable[str] = ()) -> Callable[P, T]: ...
@overload
def rowwise(*, shared: str | Iterable[str] = ()) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def rowwise(function: Any = None, /, *, shared: str | Iterable[str] = ()) -> Any:
    """Declares that a function treats each row of its first dimension by itself, so that each process can call it.

    Use it for what `parallel` cannot see into, such as a Triton kernel, a C++ extension or NumPy code. Each process
    then calls the function on its own rows, in the backward pass too. Without `parallel`, it changes nothing.

    The first tensor argument has the rows, and so does every other that is as long, apart from parameters and buffers.
    Each result must be a tensor with those rows.

    Example:
        ```python
        @torchferry.rowwise(shared="table")
        def nearest(points, table):
            distances = ((points.numpy()[:, None] - table.numpy()) ** 2).sum(2)
            return torch.from_numpy(distances.argmin(1))
        ```

    Args:
        function: The function, the method, or the `apply` of a `torch.autograd.Function`.
        shared: The names of the tensor arguments that have no rows, even where they happen to be as long as the batch.

    Raises:
        TypeError: `function` is not callable, or has no argument of a name in `shared`.
    """
    if function is None:
        return functools.partial(rowwise, shared=shared)
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"rowwise() takes a function, such as the `apply` of an autograd Function, not {function!r}")
    names = _positions_of(function, [shared] if isinstance(shared, str) else list(shared))

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if torch.compiler.is_compiling() else _call(function, names, args, kwargs)

    return call


def _positions_of(function: Callable[..., Any], names: list[str]) -> frozenset[str | int]:
    """Returns the names together with their positions."""
    known = inspect.signature(function).parameters if names else {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in known.values())
    if missing := [name for name in names if name not in known and not takes_any]:
        raise TypeError(f"shared names {missing[0]!r}, but {_name_of(function)}() has no such argument")
    in_order = [name for name, each in known.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return frozenset([*names, *(at for at, name in enumerate(in_order) if name in names)])


def _name_of(function: Callable[..., Any]) -> str:
    owner = getattr(function, "__self__", None)
    name = getattr(function, "__name__", type(function).__name__)
    return f"{owner.__name__}.{name}" if isinstance(owner, type) else name


@dataclasses.dataclass
class _OfTensors:
    """A call with all its arguments but the tensors, which are passed to it in order."""

    function: Callable[..., Any]
    #: The arguments by position or name, with a slot in place of each tensor.
    arguments: dict[int | str, Any]

    def __call__(self, *tensors: torch.Tensor) -> Any:
        given = dispatch.tree_map_only(_TensorSlot, lambda slot: tensors[slot.position], self.arguments)
        args = [value for key, value in given.items() if isinstance(key, int)]
        return self.function(*args, **{key: value for key, value in given.items() if isinstance(key, str)})


@dataclasses.dataclass
class _TensorSlot:
    position: int


def _call(function: Callable[..., Any], shared: Collection[str | int], args: Any, kwargs: Any) -> Any:
    if not (registry.is_in_use() or have_started()) or dispatch.is_transforming() or dispatch.is_tracing():
        return function(*args, **kwargs)
    # A checkpoint cannot drop what another process has saved. It also demands that the repeated call saves as much as
    # the first, though only one of them may be split. So it is shown nothing of either.
    with autograd.without_saved_tensor_hooks():
        return _call_by_rows(function, shared, args, kwargs)


def _call_by_rows(function: Callable[..., Any], shared: Collection[str | int], args: Any, kwargs: Any) -> Any:
    tensors: list[torch.Tensor] = []
    may_have_rows: list[bool] = []

    def slot_for(key: str | int, value: torch.Tensor) -> _TensorSlot:
        tensors.append(value)
        may_have_rows.append(key not in shared and value.dim() > 0 and not starts.is_weight(value))
        return _TensorSlot(len(tensors) - 1)

    given = {**dict(enumerate(args)), **kwargs}
    slots = {key: dispatch.tree_map_only(torch.Tensor, functools.partial(slot_for, key), given[key]) for key in given}
    own = mode.current()
    if own is None and dispatch.count_modes():
        return function(*args, **kwargs)
    call = None if own is None else own.current_call()
    module = None if call is None else call.settings.module()
    candidates = [each for each, may in zip(tensors, may_have_rows, strict=True) if may]
    if module is not None and not all(map(tensor.is_split, candidates)):
        buffers = set(map(id, module.buffers()))
        candidates = [each for each in candidates if id(dispatch.view_base(each)) not in buffers]
    with_rows = [each for each in candidates if len(each) == len(candidates[0])]
    if not with_rows or (found := _rows_for(with_rows, call)) is None:
        return function(*args, **kwargs)
    rows, replicas = found
    shares = [
        rows if may and any(each is own for own in with_rows) else None
        for each, may in zip(tensors, may_have_rows, strict=True)
    ]
    name = _name_of(function)
    try:
        if any(_has_item_for_each(given[key], rows.size) for key in given.keys() - shared):
            raise NotRowwise("has a list or an array as long as the batch. Make that a tensor, or name it in `shared`")
        if variable := _variable_with_rows(function, rows.size):
            advice = "Pass it as a tensor argument, and name that in `shared` if it has no rows"
            raise NotRowwise(f"uses the variable `{variable}`, which is as long as the batch. {advice}")
        return SplitCall(name, _OfTensors(function, slots), tensors, shares, (rows,), replicas, call).run()
    except NotRowwise as why:
        reason = f"the rowwise function `{name}` {why}"
    return _on_whole(function, args, kwargs, reason, call or calls.latest([replicas]))


def _variable_with_rows(function: Callable[..., Any], rows: int) -> str | None:
    """Names a global or a closure's variable that may have an item for each row. Each process would read its first."""
    for name, value in edges.of_code(function).items() if inspect.isfunction(function) else ():
        if isinstance(value, torch.Tensor) and value.shape[:1] == (rows,) and not starts.is_weight(value):
            return str(name)
        if not isinstance(value, tuple) and _has_item_for_each(value, rows):
            return str(name)
    return None


def _has_item_for_each(value: Any, rows: int) -> bool:
    """Whether an argument may have an item for each row, though it is no tensor and so cannot be cut."""
    items = (item for container in Walk({"": [value]}, _items) for item in _items(container))
    return any(_is_sequence(item) and len(item) == rows for item in items)


def _items(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()


def _is_sequence(value: Any) -> bool:
    others = torch.Tensor, torch.nn.Module, torch.Size, str, type, dict
    return isinstance(value, Sized) and not isinstance(value, others) and getattr(value, "ndim", 1) > 0


def _rows_for(operands: list[torch.Tensor], call: ModuleCall | None) -> tuple[Rows, Replicas] | None:
    """Returns the rows that an operand has already, or else those of a new split, if there is to be one."""
    split: list[Any] = [each for each in operands if tensor.is_split(each) and each._ferry_storage.replicas.is_usable]  # type: ignore[attr-defined]
    for each in split:
        if isinstance(rows := tensor.placement_of(each), Rows) and rows.dim == 0:
            return rows, each._ferry_storage.replicas
    if len(operands[0]) < 2:
        return None
    replicas: Replicas | None = split[0]._ferry_storage.replicas if split else None
    if replicas is None and call is not None:
        if call.cost is not None:
            call.cost.work += _PASSES * sum(each.numel() for each in operands)
        with LOCK:
            replicas = call.replicas_for_a_start(operands[0].device)
    return None if replicas is None else (Rows.even(0, len(operands[0]), replicas.size), replicas)


def _on_whole(function: Callable[..., Any], args: Any, kwargs: Any, reason: str, call: ModuleCall | None) -> Any:
    """Calls the function as one device would. If it raises there too, its own error comes, and no warning."""
    operands = [each for each in dispatch.tree_leaves((args, kwargs)) if type(each) is SplitTensor]
    for each in operands:
        tensor.make_whole(each)
    result = dispatch.without_modes(function, *args, **kwargs)
    if call is not None:
        call.settings.report.add_whole(reason, _PASSES * sum(each.numel() for each in operands))
        call.settings.report.warn(report.Place.here(reason))
    return result
