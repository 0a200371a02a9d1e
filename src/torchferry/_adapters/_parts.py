"""What several families need: objects that cross as their attributes, and a look inside those written in C."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Collection
from typing import Any

from torchferry._pickling import registry
from torchferry._pickling.pack_context import PackContext, Reduced, filled
from torchferry._util.objects import attribute_state, set_attributes

State = tuple[dict[str, object], dict[str, object]]


def bare(cls: Any) -> Any:
    """An instance on which no constructor has run."""
    native = cls
    while hasattr(native.__new__, "__code__"):
        native = native.__base__
    return native.__new__(cls)


def state_of(obj: object, without: Collection[str] = (), **replaced: object) -> State:
    values, slots = attribute_state(obj)
    return (
        {name: value for name, value in (values or {}).items() if name not in without} | replaced,
        {name: value for name, value in slots.items() if name not in without},
    )


def with_state(obj: object, state: State, make: Callable[..., object] = bare, *args: object) -> Reduced:
    """Arrives as `make(type(obj), *args)`, given the attributes in `state`. So subclasses keep what they have added."""
    return filled(make, (type(obj), *args), set_attributes, state)


def initialized(cls: type, base: Any, *args: object) -> object:
    """An instance of `cls` on which only the constructor of `base` has run."""
    obj = bare(cls)
    base.__init__(obj, *args)
    return obj


def do_nothing() -> None:
    """Takes the place of a method that would end or delete what another process owns."""


def covered(ctx: PackContext) -> set[int]:
    """For `ctx.state`: the ids of the inner parts of objects that have a note, which need none of their own."""
    return set()


def note(
    ctx: PackContext, obj: object, code: str, reason: str, fix: str = "", *, parts: Collection[object] = ()
) -> None:
    quiet = ctx.state(covered)
    if id(obj) not in quiet:
        ctx.note(obj, code, reason, fix)
    quiet.update(map(id, parts))


def answer_for(part: object, ctx: PackContext) -> None:
    """Raises the refusal, if any, of the file below another, so that the blame falls on the one that the user knows."""
    if reduce := registry.find(type(part)):
        with contextlib.closing(PackContext(ctx.route)) as aside:
            reduce(part, aside)


def field_offset(probe: object, kind: Any, matches: Callable[[int], bool]) -> int:
    """Where objects of a C type keep a field that Python does not show, found in `probe`, whose value is known.

    Looking for it, rather than spelling out the struct, holds across versions and builds, and fails loudly if not.
    """
    size = ctypes.sizeof(kind)
    offsets = range(object.__basicsize__, type(probe).__basicsize__ - size + 1, size)
    (offset,) = (at for at in offsets if matches(kind.from_address(id(probe) + at).value))
    return offset


class _Buffer(ctypes.Structure):
    """`Py_buffer`, which is part of the stable ABI. Only its first field is of use here."""

    _fields_ = (("address", ctypes.c_size_t), ("rest", ctypes.c_size_t * 10))


_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_Buffer), ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.POINTER(_Buffer))(("PyBuffer_Release", ctypes.pythonapi))
_PYBUF_FULL_RO = 0x11C


def address_of(memory: object) -> int:
    """The address of the first item of a buffer. (`ctypes.addressof` takes only those that are writable and dense.)"""
    buffer = _Buffer()
    _get_buffer(memory, buffer, _PYBUF_FULL_RO)
    address: int = buffer.address
    _release_buffer(buffer)
    return address
