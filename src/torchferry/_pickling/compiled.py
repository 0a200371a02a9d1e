"""What TorchScript and `torch.compile` make, and torch's operators. Compiled code is compiled again on first use."""

from __future__ import annotations

import io
from typing import Any

import torch

from torchferry._pickling import code_refs, functions, names, unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, filled
from torchferry._pickling.registry import adapter
from torchferry._pickling.tensors import reserve_hook_ids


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


@adapter("torch.jit._script.ScriptModule", always=True)
def reduce_scripted(module: Any, ctx: PackContext) -> Reduced:
    """The archive has its own copy of the weights. Those that an optimizer or another module holds replace them."""
    tensors = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    gpu = next((tensor.device for tensor in tensors.values() if tensor.is_cuda), None)
    hooks = {name: value for name, value in vars(module).items() if "_hooks" in name and value}
    reserve_hook_ids(ctx)
    scripted_hooks = (torch.jit.ScriptFunction, torch.ScriptMethod)
    hooks = {
        name: found for name, found in hooks.items() if not any(isinstance(h, scripted_hooks) for h in found.values())
    }
    return filled(_load, (_archive(module._c), gpu), _fill_scripted, (tensors, hooks))


def _fill_scripted(module: Any, both: tuple[dict[str, torch.Tensor], dict[str, object]]) -> None:
    tensors, hooks = both
    for path, tensor in tensors.items():
        owner, _, name = path.rpartition(".")
        _part(module, owner)._c.setattr(name, tensor)
    vars(module).update(hooks)


def _part(module: Any, path: str) -> Any:
    for name in path.split(".") if path else ():
        module = getattr(module, name)
    return module


@adapter("torch.jit.ScriptFunction")
def reduce_script_function(function: Any, ctx: PackContext) -> Reduced:
    module = function.qualified_name.removeprefix("__torch__").removeprefix(".").rpartition(".")[0] or "__main__"
    if ctx.state(names.Names).by_name(function, module, function.name) is not None:
        return names.load, (module, function.name)
    return _load, (_archive(function), None)


@adapter("torch._ops.OpOverloadPacket", "torch._ops.OpOverload", always=True)
def reduce_operator(operator: Any, ctx: PackContext) -> Reduced:
    return names.load, ("torch", f"ops.{operator}")


@adapter("torch._dynamo.eval_frame.OptimizeContext")
def reduce_compiler(context: Any, ctx: PackContext) -> Reduced:
    """torch's own `__reduce__` forgets `fullgraph` and `dynamic`."""
    return _make_compiler, (_backend_in(context.callback), getattr(context, "fullgraph", False), context._dynamic)


def _backend_in(wrapper: object) -> object:
    """Each of dynamo's wrappers links to the next, by a name that depends on the version of torch."""
    link = "_torchdynamo_orig_backend"
    if not hasattr(wrapper, link):
        link = "_torchdynamo_orig_callable"
    while hasattr(wrapper, link):
        wrapper = getattr(wrapper, link)
    return wrapper


def _make_compiler(backend: object, fullgraph: bool, dynamic: bool | None) -> object:
    import torch._dynamo

    return torch._dynamo.optimize(backend, nopython=fullgraph, dynamic=dynamic)


@adapter("torch._dynamo.eval_frame.DisableContext")
def reduce_disabler(context: Any, ctx: PackContext) -> Reduced:
    return type(context), ()


@adapter("torch._dynamo.eval_frame.OptimizedModule", always=True)
def reduce_compiled_module(module: Any, ctx: PackContext) -> Reduced:
    reserve_hook_ids(ctx)
    made = ("forward", "_forward", "get_compiler_config", "_torchdynamo_wrapper_id", "_torchdynamo_orig_callable")
    state = {name: value for name, value in vars(module).items() if name not in made}
    return filled(object.__new__, (type(module),), _fill_compiled_module, state)


def _fill_compiled_module(module: Any, state: dict[str, object]) -> None:
    vars(module).update(state)
    unpack_context.current().afterwards.append(
        module._initialize
    )  # it inspects the inner module, which may lead back here


def reduce_compiled_function(function: Any, ctx: PackContext) -> Reduced:
    context = code_refs.cell_values(function).get("self")
    if not hasattr(function, "_torchdynamo_orig_callable") or not callable(context):
        return NotImplemented
    return _compile, (context, function._torchdynamo_orig_callable)


def _compile(context: Any, function: object) -> object:
    return context(function)


functions.wrappers["torch._dynamo.eval_frame"] = reduce_compiled_function
