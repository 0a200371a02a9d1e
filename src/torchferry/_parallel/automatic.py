"""`torchferry run --nprocs`: applies `parallel` to each outermost module that is called, and sums up at exit."""

import atexit
import functools
import os
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchferry import _context
from torchferry._compat import compiler
from torchferry._devices import accelerator
from torchferry._launch import devices
from torchferry._parallel import module as splitting
from torchferry._parallel import one_device, replica
from torchferry._parallel.replicas import Devices
from torchferry._parallel.report import SplitReport
from torchferry._pickling.pack_context import Route
from torchferry._sending import checked
from torchferry._workers.template import warming

_MOST_LINES = 20


@functools.cache
def _compiled_call(name: str, exact_random: bool) -> Callable[..., Any]:
    """Returns a compiled caller for one class. The compiler gives up on code with many variants, so none is shared."""

    def call(usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return usual(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=name)
    return torch.compile(call, options={"fallback_random": exact_random})


class Automatic:
    """The state of one `torchferry run --nprocs`. It stands aside if the script turns out to have ranks of its own."""

    def __init__(self, nprocs: int | None, device: str | None, *, exact_random: bool, compiles: bool) -> None:
        self._devices, self._exact_random = devices.choose(nprocs, device)[0], exact_random
        self._compiles = compiles
        #: The devices that the command was started with. The script may hide some of them from itself.
        self._visible = accelerator.visible(self._devices[0].type)
        self._pid, self._began = os.getpid(), time.perf_counter()
        self._adopted: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._reports: list[SplitReport] = []
        self._has_own_ranks = False

    def install(self) -> None:
        if _context.external_rank() is not None:
            self._leave_to_ranks()
        elif len(self._devices) > 1:
            splitting.install()
            one_device.show_one_device()
            _context.process.state(splitting.Adoption).adopt = self._adopt
            _context.process.state(checked.StartHook).before_start = self._before_start
            warming.prepare(replica.__name__)
            atexit.register(self._sum_up)
        elif self._compiles:
            splitting.install()
            _context.process.state(splitting.Adoption).adopt = self._adopt

    def _adopt(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        if os.getpid() != self._pid:
            return forward
        if len(self._devices) > 1 and id(splitting.inner(module)) not in self._adopted:
            self._make_parallel(splitting.inner(module))
        is_eager = splitting.inner(module) is module and not compiler.is_compiled_already(module, forward)
        if self._compiles and is_eager and next(module.parameters(), None) is not None:
            return functools.partial(_compiled_call(type(module).__qualname__, self._exact_random), forward)
        return forward

    def _make_parallel(self, module: nn.Module) -> None:
        if _context.has_group() and torch.distributed.get_world_size() > 1:
            self._leave_to_ranks()
        elif splitting.settings_of(module) is None and next(module.parameters(), None) is not None:
            self._adopted[id(module)] = module
            self._reports.append(splitting.register(module, self._beside, exact_random=self._exact_random))

    def _beside(self, own: torch.device) -> Devices | None:
        """Chooses the replicas' devices. They see the script's under the same numbers, and then those it has hidden."""
        if self._visible is None or own.type != self._devices[0].type or len(set(self._devices)) == 1:
            return splitting.beside(self._devices, own)
        variable, at_start = self._visible
        _, now = accelerator.visible(own.type) or self._visible
        names = list(dict.fromkeys([*now, *at_start]))
        others = [each for index in range(len(names)) if (each := torch.device(own.type, index)) != own]
        variables = () if names == now else ((variable, ",".join(names)),)
        return Devices((own, *others[: len(self._devices) - 1]), variables)

    def _before_start(self, obj: object, route: Route, *_: object) -> None:
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
        if route is Route.LAUNCH or "torchferry._dropins.spawn" in modules:
            self._leave_to_ranks()

    def _leave_to_ranks(self) -> None:
        if not self._has_own_ranks and _context.rank() == 0:
            print("torchferry: this script has ranks of its own, so --nprocs leaves it to them.", file=sys.stderr)
        self._has_own_ranks, _context.process.state(splitting.Adoption).adopt = True, None
        for module in list(self._adopted.values()):
            splitting.parallel(module, nprocs=1, device="cpu")

    def _sum_up(self) -> None:
        used = [each for each in self._reports if each.calls]
        if os.getpid() != self._pid or (self._has_own_ranks and not used):
            return
        share = sum(each.seconds for each in used) / (time.perf_counter() - self._began)
        lines = [f"torchferry: {share:.0%} of the run's time was in calls split over {len(self._devices)} processes."]
        lines += (f"  split: {each.name}, {each.calls:,} call{'s' if each.calls > 1 else ''}" for each in used)
        lines += (f"  whole: in {each.name}, because {why}" for each in self._reports for why in each.reasons)
        if len(lines) == 1:
            lines.append("  No module with parameters was called on a batch that could be shared out.")
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
        if any(each.has_fused_dropout for each in used):
            lines.append("  Dropout inside a fused kernel has drawn other numbers than on one device.")
        print(*lines, sep="\n", file=sys.stderr)
