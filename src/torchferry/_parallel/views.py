"""Views of split tensors. No process computes anything for one, and nothing is sent."""

from __future__ import annotations

from typing import Any

import torch

from torchferry._compat import dispatch
from torchferry._parallel import placement, tensor
from torchferry._parallel.operation import Operator
from torchferry._parallel.placement import Form, Geometry
from torchferry._parallel.storage import Sum
from torchferry._parallel.tensor import SplitTensor


def view(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Takes a view. Returns None if it needs a whole tensor, or the storage has changed since the wrapper was made."""
    source = args[0]
    if type(source) is not SplitTensor or kwargs:
        return None
    form, memory = source._ferry_form, source._ferry_storage
    if form.layout is not memory.layout and type(memory.layout) is not Sum:
        return None
    key: list[Any] = [operator]
    for each in args[1:]:
        key.append(tuple(each) if type(each) is list else each)
    try:
        forms = form.views[tuple(key)]
    except KeyError:
        if any(isinstance(each, torch.Tensor) for each in args[1:]):
            return None
        forms = form.views[tuple(key)] = _forms_of(operator, form, args[1:])
    if forms is None:
        return None
    if operator.restrides:
        tensor.point_at(source, memory, forms)
        return source
    # A view is an inference tensor if its base is one, whatever the mode is.
    if (is_inference := source.is_inference()) is not torch.is_inference_mode_enabled():
        with dispatch.inference_mode(is_inference):
            return view(operator, args, kwargs)
    return tensor.wrap(memory, forms) if type(forms) is Form else [tensor.wrap(memory, each) for each in forms]


def unread_view(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Takes a view that has no rows to share out, if that needs no whole tensor yet. Otherwise it returns None.

    An empty view has no elements. A single row is often taken only for its shape, as in `x[0].numel()`. Its form has
    no placement, so its storage is made whole when something uses it.
    """
    source = args[0]
    if not operator.is_view or kwargs or not tensor.is_split(source) or any(map(torch.is_tensor, args[1:])):
        return None
    form, memory = source._ferry_form, source._ferry_storage
    if type(memory.layout) is not placement.Chunks or (found := _viewed(operator, form, args[1:])) is None:
        return None
    forms = found if isinstance(found, list) else [found]
    if operator.name != "select" and any(each.placement is None and each.geometry.nbytes for each in forms):
        return None
    with dispatch.inference_mode(source.is_inference()):
        results = [tensor.wrap(memory, each) if each.geometry.nbytes else _empty(each, source) for each in forms]
    return results if found is forms else results[0]


def _empty(form: Form, source: SplitTensor) -> torch.Tensor:
    shape, stride, _, dtype = form.geometry
    return tensor.wrap_whole(torch.empty_strided(shape, stride, dtype=dtype, device=form.device), source)


def _forms_of(operator: Operator, form: Form, args: Any) -> Form | list[Form] | None:
    found = _viewed(operator, form, args)
    forms = found if isinstance(found, list) else [found]
    return found if all(each is not None and each.placement is not None for each in forms) else None


def _viewed(operator: Operator, form: Form, args: Any) -> Form | list[Form] | None:
    """Has torch work out the view's geometry. If it refuses, the whole tensor will give the error of one device."""
    if operator.composite(form.device.type) is not None:
        return None
    try:
        result = operator.call(placement.view_of(dispatch.without_memory(form.nbytes), form.geometry), *args)
    except (IndexError, RuntimeError):
        return None
    results = [result] if isinstance(result, torch.Tensor) else result
    if any(each.is_conj() or each.is_neg() for each in results):
        return None
    forms = [form.viewed(Geometry.of(each)) for each in results]
    return forms if results is result else forms[0]
