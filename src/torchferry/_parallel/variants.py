"""The `out=`, in-place and `_copy` forms of an operator, which are split by the rule of its plain form."""

from __future__ import annotations

from typing import Any

import torch

from torchferry._parallel import tensor, views
from torchferry._parallel.operation import Operator, Run, as_list

aten = torch.ops.aten


def through_plain_form(operator: Operator, plain: Operator, args: Any, kwargs: dict[str, Any], run: Run) -> Any:
    """Runs `plain` in place of `operator`, and copies its results. Returns `NotImplemented` if that would differ."""
    if not (written := operator.schema.written):
        if (found := views.view(plain, args, kwargs)) is None:
            return NotImplemented
        copies = [run(aten.clone.default, each, memory_format=torch.contiguous_format) for each in as_list(found)]
        return copies if type(found) is list else copies[0]
    given = operator.named(args, kwargs)
    targets = [given[name] for name in written]
    # A draw must not be made twice, and an empty `out` is resized in a way that depends on the operator.
    if plain.rule is None or plain.draws or not all(torch.is_tensor(each) and each.numel() for each in targets):
        return NotImplemented
    if (
        not all(map(tensor.is_split, targets)) and not plain.is_heavy
    ):  # the results would travel in place of the operands
        return NotImplemented
    results = as_list(run(plain.overload, *args, **{name: kwargs[name] for name in kwargs if name not in written}))
    if [*map(_kind_of, results)] != [*map(_kind_of, targets)]:
        return NotImplemented
    for target, result in zip(targets, results, strict=True):
        run(aten.copy_.default, target, result)
    return tuple(targets) if targets[1:] else targets[0]


def _kind_of(value: torch.Tensor) -> tuple[object, ...]:
    return value.shape, value.dtype, value.device
