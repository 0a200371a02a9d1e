"""`torchferry run --check`: computes the first steps' split operators whole too, and compares.

Comparing whole runs cannot tell a fault from rounding that grows. Here both sides of each comparison have the same
operands, so they may differ only by one operator's rounding. No fixed tolerance suits that either: a sum whose terms
cancel is all rounding. So where results differ, the operator runs whole again on operands that are changed in their
last digits, which shows how much rounding can do to it.
"""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchferry._compat import autograd, dispatch
from torchferry._devices import rng
from torchferry._parallel import placement, tensor
from torchferry._parallel.operation import Operator
from torchferry._parallel.randomness import Draw
from torchferry._parallel.report import Place, SplitReport

#: Each model's first calls are checked, in training and in evaluation, and all until as many backward passes have run.
_STEPS = 3
#: Results agree if they differ by this many units in the last place of the largest, or by this many times the noise.
_UNITS, _NOISE = 4, 16
_TRIALS, _FEW = 3, 16


class Checker:
    def __init__(self) -> None:
        #: Whether the user has asked for checks, and whether the operators that come now are to be checked.
        self.is_wanted = self.is_on = False
        self.has_failed = False
        self.backward_passes = self._compared = 0
        self._calls = collections.Counter[tuple[SplitReport, bool]]()

    def begin_call(self, model: SplitReport) -> bool:
        """Decides about a call and all that follows it, such as its loss and its backward pass."""
        self.is_on = self.is_due(model)
        self._calls[model, torch.is_grad_enabled()] += 1
        return self.is_on

    def is_due(self, model: SplitReport) -> bool:
        is_training = torch.is_grad_enabled()
        return self._calls[model, is_training] < _STEPS or (is_training and 0 < self.backward_passes < _STEPS)

    def verdict(self) -> str:
        if self.has_failed:
            return "--check has failed."
        if not self._compared:
            return "--check has compared nothing, since no operator was split outside compiled code."
        return f"--check has compared {self._compared:,} split operators with one device's results, and all agree."

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_on = self.is_on
        try:
            self.is_on = False
            yield
        finally:
            self.is_on = was_on

    def run(self, operator: Operator, args: Any, kwargs: Any, draw: Draw | None, split: Callable[[], Any]) -> Any:
        """Returns `split()`, which runs the operator by its plan."""
        operands = [each for _, each in operator.tensors(args, kwargs)]
        has_workspace = any(type(tensor.placement_of(each)) is placement.Private for each in operands)
        with self.paused():
            if has_workspace or draw is Draw.APART or "empty" in operator.name:
                return split()
            # The copies are made first, since the operator may write to its operands.
            wholes, state = [whole_copy(each) for each in operands], rng.GlobalState.capture()
            # The terms of a partial sum may be far larger than the sum, and are rounded as they are.
            sums: list[Any] = [each for each in operands if type(tensor.placement_of(each)) is placement.Partial]
            floor = max(
                (
                    torch.finfo(each.dtype).eps * _largest(each._ferry_storage.local)
                    for each in sums
                    if _is_inexact(each)
                ),
                default=0.0,
            )
            result = split()

            def on_whole(values: list[torch.Tensor]) -> list[Any]:
                remaining = iter(values)
                own_args, own_kwargs = dispatch.tree_map_only(torch.Tensor, lambda _: next(remaining), (args, kwargs))
                return dispatch.tree_leaves(operator.call(*own_args, **own_kwargs))

            results = dispatch.tree_leaves(result)
            # A fused kernel's other results are seeds and padded tables, which only its backward kernel can read.
            is_opaque = "attention" in operator.name and "backward" not in operator.name
            self.compare(
                f"`{operator.name}`", results[:1] if is_opaque else results, on_whole, wholes, state, floor=floor
            )
        return result

    def compare(
        self,
        name: str,
        results: Sequence[Any],
        on_whole: Callable[[list[torch.Tensor]], Sequence[Any]],
        operands: list[torch.Tensor],
        state: rng.GlobalState,
        advice: str = "This is a fault of torchferry's or of the device's. Please report it.",
        floor: float = 0.0,
    ) -> None:
        """Ends the program unless `results` are those of `on_whole(operands)`, with the generators in `state`.

        `floor` is noise that the operands themselves cannot show.
        """

        def expect(values: list[torch.Tensor]) -> Sequence[Any]:
            now = rng.GlobalState.capture()
            try:
                state.restore(seed_device=False)
                return on_whole(values)
            finally:
                now.restore(seed_device=False)

        expected, noisy = expect([each.clone() for each in operands]), list[Sequence[Any]]()
        for at, (split, right) in enumerate(zip(results, expected, strict=False)):
            if not torch.is_tensor(right) or not _is_comparable(split, right, is_first=at == 0):
                continue
            if not (difference := _distance(whole_copy(split), right)) or difference <= _UNITS * _last_place(right):
                continue
            noisy = noisy or [expect([_jittered(each, seed) for each in operands]) for seed in range(_TRIALS)]
            noise = max(_finite(_distance(each[at], right)) for each in noisy)
            # A few numbers may hide their noise by chance. A sum has at least that of its largest term.
            terms = (_last_place(each) for each in operands if right.numel() < min(each.numel(), _FEW))
            if not _is_inexact(right) or not difference <= _NOISE * max(noise, floor, *terms):
                self._fail(name, difference, right, advice)
        self._compared += 1

    def _fail(self, name: str, difference: float, right: torch.Tensor, advice: str) -> None:
        self.has_failed, node = True, autograd.current_node_name()
        print(
            f"torchferry: --check has failed. {name} gives another result when it is split than on one device.",
            f"  at {Place.here('').where}" + (f", in the backward pass of {node}" if node else ""),
            f"  It differs by up to {difference:.3g}, where the largest value is {_largest(right):.3g}.",
            f"  {advice}",
            sep="\n",
            file=sys.stderr,
        )
        raise SystemExit(1)


def whole_copy(value: Any) -> torch.Tensor:
    """Returns a plain copy, and leaves the tensor as it is. A partial sum is used up by being read."""
    if type(value) is tensor.SplitTensor and tensor.is_one_row(value):
        tensor.make_whole(value)
    if tensor.is_split(value) and type(tensor.placement_of(value)) is not placement.Rows:
        value = value.detach().clone()
    if tensor.is_split(value):
        return tensor.read(value)
    plain: torch.Tensor = tensor.alias(value) if type(value) is tensor.SplitTensor else value
    return plain.detach().clone()


def _is_comparable(split: object, right: torch.Tensor, *, is_first: bool) -> bool:
    if not torch.is_tensor(split) or type(tensor.placement_of(split)) is placement.Private:
        return False
    # Later results may be placeholders. On an accelerator they may also be indices, whose ties fall either way.
    return is_first or (split.shape == right.shape and (_is_inexact(right) or right.is_cpu))


def _is_inexact(value: torch.Tensor) -> bool:
    return value.is_floating_point() or value.is_complex()


def _wide(value: torch.Tensor) -> torch.Tensor:
    return value.detach().to(placement.accumulating(value.dtype))


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    """Returns the largest difference. It is infinite if only one of them has a NaN somewhere, or another shape."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return torch.inf
    if one.equal(other):
        return 0.0
    one, other = _wide(one), _wide(other)
    is_same = (one == other) | (one.isnan() & other.isnan())
    return float((one - other).abs().masked_fill_(is_same, 0).max().nan_to_num(torch.inf, torch.inf))


def _finite(number: float) -> float:
    return number if number < torch.inf else 0.0


def _largest(value: torch.Tensor) -> float:
    return float(_wide(value).abs().nan_to_num(0, 0).max()) if value.numel() else 0.0


def _last_place(value: torch.Tensor) -> float:
    return torch.finfo(value.dtype).eps * _largest(value) if _is_inexact(value) else 0.0


def _jittered(value: torch.Tensor, seed: int) -> torch.Tensor:
    if not _is_inexact(value):
        return value.clone()
    steps = torch.randint(-2, 3, value.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return value.clone().mul_(1 + steps.to(value.device, value.dtype) * torch.finfo(value.dtype).eps)
