"""Lightning comes as four packages with the same layout and separate classes. This finds names in the one in use."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from torchferry._util import import_hooks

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
    """Calls `action` for each package once it is imported."""
    if not any(importlib.util.find_spec(name.partition(".")[0]) for name in _FABRIC_OF):
        raise ModuleNotFoundError(
            "torchferry.lightning needs the extra torchferry[lightning]: pip install lightning, or pytorch-lightning",
            name="lightning",
        )
    modules = {f"{name}.strategies": Package(name) for name in _FABRIC_OF}
    import_hooks.watch(modules, lambda name: action(modules[name]))
