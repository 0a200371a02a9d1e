"""`torchferry run`: runs the user's program in this process, as `python` would."""

from __future__ import annotations

import argparse
import builtins
import importlib.machinery
import io
import os
import pkgutil
import signal
import sys
import types
from typing import TYPE_CHECKING, Any

from torchferry import _context
from torchferry._compat import cpython
from torchferry._dropins.install import install

if TYPE_CHECKING:
    from torchferry._parallel.job import Job

#: The frames of these modules are cut from the program's traceback, so that it reads as under `python`.
_RUNNERS = (__name__, "runpy", cpython.__name__)


def main(options: argparse.Namespace) -> int:
    if options.nprocs is None and options.device is None and not options.compile:
        install(unsendable=options.unsendable)
        return execute(options)
    try:
        job = _join_job(options)
    except (OSError, ValueError, RuntimeError) as error:
        print(f"torchferry: {error}", file=sys.stderr)
        return 2
    if job is None:
        return _run_split(options, None)
    # The replicas exit with the script's code, so that torchrun restarts all machines or none.
    job.follow_sudden_exit()
    code = 1
    try:
        return (code := _run_split(options, job))
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    finally:
        job.report_exit(code)


def _join_job(options: argparse.Namespace) -> Job | None:
    """Under torchrun or `srun` with `--nprocs all`: returns the job in rank 0, and never returns in any other rank."""
    if options.nprocs != "all" or (here := _context.external_rank()) is None:
        return None
    for name in ("SIGUSR1", "SIGUSR2") if here.rank and sys.platform != "win32" else ():
        signal.signal(getattr(signal, name), signal.SIG_IGN)  # Slurm's warning may come while torch is being imported.
    from torchferry._parallel import job, one_device

    joined = job.enter(here, options.device) if here.world_size > 1 else None
    one_device.hide_job()
    return joined


def _run_split(options: argparse.Namespace, job: Job | None) -> int:
    install(unsendable=options.unsendable)
    from torchferry._parallel.automatic import Automatic
    from torchferry._parallel.checking import Checker

    (checker := _context.process.state(Checker)).is_wanted = options.check
    try:
        nprocs = {"all": job, None: None if options.device else 1}.get(options.nprocs, options.nprocs)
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
