"""Gives a worker the state that its parent's process has at the call.

A child normally inherits the environment, the directory and the limits. A fork of the template has the template's
instead, which may be hours old, and a rank that stays up has those of its first call. No new interpreter has the
parent's logging, warning filters or torch flags. So the parent sends a `ProcessState`. A running rank applies it with
`update`. A new worker gets it as a part of a `StartState`, and applies that with `enter` and `run_main`.
"""

import contextlib
import dataclasses
import importlib
import locale
import marshal
import multiprocessing.spawn
import operator
import os
import re
import signal
import sys
import types
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torchferry import _context
from torchferry._compat import cpython, flags, processes
from torchferry._devices import accelerator
from torchferry._state import delivery, main_script, top_level
from torchferry._workers import logs, output

if sys.platform != "win32":
    import resource

    # Each new Python ignores these two by itself.
    _SIGNALS = set(signal.Signals) - {signal.SIGPIPE, signal.SIGXFSZ}


@dataclasses.dataclass
class ProcessChanges:
    """What torchferry has changed in this process, as far as its workers are concerned."""

    #: Functions without arguments that each new worker calls before any code of the user's. They cross by name.
    repeated_in_workers: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    #: The variables that torchferry has set in this rank, with what they were before.
    overridden: dict[str, str | None] = dataclasses.field(default_factory=dict)


def override_environment(variables: Mapping[str, str]) -> None:
    """Sets variables in this rank. Later changes in the caller do not replace them."""
    for name, value in variables.items():
        _context.process.state(ProcessChanges).overridden.setdefault(name, os.environ.get(name))
        os.environ[name] = value


def changed_variables(old: Mapping[str, str], new: Mapping[str, str]) -> set[str]:
    return {name for name, _ in old.items() ^ new.items()}


def change_environment(old: Mapping[str, str], new: Mapping[str, str], keep: Collection[str] = ()) -> None:
    """Makes the changes that lead from `old` to `new` in this process, except to the variables in `keep`."""
    for name in changed_variables(old, new).difference(keep):
        if name in new:
            os.environ[name] = new[name]
        else:
            os.environ.pop(name, None)


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise FileNotFoundError(
            "The working directory has been deleted, so the workers cannot start in it. Call os.chdir() first."
        ) from None


def search_path() -> list[str]:
    return [entry or working_directory() for entry in sys.path if isinstance(entry, str)]


def has_other_executable() -> bool:
    """Returns whether `set_executable` has named another program, such as a wrapper that sets each worker up."""
    return os.fsdecode(multiprocessing.spawn.get_executable()) != sys.executable


def environment_as_inherited() -> dict[str, str]:
    """Returns the environment without a rank's own variables, which would make the template look outdated."""
    before = dict(os.environ) | _context.process.state(ProcessChanges).overridden
    return {name: value for name, value in before.items() if value is not None}


class _SystemSettings:
    """The settings that a new child would inherit. A fork of the template has them as they were when that started."""

    def __init__(self) -> None:
        kinds = (resource.RLIMIT_NOFILE, resource.RLIMIT_CORE, resource.RLIMIT_AS, resource.RLIMIT_FSIZE)
        self.limits = {kind: resource.getrlimit(kind) for kind in kinds}
        self.group, self.priority = os.getpgrp(), os.getpriority(os.PRIO_PROCESS, 0)
        self.ignored = {number for number in _SIGNALS if cpython.signal_handler(number) == signal.SIG_IGN}
        self.blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self.umask: int | None = None
        # `os.umask` can read the mask only by changing it, which other threads would see.
        with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
            if found := re.search(rb"Umask:\s*(\d+)", status.read()):
                self.umask = int(found[1], 8)

    def apply(self, own_group: bool) -> None:
        with contextlib.suppress(OSError):
            os.setpgid(0, 0 if own_group else self.group)
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, self.priority)
        for kind, limit in self.limits.items():
            with contextlib.suppress(ValueError):
                resource.setrlimit(kind, limit)
        if self.umask is not None:
            os.umask(self.umask)
        # This discards a pending Ctrl-C, which was meant for the parent's group.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in _SIGNALS:
            if number in self.ignored:
                signal.signal(number, signal.SIG_IGN)
            elif cpython.signal_handler(number) == signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)


class ProcessState:
    """A snapshot of this process, taken when the object is made. It crosses by plain `pickle`."""

    def __init__(self) -> None:
        self.environment, self.directory = dict(os.environ), working_directory()
        self.path, self.argv = search_path(), list(sys.argv)
        self.recursion_limit, self.locale = sys.getrecursionlimit(), locale.setlocale(locale.LC_ALL)
        self.names_in_main = [name for name in list(vars(sys.modules["__main__"])) if isinstance(name, str)]
        self.repeated = list(_context.process.state(ProcessChanges).repeated_in_workers)
        output.flush()  # What the parent has printed must come before what the worker prints.
        self.streams = output.Stream("stdout", 1), output.Stream("stderr", 2)
        self.logging = logs.LogSettings()
        self.warning_filters = [(action, text, _name_of(kind), *rest) for action, text, kind, *rest in warnings.filters]
        self.torch_flags = flags.capture()

    def stream_descriptors(self) -> list[int]:
        return [stream.number for stream in self.streams if stream.is_open]

    def enter_folders(self) -> None:
        os.chdir(self.directory)
        sys.path[:], sys.argv[:] = self.path, self.argv
        # A folder may have been made, or a relative entry may mean another, since the template looked.
        for entry in self.path:
            if sys.path_importer_cache.get(entry) is None or not os.path.isabs(entry):
                sys.path_importer_cache.pop(entry, None)
        sys.setrecursionlimit(self.recursion_limit)
        locale.setlocale(locale.LC_ALL, self.locale)

    def update(self, earlier: "ProcessState", descriptors: list[int]) -> None:
        """In a rank that stays up: takes on what the parent has changed since `earlier`, and leaves the rest alone.

        The streams' descriptors are removed from the front of `descriptors`.
        """
        for stream in self.streams:
            stream.apply(descriptors)
        change_environment(earlier.environment, self.environment, _context.process.state(ProcessChanges).overridden)
        folders = operator.attrgetter("directory", "path", "argv", "recursion_limit", "locale")
        if folders(self) != folders(earlier):
            self.enter_folders()
        for function in self.repeated[len(earlier.repeated) :]:
            function()
        delivery.withdraw_names(vars(sys.modules["__main__"]), {*earlier.names_in_main} - {*self.names_in_main})
        self.torch_flags.pop("get_num_threads", None)  # The rank keeps the share of the cores that it got at the start.
        flags.apply({name: value for name, value in self.torch_flags.items() if earlier.torch_flags.get(name) != value})
        self.logging.update(earlier.logging)
        if self.warning_filters != earlier.warning_filters:
            self._filter_warnings()

    def run_main(self, *, is_rank: bool) -> None:
        """Runs the script's top level, then takes on the settings that its guarded block may have changed since."""
        if _context.process.is_fork_of_caller:  # A fork has all of that already.
            self.logging.relay(replace_handlers=True)
            return
        if (script := main_script.current(starting=False)) is not None:
            main = vars(sys.modules["__main__"])
            with processes.running_main(), top_level.repeating() if is_rank else contextlib.nullcontext():
                exec(marshal.loads(script.code), main)
            delivery.adopt(main)
        flags.apply(self.torch_flags)
        self.logging.apply(replace_handlers=is_rank)
        self._filter_warnings()

    def _filter_warnings(self) -> None:
        warnings.resetwarnings()
        filters: Any = warnings.filters
        filters += [(action, text, _category(kind), *rest) for action, text, kind, *rest in self.warning_filters]


class StartState:
    """All that a new worker takes on: a `ProcessState`, and what a running rank would have no use for."""

    def __init__(self) -> None:
        self.process = ProcessState()
        #: Whether the worker keeps the environment that it starts with, since a wrapper program may have added to it.
        self.keeps_environment = has_other_executable()
        self.ancestors, self.rank = (os.getpid(), *_context.process.ancestors), _context.process.rank
        self.system = _SystemSettings() if sys.platform != "win32" else None
        #: The script whose top level the worker runs, and the attributes of its module.
        self.script = main_script.current(starting=False)
        main = vars(sys.modules["__main__"])
        self.main: dict[str, Any] = {name: main[name] for name in ("__file__", "__package__") if name in main}
        self.accelerator_provider = accelerator.provider()

    def enter(self, descriptors: list[int], *, own_group: bool) -> None:
        """In a new worker: takes on the part of the state that the script's top level must see.

        The streams' descriptors are removed from the front of `descriptors`.
        """
        for stream in self.process.streams:
            stream.apply(descriptors)
        if self.system is not None:
            self.system.apply(own_group)
        _context.process.ancestors, _context.process.rank = self.ancestors, self.rank
        main_script.inherit(self.script)
        if not _context.process.is_fork_of_caller:
            if not self.keeps_environment:
                change_environment(os.environ, self.process.environment)
            main = types.ModuleType("__mp_main__" if self.script else "__main__")
            vars(main).update(self.main)
            sys.modules["__main__"] = sys.modules["__mp_main__"] = main
        self.process.enter_folders()
        if self.accelerator_provider:
            importlib.import_module(self.accelerator_provider)
        for function in self.process.repeated:
            function()


def _name_of(category: Any) -> Any:
    """Returns the full name of a class of warnings. A built-in class, which every worker has, stays as it is."""
    if isinstance(category, tuple):
        return tuple(map(_name_of, category))
    module = "__main__" if category.__module__ == "__mp_main__" else category.__module__
    return category if module == "builtins" else f"{module}.{category.__qualname__}"


class _CategoryByName(type):
    """Stands in for a class of warnings in a filter, so that a worker need not import every library that has one."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return _name_of(cls) in map(_name_of, subclass.__mro__)


def _category(name: Any) -> Any:
    if isinstance(name, tuple):
        return tuple(map(_category, name))
    if not isinstance(name, str):
        return name
    module, _, short = name.rpartition(".")
    return _CategoryByName(short, (Warning,), {"__module__": module})
