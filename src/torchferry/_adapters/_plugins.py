"""Adapters that other packages ship, as entry points:

    [project.entry-points."torchferry.adapters"]
    "simulator.core.World" = "simulator.ferry:reduce_world"

    [project.entry-points."torchferry.state"]
    "simulator.core" = "simulator.ferry:carry_settings"

The name says which type a reducer is for, or which module's state a hook carries. So a plugin is imported only once an
object of that type crosses, costs nothing until then, and can break no other crossing.
"""

import functools
import importlib.metadata
from typing import Any

from torchferry._adapters import library_state
from torchferry._pickling import registry
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal
from torchferry._util.user_warnings import warn

GROUP, STATE_GROUP = "torchferry.adapters", "torchferry.state"


def _reduce_with(entry: importlib.metadata.EntryPoint, obj: object, ctx: PackContext) -> Reduced:
    """Calls the reducer that an entry point names, and so loads it only when it is first needed."""
    try:
        return entry.load()(obj)
    except (Refusal, RecursionError):
        raise
    except Exception as error:
        # There is no falling back on pickle, which might copy what only the plugin knows must not be copied.
        raise Refusal(
            "unsupported",
            f"Its adapter, {_describe(entry)}, failed with {type(error).__name__}: {error}",
            "upgrade or remove that package, or put your own in its place with `torchferry.register(cls, reducer)`",
        ) from error


def _state_of(entry: importlib.metadata.EntryPoint) -> Any:
    return entry.load()()


def _describe(entry: importlib.metadata.EntryPoint) -> str:
    return f"{entry.value} from {entry.dist.name}" if entry.dist else entry.value


def install() -> None:
    """Registers the entry points without loading them.

    It runs once in a process, or in a template for all its forks.
    """
    entries = importlib.metadata.entry_points()
    for entry in entries.select(group=STATE_GROUP):
        library_state.HOOKS[entry.name] = functools.partial(_state_of, entry)
    for entry in entries.select(group=GROUP):
        if "." in entry.name:
            registry.adapter(entry.name, always=True)(functools.partial(_reduce_with, entry))
        else:
            warn(
                f"torchferry ignores the adapter {_describe(entry)}. Its entry point is named {entry.name!r}, "
                'and must be named after the type that it is for, as in "package.module.Class".'
            )
