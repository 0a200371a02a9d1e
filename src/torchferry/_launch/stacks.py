"""Finds out where ranks are, shows their stacks as text, and tells which of them are waiting for others."""

import os
import re
import signal
import sys
import traceback
from collections.abc import Mapping

import torch

from torchferry._compat import distributed
from torchferry._launch.protocol import Position, Stack

#: Has `faulthandler` dump a local rank's stacks. A process that has no handler yet ignores this signal.
SIGNAL: int | None = getattr(signal, "SIGURG", None)
_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_DISTRIBUTED = os.path.join(os.path.dirname(torch.__file__), "distributed", "")
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def position(thread: int) -> Position:
    """Returns where `thread` of this process is now."""
    calls = traceback.walk_stack(sys._current_frames()[thread])
    stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in calls]
    return Position(stack[::-1], distributed.collectives_entered())


def render(stack: Stack) -> str:
    """Returns a stack as text with its source lines, from the point where the user's code begins."""
    ours = [index for index, (file, *_) in enumerate(stack) if file.startswith(_OURS + "_launch")]
    frames = (stack[ours[-1] + 1 :] or stack[-1:]) if ours else stack
    return "".join(traceback.StackSummary.from_list([(*frame, None) for frame in frames]).format())


def take_dump(fd: int) -> Stack:
    """Reads and empties a file that `faulthandler` writes to. Returns the crashed thread's stack, or the main one's."""
    with open(fd, "r+b", buffering=0, closefd=False) as file:
        file.seek(0)
        text = file.read().decode(errors="replace")
        file.truncate(file.seek(0))
    threads = [part for part in re.split(r"\n(?=(?:Current t|T)hread 0x)", "\n" + text) if _FRAME.search(part)]
    crashed = [part for part in threads if part.startswith("Current") and "Fatal Python error" in text]
    frames = _FRAME.findall((crashed or threads or [""])[-1])  # The main thread is listed last.
    return [(_unescape(file), int(line), _unescape(function)) for file, line, function in reversed(frames)]


def _unescape(text: str) -> str:
    """Undoes `faulthandler`'s escaping, except on Windows, where a path's backslashes would be taken for escapes."""
    return text.encode().decode("unicode_escape", "replace") if os.sep == "/" else text


def collective(stack: Stack) -> str | None:
    """Returns the name of the collective that a stack ends in, or None if it ends elsewhere."""
    return stack[-1][2] if stack and stack[-1][0].startswith(_DISTRIBUTED) else None


def waiting(positions: Mapping[int, Position]) -> list[int]:
    """Returns the ranks that are in a collective.

    Under NCCL a collective returns at once, and the stack does not show it. So a rank also counts if it has entered a
    collective that another rank has not.
    """
    fewest = min(position.collectives for position in positions.values())
    return [rank for rank, at in positions.items() if collective(at.stack) or at.collectives > fewest]
