"""One call of an operator on sharded tensors, and what a rule can do with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch

from torchferry._compat import dispatch
from torchferry._parallel.sharded import MixesRows, Placement, Rows, RowSplit, ShardedTensor, Spread, source_line

#: Among a tensor's `origins`: it comes from the input that decides the split, or has been through a layer's weights.
PRIMARY, COMPUTED = 1, 2
#: Gives the operation's result, or `NotImplemented` if it would need other processes' rows.
Rule = Callable[["Operation"], Any]
AnyRule = TypeVar("AnyRule", bound=Rule)
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[AnyRule], AnyRule]:
    def add(function: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return add


class Peers(Protocol):
    split: RowSplit
    is_forward: bool

    def whole(self, tensor: ShardedTensor, operation: Operation) -> torch.Tensor: ...

    def total(self, parts: list[torch.Tensor]) -> list[torch.Tensor]:
        """Each tensor's sum over the processes."""


class Operation:
    def __init__(
        self, peers: Peers, operator: Any, schema: dispatch.Schema, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.peers, self.split, self.operator, self.schema = peers, peers.split, operator, schema
        self.given, self._positional = dict(zip(schema.arguments, args, strict=False)) | kwargs, len(args)
        #: Each tensor, with the name of its argument.
        self.tensors: list[tuple[str, torch.Tensor]] = []
        for name, value in self.given.items():
            if isinstance(value, torch.Tensor):
                self.tensors.append((name, value))
            elif type(value) in (list, tuple):
                self.tensors += [(name, each) for each in value if isinstance(each, torch.Tensor)]
        self.sharded = [(name, each) for name, each in self.tensors if type(each) is ShardedTensor]
        #: The arguments and the result of each time that `local` has run the operator.
        self.runs: list[tuple[list[Any], dict[str, Any], Any]] = []
        self.origins = 0
        for _, each in self.sharded:
            self.origins |= each.origins

    def __getitem__(self, name: str) -> Any:
        return self.given[name] if name in self.given else self.schema.defaults.get(name)

    def lead(self) -> tuple[str, ShardedTensor, Rows]:
        """The operand whose rows the others are to follow: the one that is written, or else the costliest to gather."""
        candidates = [(name, each) for name, each in self.sharded if type(each.placement) is Rows]
        name, tensor = candidates[0]
        if len(candidates) > 1:
            written = self.schema.written
            name, tensor = max(
                candidates, key=lambda c: (c[0] in written, c[1].origins & (PRIMARY | COMPUTED), c[1].numel())
            )
        return name, tensor, tensor.placement  # type: ignore[return-value]

    def part(self, tensor: Any, wanted: Placement | None) -> Any:
        """This process's part of an operand, or with None all of it. So is one that is broadcast along the rows."""
        if type(tensor) is ShardedTensor:
            if tensor.placement in (wanted, Spread.PRIVATE):
                return tensor.local
            tensor = self.peers.whole(tensor, self)
        if wanted is None or not isinstance(tensor, torch.Tensor):
            return tensor
        if isinstance(wanted, Spread):
            return tensor.clone() if self.split.rank == 0 else torch.zeros_like(tensor)
        if not 0 <= wanted.dim < tensor.dim() or tensor.shape[wanted.dim] == 1:
            return tensor
        if tensor.shape[wanted.dim] != self.split.size(wanted, is_local=False):
            raise MixesRows(f"`{self.schema.name}` takes only some of the rows, at {source_line()}")
        return self.split.cut(tensor, wanted)

    def local(self, wanted: Callable[[str, torch.Tensor], Placement | None], changes: Mapping[str, Any] = {}) -> Any:
        """Runs the operator on the parts that `wanted` names, with some arguments changed."""
        given = self.given | dict(changes)
        for name in {name: None for name, _ in self.tensors if name not in changes}:
            if isinstance(value := given[name], torch.Tensor):
                given[name] = self.part(value, wanted(name, value))
            else:
                given[name] = [each if each is None else self.part(each, wanted(name, each)) for each in value]
        positional = [given.pop(name) for name in self.schema.arguments[: self._positional]]
        self.runs.append((positional, given, result := self.operator(*positional, **given)))
        return result

    def wrap(self, result: Any, placements: Placement | Sequence[Placement | None] | None) -> Any:
        """One placement stands for all outputs. The forward pass adds up a partial sum at once."""
        if self.schema.written == ["self"]:
            return self["self"]
        if isinstance(result, (list, tuple)):
            each = placements if isinstance(placements, list) else [placements] * len(result)
            return type(result)([self.wrap(*pair) for pair in zip(result, each, strict=False)])
        if placements is None or result is None:
            return result
        if placements is Spread.PARTIAL and self.peers.is_forward:
            return self.peers.total([result])[0]
        return ShardedTensor.of(result, placements, self.split, self.origins)  # type: ignore[arg-type]
