"""One call of a parallel module, and what is kept about the module from call to call."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torchferry._compat import autograd
from torchferry._parallel import copies, replicas, tensor
from torchferry._parallel.costs import CallCost, Estimate
from torchferry._parallel.operation import Lead
from torchferry._parallel.peers import Devices
from torchferry._parallel.replicas import Replicas
from torchferry._parallel.report import IS_ALONE, IS_ELSEWHERE, Place, SplitReport
from torchferry._util import objects

#: How far the arguments are searched for the batch's size. That size is only a hint, and decides no value.
_DEEPEST, _WIDEST = 3, 16


class _ThisThread(threading.local):
    #: Whether this thread is in a parallel call. The modes cannot show that, as the compiler takes them off to work.
    is_in_call = False
    #: Whether it is in any outermost call, split or not. The modules that such a call calls are not looked at.
    is_inside = False


THIS_THREAD = _ThisThread()


@dataclasses.dataclass(eq=False)
class ModuleSettings:
    """How one module is shared out."""

    #: Returns the module, while there is one.
    module: Callable[[], torch.nn.Module | None]
    #: Gives the devices for a module that computes on a device, or None if that is of another kind than was asked for.
    devices_beside: Callable[[torch.device], Devices | None]
    processes: int
    exact_random: bool
    report: SplitReport
    #: What measured calls have shown, by their inputs' size and whether they train. None if every call is split.
    estimates: dict[tuple[int, bool], Estimate] | None = None
    #: The dimension of the first input that is taken for the batch, until an operator shows that it is the other.
    batch_dim: int = 0
    #: The replicas of the last call. This reference keeps their processes running between calls.
    replicas: Replicas | None = None

    @functools.cached_property
    def processes_on_cpu(self) -> int:
        """How many processes share this one's cores during a call. A job's have their shares for good."""
        devices = self.devices_beside(torch.device("cpu"))
        return 0 if devices is None or devices.running else len(devices.each)


class _History:
    """The latest calls, among which a backward pass finds the one that made each node.

    It needs a call without random draws only for hints, so few of those are kept.
    """

    def __init__(self) -> None:
        self.recent = collections.deque[ModuleCall](maxlen=64)
        self.with_draws = collections.deque[ModuleCall](maxlen=1 << 12)
        #: Whether a call has trained since the last backward pass.
        self.has_news = False


class ModuleCall:
    def __init__(
        self, settings: ModuleSettings, args: tuple[Any, ...], kwargs: dict[str, Any], cost: CallCost | None = None
    ) -> None:
        self.settings, self.is_training = settings, torch.is_grad_enabled()
        #: If the call is being measured: its cost so far, and the device on which a split could have begun.
        self.cost = cost
        self.device: torch.device | None = None
        inputs = list(itertools.islice(_tensors_in((args, kwargs), 0), _WIDEST))
        shapes = [each.shape for each in inputs if each.dim()]
        #: The first input's shape, and the sizes that are likely to be the batch's, the likeliest first.
        self.shape = shapes[0] if shapes else torch.Size()
        self.batch_dim = settings.batch_dim if len(self.shape) > 1 else 0
        self.batches = list(dict.fromkeys([*self.shape[self.batch_dim :][:1], *(shape[0] for shape in shapes)]))
        #: More hints: the shape that a plain tensor had before it was last flattened, whether the rows have been taken
        #: one by one, and whether the batch has turned out to be the first input's other dimension.
        self.flattened = torch.Size()
        self.has_unbound = self.has_turned = False
        #: The places where work has run whole, with its cost, and the cost of the work that was shared out.
        self.whole: dict[Place, int] = {}
        self.work = self._work_before = 0
        self._has_replicas = False
        #: The numbers of the autograd nodes that this call makes.
        self.nodes = range(autograd.next_node_number(), 1 << 62)
        #: Whether each process may draw random numbers of its own. They may not under a checkpoint around the call,
        #: which may repeat it where we cannot see that, and would then draw other numbers.
        self.may_draw_apart = torch.is_grad_enabled() and not autograd.has_saved_tensor_hooks()
        #: The rows of each such draw that a checkpoint may repeat, by a digest of the generator's state.
        self.draws: dict[int, Lead] = {}
        # The inputs may be split already, by this module's last call or by another module's, and then nothing starts.
        known = (each._ferry_storage.replicas for each in inputs if tensor.is_split(each))  # type: ignore[attr-defined]
        found: Replicas | None = settings.replicas or next(known, None)
        if found is not None and found.is_usable:
            with replicas.LOCK:
                if found is settings.replicas or settings.devices_beside(found.device) == found.devices:
                    self.replicas_on(found.device)

    def replicas_on(self, device: torch.device) -> Replicas | None:
        """Returns the replicas beside this device, started if need be, or None if it is not a chosen device."""
        found = self.settings.replicas
        if found is None or found.device != device or not found.is_usable:
            if (devices := self.settings.devices_beside(device)) is None:
                is_lost = found is not None and found.device == device
                self.settings.report.note_all(IS_ALONE if is_lost else IS_ELSEWHERE.format(device))
                return None
            found = self.settings.replicas = replicas.on(devices)
            self._has_replicas = False
        if not self._has_replicas:
            self._has_replicas, self._work_before = True, found.work
            if not autograd.is_in_backward():
                copies.expect_changes(found)
                recent(found).append(self)
                found.state(_History).has_news |= self.is_training
            found.follow_flags()
        return found

    def pays(self) -> bool:
        """Whether the call is worth splitting, to judge by what it has done so far."""
        if self.cost is None or self.device is None:
            return self.cost is None
        devices = self.settings.devices_beside(self.device)
        return devices is None or self.cost.pays(self.device, len(devices.each))

    def replicas_for_a_start(self, device: torch.device) -> Replicas | None:
        """Like `replicas_on`, but it returns None for as long as the call looks too small."""
        self.device = device
        return self.replicas_on(device) if self.pays() else None

    def other_batch(self) -> int:
        """Returns the batch's size in case it is the other of the first input's first two dimensions, or else 0."""
        return self.shape[1 - self.batch_dim] if len(self.shape) > 1 and self.batches[0] > 1 else 0

    def turn(self, *, is_certain: bool) -> None:
        """Takes the dimension of `other_batch` for the batch, in later calls too."""
        if is_certain and not self.has_turned:
            self.batches.insert(0, self.other_batch())
            self.settings.batch_dim = self.batch_dim = 1 - self.batch_dim
            self.has_turned = True

    def note_draw(self, digest: int, lead: Lead, found: Replicas) -> None:
        if not self.draws:
            with_draws(found).append(self)
        self.draws[digest] = lead

    def end(self) -> None:
        self.nodes = range(self.nodes.start, autograd.next_node_number())
        if self._has_replicas and (found := self.settings.replicas) is not None:
            self.work = found.work - self._work_before


def _tensors_in(value: object, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if type(value) is not torch.nn.Parameter and not value.is_nested:
            yield value
    elif depth <= _DEEPEST and isinstance(value, (list, tuple, Mapping)):
        for each in itertools.islice(value.values() if isinstance(value, Mapping) else value, _WIDEST):
            yield from _tensors_in(each, depth + 1)


def input_size(values: Iterable[object], depth: int = 0) -> int | None:
    """Returns how many elements the tensors among a call's arguments have, or None if one of them is split already."""
    size = 0
    for each in values:
        if isinstance(each, torch.Tensor):
            if type(each) is not torch.Tensor and tensor.is_split(each):
                return None
            size += each.numel()
        elif depth <= _DEEPEST and type(each) not in objects.SCALARS and not isinstance(each, torch.nn.Module):
            inner = each if isinstance(each, (list, tuple, dict)) else objects.namespace(each)
            parts = inner.values() if isinstance(inner, Mapping) else inner
            if (found := input_size(itertools.islice(parts, _WIDEST), depth + 1)) is None:
                return None
            size += found * max(1, len(inner) // _WIDEST)
    return size


def recent(found: Replicas) -> collections.deque[ModuleCall]:
    return found.state(_History).recent


def with_draws(found: Replicas) -> collections.deque[ModuleCall]:
    return found.state(_History).with_draws


def take_news(found: Replicas) -> bool:
    """Returns whether a call has trained on these replicas since this was last asked."""
    history = found.state(_History)
    has_news, history.has_news = history.has_news, False
    return has_news


def latest(among: Iterable[Replicas]) -> ModuleCall | None:
    return next((recent(each)[-1] for each in among if recent(each)), None)


def of_current_node(candidates: Sequence[ModuleCall]) -> ModuleCall | None:
    """Returns the call that has made the node which a backward pass is running."""
    number = autograd.current_node_number()
    return next((call for call in reversed(tuple(candidates)) if number is not None and number in call.nodes), None)
