"""Has the template import what Lightning imports only as it runs, which every rank of every call would do again."""

import sys
from collections.abc import Callable

from torchferry import _context
from torchferry._compat.lightning import Package
from torchferry._workers import warming

#: Packages whose modules are safe to import early. What the user's own code imports late, it may have reasons to.
_TRUSTED = frozenset(
    {
        *("torch", "torchferry", "torchmetrics", "numpy", "tensorboard", "tqdm", "rich", "fsspec", "yaml"),
        *("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"),
        *sys.stdlib_module_names,
    }
)


class LateImports(dict[str, None]):
    """The modules that the ranks of earlier calls imported as they ran, in that order."""


def watch() -> Callable[[], list[str]]:
    """In a rank: returns a function that lists the imports made from now on."""
    before = set(sys.modules)
    return lambda: [name for name in list(sys.modules) if name not in before and name.partition(".")[0] in _TRUSTED]


def remember(modules: list[str]) -> None:
    _context.process.state(LateImports).update(dict.fromkeys(modules))


def before_launch(package: Package) -> None:
    warming.warm(package.name, *_context.process.state(LateImports))
