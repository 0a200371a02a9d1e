"""The private names of accelerate. tests/compat/test_accelerate.py fails when one of them moves."""

import functools
import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

from torchferry._util.user_warnings import warn

#: The lists in which an `Accelerator` keeps what it has prepared.
_PREPARED = ("_models", "_optimizers", "_schedulers", "_dataloaders")
#: What torchferry reads from a call of `notebook_launcher`.
_PARAMETERS = {"function", "args", "num_processes", "mixed_precision", "num_nodes", "node_rank", "max_restarts"}


def states() -> Any:
    return importlib.import_module("accelerate.state")


def shared_state(name: str) -> dict[str, Any]:
    """Returns the one `__dict__` that all instances of this state class share. Clearing it resets that state."""
    return getattr(states(), name)._shared_state  # type: ignore[no-any-return]


def is_for_cpu(state: dict[str, Any]) -> bool:
    """Whether the state that has these attributes was made with `cpu=True`."""
    return bool(state.get("_cpu"))


def reset_unless_precision(precision: str) -> None:
    """Resets the `AcceleratorState` if it has another precision, or accelerate would refuse to make a new one."""
    if shared_state("AcceleratorState").get("_mixed_precision") != precision:
        shared_state("AcceleratorState").clear()


def accelerator_state_like(state: dict[str, Any]) -> Any:
    """Returns this process's `AcceleratorState`, with the precision and the compiler that `state` names."""
    cls, precision = states().AcceleratorState, state.get("_mixed_precision")
    if precision is None:  # a later `TrainingArguments` has emptied it, and it waits for the next `Accelerator`
        empty = object.__new__(cls)
        empty.__dict__ = cls._shared_state
        return empty
    reset_unless_precision(precision)
    return cls(mixed_precision=precision, dynamo_plugin=state["dynamo_plugin"], _from_accelerator=True)


def has_prepared(attributes: dict[str, Any]) -> bool:
    return any(attributes[name] for name in _PREPARED)


def forget_prepared(attributes: dict[str, Any]) -> None:
    attributes.update({name: [] for name in _PREPARED})


def unmark(model: object) -> bool:
    """Takes off the mark for which `prepare` would skip the model, and returns whether it had one."""
    return bool(vars(model).pop("_is_accelerate_prepared", False))


def redirect_launcher(module: Any, target: Callable[..., None], patch: Callable[[object, str, object], None]) -> None:
    """Has `notebook_launcher(...)` call `target(the original, ...)`, or warns and leaves it if it is not as expected.

    This exchanges the function's code, since a notebook has often imported it by name before it calls `install`.
    """
    launcher = module.notebook_launcher
    is_plain = type(launcher) is types.FunctionType and launcher.__globals__ is vars(module)
    if not is_plain or launcher.__closure__ or _PARAMETERS - inspect.signature(launcher).parameters.keys():
        warn("This accelerate's notebook_launcher is not one that torchferry knows, so install() leaves it alone.")
        return
    stock = types.FunctionType(launcher.__code__, launcher.__globals__, launcher.__name__, launcher.__defaults__)
    stock.__kwdefaults__ = launcher.__kwdefaults__
    patch(module, "_torchferry_launcher", functools.partial(target, stock))
    patch(launcher, "__wrapped__", stock)
    patch(_FunctionCode(launcher), "code", _redirected.__code__)


def _redirected(*args: object, **kwargs: object) -> object:
    """Only this function's code is used. It runs with the globals of accelerate's module."""
    return globals()["_torchferry_launcher"](*args, **kwargs)


class _FunctionCode:
    """A function's code, as an attribute that `uninstall` can put back."""

    def __init__(self, function: Any) -> None:
        vars(self).update(function=function, code=function.__code__)

    def __setattr__(self, name: str, code: object) -> None:
        vars(self)["function"].__code__ = code
