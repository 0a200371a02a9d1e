"""Modules, optimizers, loaders, and what TorchScript and `torch.compile` make, where torch's pickle loses or refuses.

Compiled code is compiled again on first use.
"""

import functools
import io
from typing import Any

import torch

from torchferry._compat import dataloader, torch_pickling
from torchferry._compat.python_pickling import new_object
from torchferry._devices import accelerator
from torchferry._graph import code_refs
from torchferry._pickling import lossy, names, unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, filled
from torchferry._pickling.registry import WRAPPERS, adapter, inherits
from torchferry._pickling.tensors import reserve_hook_ids
from torchferry._util.objects import set_attributes


@adapter("torch.nn.modules.module.Module", always=True, in_forks=None)
def reduce_module(module: torch.nn.Module, ctx: PackContext) -> Reduced:
    reserve_hook_ids(ctx)
    cls, compiled = type(module), vars(module).get(torch_pickling.COMPILED_CALL)
    parametrized = torch_pickling.is_parametrized(module)  # then its class's `__getstate__` raises
    original: Any = cls.__bases__[0] if parametrized else cls
    if not (parametrized or compiled) or not inherits(original, torch.nn.Module, "__reduce__", "__reduce_ex__"):
        return NotImplemented if inherits(cls, torch.nn.Module) else lossy.reduce_by_own_method(module, ctx)
    return filled(new_object, (cls,), _fill_module, (original.__getstate__(module), compiled))


def _fill_module(module: Any, both: tuple[object, object]) -> None:
    state, compiled = both
    module.__setstate__(state)
    if compiled is not None:
        setattr(module, torch_pickling.COMPILED_CALL, compiled)


@adapter("torch.optim.optimizer.Optimizer", in_forks=None)
def reduce_optimizer(optimizer: torch.optim.Optimizer, ctx: PackContext) -> Reduced:
    """All of its attributes: torch keeps three, and so loses hooks and whatever a subclass has added."""
    reserve_hook_ids(ctx)
    state = dict(vars(optimizer))
    if scheduled := torch_pickling.counts_steps(optimizer):
        del state["step"]
    return filled(new_object, (type(optimizer),), _fill_optimizer, (state, scheduled))


def _fill_optimizer(optimizer: Any, both: tuple[dict[str, object], bool]) -> None:
    state, scheduled = both
    if "param_groups" in state:
        optimizer.__setstate__(state)
    else:  # a wrapper that never ran the base's constructor
        vars(optimizer).update(state)
    if scheduled:
        torch_pickling.count_steps(optimizer)


@adapter("torch.utils.data.dataloader.DataLoader", in_forks=dataloader.has_persistent_workers)
def reduce_loader(loader: object, ctx: PackContext) -> Reduced:
    if not dataloader.has_persistent_workers(loader):
        return NotImplemented
    ctx.note(loader, "renewed", "Its persistent workers stay behind, and the receiver starts its own.")
    return filled(new_object, (type(loader),), set_attributes, dataloader.without_workers(loader))


def _archive(scripted: Any) -> bytes:
    try:
        return scripted.save_to_buffer()  # type: ignore[no-any-return]
    except RuntimeError as error:
        raise Refusal(
            "unsavable-script",
            "TorchScript cannot save it, as when it calls back into Python through `torch.jit.ignore`.",
            "send the module unscripted, and call torch.jit.script in the worker",
        ) from error


def _load(archive: bytes, device: torch.device | None) -> Any:
    return torch.jit.load(io.BytesIO(archive), map_location=device)


@adapter("torch.jit._script.ScriptModule", always=True, in_forks=None)
def reduce_scripted(module: Any, ctx: PackContext) -> Reduced:
    """The archive has its own copy of the weights. Those that an optimizer or another module holds replace them."""
    tensors = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    gpu = next((tensor.device for tensor in tensors.values() if accelerator.is_accelerator(tensor.device)), None)
    reserve_hook_ids(ctx)
    scripted = (torch.jit.ScriptFunction, torch.ScriptMethod)
    tables = {name: value for name, value in vars(module).items() if "_hooks" in name and value}
    hooks = {name: table for name, table in tables.items() if not any(isinstance(h, scripted) for h in table.values())}
    return filled(_load, (_archive(torch_pickling.native_module(module)), gpu), _fill_scripted, (tensors, hooks))


def _fill_scripted(module: Any, both: tuple[dict[str, torch.Tensor], dict[str, object]]) -> None:
    tensors, hooks = both
    for path, tensor in tensors.items():
        *owners, name = path.split(".")
        torch_pickling.native_module(functools.reduce(getattr, owners, module)).setattr(name, tensor)
    vars(module).update(hooks)


@adapter("torch.jit.ScriptFunction", in_forks=None)
def reduce_script_function(function: Any, ctx: PackContext) -> Reduced:
    module = function.qualified_name.removeprefix("__torch__").removeprefix(".").rpartition(".")[0] or "__main__"
    if ctx.state(names.Names).by_name(function, module, function.name) is not None:
        return names.load, (module, function.name)
    return _load, (_archive(function), None)


@adapter("torch._ops.OpOverloadPacket", "torch._ops.OpOverload", always=True, in_forks=None)
def reduce_operator(operator: Any, ctx: PackContext) -> Reduced:
    return names.load, ("torch", f"ops.{operator}")


@adapter("torch._dynamo.eval_frame.OptimizeContext", in_forks=None)
def reduce_compiler(context: Any, ctx: PackContext) -> Reduced:
    """torch's own `__reduce__` forgets `fullgraph` and `dynamic`."""
    return torch_pickling.make_compiler, torch_pickling.compiler_options(context)


@adapter("torch._dynamo.eval_frame.DisableContext", in_forks=None)
def reduce_disabler(context: Any, ctx: PackContext) -> Reduced:
    return type(context), ()


@adapter("torch._dynamo.eval_frame.OptimizedModule", always=True, in_forks=None)
def reduce_compiled_module(module: Any, ctx: PackContext) -> Reduced:
    reserve_hook_ids(ctx)
    state = {name: value for name, value in vars(module).items() if name not in torch_pickling.COMPILED}
    return filled(object.__new__, (type(module),), _fill_compiled_module, state)


def _fill_compiled_module(module: Any, state: dict[str, object]) -> None:
    vars(module).update(state)
    # This inspects the inner module, which may lead back here.
    unpack_context.current().afterwards.append(functools.partial(torch_pickling.recompile, module))


def reduce_compiled_function(function: Any, ctx: PackContext) -> Reduced:
    context, original = code_refs.cell_values(function).get("self"), torch_pickling.uncompiled(function)
    return (context, (original,)) if original is not None and callable(context) else NotImplemented


WRAPPERS["torch._dynamo.eval_frame"] = reduce_compiled_function
