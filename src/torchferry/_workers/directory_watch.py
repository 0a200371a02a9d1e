"""In the template: notices that an import would go otherwise in the caller's present working directory.

matplotlib, for one, looks there for a `matplotlibrc`. Most libraries do not look, and `os.chdir` then costs nothing.
"""

import builtins
import contextlib
import functools
import io
import itertools
import os
import pkgutil
import stat
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torchferry._compat import cpython
from torchferry._util.objects import module_of

#: An audit hook would miss `stat` and `getcwd`, and would slow each worker for good.
_WATCHED = (
    *itertools.product([os, *cpython.PATHLIB_ACCESSORS], ["getcwd", "stat", "listdir", "scandir"]),
    *itertools.product([io, builtins, *cpython.PATHLIB_ACCESSORS], ["open"]),
    (os, "lstat"),
)
#: These ask for the directory, but only to print paths or to name a folder for debugging.
_INDIFFERENT = frozenset({"torch", "torchferry", "transformers", "rich", "multiprocess", *sys.stdlib_module_names})


class DirectoryWatch:
    def __init__(self) -> None:
        #: The relative paths that imports have looked up, and what each led to once the import was over.
        self._paths: dict[str, object] = {}
        self._spies = [(owner, name, _Spy(getattr(owner, name))) for owner, name in _WATCHED]

    def changed_path(self, directory: str) -> str | None:
        return next(
            (path for path, was in self._paths.items() if _identity(os.path.join(directory, path)) != was), None
        )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        read, written = set[str](), set[str]()

        def record(path: object = ".", mode: object = "r", /, *_: object, **options: object) -> None:
            path = options.get("file", options.get("path", path))
            if isinstance(path, (str, os.PathLike)) and not os.path.isabs(path) and _caller() not in _INDIFFERENT:
                (written if set(str(options.get("mode", mode))) & set("wax+") else read).add(os.fsdecode(path))

        for owner, name, spy in self._spies:
            spy.record = record
            _exchange(owner, name, spy.function, spy)
        try:
            yield
        finally:
            for owner, name, spy in self._spies:
                spy.record = None
                _exchange(owner, name, spy, spy.function)
        # A log file changes all the time. What counts is that it is in this directory.
        for path in (read - written) | ({"."} if written else set()):
            self._paths.setdefault(path, _identity(path))


class _Spy:
    """Passes for the function, as in `os.stat in os.supports_fd`. A library may keep it after the import."""

    def __init__(self, function: Any) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.record: Callable[..., None] | None = None

    def __call__(self, *args: object, **options: object) -> object:
        if self.record is not None:
            self.record(*args, **options)
        return self.function(*args, **options)

    def __eq__(self, other: object) -> bool:
        return bool(self.function == other)

    def __hash__(self) -> int:
        return hash(self.function)

    def __reduce__(self) -> tuple[object, ...]:
        return pkgutil.resolve_name, (f"{module_of(self.function)}:{self.function.__name__}",)


def _exchange(owner: object, name: str, old: object, new: object) -> None:
    if getattr(owner, name) is old:  # or a library has put its own in that place
        setattr(owner, name, new)


def _caller() -> str:
    """The package whose code has made the call, perhaps through functions of the standard library."""
    frame: FrameType | None = sys._getframe(3)
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in sys.stdlib_module_names or frame.f_code.co_name == "<module>":
            break
        frame = frame.f_back
    return package


def _identity(path: str) -> object:
    """A folder stays the same while files come and go in it."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return os.path.realpath(path), stat.S_ISDIR(status.st_mode) or (status.st_mtime_ns, status.st_size)
