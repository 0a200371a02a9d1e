"""Remembers what a rule has done with operands of some form, so that the next step need not work it out again.

That holds where the rule has run its operator once, on the operands as they were, and has only wrapped the results.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchferry._parallel.operation import Operation
from torchferry._parallel.sharded import ShardedTensor

#: Sequence lengths may differ in every step.
_MOST = 20_000
_KNOWN: dict[object, Shortcut] = {}


class Shortcut(NamedTuple):
    #: The sizes that differ for this process's rows: by position, and by name.
    positional: list[tuple[int, object]]
    named: dict[str, object]
    #: For each output, its form if it is sharded. None if the operator returns the operand that it has written to.
    outputs: list[Any] | None
    is_view: bool
    draws: bool
    origins: int

    def run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], split: Any) -> Any:
        parts = [each.local if type(each) is ShardedTensor else each for each in args]
        for at, value in self.positional:
            parts[at] = value
        result = operator(*parts, **kwargs | self.named)
        if self.outputs is None:
            return args[0]
        wrapped = [
            part if form is None else ShardedTensor.of(part, form[0], split, form[1], form[3] if self.is_view else None)
            for part, form in zip([result] if isinstance(result, torch.Tensor) else result, self.outputs, strict=True)
        ]
        return wrapped[0] if isinstance(result, torch.Tensor) else type(result)(wrapped)


def key_of(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[object, ...] | None:
    """All that a rule may look at. None where that includes tensors in a list, or passed by name."""
    key: list[object] = []
    for each in args:
        cls = type(each)
        if cls is ShardedTensor:
            key.append(each.form)
        elif isinstance(each, torch.Tensor):
            key.append((each.shape, each.dtype))
        elif cls is list:
            if any(type(part) not in (int, bool) for part in each):
                return None
            key.append(tuple(each))
        else:
            key.append((cls, bool(each) if cls is float else each))
    if kwargs and any(isinstance(each, (torch.Tensor, list)) for each in kwargs.values()):
        return None
    return (*key, *kwargs.items())


find = _KNOWN.get


def remember(key: object, op: Operation, args: Sequence[Any], result: Any, *, draws: bool) -> None:
    if len(op.runs) != 1 or torch.Tag.inplace_view in op.operator.tags:
        return
    [(positional, named, raw)] = op.runs
    for given, used in zip(args, positional, strict=True):
        if isinstance(given, torch.Tensor) and used is not (given.local if type(given) is ShardedTensor else given):
            return
    outputs = None
    if not op.schema.written:
        pairs = [(result, raw)] if isinstance(raw, torch.Tensor) else list(zip(result, raw, strict=True))
        if any(part is not (each.local if type(each) is ShardedTensor else each) for each, part in pairs):
            return
        outputs = [each.form if type(each) is ShardedTensor else None for each, _ in pairs]
    changed = [(at, used) for at, used in enumerate(positional) if used is not args[at] and not torch.is_tensor(used)]
    if len(_KNOWN) >= _MOST:
        _KNOWN.clear()
    is_view = op.schema.is_view or op.schema.name in ("_unsafe_view", "unsafe_split", "new_empty_strided")
    named = {name: value for name, value in named.items() if value is not op[name]}
    _KNOWN[key] = Shortcut(changed, named, outputs, is_view, draws, op.origins)
