"""The accelerator that `torch.accelerator` names: CUDA, ROCm, XPU, MPS or an out-of-tree one.

Most calls go to its module, such as `torch.cuda`. That has the random state, and can be asked whether it is in use
without being started. Importing this file does not import torch, which a worker may never need.
"""

from __future__ import annotations

import _thread
import concurrent.futures
import functools
import os
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torchferry._compat import accelerators

if TYPE_CHECKING:
    import torch

#: The variables that choose which devices a process sees. A runtime reads them when it starts, not when it is imported.
VISIBILITY = re.compile(r"\w+_VISIBLE_(DEVICES|MODULES)|ZE_AFFINITY_MASK|ONEAPI_DEVICE_SELECTOR")
_NO_ANSWER = 255


def kind() -> str | None:
    """Returns the type of device that this torch is built for, whether or not the machine has one."""
    return accelerators.built_for() if "torch" in sys.modules else None


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def module(of: str | None = None) -> Any:
    """Returns the module, such as `torch.cuda`, for the type of device `of`, or by default for `kind()`."""
    name = of or kind()
    return getattr(sys.modules["torch"], name, None) if name else None


def _call(function: str, *args: object, of: str | None = None) -> Any:
    """Calls a function of the accelerator's module.

    Returns None if there is no accelerator, or if its module lacks the function, as that of MPS lacks `set_device`.
    """
    found = getattr(module(of), function, None)
    return None if found is None else found(*args)


def count(of: str | None = None) -> int:
    """Returns the number of devices.

    Counting may start the driver, after which no fork could use it. So until the driver has started, a fork counts.
    """
    if sys.platform == "linux" and kind() is not None and not is_started():
        found = _count_in_a_fork(of, getattr(module(of), "device_count", None), tuple(visibility(os.environ).items()))
        if 0 < found < _NO_ANSWER:  # a driver that is running already may show a fork no device
            return found
    return int(_call("device_count", of=of) or 0)


@functools.cache
def _count_in_a_fork(of: str | None, *_: object) -> int:
    """Counts the devices in a fork. The unused arguments are what the answer depends on, and so key the cache."""
    return ask_a_fork(lambda: int(_call("device_count", of=of) or 0))


def can_choose(of: str) -> bool:
    """Whether a process can choose among devices of this type.

    It cannot where a machine has only one, as with MPS. No collective library serves such a type either.
    """
    return hasattr(module(of), "set_device")


def takes_async_copies(device: torch.device) -> bool:
    """Whether a `non_blocking` copy to `device` is safe. On MPS it may read memory that has since been freed."""
    return is_accelerator(device) and can_choose(device.type)


def name(index: int) -> str:
    return str(_call("get_device_name", index) or kind())


def visibility(environment: Mapping[str, str]) -> dict[str, str]:
    return {variable: value for variable, value in environment.items() if VISIBILITY.fullmatch(variable)}


def visible(of: str) -> tuple[str, list[str]] | None:
    """Returns the variable that selects devices of this type, and its entries for those that are visible now.

    Returns None for the CPU, and for a type that offers no choice.
    """
    if not can_choose(of) or of == "cpu":
        return None
    usual = "ZE_AFFINITY_MASK" if of == "xpu" else f"{of.upper()}_VISIBLE_DEVICES"
    variable = "HIP_VISIBLE_DEVICES" if of == "cuda" and "HIP_VISIBLE_DEVICES" in os.environ else usual
    if variable not in os.environ:
        return variable, [str(index) for index in range(count(of))]
    return variable, [each.strip() for each in os.environ[variable].split(",") if each.strip()]


def provider() -> str | None:
    """Returns the name of the module whose import gives torch an out-of-tree accelerator, if there is one."""
    found = getattr(getattr(module(), "device_count", None), "__module__", None)
    return found if found in sys.modules and not found.startswith(("torch.", "__main__", "__mp_main__")) else None


def is_started() -> bool:
    """Whether this process has used the accelerator. Asking does not start it."""
    if (of := kind()) == "mps":
        return accelerators.mps_is_started()
    return of is not None and bool(_call("is_initialized", of=of))


def fork() -> int:
    """Calls `os.fork`, without Python's warning that the process has other threads."""
    with warnings.catch_warnings():  # the callers have decided that a fork is safe enough
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def ask_a_fork(question: Callable[[], int]) -> int:
    """Calls `question` in a short-lived fork, and returns its answer, from 0 to 254, or 255 if it has failed."""
    if (pid := fork()) == 0:
        answer = _NO_ANSWER
        try:
            answer = min(question(), _NO_ANSWER)
        finally:
            os._exit(answer)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return code if code >= 0 else _NO_ANSWER


def would_spoil_a_fork() -> bool:
    """Whether a fork of this process would be unable to use the accelerator.

    Even asking whether CUDA is available can cause that, and torch tells only the child. So this tries a fork.
    """
    if kind() is None or is_started():
        return is_started()
    # A CUDA build of torch reports a bad fork even on a machine without a GPU.
    return ask_a_fork(lambda: accelerators.is_in_bad_fork(module())) > 0 and count() > 0


def current(of: str | None = None) -> torch.device:
    import torch

    return torch.device(of or kind() or "cpu", (_call("current_device", of=of) or 0) if is_started() else 0)


def choose(device: torch.device) -> None:
    if is_accelerator(device) and device.index is not None:
        _call("set_device", device.index, of=device.type)


def synchronize(device: torch.device) -> None:
    """Waits for all streams of the device. Its kernels and collectives have so far only been enqueued."""
    if is_accelerator(device):
        _call("synchronize", *([device.index] if can_choose(device.type) else []), of=device.type)


def synchronize_within(device: torch.device, seconds: float) -> bool:
    """Waits for the device's work, and returns whether it has finished in time.

    Synchronizing has no timeout, so another thread does it. An error of the device, such as a device-side assert, is
    raised here.
    """
    if not is_accelerator(device):
        return True
    outcome: concurrent.futures.Future[bool] = concurrent.futures.Future()

    def wait() -> None:
        try:
            synchronize(device)
            outcome.set_result(True)
        except RuntimeError as error:
            outcome.set_exception(error)

    _thread.start_new_thread(wait, ())
    concurrent.futures.wait([outcome], seconds)
    return outcome.done() and outcome.result()


def is_capturing() -> bool:
    """Whether this thread's stream is recording a CUDA graph, during which nothing may wait or communicate."""
    return is_started() and bool(_call("is_current_stream_capturing"))


def move(module: torch.nn.Module, device: torch.device) -> None:
    """Does `module.to(device)`, and keeps the parameters the same objects, so that optimizers stay tied to them."""
    import torch

    other = next((weight.device for weight in module.parameters() if weight.device.type != device.type), None)
    before = torch.__future__.get_swap_module_params_on_conversion()
    if other and not accelerators.can_share_data(torch.empty(0, device=other), torch.empty(0, device=device)):
        torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        module.to(device)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)


def backend(device: torch.device, *, is_shared: bool) -> str:
    """Returns the backend for ranks on this type of device.

    `is_shared` says that two ranks use one device, which NCCL and its like refuse.
    """
    import torch.distributed as dist

    if not is_accelerator(device):
        return "gloo"
    native = dist.Backend.default_device_backend_map.get(device.type)
    if native not in (None, "gloo") and not is_shared and dist.is_backend_available(native):
        return str(native)
    return "gloo" if device.type in dist.Backend.backend_capability["gloo"] else f"cpu:gloo,{device.type}:gloo"


def has_native_backend(configuration: str) -> bool:
    """Whether a backend's name, or a list such as "cpu:gloo,cuda:nccl", has one that runs on the devices' streams."""
    return any(part.rpartition(":")[2].lower() not in ("gloo", "mpi") for part in configuration.split(","))


def get_rng_state() -> torch.Tensor | None:
    """Returns the random state of the current device.

    Returns None if the accelerator has not started. Its generator then holds only the seed that it was given.
    """
    state: torch.Tensor | None = _call("get_rng_state", current()) if is_started() else None
    return state


def set_rng_state(state: torch.Tensor) -> None:
    # Before the start, torch would queue the new state, and then overwrite it with the seeds that it has queued.
    _call("init")
    _call("set_rng_state", state, current())


def manual_seed(seed: int) -> None:
    if is_started():
        _call("manual_seed", seed)
