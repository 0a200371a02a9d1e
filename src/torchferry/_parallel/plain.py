"""The places that a split tensor can reach without an operator or a method of its own, and where it must be whole.

Those are another tensor's `.data`, a parameter, a buffer, a fork, and the functions of C++ extensions.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import mmap
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchferry import _context
from torchferry._compat import dispatch
from torchferry._devices import accelerator
from torchferry._graph import writes
from torchferry._parallel import replicas, storage, tensor
from torchferry._parallel.tensor import SplitTensor
from torchferry._util.collection import everything

_NATIVE = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_HEADER_BYTES = 16 << 20


class _Installed:
    #: The registration of our kernel for assignments to `.data`. torch removes the kernel once this is dropped.
    library: object = None
    #: Whether the extensions that were loaded before have been looked for.
    has_looked = False


class ExtensionParts(dict[int, tuple[object, types.ModuleType, str | None]]):
    """The C++ extensions and their functions, by id: the object, its module, and a function's name there."""


def install() -> None:
    kinds = ["cpu", *filter(None, [accelerator.kind()])]
    _context.process.state(_Installed).library = dispatch.before_data_assignment(_as_plain, kinds)
    nn.modules.module.register_module_buffer_registration_hook(_plain_buffer)
    new_parameter = nn.Parameter.__new__

    @functools.wraps(new_parameter)
    def new(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        return new_parameter(cls, tensor.unwrapped(data), requires_grad)

    nn.Parameter.__new__ = staticmethod(new)  # type: ignore[method-assign]
    for owner, name in dispatch.TAKE_ADDRESSES:
        if hasattr(owner, name):
            setattr(owner, name, _with_whole_arguments(getattr(owner, name), exports=True))
    if hasattr(os, "register_at_fork"):
        release = replicas.LOCK.release
        os.register_at_fork(before=_before_fork, after_in_parent=release, after_in_child=release)


def _as_plain(value: torch.Tensor) -> torch.Tensor:
    return tensor.alias(value) if type(value) is SplitTensor else value


def _plain_buffer(module: nn.Module, name: str, buffer: object) -> Any:
    return tensor.unwrapped(buffer)


def _before_fork() -> None:
    """Makes all split tensors on the CPU whole. A loader's worker may read one, and cannot ask the replicas."""
    replicas.LOCK.acquire()
    for found in replicas.running():
        for each in list(found.numbered()) if found.device.type == "cpu" else ():
            if type(each) is storage.SplitStorage:
                with contextlib.suppress(Exception):  # a tensor that is lost says so when it is used
                    storage.make_whole(each)


def _with_whole_arguments(function: Callable[..., Any], *, exports: bool = False) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            for each in value if type(value) in (list, tuple) else (value,):
                if type(each) is SplitTensor:
                    tensor.expose(each, function.__name__)
                if exports:
                    writes.note_export(each)
        return function(*args, **kwargs)

    return call


def watch_extensions() -> None:
    """Has the functions of each C++ extension make their arguments whole, in extensions that are loaded later too.

    pybind11 hands such a function the tensor without telling it, and the function then takes the address.
    """
    if (installed := _context.process.state(_Installed)).has_looked:
        return
    installed.has_looked, loader = True, importlib.machinery.ExtensionFileLoader
    usual = loader.exec_module

    def exec_module(self: Any, module: types.ModuleType) -> None:
        usual(self, module)
        _wrap_functions(module)

    loader.exec_module = exec_module  # type: ignore[method-assign]
    # What `cpp_extension.load` has built is not in `sys.modules`.
    candidates = everything() if "torch.utils.cpp_extension" in sys.modules else list(sys.modules.values())
    modules = [each for each in candidates if type(each) is types.ModuleType]
    wrapped = {key: value for each in modules for key, value in _wrap_functions(each).items()}
    # Other modules may have imported one of those functions by its name.
    for module in modules if wrapped else ():
        vars(module).update({name: wrapped[id(value)] for name, value in vars(module).items() if id(value) in wrapped})


def _wrap_functions(module: types.ModuleType) -> dict[int, Callable[..., Any]]:
    """Wraps the functions of a C++ extension. Returns each new function by the id of the old one."""
    names = vars(module)
    if not isinstance(file := names.get("__file__"), str) or not file.endswith(_NATIVE):
        return {}
    functions = {name: value for name, value in names.items() if type(value) is types.BuiltinFunctionType}
    if not functions or not _takes_tensors(str(names.get("__name__")), file):
        return {}
    names.update({name: _with_whole_arguments(function) for name, function in functions.items()})
    parts = [(module, None), *((each, name) for name in functions for each in (functions[name], names[name]))]
    _context.process.state(ExtensionParts).update({id(each): (each, module, name) for each, name in parts})
    return {id(function): names[name] for name, function in functions.items()}


def _takes_tensors(name: str, file: str) -> bool:
    """Whether a native module is linked with torch's bindings for Python, and is not torch's own."""
    if name.partition(".")[0] in ("torch", "functorch", *sys.stdlib_module_names):
        return False
    with (
        contextlib.suppress(OSError, ValueError),
        open(file, "rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        # The names of the libraries that it needs are near its start, and the whole of it can have a gigabyte.
        return content.find(b"torch_python", 0, _HEADER_BYTES) >= 0
    return False
