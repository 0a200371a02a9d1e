"""What operators cost, and whether sharing out a call would gain more than it costs.

`torchferry run` must not slow down a model that is too small. Timing both ways would tell, but the answer would then
differ from run to run, and with it the rounding. So the estimate uses only shapes and the constants below. Work is
counted in elements that are read or written.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch

#: A multiplication in a matrix product costs about this much of what reading an element does.
_PRODUCT_COST = 1 / 64
#: The seconds for one unit of work, on a processor's core and on an accelerator.
_ON_CPU, _ON_ACCELERATOR = 1e-9, 3e-12
#: The host's seconds for one operator in plain torch, and what splitting it adds.
_PLAIN_OPERATOR, SPLIT_OPERATOR = 6e-6, 25e-6
#: The seconds that a split call takes to begin, and to wait for its result.
_SPLIT_CALL = 5e-4
#: The units of work that it takes to send a weight's element and to add up its gradient, for each of the three passes
#: over the batch that training makes. A link between accelerators is far slower than their memory.
_WEIGHT_ON_CPU, _WEIGHT_ON_ACCELERATOR = 2, 20
#: These operators read only as much of their first operand as they return.
LOOKUPS = ("embedding", "index", "index_select", "gather")


def work_of(name: str, shapes: Sequence[Sequence[int]]) -> int:
    """Returns the work of an operator on operands of these shapes, without that of writing its results."""
    return sum(map(math.prod, shapes[name in LOOKUPS :])) + products_of(name, shapes)


def products_of(name: str, shapes: Sequence[Sequence[int]]) -> int:
    """Returns the part of an operator's work that is multiplications of matrices."""
    count = 0
    if name.endswith("mm") and len(matrices := [each for each in shapes if len(each) > 1]) > 1:
        count = math.prod(matrices[-2]) * matrices[-1][-1]
    elif name.startswith("convolution"):
        input, weight = shapes[name.endswith("backward") :][:2]
        count = math.prod(input) // max(input[1], 1) * math.prod(weight)
    elif name.startswith("_scaled_dot_product") and len(shapes[2]) > 1:
        count = 2 * math.prod(shapes[0]) * shapes[2][-2]
    elif "rnn" in name or name in ("_native_multi_head_attention", "_transformer_encoder_layer_fwd"):
        count = math.prod(shapes[0][:-1]) * sum(math.prod(each) for each in shapes[1:] if len(each) == 2)
    return int(count * _PRODUCT_COST)


@dataclasses.dataclass
class CallCost:
    """The operators that a forward pass has run so far, their work on the batch, and the weights that it trains."""

    #: The elements of each such weight, by its storage.
    weights: dict[int, int] = dataclasses.field(default_factory=dict)
    operators: int = 0
    work: int = 0

    def pays(self, device: torch.device, processes: int) -> bool:
        plain, extra = self.operators * _PLAIN_OPERATOR, self.operators * SPLIT_OPERATOR + _SPLIT_CALL
        weights = sum(self.weights.values())
        if device.type == "cpu":
            return (self.work / processes + weights * _WEIGHT_ON_CPU) * _ON_CPU + extra < self.work * _ON_CPU
        # An accelerator computes while the host goes on, and its links run meanwhile too. The slowest sets the pace.
        split = max(self.work / processes, weights * _WEIGHT_ON_ACCELERATOR) * _ON_ACCELERATOR
        return max(split, plain + extra) < self.work * _ON_ACCELERATOR


@dataclasses.dataclass
class Estimate:
    """What a measured call has shown, for the later calls of that module whose inputs are about as large."""

    pays: bool
    #: The work of such a call, with that of its backward pass.
    work: int
    calls: int = 0

    def is_due(self) -> bool:
        """Whether to measure again, ever more seldom. A call's work need not show in its inputs' size."""
        return self.calls >= 64 and self.calls.bit_count() == 1
