"""A function as it travels to the replicas.

A replica that imported the user's module would have its globals as they were at the import, and would run its top
level. So the user's code crosses by value, at each call, with the values that it reaches then. Equal bytes mean that
the replicas have it already. The tensors that it reaches, such as a method's weights, are left out of the bytes and
become operands. The replicas then follow their changes, and their gradients come back.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import importlib.util
import io
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchferry import _context
from torchferry._devices import rng
from torchferry._graph import ownership
from torchferry._parallel.plain import ExtensionParts
from torchferry._pickling import classes, names, packing, pickler
from torchferry._pickling.pack_context import Call, PackContext, ProgramState, Refusal, Route
from torchferry._sending import checked
from torchferry._state import sender
from torchferry._util import objects
from torchferry._util.temporarily import setting

_OPERANDS: contextvars.ContextVar[Sequence[torch.Tensor]] = contextvars.ContextVar("operands")


class PackedFunction(NamedTuple):
    data: bytes
    #: The tensors that the function reaches, and the `backward` of each custom autograd function that it does.
    tensors: list[torch.Tensor]
    backwards: list[object]


class _OperandPickler(pickler.Pickler):
    def __init__(self, file: io.BytesIO, ctx: PackContext, attempt: _OperandAttempt) -> None:
        super().__init__(file, ctx)
        self._tensors, self._backwards = attempt.tensors, attempt.backwards
        self._extensions = _context.process.state(ExtensionParts)

    def persistent_id(self, obj: Any) -> Call | None:
        if type(obj) in objects.SCALARS:
            return None
        if issubclass(type(obj), torch.Tensor):
            return self._tensors.setdefault(id(obj), (obj, Call(_operand, len(self._tensors))))[1]
        if issubclass(type(obj), type) and issubclass(obj, torch.autograd.Function) and ownership.is_user_code(obj):
            self._backwards[obj] = obj.backward
        if id(obj) in self._extensions:
            _, module, name = self._extensions[id(obj)]
            return Call(_from_extension, module.__name__, module.__file__, module.__name__ in sys.modules, name)
        if rng.is_generator(obj):
            reason = "Each process would draw the same numbers from its copy of this generator."
            raise Refusal("unsupported", reason, "draw outside the function, and pass the numbers in")
        return None


@dataclasses.dataclass
class _OperandAttempt(packing.Attempt):
    tensors: dict[int, tuple[torch.Tensor, Call]] = dataclasses.field(default_factory=dict)
    backwards: dict[type, object] = dataclasses.field(default_factory=dict)

    def pickler(self, stream: io.BytesIO, ctx: PackContext, *, in_bulk: bool = True) -> Any:
        return _OperandPickler(stream, ctx, self)


def _begin(ctx: PackContext) -> ProgramState:
    in_python = (name for name, each in ownership.user_modules().items() if str(each.__file__).endswith(".py"))
    ctx.state(names.Names).send_by_value(in_python)
    # `cpp_extension.load` may have registered operators that no import would.
    for path in sorted(each for each in torch.ops.loaded_libraries if not ownership.is_installed(each)):
        ctx.prelude[path] = Call(_load_library, path)
    return sender.attempt(Route.BYTES).program(ctx)


def pack(obj: object) -> PackedFunction:
    """Raises whatever stops the pickler."""
    with contextlib.closing(packing.pack(obj, attempt := _OperandAttempt(Route.BYTES, _begin))) as payload:
        tensors = [each for each, _ in attempt.tensors.values()]
        return PackedFunction(payload.data, tensors, list(attempt.backwards.values()))


def unpack(data: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    with setting(_OPERANDS, tensors):
        return checked.unpack(data)


def unpack_in_replica(data: bytes, tensors: Sequence[torch.Tensor], *, is_reusable: bool) -> Any:
    """A kernel keeps what it has compiled only while it stays the same object, so a function is kept if it can be."""
    return _unpack_once(data) if is_reusable and not tensors else _unpack_apart(data, tensors)


def _unpack_apart(data: bytes, tensors: Sequence[torch.Tensor] = ()) -> Any:
    classes.forget_received()
    return unpack(data, tensors)


_unpack_once = functools.lru_cache(64)(_unpack_apart)


def _operand(at: int) -> torch.Tensor:
    return _OPERANDS.get()[at]


def _load_library(path: str) -> None:
    torch.ops.load_library(path)


def _from_extension(module: str, file: str, is_importable: bool, name: str | None) -> object:
    found = importlib.import_module(module) if is_importable else _extension_at(module, file)
    return found if name is None else getattr(found, name)


@functools.cache
def _extension_at(name: str, file: str) -> types.ModuleType:
    spec: Any = importlib.util.spec_from_file_location(name, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
