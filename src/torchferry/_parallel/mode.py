"""The dispatch mode of a parallel module's call, or of a backward pass, and where it notes work that has run whole."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from torchferry._compat import autograd, dispatch
from torchferry._parallel import calls, placement, report
from torchferry._parallel.calls import ModuleCall
from torchferry._parallel.operation import Lead
from torchferry._parallel.replicas import Replicas
from torchferry._parallel.tensor import SplitTensor


class SplitMode(dispatch.EagerMode):
    """While it is active, operators without a split operand reach `dispatcher` too, which installs its handler."""

    def __init__(self, call: ModuleCall | None, replicas: Sequence[Replicas] = (), *, from_split: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.call = call
        #: For a backward pass: the replicas that it may meet, and whether it has begun at a split tensor.
        self.replicas, self.from_split = replicas, from_split
        #: The places where work has run whole in a backward pass, with its cost.
        self.whole: dict[report.Place, int] = {}
        #: The last call that is known to have draws which a checkpoint may repeat. It stays, because the nodes of a
        #: checkpoint inside another one are made during the backward pass, and so belong to no call.
        self._drawn: ModuleCall | None = None

    def current_call(self) -> ModuleCall | None:
        """Returns the module's call. In a backward pass, that is the call which has made the running node."""
        return self.call or next(
            filter(None, (calls.of_current_node(calls.recent(each)) for each in self.replicas)), None
        )

    def repeated_draws(self) -> tuple[dict[int, Lead], Replicas | None]:
        """Returns the draws that a checkpoint may now repeat in a backward pass, and the replicas that made them."""
        found = (calls.of_current_node(calls.with_draws(each)) for each in self.replicas)
        self._drawn = call = next(filter(None, found), None) or self._drawn or self.call
        return ({}, None) if call is None else (call.draws, call.settings.replicas)


class MeasuringMode(SplitMode):
    """The mode of a call whose cost is being added up, to learn whether such calls are worth splitting."""


def current() -> SplitMode | None:
    """Returns this thread's mode, unless another mode is recording its operators."""
    modes = dispatch.modes()
    return modes[0] if len(modes) == 1 and isinstance(modes[0], SplitMode) else None


def note_whole(
    mode: SplitMode | None, reason: str, operands: Iterable[torch.Tensor], replicas: Replicas | None
) -> None:
    """Notes that an operator has run on whole tensors, for `NotSplitWarning`.

    Masks and indices do not count. Nor does what a script does with results that it does not train on.
    """
    counted = [each for each in operands if each.is_floating_point() or each.is_complex()]
    if not (elements := sum(each.numel() for each in counted)):
        return
    if mode is not None:
        places = mode.whole if mode.call is None or autograd.is_in_backward() else mode.call.whole
        place = report.Place.here(reason)
        places[place] = places.get(place, 0) + elements
        return
    is_trained_on = torch.is_grad_enabled() and any(each.requires_grad for each in counted)
    if is_trained_on and replicas and (latest := calls.latest([replicas])):
        latest.settings.report.note_whole({report.Place.here(reason): elements}, latest.work)


def _note_address(name: str, operand: SplitTensor) -> None:
    mode = next((each for each in dispatch.modes() if isinstance(each, SplitMode)), None)
    if mode is not None and type(operand._ferry_storage.layout) is placement.Chunks:
        note_whole(mode, report.NEEDS_MEMORY.format(name), [operand], None)


SplitTensor.on_address = staticmethod(_note_address)
