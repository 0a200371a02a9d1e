"""Gives whole tensors to an operator that cannot be split, and ties its results to the wrappers again.

An operand whose elements are only read is gathered into a copy, and stays split. One that is written to or viewed
becomes whole for good, together with all its aliases.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torchferry._compat import dispatch
from torchferry._parallel import placement, tensor
from torchferry._parallel.operation import Operator
from torchferry._parallel.placement import Geometry
from torchferry._parallel.tensor import SplitTensor

#: These operators read a tensor's storage beyond its own elements, or keep it, and their schemas do not say so.
_ON_STORAGE = (
    "as_strided",
    "set_",
    "is_set_to",
    "_has_same_storage",
    "_has_compatible",
    "_sparse",
    "_nested",
    "resize",
)
#: These factorize a contiguous matrix transposed. Their backward passes tell by the operand's strides which they did.
BY_STRIDES = ("_linalg_det", "_linalg_slogdet", "_linalg_solve_ex")
#: These operators only hand a value to the script, which is no work that could have been shared out.
_READS = ("_local_scalar_dense", "_to_copy", "equal", "is_nonzero")


def replaced(args: Sequence[Any], kwargs: dict[str, Any], new: dict[int, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Returns an operator's arguments, with other values in place of the tensors that have these ids."""

    def replace(value: Any) -> Any:
        return (
            [new.get(id(each), each) for each in value] if type(value) in (list, tuple) else new.get(id(value), value)
        )

    return [replace(each) for each in args], {name: replace(each) for name, each in kwargs.items()}


class WholeOperands:
    def __init__(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._operator, schema = operator, operator.schema
        self._wrappers = [(name, each) for name, each in operator.tensors(args, kwargs) if type(each) is SplitTensor]
        reads_nothing = operator.reads_nothing and len(self._wrappers) == 1
        #: The operands whose rows have been brought together for some work, and their replicas.
        self.gathered = [each for _, each in self._wrappers if type(each._ferry_storage.layout) is placement.Chunks]
        if reads_nothing or operator.name in _READS:
            self.gathered = []
        self.replicas = self.gathered[0]._ferry_storage.replicas if self.gathered else None
        needs_storage = (
            not operator.is_builtin or operator.is_view or operator.name.startswith((*_ON_STORAGE, *BY_STRIDES))
        )
        kept = [each for name, each in self._wrappers if needs_storage or name in (*schema.written, *schema.viewed)]
        self._plain = {id(each): tensor.alias(each) for each in kept}
        for _, each in self._wrappers:
            if id(each) not in self._plain:
                self._plain[id(each)] = _without_values(operator, each) if reads_nothing else tensor.read(each)
        self.args, self.kwargs = replaced(args, kwargs, self._plain)

    def result_for(self, result: Any) -> Any:
        """Returns the operator's result for the wrappers, given what it has returned for the plain tensors."""
        operator, is_list = self._operator, type(result) in (list, tuple)
        results = list(result) if is_list else [result]
        if operator.is_view and self._wrappers and operator.name not in ("detach", dispatch.PLAIN_VIEW):
            results = [tensor.wrap_whole(each, self._wrappers[0][1]) for each in results]
        for name, wrapper in self._wrappers:
            if name in operator.schema.written:
                tensor.follow(wrapper, plain := self._plain[id(wrapper)])
                results = [wrapper if each is plain else each for each in results]
        return type(result)(results) if is_list else results[0]


def _without_values(operator: Operator, operand: SplitTensor) -> torch.Tensor:
    geometry = Geometry.flat(0, operand.dtype) if operator.name.startswith("new_") else Geometry.of(operand)
    return torch.empty_strided(geometry.shape, geometry.stride, dtype=operand.dtype, device=operand.device)
