"""`torchferry run`: runs the user's program in this process, as `python` would."""

import argparse
import builtins
import importlib.machinery
import io
import os
import pkgutil
import sys
import types
from typing import Any

from torchferry import _context
from torchferry._compat import cpython
from torchferry._dropins.install import install

#: The frames of these modules are cut from the program's traceback, so that it reads as under `python`.
_RUNNERS = (__name__, "runpy", cpython.__name__)


def main(options: argparse.Namespace) -> int:
    install(unsendable=options.unsendable)
    if options.nprocs is None and options.device is None and not options.compile:
        return execute(options)
    from torchferry._parallel.automatic import Automatic
    from torchferry._parallel.checking import Checker

    (checker := _context.process.state(Checker)).is_wanted = options.check
    try:
        nprocs = 1 if options.nprocs is None and options.device is None else options.nprocs
        Automatic(
            nprocs, options.device, exact_random=options.exact_random, compiles=options.compile, report=options.report
        ).install()
    except (OSError, ValueError, RuntimeError) as error:
        print(f"torchferry: {error}", file=sys.stderr)
        return 2
    try:
        return execute(options)
    finally:
        if checker.has_failed:  # The script may have caught the first exit.
            sys.exit(1)


def execute(options: argparse.Namespace) -> int:
    """Runs the program, and returns its exit code. The program's own `SystemExit` is let through."""
    target = options.program[0]
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    # `runpy.run_path` would put the old module back, but the program's threads and exit handlers still need this one.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    sys.argv[:] = options.program
    try:
        if options.is_module:
            _put_first(os.getcwd())
            cpython.run_as_main(target, alter_argv=True)
        elif target != "-" and pkgutil.get_importer(target) is not None:  # a folder or a zip file
            _put_first(os.path.abspath(target))
            cpython.run_as_main("__main__", alter_argv=False)
        else:
            return _run_file(target, vars(main))
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        entry = error.__traceback__
        while entry is not None and entry.tb_frame.f_globals.get("__name__") in _RUNNERS:
            entry = entry.tb_next
        sys.excepthook(type(error), error.with_traceback(entry), entry)
        return 1
    return 0


def _put_first(folder: str) -> None:
    """Makes `folder` the first entry of `sys.path`, as Python does unless it was started with `-I` or `-P`."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder


def _run_file(target: str, main: dict[str, Any]) -> int:
    if target == "-":
        path, source = "<stdin>", sys.stdin.buffer.read()
        _put_first("")
    else:
        path = os.path.abspath(target)
        try:
            with io.open_code(path) as file:
                source = file.read()
        except OSError as error:
            print(f"torchferry: can't open file {path!r}: [Errno {error.errno}] {error.strerror}", file=sys.stderr)
            return 2
        _put_first(os.path.dirname(os.path.realpath(path)))
        main["__loader__"] = importlib.machinery.SourceFileLoader("__main__", path)
    main.update(__file__=path, __cached__=None)
    exec(compile(source, path, "exec", dont_inherit=True), main)
    return 0
