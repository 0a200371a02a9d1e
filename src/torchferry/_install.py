"""`install`: routes the `spawn` and `forkserver` start methods, and the frameworks, through torchferry."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.abc
import multiprocessing.context
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from torchferry._crossing import checked
from torchferry._workers import channels, context, state

#: Sets an attribute until `uninstall`.
Patch = Callable[[object, str, object], None]

#: For each module: the "module:function" to call as `function(module, patch)`, once the user has imported it.
_TAKEOVERS = {
    "torch": f"{__name__}:_take_over_spawn",
    "lightning.pytorch.strategies": "torchferry.lightning._strategy:take_over_spawn",
    "lightning.fabric.strategies": "torchferry.lightning._strategy:take_over_spawn",
    "pytorch_lightning.strategies": "torchferry.lightning._strategy:take_over_spawn",
    "lightning_fabric.strategies": "torchferry.lightning._strategy:take_over_spawn",
    "lightning.pytorch.trainer.connectors.accelerator_connector": "torchferry.lightning._strategy:take_over_auto",
    "lightning.fabric.connector": "torchferry.lightning._strategy:take_over_auto",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "torchferry.lightning._strategy:take_over_auto",
    "lightning_fabric.connector": "torchferry.lightning._strategy:take_over_auto",
}

_undo: contextlib.ExitStack | None = None
_MISSING = object()


class Installation:
    """What `install` returns. Call `undo`, or use it in a `with` statement."""

    def undo(self) -> None:
        uninstall()

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *_: object) -> None:
        uninstall()


def install(*, unsendable: checked.Unsendable = "error") -> Installation:
    """Has `multiprocessing`, torch, Lightning and accelerate start their workers through torchferry.

    `fork` is left alone. Calling it again changes only `unsendable`.
    """
    global _undo
    checked.check_unsendable(unsendable)
    if _undo is None:
        _undo = contextlib.ExitStack()
        _take_over_multiprocessing()
        watcher = _AfterImport()
        sys.meta_path.insert(0, watcher)
        _undo.callback(lambda: watcher in sys.meta_path and sys.meta_path.remove(watcher))
        for name in _TAKEOVERS.keys() & sys.modules.keys():
            _take_over(name)
    _patch(context, "unsendable", unsendable)
    _patch(state, "repeated_in_workers", [functools.partial(install, unsendable=unsendable)])
    return Installation()


def uninstall() -> None:
    """Undoes `install`. Workers that are running are not affected."""
    global _undo
    if _undo is not None:
        undo, _undo = _undo, None
        undo.close()


def _patch(owner: object, name: str, value: object) -> None:
    assert _undo is not None
    old = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    _undo.callback(lambda: delattr(owner, name) if old is _MISSING else setattr(owner, name, old))


def _take_over_multiprocessing() -> None:
    for method in {"spawn", "forkserver"}.intersection(multiprocessing.get_all_start_methods()):
        stock: Any = type(multiprocessing.get_context(method))
        _patch(stock.Process, "_Popen", staticmethod(context.start_process))
        for name, factory in vars(channels.Factories).items():
            if not name.startswith("_"):
                _patch(stock, name, factory)


def _take_over_spawn(module: ModuleType, patch: Patch) -> None:
    from torchferry._workers.spawn import spawn

    # torch's `spawn` looks this name up at each call, so it is taken over even where it was imported earlier.
    patch(sys.modules["torch.multiprocessing.spawn"], "start_processes", spawn)
    patch(module.multiprocessing, "start_processes", spawn)


def _take_over(name: str) -> None:
    module, _, function = _TAKEOVERS[name].partition(":")
    getattr(importlib.import_module(module), function)(sys.modules[name], _patch)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Takes a framework over when the user imports it, so that `install` need not import any."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if name not in _TAKEOVERS:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                if _undo is not None:
                    _take_over(name)

            loader.exec_module = exec_module
        return spec
