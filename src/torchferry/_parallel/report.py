"""Where work has run on one device, for `NotSplitWarning` and for the summary of `torchferry run`."""

from __future__ import annotations

import dataclasses
import linecache
import os
import sys
import warnings
from types import FrameType
from typing import NamedTuple

import torch

from torchferry._graph import ownership
from torchferry._util.user_warnings import NotSplitWarning, warn

#: Making an element whole, computing it on one device and sharing it out again costs about this many split ones.
WHOLE_COST = 10
#: A place gets a warning if it costs this share of a call's split work.
_NOTICEABLE = 0.05

NEEDS_ROWS = "`{}` needs all the rows at once"
HAS_NO_RULE = "torchferry has no rule to split `{}`"
IS_ONE_GRAPH = "a compiled graph has control flow, a kernel of its own or sizes that depend on its data"
NEEDS_MEMORY = "`{}` needs the whole tensor in one device's memory"


class Place(NamedTuple):
    reason: str
    file: str
    line: int
    module: str

    @staticmethod
    def here(reason: str) -> Place:
        """Returns the innermost line of the user's code, unless a library's `forward` is further in."""
        frame: FrameType | None = sys._getframe(1)
        chosen = None
        while frame is not None:
            module = str(frame.f_globals.get("__name__"))
            if not module.startswith(("torch.", "torchferry.", "contextlib")):
                chosen = chosen or frame
                if ownership.is_users(module) or frame.f_code.co_name == "forward":
                    chosen = frame
                    break
            frame = frame.f_back
        if chosen is None:  # native code has begun this thread
            return Place(reason, "<backward>", 0, "torch.autograd")
        return Place(reason, chosen.f_code.co_filename, chosen.f_lineno, str(chosen.f_globals.get("__name__")))

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.reason}, at {os.path.basename(self.file)}:{self.line}" + (f": {text}" if text else "")


@dataclasses.dataclass
class SplitReport:
    """What has become of one module's calls."""

    name: str
    #: The calls that have shared out any work, and the time that they and their backward passes have taken.
    calls: int = 0
    seconds: float = 0.0
    #: The reasons why parts of the module have run whole, as an ordered set.
    reasons: dict[Place | str, None] = dataclasses.field(default_factory=dict)
    #: Whether a fused kernel has drawn its dropout, which is then not one device's.
    has_fused_dropout: bool = False

    def note_whole(self, places: dict[Place, int], work: int, *, is_backward: bool = False) -> None:
        """Warns once of each place that is noticeable beside so much split work."""
        # What runs whole in a forward pass does so again in its backward pass, which is no news.
        if is_backward and self.reasons:
            return
        for place, cost in places.items():
            if cost >= _NOTICEABLE * work and place not in self.reasons:
                self.reasons[place] = None
                part = "backward pass" if is_backward else "work"
                message = f"Some of the {part} of `{self.name}` runs on one device, because {place}"
                warnings.warn_explicit(message, NotSplitWarning, place.file, place.line, place.module)

    def note_device(self, device: torch.device) -> None:
        reason = f"it computes on {device}, which is not one of the devices that were chosen"
        if reason not in self.reasons:
            self.reasons[reason] = None
            warn(f"`{self.name}` runs on one device, because {reason}.", NotSplitWarning)
