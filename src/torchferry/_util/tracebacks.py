"""Takes a traceback apart into plain values, and makes one again in another process."""

import ast
import inspect
import traceback
import types

#: The file, line, function and module of each frame, outermost first.
Frames = list[tuple[str, int, str, str]]


def frames_of(entry: types.TracebackType | None) -> Frames:
    return [
        (frame.f_code.co_filename, line or 0, frame.f_code.co_name, str(frame.f_globals.get("__name__")))
        for frame, line in traceback.walk_tb(entry)
    ]


def rebuild(frames: Frames) -> types.TracebackType | None:
    entry = None
    for frame in reversed(frames):
        entry = _traceback_entry(*frame, entry)
    return entry


def _traceback_entry(
    file: str, line: int, function: str, module: str, inner: types.TracebackType | None
) -> types.TracebackType:
    """Returns one entry of a traceback, for a frame that seems to be at this line of this function.

    Python cannot construct a frame, so this compiles and runs an expression that returns its own. The expression has no
    columns, so that a printed traceback underlines nothing.
    """
    tree = ast.parse("here(), here().f_lasti", mode="eval")
    for node in ast.walk(tree):
        vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    code = compile(tree, file, "eval").replace(co_name=function)
    # The instruction must be a real one: IPython searches for it, without end.
    frame, instruction = eval(code, {"__name__": module, "here": inspect.currentframe}, {})
    return types.TracebackType(inner, frame, instruction, line)
