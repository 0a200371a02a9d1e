"""Runs a PyTorch script for one device on several, and sends workers what pickle refuses.

Each public name is imported on first use, so `import torchferry` changes nothing and does not import torch. In
IPython alone, it asks to be called after each cell, to warm the template once the notebook has imported torch.
"""

import importlib
import sys

from torchferry._version import VERSION as __version__

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest of this import
if TYPE_CHECKING:
    from torchferry._adapters.rebuilding import per_process, rebuildable
    from torchferry._context import device, local_rank, rank, world_size
    from torchferry._data import gather, shard, to_device
    from torchferry._ddp import ddp
    from torchferry._diagnosis import CrossingError, Entry, Report, Size, explain
    from torchferry._dropins.context import get_context
    from torchferry._dropins.install import install, uninstall
    from torchferry._dropins.spawn import spawn
    from torchferry._launch.failures import RankError
    from torchferry._launch.keep.handles import Handle
    from torchferry._launch.launch import launch
    from torchferry._launch.ranks import Ranks
    from torchferry._parallel.functions.rowwise import rowwise
    from torchferry._parallel.module import parallel
    from torchferry._parallel.summaries import Summary, summary
    from torchferry._pickling.pack_context import Refusal
    from torchferry._pickling.registry import register
    from torchferry._sending.dumps import dumps, loads
    from torchferry._sending.proxy import proxy
    from torchferry._util.user_warnings import FerryWarning, NotSplitWarning, WriteBackWarning
    from torchferry._workers.template.warming import warm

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

__all__ = [
    "CrossingError",
    "Entry",
    "FerryWarning",
    "Handle",
    "NotSplitWarning",
    "RankError",
    "Ranks",
    "Refusal",
    "Report",
    "Size",
    "Summary",
    "WriteBackWarning",
    "__version__",
    "ddp",
    "device",
    "dumps",
    "explain",
    "gather",
    "get_context",
    "install",
    "launch",
    "loads",
    "local_rank",
    "parallel",
    "per_process",
    "proxy",
    "rank",
    "rebuildable",
    "register",
    "rowwise",
    "shard",
    "spawn",
    "summary",
    "to_device",
    "uninstall",
    "warm",
    "world_size",
]

if not TYPE_CHECKING:  # a type checker that saw this function would accept any misspelt name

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
