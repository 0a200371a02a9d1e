"""Where work has run on one device, for `NotSplitWarning` and for `summary`."""

from __future__ import annotations

import collections
import dataclasses
import linecache
import os
import sys
import warnings
from types import FrameType
from typing import NamedTuple

from torchferry._graph import ownership
from torchferry._util.user_warnings import NotSplitWarning, warn

#: Making an element whole, computing it on one device and sharing it out again costs about this many split ones.
_WHOLE_COST = 10
#: A place gets a warning if it costs this share of a call's split work.
_NOTICEABLE = 0.05

NEEDS_ROWS = "`{}` needs all the rows at once"
IS_NESTED = "`{}` has a nested tensor, which cannot be split"
HAS_NO_RULE = "torchferry has no rule to split `{}`"
IS_ONE_GRAPH = "a compiled graph has control flow, a kernel of its own or sizes that depend on its data"
NEEDS_MEMORY = (
    "`{}` needs the whole tensor in one device's memory. "
    "If the function that it is for treats each row by itself, decorate that with @torchferry.rowwise"
)
IS_ELSEWHERE = "it computes on {}, which is not one of the devices that were chosen"
IS_ALONE = "the job has lost a replica"
HAS_NO_BATCH = "`{}` has found no batch to share out"
IS_TOO_SMALL = "its calls are too small to gain from more processes"


def innermost_frame() -> FrameType | None:
    """Returns the innermost frame of the user's code, unless a library's `forward` is further in."""
    frame: FrameType | None = sys._getframe(1)
    chosen = None
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("torch.", "torchferry.", "contextlib")):
            if ownership.is_users(module) or frame.f_code.co_name == "forward":
                return frame
            chosen = chosen or frame
        frame = frame.f_back
    return chosen


class Place(NamedTuple):
    reason: str
    file: str
    line: int
    module: str

    @staticmethod
    def here(reason: str) -> Place:
        chosen = innermost_frame()
        if chosen is None:  # native code has begun this thread
            return Place(reason, "<backward>", 0, "torch.autograd")
        return Place(reason, chosen.f_code.co_filename, chosen.f_lineno, str(chosen.f_globals.get("__name__")))

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def where(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" + (f": {self.source}" if self.source else "")

    def __str__(self) -> str:
        why, _, fix = self.reason.partition(". ")
        return f"{why}, at {self.where}" + (f"\n{fix}." if fix else "")


@dataclasses.dataclass(eq=False)
class SplitReport:
    """What has become of one module's calls."""

    #: The name of the module's class, and that of the user's variable for it, which is looked up at the first call.
    name: str
    variable: str | None = None
    #: The calls that have shared out any work, and those that were left whole as too small, with their work.
    calls: int = 0
    small_calls: int = 0
    small_work: int = 0
    #: The work that has run on one device, by its place or its reason.
    whole_work: collections.Counter[Place | str] = dataclasses.field(default_factory=collections.Counter)
    #: What the user has been warned of.
    reasons: set[Place | str] = dataclasses.field(default_factory=set)
    #: Whether a fused kernel has drawn its dropout, which is then not one device's.
    has_fused_dropout: bool = False

    def add_whole(self, reason: str, work: int) -> None:
        self.whole_work[Place.here(reason)] += work

    def note_whole(self, places: dict[Place, int], work: int, *, is_backward: bool = False) -> None:
        """Notes how many elements were made whole at each place, and warns once if that is much beside `work`."""
        # An operator reads each of them, and writes about as many.
        self.whole_work.update({place: 2 * elements for place, elements in places.items()})
        # What runs whole in a forward pass does so again in its backward pass, which is no news.
        if is_backward and self.reasons:
            return
        for place, elements in places.items():
            if _WHOLE_COST * elements >= _NOTICEABLE * work:
                self.warn(place, "backward pass" if is_backward else "work")

    def warn(self, place: Place, part: str = "work") -> None:
        if place not in self.reasons:
            self.reasons.add(place)
            message = f"Some of the {part} of `{self.name}` runs on one device, because {place}"
            warnings.warn_explicit(message, NotSplitWarning, place.file, place.line, place.module)

    def note_all(self, reason: str) -> None:
        """Warns once of a reason for which none of a call is split."""
        if reason not in self.reasons:
            self.reasons.add(reason)
            self.whole_work[reason] += 0
            warn(f"`{self.name}` runs on one device, because {reason}.", NotSplitWarning)
