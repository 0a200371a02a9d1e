"""Warnings that point at the user's line."""

import inspect
import warnings
from collections.abc import Sequence

from torchferry._util import credentials

_LISTED = 8


class FerryWarning(UserWarning):
    """The category of every warning that torchferry gives.

    Example:
        ```python
        warnings.simplefilter("error", torchferry.FerryWarning)  # also in the ranks
        ```
    """

    __module__ = "torchferry"


class NotSplitWarning(FerryWarning):
    """A noticeable part of a parallel module's work runs on one device. The numbers are right, but it is slower."""

    __module__ = "torchferry"


class WriteBackWarning(FerryWarning):
    """The ranks changed something, and the caller has not got that change, or has only rank 0's.

    Ignore this category where you mean the ranks to work on copies and throw them away.
    """

    __module__ = "torchferry"


def warn(message: str, category: type[FerryWarning] = FerryWarning) -> None:
    """Gives a warning at the nearest line of the stack that is not torchferry's, with any credentials hidden."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("torchferry.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(credentials.hidden(message), category, stacklevel=level)


def listed(lines: Sequence[str]) -> str:
    """Returns the first few of `lines` for the end of a message, each indented on a line of its own."""
    shown = list(lines[:_LISTED])
    if len(lines) > _LISTED:
        shown.append(f"and {len(lines) - _LISTED} more")
    return "".join(f"\n  {credentials.hidden(line)}" for line in shown)


def named_ranks(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(map(str, ranks))}"
