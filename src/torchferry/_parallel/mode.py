"""The dispatch mode under which each process runs one forward or backward pass."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torchferry._compat import dispatch
from torchferry._devices import accelerator, rng
from torchferry._parallel import reductions, rules, shortcuts  # noqa: F401
from torchferry._parallel.operation import COMPUTED, PRIMARY, RULES, Operation, Rule
from torchferry._parallel.sharded import (
    MixesRows,
    NotSplit,
    Placement,
    Rows,
    RowSplit,
    ShardedTensor,
    Spread,
    WritesRows,
    source_line,
)

_SAMPLED = 512
_CONSTANTS = ("zeros", "ones", "full", "empty")
_NUMBERS = (int, float, bool)


class Trace(NamedTuple):
    """What a process has done since it last met the others. It is the same in all, unless `forward` has diverged."""

    operations: int
    #: Of the tensors that each process has made for itself, and used on its rows.
    samples: list[torch.Tensor]


#: Joins the processes' parts. With its last argument every process gets the results, and otherwise only the caller.
Exchange = Callable[[Trace, list[torch.Tensor], list[Placement], bool], list[torch.Tensor]]


@functools.cache
def _describe(operator: Any) -> tuple[dispatch.Schema, Rule | None, bool]:
    schema = dispatch.schema_of(operator)
    found = rules.pointwise if torch.Tag.pointwise in operator.tags else RULES.get(schema.name)
    is_usual = schema.written in ([], ["self"])
    return schema, found if is_usual else None, torch.Tag.nondeterministic_seeded in operator.tags


class SplitMode(dispatch.EagerMode):
    def __init__(self, split: RowSplit, exchange: Exchange, device: torch.device, *, is_forward: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.split, self.is_forward, self._exchange, self._device = split, is_forward, exchange, device
        #: By storage: what must not be written to, with the reason, and what is known to be equal in all processes.
        self.protected: dict[int, str] = {}
        self.equal: set[int] = set()
        #: The origins of what had to be gathered, and is better not split. The first such operation, and its place.
        self.unwanted, self.first_gather = 0, ""
        self.has_computed = False
        #: Set to have a new constant split too if it has a dimension of the batch's size, by preference this one.
        self.likely_dim: int | None = None
        self._operations: list[object] = []
        self._samples: list[torch.Tensor] = []
        self._held: list[object] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema, rule, is_random = _describe(operator)
        if (device := kwargs.get("device")) is not None and device.type == self._device.type:
            kwargs["device"] = self._device  # the model may name the caller's
        if (
            self.likely_dim is not None
            and schema.name in _CONSTANTS
            and not schema.written
            and (rows := self.split.guess(args[0], self.likely_dim))
        ):
            return ShardedTensor.of(
                operator(self.split.local_shape(args[0], rows), *args[1:], **kwargs), rows, self.split
            )
        if ShardedTensor not in types and not schema.written:
            return operator(*args, **kwargs)
        if schema.written and torch.Tag.inplace_view not in operator.tags:
            self._check_writes(schema, args, kwargs)
        if ShardedTensor not in types:
            return operator(*args, **kwargs)
        self._note(schema, args, kwargs)
        form = shortcuts.key_of(args, kwargs)
        key = form and (operator, self.split, self.is_forward, form)
        if (known := shortcuts.find(key)) is not None:
            self.has_computed |= bool(known.origins & COMPUTED)
            if not known.draws:
                return known.run(operator, args, kwargs, self.split)
            with self._own_random_numbers():
                return known.run(operator, args, kwargs, self.split)
        op = Operation(self, operator, schema, args, kwargs)
        draws = is_random and _draws(op)
        if (result := self._by_rule(op, rule, draws=draws)) is not NotImplemented:
            self.has_computed |= bool(op.origins & COMPUTED)
            if key is not None:
                shortcuts.remember(key, op, args, result, draws=draws)
        elif rule is None:
            with self:
                result = operator.decompose(*args, **kwargs)
        return self._on_whole_tensors(op) if result is NotImplemented else result

    def _by_rule(self, op: Operation, rule: Rule | None, *, draws: bool) -> Any:
        if op["generator"] is not None or (op.schema.written and type(op["self"]) is not ShardedTensor):
            return NotImplemented
        placements = [each.placement for _, each in op.sharded]
        if Spread.PARTIAL in placements:
            result = rules.on_partial_sums(op)
            if result is not NotImplemented or op.schema.written:
                return result
        if rule is None or not (Rows in map(type, placements) or op.schema.name == "detach"):
            return NotImplemented
        with self._own_random_numbers() if draws else contextlib.nullcontext():
            return rule(op)

    def _check_writes(self, schema: dispatch.Schema, args: Any, kwargs: dict[str, Any]) -> None:
        for name, value in (*zip(schema.arguments, args, strict=False), *kwargs.items()):
            for tensor in _tensors_in(value) if name in schema.written else ():
                storage = dispatch.storage_id(tensor.local if type(tensor) is ShardedTensor else tensor)
                if storage in self.protected:
                    raise NotSplit(f"`{schema.name}` changes {self.protected[storage]} in place, at {source_line()}")
                self.equal.discard(storage)

    def _note(self, schema: dispatch.Schema, args: Any, kwargs: dict[str, Any]) -> None:
        self._operations.append(schema.name)
        if not self.is_forward:
            return
        unread = "self" if kwargs.get("beta") == 0 else None
        for name, value in (*zip(schema.arguments, args, strict=False), *kwargs.items()):
            if type(value) in _NUMBERS or (type(value) is list and value and type(value[0]) is int):
                self._operations.append(value)
            elif type(value) is not ShardedTensor and name != unread and name not in schema.written:
                for tensor in _tensors_in(value):
                    is_own = type(tensor) is not ShardedTensor and dispatch.storage_id(tensor) not in self.equal
                    if is_own and tensor.layout is torch.strided and (size := tensor.numel()):
                        positions = torch.arange(0, size, size // _SAMPLED | 1, device=tensor.device)
                        self._samples.append(tensor.detach().take(positions))

    def _on_whole_tensors(self, op: Operation) -> Any:
        if "as_strided" in op.schema.name or torch.Tag.inplace_view in op.operator.tags:
            raise NotSplit(f"`{op.schema.name}` depends on how the rows lie in memory, at {source_line()}")
        written = {name: each for name, each in op.sharded if name in op.schema.written}
        if any(op[name] is not each for name, each in written.items()):
            raise NotSplit(f"`{op.schema.name}` writes to a list of activations, at {source_line()}")
        wholes = {name: self.whole(each, op) for name, each in written.items()}
        result = op.local(lambda *_: None, wholes)
        for name, each in written.items():
            each.local.copy_(op.part(wholes[name], each.placement))
        if op.schema.is_view:  # the result is a copy, which a write would leave different from its base
            pair = op["self"].local, result if isinstance(result, torch.Tensor) else result[0]
            self.protected |= dict.fromkeys(map(dispatch.storage_id, pair), "some of the rows")
            self._held.append(pair)
        originals = {id(wholes[name]): each for name, each in written.items()}
        return (
            tuple(originals.get(id(each), each) for each in result)
            if type(result) is tuple
            else originals.get(id(result), result)
        )

    def whole(self, tensor: ShardedTensor, operation: Operation) -> torch.Tensor:
        """A forward pass gathers masks and indices. Gathering its activations would leave nothing to share out."""
        if self.is_forward and tensor.placement is not Spread.PARTIAL:
            reason = f"`{operation.schema.name}` needs all the rows at once, at {source_line()}"
            if tensor.origins & (PRIMARY | COMPUTED) and (tensor.is_floating_point() or tensor.is_complex()):
                is_written = any(type(operation[name]) is torch.Tensor for name in operation.schema.written)
                raise (WritesRows if is_written else MixesRows)(reason)
            self.unwanted |= 0 if tensor.origins & (PRIMARY | COMPUTED) else tensor.origins
            self.first_gather = self.first_gather or reason
        [whole] = self._meet([tensor.local], [tensor.placement], to_all=True)
        return whole

    def total(self, parts: list[torch.Tensor]) -> list[torch.Tensor]:
        return self._meet(parts, [Spread.PARTIAL] * len(parts), to_all=True)

    def finish(self, results: list[Any], note: object = None) -> list[Any]:
        """The whole of each result, in the caller. `note` must be equal in all processes."""
        split = [each for each in results if type(each) is ShardedTensor]
        self._operations.append([note, *(getattr(each, "placement", None) for each in results)])
        wholes = iter(self._meet([each.local for each in split], [each.placement for each in split], to_all=False))
        return [next(wholes, None) if type(each) is ShardedTensor else each for each in results]

    def _meet(self, parts: list[torch.Tensor], placements: list[Placement], *, to_all: bool) -> list[torch.Tensor]:
        trace = Trace(zlib.crc32(repr((self._operations, placements, to_all)).encode()), self._samples)
        self._operations, self._samples = [], []
        with torch.no_grad():
            return self._exchange(trace, [part.detach() for part in parts], placements, to_all)

    @contextlib.contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """The global generators stay equal in all processes. Each draws for its rows from a seed that they give."""
        seed = rng.derive(int(torch.randint(2**62, (), device="cpu")), self.split.rank)
        is_cpu = self._device.type == "cpu"
        state: Any = torch.get_rng_state() if is_cpu else accelerator.get_rng_state()
        torch.default_generator.manual_seed(seed) if is_cpu else accelerator.manual_seed(seed)
        try:
            yield
        finally:
            torch.set_rng_state(state) if is_cpu else accelerator.set_rng_state(state)


def _tensors_in(value: object) -> list[Any]:
    return [each for each in (value if type(value) is list else [value]) if isinstance(each, torch.Tensor)]


def _draws(op: Operation) -> bool:
    """Attention counts as random even without dropout, and must then leave the generator as it is."""
    return op["dropout_p"] != 0 and op["train"] is not False
