"""What FSDP, DTensor, ZeRO and accelerate do to modules and optimizers, and how to take it off again."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from torchferry._compat import import_hooks
from torchferry._util.objects import comes_from, module_of, namespace

#: For a wrapper's class: the attribute that leads to what it wraps.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
}
_MARKS = (
    *("_is_fsdp_managed_module", "_fsdp_use_orig_params", "__composable_api_state_key", "_distribute_module_applied"),
    *("_fsdp_orig_uid", "_is_accelerate_prepared", "_original_forward"),
)
_HOOK_TABLES = "_forward_", "_state_dict_", "_load_state_dict_"
_FLATTENED = "_fsdp_flattened"


def wrapped_attribute(cls: type) -> str | None:
    """Returns the attribute that leads from a wrapper of this class to its module, optimizer or scheduler, or None."""
    bases = (base.__name__ for base in cls.__mro__ if module_of(base).startswith(("torch.", "accelerate.")))
    return next(filter(None, map(_WRAPPERS.get, bases)), None)


def unwrapped(module: Any) -> Any:
    """Returns the module inside any wrappers of torch's, including that of `torch.compile`."""
    while name := "_orig_mod" if type(module).__name__ == "OptimizedModule" else wrapped_attribute(type(module)):
        module = getattr(module, name)
    return module


def is_per_process(cls: type) -> bool:
    """Whether the instances of `cls` belong to one process. A wrapper that only checkpoints activations does not."""
    if wrapped := wrapped_attribute(cls):
        return wrapped != _WRAPPERS["ActivationWrapper"]
    return is_distributed(cls) and not issubclass(cls, torch.nn.Module)


def is_distributed(obj: object) -> bool:
    """Whether a function, a class or an object comes from `torch.distributed`."""
    module = getattr(obj, "__module__", None) if callable(obj) else module_of(type(obj))
    return isinstance(module, str) and module.startswith("torch.distributed.")


def is_mark(name: object) -> bool:
    """Whether it names an attribute that says how one rank has set up a module or a parameter."""
    return isinstance(name, str) and name.startswith(_MARKS)


def is_dtensor(obj: object) -> bool:
    return issubclass(type(obj), torch.Tensor) and type(obj).__name__ == "DTensor"


def is_zero(obj: object) -> bool:
    """Whether `obj` is a `ZeroRedundancyOptimizer`. Lightning's wrapper of one has its class too, but no `optim`."""
    is_optimizer = issubclass(type(obj), torch.optim.Optimizer) and "optim" in vars(obj)
    return is_optimizer and comes_from(obj, "torch", "ZeroRedundancyOptimizer")


def is_flattened(obj: object) -> bool:
    """Whether it is a parameter of which `FullyShardedDataParallel` has left this rank a flat piece."""
    return issubclass(type(obj), torch.Tensor) and _FLATTENED in namespace(obj)


def version(tensor: torch.Tensor) -> int | None:
    """Returns a number that grows with each operation in place, or None for an inference tensor, which has none."""
    return None if tensor.is_inference() else tensor._version


def offsets_of(dtensor: Any) -> tuple[int, ...]:
    """Returns where this rank's shard begins in the whole tensor, as torch's checkpoints compute it."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(compute_local_shape_and_global_offset(dtensor.shape, dtensor.device_mesh, dtensor.placements)[1])


def strip(module: Any, undo: contextlib.ExitStack) -> None:
    """Takes off one module's distributed class, hooks and marks, until `undo` is closed. Its parameters stay shards."""
    cls, values = type(module), vars(module)
    bases = cls.__bases__  # `fully_shard` gives a `Linear` the class `FSDPLinear(FSDPModule, Linear)`
    if len(bases) == 2 and is_distributed(bases[0]) and cls.__name__.endswith(bases[1].__name__):
        if hasattr(cls, "reshard"):  # after a forward pass with no backward one, it holds temporary parameters
            module.reshard()
        undo.callback(object.__setattr__, module, "__class__", cls)
        object.__setattr__(module, "__class__", bases[1])
    tables = [table for name, table in values.items() if name.startswith(_HOOK_TABLES) and isinstance(table, dict)]
    # Hooks from the module's own class stay, since a wrapper renames the keys of its `state_dict` with them.
    own = {module_of(base) for base in type(module).__mro__}
    hooks = {
        key for table in tables for key, hook in table.items() if is_distributed(hook) and hook.__module__ not in own
    }
    marks = set(filter(is_mark, values))
    if "_original_forward" in marks:  # accelerate has wrapped `forward` in an autocast
        marks.add("forward")
    for table, keys in ((values, marks), *((table, hooks) for table in tables)):
        if keys := keys & table.keys():
            undo.callback(table.update, dict(table))
            undo.callback(table.clear)
            for key in keys:
                del table[key]


@contextlib.contextmanager
def on_replaced_by_shard(action: Callable[[object], None]) -> Iterator[None]:
    """Calls `action(parameter)` for each one that `fully_shard` or tensor parallelism replaces with a shard."""

    def on_registration(module: torch.nn.Module, name: str, new: object) -> None:
        if is_dtensor(new):
            action(module._parameters.get(name))

    def patch_fsdp(name: str) -> None:  # it writes straight to a module's table, so it runs no hook
        usual = (cls := sys.modules[name].FSDPParam)._init_sharded_param

        def shard(self: object, param: object, *args: object, **kwargs: object) -> None:
            usual(self, param, *args, **kwargs)
            action(param)

        cls._init_sharded_param = shard
        undo.callback(setattr, cls, "_init_sharded_param", usual)

    with contextlib.ExitStack() as undo:
        undo.enter_context(register_module_parameter_registration_hook(on_registration))
        undo.callback(import_hooks.watch(["torch.distributed.fsdp._fully_shard._fsdp_param"], patch_fsdp))
        yield


def forget(module: object) -> None:
    """Removes FSDP's record of a module that has been made plain again, so that `fully_shard` accepts it once more."""
    if states := sys.modules.get("torch.distributed._composable_state"):
        states._module_state_mapping.pop(module, None)


def unflatten(model: torch.nn.Module, optimizers: list[torch.optim.Optimizer]) -> None:
    """Undoes `FullyShardedDataParallel`, so that rank 0 has whole parameters and optimizer states.

    It is a collective.
    """
    from torch.distributed.checkpoint import state_dict

    # Offloading what is on the CPU already frees the memory that the result points to.
    options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=not next(model.parameters()).is_cpu)
    states: Any = state_dict.get_state_dict(model, optimizers, options=options)
    weights, moments = states
    for handle in filter(None, (vars(module).get("_handle") for module in model.modules())):
        vars(handle.flat_param).pop(_FLATTENED, None)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        name = ".".join(part for part in name.split(".") if not (part.startswith("_") and part in _WRAPPERS.values()))
        for mark in (_FLATTENED, "_fsdp_synced"):
            vars(tensor).pop(mark, None)
        if name in weights:
            tensor.grad, tensor.data = None, weights[name]
        if state := moments.get("state", {}).get(name):
            for optimizer in optimizers:
                if any(tensor is each for group in optimizer.param_groups for each in group["params"]):
                    optimizer.state[tensor] = state


def forget_unfinished_step(module: Any) -> None:
    """Resets FSDP2's outermost module after an exception in a step. In older releases of torch this does nothing."""
    if hasattr(type(module), "reset_iter_state") and module._get_fsdp_state()._is_root:
        module.reset_iter_state()
