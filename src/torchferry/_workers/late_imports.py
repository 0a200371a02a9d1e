"""Learns which modules the ranks import only as they run, so that later ranks start with those imported."""

import itertools
import sys
from collections.abc import Callable, Iterable

from torchferry import _context

#: The packages that are safe to import early. Any other may be imported late for a reason.
_TRUSTED = frozenset(
    {
        *("torch", "torchferry", "torchmetrics", "numpy", "tensorboard", "tqdm", "rich", "fsspec", "yaml"),
        *("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"),
        *sys.stdlib_module_names,
    }
)


class LateImports(dict[str, None]):
    """The modules that earlier ranks imported as they ran. Every rank of every launch would import them again."""


def watch() -> Callable[[], list[str]]:
    """In a rank: returns a function that lists the trusted modules that are imported from now on."""
    count = len(sys.modules)

    def imported() -> list[str]:
        # Only the newest are read. In a fork, touching thousands of names would copy as many pages of memory.
        new = list(itertools.islice(reversed(sys.modules), max(0, len(sys.modules) - count)))
        return [name for name in reversed(new) if name.partition(".")[0] in _TRUSTED]

    return imported


def remember(modules: Iterable[str]) -> None:
    _context.process.state(LateImports).update(dict.fromkeys(modules))
