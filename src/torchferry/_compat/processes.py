"""The insides of `multiprocessing`. tests/compat/test_processes.py fails when one of these names moves."""

import contextlib
import importlib
import multiprocessing.context
import multiprocessing.process
import multiprocessing.queues
import multiprocessing.reduction
import multiprocessing.resource_tracker
import multiprocessing.spawn
import multiprocessing.util
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

#: What is registered with `multiprocessing.reduction.register`, by class.
REDUCERS: dict[type, Any] = multiprocessing.reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]
LOADER_WORKER_MODULE = "torch.utils.data._utils.worker"
#: What `wrapping_subclass` and its users rely on in each class.
_CHANNEL_MEMBERS: dict[type, tuple[str, ...]] = {
    multiprocessing.queues.Queue: ("put", "__getstate__", "__setstate__", "_start_thread", "_on_queue_feeder_error"),
    multiprocessing.queues.SimpleQueue: ("put", "__getstate__", "__setstate__"),
}


class WorkerProcess(multiprocessing.process.BaseProcess):
    """A process that leaves the default start method as it was in the parent."""

    _start_method = None


def start_with(cls: type, start: Callable[[Any], object], patch: Callable[[Any, str, Any], None] = setattr) -> None:
    """Has each process of class `cls` start by calling `start(process)`, which returns the running worker."""
    patch(cls, "_Popen", staticmethod(start))


def refuse_while_running_main() -> None:
    """Raises the usual error of `multiprocessing` for a start from the top level of a script that a worker runs."""
    multiprocessing.spawn._check_not_importing_main()  # type: ignore[attr-defined]


@contextlib.contextmanager
def running_main() -> Iterator[None]:
    """Marks the time in which `refuse_while_running_main` raises."""
    process: Any = multiprocessing.current_process()
    process._inheriting = True
    try:
        yield
    finally:
        del process._inheriting


def identity_of(process: multiprocessing.process.BaseProcess) -> dict[str, Any]:
    """Returns the attributes that say which process this is, in a form that plain `pickle` takes."""
    found = {name: vars(process)[name] for name in ("_identity", "_name", "_parent_pid", "_parent_name", "_config")}
    return found | {"_config": found["_config"] | {"authkey": bytes(process.authkey)}}


def set_identity(process: multiprocessing.process.BaseProcess, identity: dict[str, Any], *, whole: bool) -> None:
    """Gives `process` the name and the key from `identity_of`, and with `whole` all the rest too."""
    if whole:
        vars(process).update(identity)
    process.name, process.authkey = identity["_name"], identity["_config"]["authkey"]


def use_resource_tracker(descriptor: int) -> None:
    multiprocessing.resource_tracker._resource_tracker._fd = descriptor  # type: ignore[attr-defined]


def bootstrap(process: Any, parent_sentinel: int) -> int:
    """Runs `process` as `multiprocessing` would in a child, and returns its exit code."""
    process._after_fork = lambda: None  # nothing here was inherited: it was all made, or unpacked, in this process
    return int(process._bootstrap(parent_sentinel))


def after_fork() -> None:
    """Resets queues and locks, and forgets the parent's clean-ups, as `multiprocessing` does in its own forks."""
    multiprocessing.util._finalizer_registry.clear()  # type: ignore[attr-defined]
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
    if executors := sys.modules.get("concurrent.futures.process"):
        executors._threads_wakeups = weakref.WeakKeyDictionary()  # type: ignore[attr-defined]


def end_executors() -> None:
    """Ends each `ProcessPoolExecutor`. A child of `multiprocessing` would wait for their workers first, and hang."""
    if executors := sys.modules.get("concurrent.futures.process"):
        executors._python_exit()


def preload_for(start_method: str) -> list[str]:
    """Returns the modules that a worker imports first, because a forkserver would have imported them."""
    server = sys.modules.get("multiprocessing.forkserver") if start_method == "forkserver" else None
    return [name for name in server._forkserver._preload_modules if name != "__main__"] if server else []


def mark_started(process: Any, popen: object) -> None:
    """Enters `process` among this one's children, with `popen` for a worker that is already running."""
    process._Popen = lambda _: popen
    try:
        process.start()
    finally:
        del process._Popen


def call_of(process: Any) -> tuple[Callable[..., object] | None, tuple[object, ...], dict[str, object]]:
    return process._target, process._args, process._kwargs


def is_loader_worker(process: object) -> bool:
    is_process = isinstance(process, multiprocessing.process.BaseProcess)
    return is_process and getattr(vars(process).get("_target"), "__module__", None) == LOADER_WORKER_MODULE


def place_in_loader(process: object) -> tuple[object, bool] | None:
    """Returns an object that all workers of one loader share, and whether this worker starts last.

    Returns None unless `process` is one of several workers of a loader.
    """
    if not is_loader_worker(process):
        return None
    target, args, _ = call_of(process)
    given = dict(zip(getattr(getattr(target, "__code__", None), "co_varnames", ()), args, strict=False))
    count: Any = given.get("num_workers", 1)
    return (given["done_event"], given["worker_id"] == count - 1) if count > 1 else None


def start_method_of(process: Any, *, fix: bool = True) -> str:
    """Returns the start method of `process`, which may be the default one.

    Asking for the default fixes it, so that a later `set_start_method` raises. Without `fix` it stays open, and the
    answer may be "None".
    """
    return str(process._start_method or multiprocessing.get_start_method(allow_none=not fix))


def windows_handle(child: Any) -> int:
    """Returns the handle of a `subprocess.Popen` on Windows, which can be waited for."""
    return int(child._handle)


def default_to_forkserver() -> None:
    """Sets the default start method of Python 3.14, and still lets `set_start_method` choose another."""
    if multiprocessing.get_all_start_methods()[0] == "fork":
        default: Any = multiprocessing.context._default_context
        default._default_context = multiprocessing.get_context("forkserver")


def name_temp_folders(prefix: str, base: Callable[[], str]) -> None:
    """Chooses where `multiprocessing` makes its folder for sockets when it needs one, in this process and its forks."""

    def get_temp_dir() -> str:
        config: dict[str, Any] = multiprocessing.current_process()._config  # type: ignore[attr-defined]
        if config.get("tempdir") is None:
            config["tempdir"] = folder = tempfile.mkdtemp(prefix=prefix, dir=base())
            multiprocessing.util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=-100)
        return str(config["tempdir"])

    multiprocessing.util.get_temp_dir = get_temp_dir


def wrapping_subclass(base: type, wrap: Callable[[Any, bool], object], unwrap: Callable[[Any], object]) -> Any:
    """Returns a subclass of a queue or a connection that sends `wrap(obj, is_loader_batch)` in place of each object.

    A live instance of `base` can be switched to it. Raises `NotImplementedError` on a Python where that would not work.
    """

    def put(self: Any, obj: object, *args: Any, **kwargs: Any) -> None:
        is_batch = sys._getframe(1).f_globals.get("__name__") == LOADER_WORKER_MODULE
        super(cls, self).put(wrap(obj, is_batch), *args, **kwargs)

    def send(self: Any, obj: object) -> None:
        super(cls, self).send(wrap(obj, False))

    def on_error(self: Any) -> Callable[[Exception, object], object]:
        """Unwraps the object, since an executor looks at it to learn which future has failed.

        The queue's thread keeps the result. A bound method would keep the queue, and so the thread, alive for good.
        """
        report = super(cls, self)._on_queue_feeder_error
        return lambda error, obj: report(error, unwrap(obj))

    def start_thread(self: Any) -> None:
        super(cls, self)._start_thread()
        multiprocessing.util.Finalize(self._thread, _let_finish, (weakref.ref(self._thread),), exitpriority=-5)

    needed = [name for kind, names in _CHANNEL_MEMBERS.items() if issubclass(base, kind) for name in names]
    if missing := [name for name in needed if not hasattr(base, name)]:
        raise NotImplementedError(f"it has no {missing[0]}")
    methods = {"put": put, "send": send, "_on_queue_feeder_error": property(on_error), "_start_thread": start_thread}
    members = {name: method for name, method in methods.items() if hasattr(base, name)}
    cls: Any = type(base.__name__, (base,), members)
    return cls


def _let_finish(reference: Callable[[], threading.Thread | None]) -> None:
    """At exit, waits briefly for a queue's thread, also after `cancel_join_thread`, which every loader calls.

    That thread frees the queue's semaphores. If Python ends it halfway, the resource tracker warns of a leak.
    """
    if (thread := reference()) is not None:
        thread.join(0.25)


def writer_of(queue: Any) -> Any:
    """Returns the connection under a `SimpleQueue`. A pool sends its tasks straight through it."""
    return queue._writer


def loader_failure(error: Exception) -> object:
    """Returns what a loader's worker sends in place of a batch, to have the loader raise `error`."""
    from torch._utils import ExceptionWrapper

    return ExceptionWrapper((type(error), error.with_traceback(None), None), "in a DataLoader worker")


def spawn_reports_an_interrupt() -> bool:
    """Whether torch's `spawn` takes a child's `KeyboardInterrupt` for a failure, as its releases differ in that.

    Call it in a worker that is ending: it runs torch's entry point, which sets the process's parent-death signal.
    """

    def interrupted(index: int) -> None:
        raise KeyboardInterrupt

    try:
        importlib.import_module("torch.multiprocessing.spawn")._wrap(interrupted, 0, (), os.devnull)
    except SystemExit:
        return True
    return False
