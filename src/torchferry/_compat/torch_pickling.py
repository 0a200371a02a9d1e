"""What the pickler knows of torch's insides. tests/compat/test_torch_pickling.py checks it."""

import contextlib
import functools
import os
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch

Storage: Any = torch.UntypedStorage
without_torch_function = torch._C.DisableTorchFunction
#: The attribute in which `Module.compile` leaves the compiled `__call__`.
COMPILED_CALL = "_compiled_call_impl"
#: The attributes of a compiled module that `recompile` makes again.
COMPILED = ("forward", "_forward", "get_compiler_config", "_torchdynamo_wrapper_id", "_torchdynamo_orig_callable")


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the indices and values of a sparse tensor. Its public methods give them only once it is coalesced."""
    return tensor._indices(), tensor._values()


def make_dense(cls: Any, requires_grad: bool, storage: Any, dtype: Any, conj: bool, neg: bool, *geometry: Any) -> Any:
    """Returns a tensor over `storage`. `geometry` is its offset, shape and strides."""
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)
    if conj or neg:
        torch._C._set_conj(tensor, conj)
        torch._C._set_neg(tensor, neg)
    return as_class(cls, requires_grad, tensor)


def as_class(cls: type[torch.Tensor], requires_grad: bool, tensor: torch.Tensor) -> torch.Tensor:
    if cls is not torch.Tensor:
        return torch.Tensor._make_subclass(cls, tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def gradient_hooks(tensor: torch.Tensor) -> tuple[Any, Any]:
    """Returns the hooks from `register_hook` and from `register_post_accumulate_grad_hook`, with None for no hooks."""
    return tensor._backward_hooks or None, tensor._post_accumulate_grad_hooks or None


def set_gradient_hooks(tensor: Any, hooks: Any, after_hooks: Any) -> None:
    if hooks is not None:
        tensor._backward_hooks = hooks
        if tensor.grad_fn is not None:
            tensor.grad_fn._register_hook_dict(tensor)
    if after_hooks is not None:
        tensor._post_accumulate_grad_hooks = after_hooks


def shared_handle(storage: Any) -> Any:
    """Returns a shared storage's descriptor, or its name under the "file_system" strategy.

    The descriptor is -1 for a private mapping.
    """
    try:
        return storage._get_shared_fd()
    except RuntimeError:
        return storage._share_filename_cpu_()[:2]


def maker_of_shared(storage: Any) -> int | None:
    """Returns the id of the process that has put the storage in shared memory. Only Linux tells, by the file's name."""
    with contextlib.suppress(RuntimeError, OSError):  # It has no descriptor, or there is no /proc.
        found = re.match(r"/dev/shm/torch_(\d+)_", os.readlink(f"/proc/self/fd/{storage._get_shared_fd()}"))
        return int(found[1]) if found else None
    return None


def open_shared(handle: Any, size: int) -> Any:
    """Returns the storage for a handle from `shared_handle`. If that is a descriptor, this closes it."""
    if isinstance(handle, tuple):
        return Storage._new_shared_filename_cpu(*handle, size)
    try:
        return Storage._new_shared_fd_cpu(handle, size)
    finally:
        os.close(handle)


def new_shared(size: int) -> Any:
    return Storage._new_shared(size)


def is_parametrized(module: object) -> bool:
    """Whether `parametrize` has given the module a subclass of its class."""
    return "parametrizations" in vars(module).get("_modules", ()) and type(module).__name__.startswith("Parametrized")


def counts_steps(optimizer: object) -> bool:
    return hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched")


def count_steps(optimizer: Any) -> None:
    """Wraps `step` as a scheduler does. Without that, the scheduler warns that `step` was overridden."""
    reference, unwrapped = weakref.ref(optimizer), type(optimizer).step

    @functools.wraps(unwrapped)
    def step(*args: object, **kwargs: object) -> object:
        owner: Any = reference()
        owner._opt_called = True
        return unwrapped(owner, *args, **kwargs)

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = step


def native_module(scripted: Any) -> Any:
    """Returns the C++ object behind a scripted module, which has `save_to_buffer` and `setattr`."""
    return scripted._c


def compiler_options(context: Any) -> tuple[object, bool, bool | None]:
    """Returns the backend, `fullgraph` and `dynamic` with which `torch.compile` was called.

    Dynamo's wrappers link to the backend by an attribute whose name differs between releases.
    """
    backend, link = context.callback, "_torchdynamo_orig_backend"
    if not hasattr(backend, link):
        link = "_torchdynamo_orig_callable"
    while hasattr(backend, link):
        backend = getattr(backend, link)
    return backend, getattr(context, "fullgraph", False), context._dynamic


def make_compiler(backend: object, fullgraph: bool, dynamic: bool | None) -> Any:
    import torch._dynamo

    return torch._dynamo.optimize(backend, nopython=fullgraph, dynamic=dynamic)


def uncompiled(function: object) -> Any:
    """Returns the function that `torch.compile` has wrapped, or None."""
    return getattr(function, "_torchdynamo_orig_callable", None)


def recompile(module: Any) -> None:
    module._initialize()


def before_native_save(action: Callable[[object], None]) -> None:
    """Has `torch.save` call `action(its path or file)`. It opens a path in native code, which no audit hook sees."""
    serialization: Any = torch.serialization
    usual = serialization._open_zipfile_writer

    def open_writer(target: object) -> object:
        action(target)
        return usual(target)

    serialization._open_zipfile_writer = open_writer
