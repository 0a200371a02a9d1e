"""The template's imports: chooses and makes them, and knows when they are out of date or have made forking unsafe."""

import contextlib
import dataclasses
import gc
import importlib
import importlib.machinery
import linecache
import os
import pickle
import re
import sys
import threading
import types
import warnings
from collections.abc import Iterable
from typing import Any

from torchferry._compat import bytecode, cpython, flags
from torchferry._devices import accelerator
from torchferry._graph import ownership
from torchferry._state.inference import per_rank, sources
from torchferry._util import intercepting, objects
from torchferry._workers import fork_safety, process_state, threads
from torchferry._workers.template.source_watch import SourceWatch

#: What a worker that uses torch is likely to import. What is missing is skipped.
TORCH = (
    *("torch", *flags.LATE_IMPORTS, "numpy.random"),
    *(f"torchferry._pickling.{name}" for name in ("models", "storages", "tensors")),
    *(f"torchferry._launch.{name}" for name in ("local.rank_main", "calls")),
    *("torchferry._dropins.spawn", "torchferry._dropins.install"),
)
#: The modules on the stack of a loader's worker. Their sources are read here, so that no worker has to read them.
_WORKERS_STACK = (
    *(f"torchferry.{name}" for name in ("_workers.template.spares", "_workers.worker", "_dropins.context")),
    *("torchferry._compat.processes", "multiprocessing.process"),
)
#: Packages left to the workers, since they start runtimes that do not survive a fork.
FORK_UNSAFE = ("bitsandbytes", "cupy", "deepspeed", "horovod", "jax", "jaxlib", "mpi4py", "tensorflow")
# The variables that native libraries and the interpreter read as they load. Those reads cannot be observed, as Python
# code's are.
_READ_NATIVELY = re.compile(
    r"(OMP|GOMP|KMP|MKL|OPENBLAS|BLIS|NPY|TORCH|PYTORCH|ATEN|C10|DNNL|ONEDNN|CUDA|CUBLAS|CUDNN|HIP|HSA|HDF5|OPENCV|ARROW"
    r"|FSSPEC|MALLOC|GLIBC|LD|LC)_.*|PYTHON.*|.*_NUM_THREADS|LANG|TZ|TMPDIR"
)
_RANK = per_rank.VARIABLES | {"MASTER_ADDR", "MASTER_PORT"}
# Libraries only ask whether this is set. Its value changes with each test, and each would wait for a new template.
_ONLY_LOOKED_FOR = frozenset({"PYTEST_CURRENT_TEST"})
# These read the rank as they are imported, and either keep nothing of it or are put right by `update_cached_ranks`.
_MAY_READ_THE_RANK = frozenset({"torch", "lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics"})
# These read no file from the working directory, so a template that has only them outlives an `os.chdir`.
_IGNORE_THE_DIRECTORY = frozenset({"torch", "torchferry", "numpy", *sys.stdlib_module_names})
_CACHE_THE_RANK = ("lightning_utilities.core.rank_zero", "torchmetrics.utilities.prints")


class ImportRequest:
    """What the template must hold, and the surroundings that its imports must have seen: those of the sender."""

    def __init__(self, modules: Iterable[str]) -> None:
        # The template also serves workers whose parents have not given torch that accelerator.
        provider = accelerator.provider()
        self.modules = [name for name in modules if name != provider]
        self.environment, self.directory = process_state.environment_as_inherited(), process_state.working_directory()
        self.path, self.argv = process_state.search_path(), list(sys.argv)
        packages = {name.partition(".")[0] for name in (*self.modules, *ownership.user_modules())}
        #: The file that each package comes from in the parent, by the package's name.
        self.files = {name: ownership.source_file(sys.modules[name]) for name in packages if name in sys.modules}


@dataclasses.dataclass(frozen=True)
class TemplateOutdated:
    """Why a template must be replaced, with the package that the next one must not import."""

    reason: str
    unsafe_package: str | None = None


def update_cached_ranks(rank: int) -> None:
    """Corrects the rank that libraries read when the template imported them."""
    for name in _CACHE_THE_RANK:
        if module := sys.modules.get(name):
            module.rank_zero_only.rank = rank


class TemplateImports:
    def __init__(self) -> None:
        #: Set once an import has made forking unsafe.
        self.unsafe: TemplateOutdated | None = None
        self._tried: set[str] = set()
        #: The values that each variable which mattered had, before the imports and after them.
        self._variables: dict[str, set[str | None]] = {}
        #: The environment that the interpreter and the native libraries have seen.
        self._initial = dict(os.environ)
        self._sources = SourceWatch()
        #: Where the imports were made. matplotlib, for one, reads a file of settings from there.
        self._directory: str | None = None
        self._read_the_rank = False

    def mismatch(self, request: ImportRequest) -> str | None:
        """Returns why a new interpreter in the surroundings of `request` would import something else, if it would."""
        changed = filter(_READ_NATIVELY.fullmatch, process_state.changed_variables(self._initial, request.environment))
        native = [name for name in changed if not accelerator.VISIBILITY.fullmatch(name)]
        for name in {*native, *self._variables} - _ONLY_LOOKED_FOR:
            if request.environment.get(name) not in self._variables.get(name, ()):
                return f"the variable {name} has changed"
        for name, file in request.files.items():
            if name in sys.modules and ownership.source_file(sys.modules[name]) != file:
                return f"the module {name} now comes from another file"
        if self._directory not in (None, request.directory):
            return "the working directory has changed"
        return (file := self._sources.changed_file()) and f"{file} has changed"

    def missing(self, request: ImportRequest) -> list[str]:
        return [name for name in request.modules if name not in self._tried and name not in sys.modules]

    def load(self, request: ImportRequest) -> None:
        """Imports the missing modules, and records the variables that they read. It may set `unsafe`."""
        new = self.missing(request)
        self._tried.update(new)
        sys.path[:], sys.argv[:] = request.path, request.argv
        with contextlib.suppress(OSError):  # The directory has just been removed, as each worker will find.
            os.chdir(request.directory)
        importlib.invalidate_caches()
        process_state.change_environment(os.environ, request.environment, keep=self._variables)
        for package in dict.fromkeys(name.partition(".")[0] for name in new):
            before = dict(os.environ)
            if package not in _IGNORE_THE_DIRECTORY:
                self._directory = request.directory
            with intercepting.environment_watched(self._record_lookup):
                for name in new:
                    if name.partition(".")[0] == package:
                        # A worker that needs it will say why it fails.
                        with contextlib.suppress(Exception, SystemExit):
                            importlib.import_module(name)
            for name in process_state.changed_variables(before, os.environ):
                self._variables.setdefault(name, {before.get(name)}).add(os.environ.get(name))
            if package not in (*sys.stdlib_module_names, "torchferry") and (self._read_the_rank or not _can_fork()):
                self.unsafe = TemplateOutdated(f"importing {package} has made it unsafe to fork", package)
                return
        self._sources.add_imported()
        _fill_caches(request)
        # A collection in a worker would otherwise write to, and so copy, every page of these objects.
        gc.freeze()

    def _record_lookup(self, name: str, value: str | None) -> None:
        """Notes that an import has read a variable. A library that has read the rank would keep it in every worker."""
        if name not in _RANK:
            self._variables.setdefault(name, {value})
            return
        frame: Any = sys._getframe(2)
        while frame.f_globals.get("__name__") in cpython.ENVIRON_MODULES:
            frame = frame.f_back
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _MAY_READ_THE_RANK:
            self._read_the_rank = True


def _fill_caches(request: ImportRequest) -> None:
    """Does once what each worker would otherwise begin with."""
    threads.find_pools()
    bytecode.is_readable()
    ownership.user_modules()
    for file in filter(None, request.files.values()):
        ownership.is_installed(file)
    for name in (*_WORKERS_STACK, *flags.SEEDING_STACK):
        if name in sys.modules and (source := ownership.source_file(sys.modules[name])):
            linecache.getlines(source)
    importlib.machinery.PathFinder.find_spec("no such module")  # This caches the listing of each folder on the path.
    # This caches the compiled patterns of the warning filters.
    pickle.loads(pickle.dumps([(text, module) for _, text, _, module, _ in warnings.filters]))


def _can_fork() -> bool:
    accelerator.ask_a_fork(int)  # OpenBLAS stops its threads whenever the process forks.
    return threading.active_count() == 1 and not accelerator.would_spoil_a_fork() and not fork_safety.native_threads()


def libraries(modules: Iterable[str]) -> list[str]:
    """In the parent: returns the libraries among `modules`, and those that the user's modules among them refer to."""
    seen, waiting = set(), list(modules)
    for name in waiting:
        if name not in seen and (module := sys.modules.get(name)) is not None:
            seen.add(name)
            if ownership.is_users(name):
                waiting += (used for used in map(_module_of, list(vars(module).values())) if _imports(module, used))
    return sorted(name for name in seen if not ownership.is_users(name))


def _imports(module: types.ModuleType, name: str) -> bool:
    """Returns whether `module` may import `name`. A package has every loaded submodule, whoever has imported it."""
    package, _, child = name.rpartition(".")
    file = ownership.source_file(module)
    return package != module.__name__ or file is None or child in sources.text_of(file)


def _module_of(value: object) -> str:
    cls = type(value)
    if issubclass(cls, types.ModuleType):
        return str(objects.namespace(value).get("__name__"))
    return objects.module_of(value if cls is types.FunctionType or issubclass(cls, type) else cls)
