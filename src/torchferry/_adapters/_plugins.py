"""Adapters that other packages ship, as entry points:

    [project.entry-points."torchferry.adapters"]
    "simulator.core.World" = "simulator.ferry:reduce_world"

The name says which type a reducer is for. So a plugin is imported only once an object of that type crosses, costs
nothing until then, and can break no other crossing.
"""

from __future__ import annotations

import dataclasses
import importlib.metadata
import warnings
from collections.abc import Iterator

from torchferry._transfer import registry
from torchferry._transfer.crossing import Crossing, Reduced, Refusal

GROUP = "torchferry.adapters"


@dataclasses.dataclass(frozen=True)
class Plugin:
    entry: importlib.metadata.EntryPoint

    def __call__(self, obj: object, crossing: Crossing) -> Reduced:
        try:
            return self.entry.load()(obj)
        except (Refusal, RecursionError):
            raise
        except Exception as error:
            # Left to pickle, it might arrive as a copy of what only the plugin knows must not be copied.
            raise Refusal(
                "unsupported",
                f"Its adapter, {_describe(self.entry)}, failed with {type(error).__name__}: {error}",
                "upgrade or remove that package, or put your own in its place with `torchferry.register(cls, reducer)`",
            ) from error


def _describe(entry: importlib.metadata.EntryPoint) -> str:
    return f"{entry.value} from {entry.dist.name}" if entry.dist else entry.value


def install() -> None:
    """Runs once in a process, and in a template once for all its workers."""
    for entry in _entries():
        if "." in entry.name:
            registry.adapters[entry.name] = registry.Adapter(Plugin(entry), always=True)
        else:
            warnings.warn(
                f"torchferry ignores the adapter {_describe(entry)}. Its entry point is named {entry.name!r}, "
                'and must be named after the type that it is for, as in "package.module.Class".',
                stacklevel=1,
            )


def _entries() -> Iterator[importlib.metadata.EntryPoint]:
    """Package by package, since `entry_points()` gives up at the first whose metadata is malformed."""
    # Backwards, so that the copy of a package that would be imported has the last word.
    for package in reversed(list(importlib.metadata.distributions())):
        try:
            if GROUP in (package.read_text("entry_points.txt") or ""):
                yield from package.entry_points.select(group=GROUP)
        except (TypeError, ValueError) as error:
            warnings.warn(f"torchferry cannot read the entry points of {package.name}: {error!r}", stacklevel=1)
