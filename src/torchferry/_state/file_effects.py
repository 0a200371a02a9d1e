"""Keeps a top level that runs again in a rank from acting on the caller's files a second time.

`log = open("results.txt", "w")` has run in the caller, which has written its results since. A second run would empty
the file, and `shutil.rmtree("output")` would delete the checkpoints. Leaving such statements out does not work, since
later ones need their values, and their text does not show them: the call may lie deep inside a library.

So the statements run, and the functions through which they reach files are intercepted. A file that exists is never
emptied, written to, moved or deleted. What is written to it goes to a scratch file, and reading it gives what the
caller has there. A new file is really made, because later statements may read it, and is removed when the rank ends
unless it has been used since or its statement depends on the rank.

A binary file that is opened with "r+b" may be too large to copy, and is often only read or mapped, as by
`numpy.memmap`. So it is the real file until the top level first writes to it, and is a copy from then until the top
level ends. On Linux, NumPy's mapping of it is copy-on-write for as long. A write through any other mapping, or through
a descriptor, is not seen.
"""

import atexit
import builtins
import contextlib
import functools
import inspect
import io
import linecache
import mmap
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
import types
import weakref
from collections.abc import Callable
from typing import Any

from torchferry._compat import cpython, import_hooks
from torchferry._graph import ownership
from torchferry._graph.variables import Variable
from torchferry._state.inference import per_rank
from torchferry._util import objects, pages
from torchferry._util.intercepting import intercept

#: These libraries write from C. Each function comes with the position and the name of its path.
_NATIVE_WRITERS: dict[str, list[tuple[str, int, str]]] = {
    "torch": [("save", 1, "f"), ("jit.save", 1, "f"), ("jit.RecursiveScriptModule.save", 1, "f")],
    "safetensors.torch": [("save_file", 1, "filename")],
    "safetensors.numpy": [("save_file", 1, "filename")],
    "pyarrow.parquet": [("ParquetWriter.__init__", 1, "where"), ("write_to_dataset", 1, "root_path")],
    "pandas": [("DataFrame.to_parquet", 1, "path")],
    "cv2": [("imwrite", 0, "filename")],
    "h5py": [("File.__init__", 1, "name")],
}
_PASSING_ON = ("torchferry.", "subprocess")
Function = Callable[..., Any]


class FileGuard:
    """Guards the files until `undo` is closed. `frames` returns those of the top level, or nothing outside one."""

    def __init__(self, frames: Callable[[], list[types.FrameType]], undo: contextlib.ExitStack) -> None:
        self._frames, self._undo = frames, undo
        #: The paths that the top level has made, each with its module and its line.
        self._made: dict[str, tuple[str, int]] = {}
        #: The open files that are to leave their scratch files in the end, each with the real path and its mode.
        self._diverted: list[tuple[weakref.ref[Any], str, str]] = []
        #: For each real path, the scratch file that last took its place.
        self._scratches: dict[str | None, str] = {}
        #: The threads that are inside a handler. What that does to files is not the top level's doing.
        self._busy: set[int] = set()
        self._is_held = True
        undo.callback(self._finish)
        handlers: dict[str, Function] = {"mkdir": self._make, "symlink": self._link, "link": self._link}
        handlers |= dict.fromkeys(("remove", "unlink", "rmdir", "truncate"), self._destroy)
        handlers |= dict.fromkeys(("rename", "replace"), self._move)
        handlers |= dict.fromkeys(("chmod", "utime"), self._alter)
        owners = os, *cpython.PATHLIB_ACCESSORS
        places = [(owner, name, how) for name, how in handlers.items() for owner in owners if hasattr(owner, name)]
        places += [(*place, self._open) for place in ((builtins, "open"), (io, "open"), *cpython.open_aliases())]
        places += [(os, "open", self._open_descriptor), (os, "system", _system), (subprocess.Popen, "__init__", _start)]
        places.append((atexit, "register", _register))
        for place in places:
            self._intercept(*place)
        undo.callback(import_hooks.watch(_NATIVE_WRITERS, self._hold_library))
        undo.callback(import_hooks.watch(["sqlite3"], self._hold_sqlite))
        if sys.platform == "linux":
            undo.callback(import_hooks.watch(["numpy"], self._hold_numpy))

    def _intercept(self, owner: object, name: str, handler: Function) -> None:
        intercept(owner, name, functools.partial(self._handle, handler), self._undo)

    def _hold_library(self, module: str) -> None:
        for path, position, keyword in _NATIVE_WRITERS[module]:
            *outer, name = path.split(".")
            owner = functools.reduce(getattr, outer, sys.modules[module])
            self._intercept(owner, name, functools.partial(self._write_natively, position, keyword))

    def _hold_sqlite(self, module: str) -> None:
        self._intercept(sys.modules[module], "connect", self._connect)

    def _hold_numpy(self, module: str) -> None:
        intercept(sys.modules[module].memmap, "__new__", self._map, self._undo)

    def _handle(self, handler: Function, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if (thread := threading.get_ident()) in self._busy or not self._frames():
            return function(*args, **kwargs)
        self._busy.add(thread)
        try:
            return handler(function, *args, **kwargs)
        finally:
            self._busy.discard(thread)

    def _is_own(self, path: str) -> bool:
        return path in self._made or ((parent := os.path.dirname(path)) != path and self._is_own(parent))

    def _is_callers(self, path: str | None) -> bool:
        """Whether the caller has something at `path`. If nobody has, the top level is about to make it."""
        if path is None or self._is_own(path):
            return False
        if not os.path.lexists(path):
            frame = self._frames()[-1]
            self._made[path] = Variable(frame.f_globals, "", None).module, frame.f_lineno
        return path not in self._made

    def _is_protected(self, path: str | None) -> bool:
        """A device or a pipe, such as /dev/null, has no content to lose."""
        return self._is_callers(path) and os.path.isfile(path or "")

    def _scratch(self, path: str | None) -> str:
        self._undo.callback(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
        self._made[folder] = "", 0
        self._scratches[path] = os.path.join(folder, os.path.basename(path or ""))
        return self._scratches[path]

    def _open(self, function: Function, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = _resolve(file)
        if "r" in mode and "+" in mode and path in self._scratches:  # NumPy makes a file, and opens it again to map it.
            return function(self._scratches[path], mode, *args, **kwargs)
        is_update = {"r", "+"} <= set(mode) and os.path.isfile(path or "")
        if not ((is_update or set(mode) & set("wax")) and self._is_protected(path)):
            self._busy.discard(threading.get_ident())  # an opener may make a temporary file
            return function(file, mode, *args, **kwargs)
        if is_update and "b" in mode:
            return self._copy_on_write(function(file, mode, *args, **kwargs), str(path))
        scratch = shutil.copyfile(file, self._scratch(path)) if is_update else self._scratch(path)
        kwargs["opener"] = lambda _, flags: os.open(scratch, flags)
        opened = function(file, mode, *args, **kwargs)
        if "b" not in mode:  # The rest of a binary stream, such as gzip's, would corrupt the caller's file.
            self._diverted.append((weakref.ref(opened), str(path), "a+" if opened.readable() else "a"))
        return opened

    def _copy_on_write(self, file: Any, path: str) -> Any:
        """Gives `file` methods of its own, which move it to a copy of `path` before they first change it."""

        def change(method: Function, *args: Any) -> Any:
            if vars(file).pop("write", None):
                _redirect(file, shutil.copyfile(path, self._scratch(path)), "r+")
                self._diverted.append((weakref.ref(file), path, "r+"))
            return method(*args)

        for name in ("write", "truncate"):
            setattr(file, name, functools.partial(change, getattr(file, name)))
            self._undo.callback(vars(file).pop, name, None)
        return file

    def _map(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        array = function(*args, **kwargs)
        path = _resolve(array.filename)
        if array.mode == "r+" and self._frames() and path not in self._scratches and self._is_protected(path):
            start = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
            remap = functools.partial(_remap, weakref.ref(array.base), str(path), start)
            remap(mmap.MAP_PRIVATE)
            self._undo.callback(remap, mmap.MAP_SHARED)
        return array

    def _open_descriptor(self, function: Function, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        real = _resolve(path, kwargs.get("dir_fd"))
        is_protected = flags & (os.O_CREAT | os.O_TRUNC | os.O_APPEND) and self._is_protected(real)
        # A lock file must fail to be made twice, and an empty one must be the same file in every process.
        if is_protected and flags & (os.O_TRUNC | os.O_APPEND) and not flags & os.O_EXCL and os.path.getsize(str(real)):
            return function(self._scratch(real), flags | os.O_CREAT, 0o600)
        return function(path, flags, *args, **kwargs)

    def _write_natively(self, position: int, name: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = [*args, None, None, None]
        path = _resolve(kwargs.get(name, given[position]))
        mode = kwargs.get("mode", given[2]) or "r" if objects.package_of(function) == "h5py" else "w"
        # A file that stays open for updates must be the real one, or what the rank writes to it later would be lost.
        is_real = mode == "r" or (mode in ("a", "r+") and not _is_called_in_with())
        if is_real or not self._is_callers(path) or not (os.path.isfile(str(path)) or os.path.isdir(str(path))):
            return function(*args, **kwargs)
        given[position] = scratch = self._scratch(path)
        if mode in ("a", "r+"):
            shutil.copyfile(str(path), scratch)
        kwargs |= {name: scratch} if name in kwargs else {}
        return function(*given[: len(args)], **kwargs)

    def _connect(self, function: Function, /, database: Any, *args: Any, **kwargs: Any) -> Any:
        """A library such as SQLAlchemy checks that its statements have had their effect, so it is left alone."""
        path = _resolve(database)
        if not (_is_called_by_user() and os.path.isfile(path or "") and self._is_callers(path)) or "factory" in kwargs:
            return function(database, *args, **kwargs)
        from torchferry._state import sqlite_guard

        connection = function(database, *args, factory=sqlite_guard.Connection, **kwargs)
        connection.skip_writes_while(lambda: self._is_held and self._frames())
        return connection

    def _make(self, function: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_callers(_resolve(path, kwargs.get("dir_fd"))):
            with contextlib.suppress(FileExistsError):  # another rank has just made it
                function(path, *args, **kwargs)

    def _link(self, function: Function, /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_callers(_resolve(dst)):
            function(src, dst, *args, **kwargs)

    def _destroy(self, function: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        if (real := _resolve(path, kwargs.get("dir_fd"))) is None or self._is_own(real):
            function(path, *args, **kwargs)

    def _alter(self, function: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        real = _resolve(path, kwargs.get("dir_fd"))
        if real is None or self._is_own(real) or not os.path.lexists(real):  # `Path.touch` counts on the error.
            function(path, *args, **kwargs)

    def _move(self, function: Function, /, src: Any, dst: Any, **kwargs: Any) -> None:
        if self._is_own(source := str(_resolve(src))) and not self._is_callers(_resolve(dst)):
            function(src, dst, **kwargs)
        elif self._is_own(source) and os.path.isfile(source):  # it was to take the place of a file in one step
            os.remove(source)

    def _finish(self) -> None:
        """What the rank writes from now on is its own, and goes to the real file. Text goes to its end."""
        self._is_held = False
        for reference, path, mode in self._diverted:
            with contextlib.suppress(OSError, ValueError, AttributeError):  # it has been closed, or freed
                _redirect(reference(), path, mode)
        repeats = [path for path, (module, line) in self._made.items() if not per_rank.depends_on_rank(module, line)]
        inside = [str(each) for path in repeats for each in pathlib.Path(path).rglob("*")]
        if repeats:
            atexit.register(_remove_unused, os.getpid(), {path: _stamp(path) for path in (*repeats, *inside)})


def _redirect(file: Any, path: str, mode: str) -> None:
    """Has an open file go on in the file at `path`: at its end if `mode` appends, and else at the same position."""
    file.flush()
    with io.FileIO(path, mode) as other:
        if "a" not in mode:
            other.seek(os.lseek(file.fileno(), 0, os.SEEK_CUR))
        os.dup2(other.fileno(), file.fileno(), inheritable=False)


def _remap(reference: Callable[[], mmap.mmap | None], path: str, offset: int, sharing: int) -> None:
    if (mapping := reference()) is not None and not mapping.closed:
        with io.FileIO(path, "r+") as file:
            pages.map_over(mapping, file.fileno(), offset, sharing)


def _resolve(path: Any, folder: int | None = None) -> str | None:
    """Returns an absolute path, or None for a descriptor or an open file."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        return None
    start = "" if folder is None else os.path.realpath(f"/proc/self/fd/{folder}")
    head, name = os.path.split(os.path.abspath(os.path.join(start, os.fsdecode(path))))
    return os.path.join(os.path.realpath(head), name)


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError):
        return os.path.isdir(path) or ((status := os.stat(path)).st_mtime_ns, status.st_size)
    return None


def _remove_unused(pid: int, stamps: dict[str, object]) -> None:
    for path in sorted(stamps, reverse=True) if pid == os.getpid() else ():
        with contextlib.suppress(OSError):  # the folder is not empty, or it has gone
            if _stamp(path) == stamps[path]:
                (os.rmdir if os.path.isdir(path) else os.remove)(path)


def _register(function: Function, handler: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The user's exit handlers are the caller's. One would remove its folders as soon as a rank ends."""
    return handler if _is_called_by_user() else function(handler, *args, **kwargs)


def _system(function: Function, /, command: Any) -> Any:
    return 0 if _is_called_by_user() else function(command)


def _start(function: Function, process: Any, /, *args: Any, **kwargs: Any) -> None:
    """A program whose output nobody reads is run for what it does, so an empty one takes its place."""
    if kwargs.get("stdout") != subprocess.PIPE and _is_called_by_user():
        args, kwargs = ([sys.executable, "-S", "-c", ""], *args[1:]), kwargs | {"shell": False, "executable": None}
        kwargs.pop("args", None)
    function(process, *args, **kwargs)


def _is_called_by_user() -> bool:
    """A library may need what its program does in every process, as one that compiles a kernel does."""
    return ownership.is_users(str(_calling_frame().f_globals.get("__name__")))


def _is_called_in_with() -> bool:
    frame = _calling_frame()
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")


def _calling_frame() -> types.FrameType:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(each for each in frames if not str(each.f_globals.get("__name__")).startswith(_PASSING_ON))
