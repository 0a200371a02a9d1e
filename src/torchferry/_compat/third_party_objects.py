"""The private parts of the libraries that have adapters: torch's DDP, NumPy, h5py, ONNX Runtime, loggers and others."""

import contextlib
import importlib
import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

#: Where a `numpy.memmap` keeps its `mmap`.
MEMMAP_MAPPING = "_mmap"
#: The attributes that a copy must make for itself: those of h5py's objects, and of pyrender's `OffscreenRenderer`.
H5PY_INTERNALS = ("_id", "_dxpl", "_cache_props", "_fast_reader")
RENDERER_INTERNALS = ("_platform", "_renderer", "delete")
#: What a wandb run needs in order to attach from another process. A disabled run has no id.
WANDB_ID = "_attach_id"
WANDB_STATE = (WANDB_ID, "_init_pid", "_is_finished")


def join_default_group(wrapper: Any) -> None:
    """Gives a copied `DistributedDataParallel` a new reducer, on the device where its parameters are now."""
    state = vars(wrapper)
    device = next(wrapper.parameters()).device
    state.update(device=device, device_type=device.type, _has_rebuilt_buckets=False)
    if wrapper.device_ids:
        on_cpu = device.type == "cpu"
        state.update(device_ids=None if on_cpu else [device.index], output_device=None if on_cpu else device.index)
    if "forward_sync_buffers" in state:  # newer torch keeps this setting under its old name in a pickle
        state["broadcast_buffers"] = state["forward_sync_buffers"]
    hooks, state["_comm_hooks"] = state.get("_comm_hooks", []), []
    wrapper.__setstate__({})
    for hook, hook_state in hooks:  # they lived in the reducer
        wrapper.register_comm_hook(hook_state, hook)


def onnx_model(session: Any) -> tuple[str | None, Any]:
    """Returns the path and the bytes from which the session was made. One of the two is None."""
    return session._model_path, session._model_bytes


def onnx_internals(session_class: type) -> set[str]:
    """Returns the attributes that ONNX Runtime makes, as opposed to those that a subclass or the user has added."""
    code = [f.__code__ for cls in session_class.__mro__ for f in vars(cls).values() if inspect.isfunction(f)]
    return {name for each in code for name in each.co_names if name.startswith("_")} - {"_enable_fallback"}


class NoContextYet:
    """Stands in for the platform of a pyrender `OffscreenRenderer` until the first frame.

    Deleting any EGL renderer ends every context of its process. One made on arrival, and never used, would take the
    parent's own renderer with it. Made late, it also works in a loader worker that a rank has forked.
    """

    def __init__(self, renderer: Any) -> None:
        self._renderer = weakref.ref(renderer)
        vars(renderer).update(_platform=self, _renderer=None, delete=NoContextYet.delete)

    def make_current(self) -> None:
        renderer: Any = self._renderer()
        try:
            renderer._create()
        except BaseException:
            renderer._platform = self
            raise
        del renderer.delete

    @staticmethod
    def delete() -> None:
        """Does nothing, since there is no context to free yet."""


def is_deleted_renderer(renderer: Any) -> bool:
    return renderer._platform is None


def unbound_attributes(obj: Any) -> dict[str, object]:
    """Returns the attributes that make a copy of pyrender's texture or primitive count as not uploaded."""
    if not obj._in_context():
        return {}
    return {"_texid": None} if "_texid" in vars(obj) else {"_vaid": None, "_buffers": []}


def loguru_core() -> Any:
    """Returns the state behind `loguru.logger` and every logger that is bound from it."""
    return importlib.import_module("loguru").logger._core


def loguru_exception(error: BaseException, traceback: object) -> Any:
    return importlib.import_module("loguru._recattrs").RecordException(type(error), error, traceback)


def stream_of_bar(bar: Any) -> Any:
    """Returns the stream that a tqdm bar was given, without the wrapper that tqdm has put around it."""
    return getattr(bar.fp, "_wrapped", bar.fp)


def add_event(summary_writer: Any, event: bytes) -> None:
    """Writes a serialized TensorBoard event. It opens a new file if the writer has been closed."""
    events = importlib.import_module("torch.utils.tensorboard.writer").Event
    summary_writer._get_file_writer().event_writer.add_event(events.FromString(event))


def mlflow_run_stack() -> Any:
    """Returns MLflow's own list of this thread's active runs."""
    return importlib.import_module("mlflow.tracking.fluent")._active_run_stack.get()


def attach_wandb_run(run: Any) -> None:
    """Attaches a run from another process, which also makes it `wandb.run`. Reading any property does that."""
    if not run._is_finished and run._init_pid != os.getpid():
        _ = run.id


def intercept_suggestions(
    trial: Any, agreed: Callable[[str, Callable[[], float]], float], undo: contextlib.ExitStack
) -> None:
    """Has an optuna trial suggest and record `agreed(name, draw)`. `draw` gives its own suggestion, as a number."""
    usual = trial._suggest

    def suggest(name: str, distribution: Any) -> Any:
        if name not in trial.params:
            number = agreed(name, lambda: float(distribution.to_internal_repr(usual(name, distribution))))
            trial._fixed_params = {**trial._fixed_params, name: distribution.to_external_repr(number)}
        return usual(name, distribution)

    trial._suggest = suggest
    undo.callback(delattr, trial, "_suggest")


def stop_openblas_threads(library: Any) -> None:
    """Does to a loaded BLAS what OpenBLAS does before a fork. Its threads start again when they are needed."""
    getattr(library, "blas_thread_shutdown_", int)()
