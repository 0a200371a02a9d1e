"""argparse's parsers and actions."""

from typing import Any

from torchferry._adapters._parts import LazyModule
from torchferry._compat.python_pickling import new_object
from torchferry._pickling.pack_context import PackContext, Reduced, filled
from torchferry._pickling.registry import adapter

argparse = LazyModule("argparse")


@adapter("argparse.Action", "argparse._ActionsContainer", in_forks=None)
def reduce_parser_part(part: Any, ctx: PackContext) -> Reduced:
    """Keeps `argparse.SUPPRESS` the same object, since argparse compares that string by identity.

    With a copy of it, `help` would turn up among the parsed arguments.
    """
    suppressed = [name for name, value in vars(part).items() if value is argparse.SUPPRESS]
    return filled(new_object, (type(part),), _fill, (vars(part), suppressed))


def _fill(part: Any, both: tuple[dict[str, object], list[str]]) -> None:
    state, suppressed = both
    vars(part).update(state | dict.fromkeys(suppressed, argparse.SUPPRESS))
