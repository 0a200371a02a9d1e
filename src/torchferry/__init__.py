"""Runs a PyTorch script for one device on several, and sends workers what pickle refuses.

Each public name is imported on first use, so `import torchferry` changes nothing and does not import torch. In
IPython alone, it asks to be called after each cell, to warm the template once the notebook has imported torch.
"""

import importlib
import sys

from torchferry import _version

__version__ = _version.VERSION

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest of this import
if TYPE_CHECKING:  # `as` tells a type checker that the name is public
    from torchferry._adapters.rebuilding import per_process as per_process
    from torchferry._adapters.rebuilding import rebuildable as rebuildable
    from torchferry._context import device as device
    from torchferry._context import local_rank as local_rank
    from torchferry._context import rank as rank
    from torchferry._context import world_size as world_size
    from torchferry._data import gather as gather
    from torchferry._data import shard as shard
    from torchferry._data import to_device as to_device
    from torchferry._ddp import ddp as ddp
    from torchferry._diagnosis import CrossingError as CrossingError
    from torchferry._diagnosis import Entry as Entry
    from torchferry._diagnosis import Report as Report
    from torchferry._diagnosis import Size as Size
    from torchferry._diagnosis import explain as explain
    from torchferry._dropins.context import get_context as get_context
    from torchferry._dropins.install import install as install
    from torchferry._dropins.install import uninstall as uninstall
    from torchferry._dropins.spawn import spawn as spawn
    from torchferry._launch.failures import RankError as RankError
    from torchferry._launch.keep.handles import Handle as Handle
    from torchferry._launch.launch import launch as launch
    from torchferry._launch.ranks import Ranks as Ranks
    from torchferry._parallel.functions.rowwise import rowwise as rowwise
    from torchferry._parallel.module import parallel as parallel
    from torchferry._parallel.summaries import Summary as Summary
    from torchferry._parallel.summaries import summary as summary
    from torchferry._pickling.pack_context import Refusal as Refusal
    from torchferry._pickling.registry import register as register
    from torchferry._sending.dumps import dumps as dumps
    from torchferry._sending.dumps import loads as loads
    from torchferry._sending.proxy import proxy as proxy
    from torchferry._util.user_warnings import FerryWarning as FerryWarning
    from torchferry._util.user_warnings import NotSplitWarning as NotSplitWarning
    from torchferry._util.user_warnings import WriteBackWarning as WriteBackWarning
    from torchferry._workers.template.warming import warm as warm

_MODULES = {
    "_adapters.rebuilding": ("per_process", "rebuildable"),
    "_sending.dumps": ("dumps", "loads"),
    "_sending.proxy": ("proxy",),
    "_data": ("gather", "shard", "to_device"),
    "_ddp": ("ddp",),
    "_diagnosis": ("CrossingError", "Entry", "Report", "Size", "explain"),
    "_dropins.install": ("install", "uninstall"),
    "_launch.failures": ("RankError",),
    "_launch.keep.handles": ("Handle",),
    "_launch.launch": ("launch",),
    "_launch.ranks": ("Ranks",),
    "_context": ("device", "local_rank", "rank", "world_size"),
    "_parallel.module": ("parallel",),
    "_parallel.functions.rowwise": ("rowwise",),
    "_parallel.summaries": ("Summary", "summary"),
    "_pickling.pack_context": ("Refusal",),
    "_pickling.registry": ("register",),
    "_util.user_warnings": ("FerryWarning", "NotSplitWarning", "WriteBackWarning"),
    "_dropins.context": ("get_context",),
    "_dropins.spawn": ("spawn",),
    "_workers.template.warming": ("warm",),
}

# A type checker cannot work out this `__all__`, and if it saw `__getattr__` it would accept any misspelt name.
if not TYPE_CHECKING:
    __all__ = sorted(["__version__", *(name for names in _MODULES.values() for name in names)])

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                from torchferry._util.collection import gc_paused

                with gc_paused():  # a collection would go through all of torch, and double the time
                    globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def _after_cell(result: object) -> None:
    if "torch" in sys.modules:
        importlib.import_module(f"{__name__}._workers.template.warming").after_cell()


if _shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
    _shell.events.register("post_run_cell", _after_cell)
