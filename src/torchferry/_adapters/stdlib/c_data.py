"""ctypes values, arrays, structures and pointers.

No address is copied. A pointer into memory that Python owns crosses as the owner and an offset, and so does a view.
"""

import ctypes
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torchferry._adapters._parts import note, state_of, with_state
from torchferry._adapters.stdlib import c_libraries, processes
from torchferry._compat import ctypes_objects, multiprocessing_sync
from torchferry._pickling.pack_context import PackContext, Reduced
from torchferry._pickling.registry import adapter
from torchferry._util import collection
from torchferry._util.objects import module_of

#: The attribute in which what has arrived holds the owners of the memory that it points to.
_KEPT = "_torchferry_kept"


@adapter("_ctypes._CData", in_forks=None)
def reduce_data(data: Any, ctx: PackContext) -> Reduced:
    if multiprocessing_sync.is_on_shared_heap(data):
        processes.require_start(ctx)
        note(ctx, data, "shared", processes.SHARED)
        return importlib.import_module("multiprocessing.sharedctypes").reduce_ctype(data)
    cls: Any = type(data)
    size, own = ctypes.sizeof(data), state_of(data, [_KEPT])
    if not ctypes_objects.owns_memory(data):
        others = [kept for kept in ctypes_objects.kept_by(data) if kept is not data]
        if place := _place(ctypes.addressof(data), size, others):
            return with_state(data, own, _view, *place)
    contents, links = bytearray(ctypes.string_at(ctypes.addressof(data), size)), []
    kept = ctypes_objects.kept_by(data) if _slots(cls) else []
    beside = functools.cache(functools.partial(_beside, data))
    for offset, slot in _slots(cls):
        if address := ctypes.c_void_p.from_buffer_copy(contents, offset).value:
            contents[offset : offset + ctypes.sizeof(slot)] = bytes(ctypes.sizeof(slot))
            links.append((_set_pointer, offset, *_link(slot, address, kept, beside)))
    return with_state(data, own, _copy, bytes(contents), then=links)


@functools.lru_cache(256)
def _slots(cls: Any) -> tuple[tuple[int, Any], ...]:
    """The offset and the type of each pointer in a value of `cls`."""
    if issubclass(cls, ctypes.Array):
        step, inner = ctypes.sizeof(cls._type_), _slots(cls._type_)
        return tuple((index * step + offset, slot) for offset, slot in inner for index in range(cls._length_))
    if issubclass(cls, (ctypes.Structure, ctypes.Union)):
        fields = [(vars(base)[f[0]].offset, f[1]) for base in cls.__mro__ for f in vars(base).get("_fields_", ())]
        return tuple((start + offset, slot) for start, field in fields for offset, slot in _slots(field))
    is_pointer = issubclass(cls, (ctypes_objects.Pointer, ctypes_objects.Function)) or cls._type_ in "PzZO"
    return ((0, cls),) if is_pointer else ()


def _link(slot: Any, address: int, kept: list[Any], beside: Callable[[], list[object]]) -> tuple[Any, ...]:
    """How to make a pointer again: a function that returns what to keep alive and the address, and its arguments."""
    if issubclass(slot, ctypes_objects.Function):
        return _to_function, slot, c_libraries.code_at(address, kept)
    if place := _place(address, 0, kept):
        return _to_memory, *place
    if slot._type_ == "O" and (objects := [part for part in kept if id(part) == address]):
        return _to_object, objects[0]
    if slot._type_ == "Z" and any(type(part).__name__ == "PyCapsule" for part in kept):  # ctypes' own copy of a string
        return _to_memory, ctypes.create_unicode_buffer(ctypes.wstring_at(address)), 0
    if place := _place(address, 0, beside()):
        return _to_memory, *place
    raise c_libraries.foreign_address("a pointer to memory that Python does not own")


def _beside(data: object) -> list[object]:
    """`c_void_p(tensor.data_ptr())` does not hold its tensor, but whatever holds the pointer must."""
    found = gc.get_referents(*collection.referrers(data))
    return found + gc.get_referents(*(obj for obj in found if type(obj) in (list, tuple)))


def _extent(owner: Any) -> tuple[int, int] | None:
    """The address and the size of the memory that `owner` holds, if that will be laid out alike on arrival."""
    cls = type(owner)
    if issubclass(cls, ctypes_objects.Data):
        owns = ctypes_objects.owns_memory(owner) or multiprocessing_sync.is_on_shared_heap(owner)
        return (ctypes.addressof(owner), ctypes.sizeof(owner)) if owns else None
    if cls is bytes:
        return ctypes.cast(ctypes.c_char_p(owner), ctypes.c_void_p).value or 0, len(owner) + 1
    if "numpy" in sys.modules and issubclass(cls, sys.modules["numpy"].ndarray):
        return (owner.ctypes.data, owner.nbytes) if owner.flags.forc else None
    if "torch" in sys.modules and issubclass(cls, sys.modules["torch"].Tensor):
        plain = owner.is_cpu and owner.layout is sys.modules["torch"].strided and not owner.is_nested
        return (owner.data_ptr(), owner.nbytes) if plain and owner.is_contiguous() else None
    if cls is bytearray or f"{module_of(cls)}.{cls.__name__}" in ("array.array", "mmap.mmap"):
        try:
            return ctypes.addressof(ctypes.c_char.from_buffer(owner)), memoryview(owner).nbytes
        except (TypeError, ValueError):  # it is read-only, empty or closed
            return None
    return None


def _place(address: int, size: int, candidates: Iterable[object]) -> tuple[object, int] | None:
    """The owner of the memory at `address`, and the offset in it."""
    at_end = None
    for owner in candidates:
        if (extent := _extent(owner)) and 0 <= (offset := address - extent[0]) <= extent[1] - size:
            if offset < extent[1]:
                return owner, offset
            at_end = owner, offset  # C points just past an array, but that may also be the start of another
    return at_end


def _to_memory(owner: object, offset: int) -> tuple[object, int]:
    extent = _extent(owner)
    if extent is None:
        raise ValueError(f"A ctypes pointer cannot follow its {type(owner).__name__}, which has left the CPU's memory.")
    return owner, extent[0] + offset


def _to_function(cls: Any, target: object) -> tuple[object, int | None]:
    function = c_libraries.make_function(cls, target)
    return function, ctypes.c_void_p.from_buffer_copy(function).value


def _to_object(obj: object) -> tuple[object, int]:
    return obj, id(obj)


def _view(cls: Any, owner: object, offset: int) -> Any:
    view = cls.from_address(_to_memory(owner, offset)[1])
    vars(view)[_KEPT] = [owner]
    return view


def _copy(cls: Any, contents: bytes) -> Any:
    data = cls.__new__(cls)
    if len(contents) > ctypes.sizeof(data):
        ctypes.resize(data, len(contents))
    ctypes.memmove(ctypes.addressof(data), contents, len(contents))
    return data


def _set_pointer(data: Any, offset: int, resolve: Callable[..., tuple[object, int]], *arguments: object) -> None:
    kept, ctypes.c_void_p.from_address(ctypes.addressof(data) + offset).value = resolve(*arguments)
    vars(data).setdefault(_KEPT, []).append(kept)
