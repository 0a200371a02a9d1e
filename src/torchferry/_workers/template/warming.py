"""Has the template import what the first workers are likely to need, while this process does something else."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, ModuleType
from typing import Any

from torchferry import _context
from torchferry._compat import bytecode, import_hooks
from torchferry._graph import ownership
from torchferry._state.inference import sources
from torchferry._util.objects import package_of
from torchferry._workers import ipc, process_state
from torchferry._workers.template import imports
from torchferry._workers.template.client import start_path, templates


def warm(*modules: str) -> None:
    """Starts the template process in the background, with torch and the named modules imported.

    Call it early, and the first launch will not have to wait for those imports. Where workers start as new
    interpreters (macOS, Windows, `TORCHFERRY_START=fresh`), it only checks the names.

    Example:
        ```python
        torchferry.warm("numpy")  # returns at once
        ```

    Args:
        *modules: The names of installed modules that the workers will need.

    Raises:
        TypeError: A name is not a string.
        ModuleNotFoundError: A name's top-level package is not installed.
    """
    for name in modules:
        if not isinstance(name, str):
            raise TypeError(f"warm() takes the names of modules, such as 'transformers', not a {type(name).__name__}")
        package = name.partition(".")[0]
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    prepare(*imports.TORCH, *modules)


def prepare(*modules: str) -> None:
    """Has a new template, or any if `modules` are given, start importing, so that it does so while the caller packs."""
    # This raises if the directory is gone. The template would fail in torch's import.
    process_state.working_directory()
    with (known := templates()).lock:
        before = known.current
        known.wanted.update(dict.fromkeys(modules))
        if start_path() == "template" and ((template := known.get()) is not before or modules):
            template.ask_to_import(known.request())


def _import_ahead(modules: Iterable[str], patience: float = 0.0) -> None:
    """Has the template import torch and other modules that workers will probably need. A later template need not.

    If the environment has changed, this waits `patience` seconds for a refusal, so as to replace the template at once.
    """
    # A program that does start workers gets any error then.
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as locked:
        # An import hook holds Python's import lock, for which a thread that is starting workers may be waiting.
        if start_path() == "template" and (known := templates()).lock.acquire(blocking=False):
            locked.callback(known.lock.release)
            template, libraries = known.get(), [*imports.TORCH, *modules]
            before = template.environment
            template.ask_to_import(known.request(libraries))
            if before not in (None, template.environment) and ipc.is_ready(template.requests, patience):
                known.get().ask_to_import(known.request(libraries))


def follow_program() -> Callable[[], object]:
    """Has the template import what the script imports, once that includes torch. Returns a function that stops it."""
    if not _is_wanted():
        return bool
    if "__file__" not in vars(sys.modules["__main__"]) and "IPython" in sys.modules:
        after_cell()
        return bool
    ownership.is_installed(__file__)  # The first call imports modules, which must not happen inside the follower.
    sys.meta_path.insert(0, follower := _ImportFollower())
    if "torch" in sys.modules:
        follower.expect(imports.libraries(["__main__"]))
    return follower.remove


def after_cell() -> None:
    """After a notebook's cell, has the template import the libraries that define models.

    A notebook's workers import only what they are sent, so importing all of the notebook's libraries would be a waste.
    """
    if _is_wanted() and (modules := sys.modules.get("torch.nn")):
        with_models = {package_of(cls) for cls in modules.Module.__subclasses__()}
        _import_ahead((name for name in imports.libraries(["__main__"]) if name.partition(".")[0] in with_models), 0.1)


def _is_wanted() -> bool:
    """Returns whether to warm a template. A worker has its parent's, and a rank of torchrun launches in place."""
    is_caller = _context.process.parent is None and _context.external_rank() is None
    return is_caller and os.environ.get("TORCHFERRY_WARM") != "0"


class _ImportFollower(import_hooks.Finder):
    """An import hook that finds nothing. It tells the template of each library that the script's top level imports."""

    def __init__(self) -> None:
        self._modules: dict[str, None] = {}
        self._pid, self._has_begun = os.getpid(), False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if "__main__" not in sys.modules:  # `runpy` is still looking for `__main__` in a folder.
            return None
        if name == "torch" and _is_in_import_statement(sys._getframe(1)):
            self.expect([], begin=True)
        elif name.partition(".")[0] not in sys.stdlib_module_names and _is_at_top_level(sys._getframe(1)):
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            if spec is not None and spec.origin is not None and ownership.is_installed(spec.origin):
                self.expect([name])
        return None

    def expect(self, modules: Iterable[str], *, begin: bool = False) -> None:
        self._modules.update(dict.fromkeys(modules))
        self._has_begun |= begin or "torch" in sys.modules
        if self._has_begun and os.getpid() == self._pid:
            _import_ahead(self._modules)


def _is_in_import_statement(frame: FrameType | None) -> bool:
    """Returns whether an import statement is running. A library may only be asking whether torch is installed."""
    while frame is not None and frame.f_code.co_filename.startswith("<frozen importlib._"):
        frame = frame.f_back
    return frame is not None and bytecode.is_importing(frame)


def _is_at_top_level(frame: FrameType | None) -> bool:
    """Returns whether only import statements lead from the script to here. A function may import late for a reason."""
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None or not ownership.is_users(str(frame.f_globals.get("__name__"))):
        return False
    # Under `torchferry run`, the outermost frame belongs to another `__main__`, which is left out.
    script = vars(sys.modules["__main__"])
    frames = (f for f in sources.user_frames() if f.f_globals is script or f.f_globals.get("__name__") != "__main__")
    return all(each.f_code.co_name == "<module>" and bytecode.is_importing(each) for each in frames)
