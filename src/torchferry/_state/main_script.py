"""The rule for the main script: whether workers run its top level, and which names that gives them."""

import ast
import dataclasses
import functools
import marshal
import pathlib
import sys
import threading
import traceback
import types

from torchferry import _context
from torchferry._compat import bytecode
from torchferry._state import destination
from torchferry._state.inference import sources
from torchferry._util import objects


@dataclasses.dataclass(frozen=True)
class Script:
    #: The code that this process is running, marshalled. The file may be edited while it runs.
    code: bytes
    #: The names that a worker has once it has run the top level.
    top_level: frozenset[str]
    #: The names that the guarded block or a function may have bound to another object than the top level does.
    rebound: frozenset[str]
    #: Those of them that a statement outside any function binds.
    rebound_by_script: frozenset[str]


@dataclasses.dataclass
class ScriptDecisions:
    """Holds what this process has decided about its main script."""

    #: In a worker, its parent's answer to `current`.
    inherited: tuple[Script | None, ...] = ()
    #: The answer when the last worker was started, which holds for the messages to it.
    at_last_start: tuple[Script | None, ...] = ()
    #: Set once a worker was started from outside the guard. A worker that ran the top level would start one too.
    started_unguarded: bool = False


def decisions() -> ScriptDecisions:
    return _context.process.state(ScriptDecisions)


def inherit(script: Script | None) -> None:
    """Has a new worker take on its parent's answer to `current`."""
    decisions().inherited = (script,)


def current(*, starting: bool) -> Script | None:
    """The script whose top level workers run, or None if `__main__` crosses by value."""
    decided = decisions()
    if decided.inherited:
        return decided.inherited[0]
    if (receivers := destination.current()) is None:
        return _decide(decided, starting)
    if not (first := receivers.state(_FirstAnswer)):
        first.append(_decide(decided, starting))
    return first[0]


class _FirstAnswer(list[Script | None]):
    """Keeps the decision with which some workers were started. It holds for as long as they live."""


def never_run_in(receivers: destination.Destination) -> None:
    receivers.state(_FirstAnswer).append(None)


def _decide(decided: ScriptDecisions, starting: bool) -> Script | None:
    if not starting and decided.at_last_start:
        return decided.at_last_start[0]
    frames = _main_frames()
    found = None
    if frames and not decided.started_unguarded:
        found = _read(frames[-1].f_code, frames[-1].f_lineno)
    if starting:
        decided.started_unguarded = found is None and bool(frames)
        decided.at_last_start = (found,)
    return found


def _main_frames() -> list[types.FrameType]:
    """Returns the main script's frames on the main thread, its top level last."""
    main = vars(sys.modules["__main__"])
    # multiprocessing leaves a package's `__main__.py` alone too: few of them have a guard.
    if getattr(main.get("__spec__"), "name", "").rpartition(".")[2] == "__main__":
        return []
    thread = threading.main_thread().ident or 0
    frames = [frame for frame, _ in traceback.walk_stack(sys._current_frames().get(thread)) if frame.f_globals is main]
    return frames if frames and frames[-1].f_code.co_filename == main.get("__file__") else []


@functools.cache
def _parse(code: types.CodeType) -> ast.Module | None:
    try:
        tree = ast.parse(pathlib.Path(code.co_filename).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None
    return tree if compile(tree, code.co_filename, "exec", dont_inherit=True) == code else None


@functools.cache
def _read(code: types.CodeType, line: int) -> Script | None:
    tree = _parse(code)
    if tree is None or not bytecode.is_readable():
        return None
    guarded = {n for each in sources.guarded(tree) for n in range(sources.first_line(each), (each.end_lineno or 0) + 1)}
    if line not in guarded:
        return None
    stores = list(bytecode.names_bound(code))
    top_level = {name for name, at in stores if at not in guarded}
    for node in sources.same_scope(tree.body):
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*" and node.lineno not in guarded:
            values = objects.namespace(sys.modules.get(node.module or ""))
            top_level.update(values.get("__all__") or (name for name in values if not name.startswith("_")))
    rebound = {name for name, at in stores if at in guarded or at > line}
    declared = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    sources.text_of(code.co_filename)  # keeps the text, in case the file is edited later
    return Script(marshal.dumps(code), frozenset(top_level), frozenset(rebound | declared), frozenset(rebound))
