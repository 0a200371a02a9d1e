"""Lightning comes as four packages with the same layout and separate classes. This finds names in the one in use."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_FABRIC_OF = {
    "lightning.pytorch": "lightning.fabric",
    "lightning.fabric": "lightning.fabric",
    "pytorch_lightning": "lightning_fabric",
    "lightning_fabric": "lightning_fabric",
}


@dataclasses.dataclass(frozen=True)
class Package:
    name: str

    @classmethod
    def named_in(cls, module: str) -> Package | None:
        return next((cls(name) for name in _FABRIC_OF if module.startswith(f"{name}.")), None)

    @classmethod
    def of(cls, obj: object) -> Package | None:
        """The package of the nearest base class that comes from one."""
        return next(filter(None, (cls.named_in(str(base.__module__)) for base in type(obj).__mro__)), None)

    @property
    def fabric(self) -> Package:
        return Package(_FABRIC_OF[self.name])

    @property
    def is_fabric(self) -> bool:
        return self == self.fabric

    def __getitem__(self, path: str) -> Any:
        """What "module:name" is in this package."""
        module, _, name = path.partition(":")
        return getattr(importlib.import_module(f"{self.name}.{module}"), name)


def on_import(action: Callable[[Package], None]) -> None:
    """Calls `action` for each package once it is imported. Importing one that the user does not use costs seconds."""
    if not any(importlib.util.find_spec(name.partition(".")[0]) for name in _FABRIC_OF):
        raise ModuleNotFoundError(
            'torchferry.lightning needs Lightning: pip install "torchferry[lightning]", '
            "or pip install pytorch-lightning",
            name="lightning",
        )
    waiting = set()
    for name in _FABRIC_OF:
        if f"{name}.strategies" in sys.modules:
            action(Package(name))
        else:
            waiting.add(f"{name}.strategies")
    sys.meta_path.insert(0, _Watcher(waiting, action))


@dataclasses.dataclass(eq=False)
class _Watcher(importlib.abc.MetaPathFinder):
    waiting: set[str]
    action: Callable[[Package], None]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if name not in self.waiting:
            return None
        self.waiting.remove(name)  # or the search below would come back here
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.waiting.add(name)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self.action(Package(name.removesuffix(".strategies")))

            loader.exec_module = exec_module
        return spec
