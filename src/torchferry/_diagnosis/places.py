"""Names places in the source for a report, in the form `render.py:14`."""

import inspect
import os
import traceback
import types
from typing import Any

_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_CODE_OF: dict[type, str] = {
    types.FunctionType: "__code__",
    types.FrameType: "f_code",
    types.GeneratorType: "gi_code",
    types.CoroutineType: "cr_code",
    types.AsyncGeneratorType: "ag_code",
}


def place(file: str, line: int | None) -> str:
    """Returns `file:line`, with the file relative to the working directory or to `site-packages`."""
    try:
        file = file.removeprefix(os.path.join(os.getcwd(), ""))
    except FileNotFoundError:  # the working directory was deleted
        return f"{file}:{line}"
    return f"{file.rpartition(f'site-packages{os.sep}')[2]}:{line}"


def of_code(obj: Any) -> str:
    """Returns where a class, a function, or the code of a generator or a frame is defined. Returns "" for all else."""
    cls = type(obj)
    if issubclass(cls, type):
        return _of_class(obj)
    if cls not in _CODE_OF:
        return ""
    code = getattr(obj, _CODE_OF[cls])
    return place(code.co_filename, code.co_firstlineno)


def _of_class(cls: type) -> str:
    try:
        return place(inspect.getsourcefile(cls) or inspect.getfile(cls), inspect.getsourcelines(cls)[1])
    except Exception:  # in a notebook, only its methods know their cell
        return next((of_code(member) for member in vars(cls).values() if type(member) is types.FunctionType), "")


def foreign_frames(error: BaseException) -> list[tuple[types.FrameType, int]]:
    """Returns the frames of `error` that are not torchferry's, outermost first."""
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in frames if not frame.f_code.co_filename.startswith(_OURS)]


def of_error(error: BaseException) -> str:
    """Returns the error's outermost line outside torchferry, such as a line of the user's `__getstate__`."""
    return next((place(frame.f_code.co_filename, line) for frame, line in foreign_frames(error)), "")
