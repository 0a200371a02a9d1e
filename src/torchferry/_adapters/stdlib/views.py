"""Views of dictionaries and of memory. Each arrives as a view of the object that it looks into, which crosses too."""

import collections
import gc
import io
import math
import types
from typing import Any

from torchferry._adapters._parts import built
from torchferry._compat.raw_memory import address_of
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal
from torchferry._pickling.registry import adapter
from torchferry._util import collection


def _viewed(view: object) -> Any:
    """Only the collector is told what a view looks into: `dict_keys.mapping` is one more view."""
    return gc.get_referents(view)[-1]


@adapter("builtins.dict_keys", "builtins.dict_values", "builtins.dict_items", in_forks=None)
def reduce_dict_view(view: object, ctx: PackContext) -> Reduced:
    kind, _, method = type(view).__name__.partition("_")
    return getattr(collections.OrderedDict if kind == "odict" else dict, method), (_viewed(view),)


@adapter("builtins.mappingproxy", in_forks=None)
def reduce_mapping_proxy(proxy: object, ctx: PackContext) -> Reduced:
    mapping = _viewed(proxy)
    if type(mapping) is dict and "__doc__" in mapping:  # every class has one
        for holder in collection.referrers(mapping):
            if issubclass(type(holder), type) and _viewed(vars(holder)) is mapping:
                return vars, (holder,)
    return types.MappingProxyType, (mapping,)


@adapter("builtins.memoryview", in_forks=None)
def reduce_memoryview(view: Any, ctx: PackContext) -> Reduced:
    try:
        owner = view.obj
    except ValueError:
        return built(memoryview, (b"",), (memoryview.release,))
    if owner is None:
        raise Refusal("native-handle", "It is a view of memory that no Python object owns.", "send `bytes(view)`")
    with memoryview(owner) as whole:
        start = address_of(view) - address_of(whole) if view.nbytes else 0
        if (start, view.format, view.shape, view.strides) == (0, whole.format, whole.shape, whole.strides):
            return _make_whole, (owner, view.readonly)
        if whole.c_contiguous and view.format.lstrip("@") in "cbB?hHiIlLqQnNfdeP":
            # Slicing reaches only the first dimension, so all the others are dense.
            return _make_part, (owner, view.readonly, start, view.format, view.itemsize, view.shape, view.strides)
    raise Refusal(
        "unsupported",
        "It is a slice of a view that Python cannot make again.",
        "send the array itself, and slice it in the worker",
    )


def _make_whole(owner: Any, readonly: bool) -> memoryview:
    return memoryview(owner).toreadonly() if readonly else memoryview(owner)


def _make_part(
    owner: Any, readonly: bool, start: int, format: Any, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Any:
    memory = _make_whole(owner, readonly).cast("B")
    if not shape or not all(shape):
        return memory[start : start + itemsize].cast(format, ()) if not shape else memory[:0].cast(format)
    row = itemsize * math.prod(shape[1:])
    reach = (shape[0] - 1) * strides[0]
    dense = memory[start + min(reach, 0) : start + max(reach, 0) + row]
    return dense.cast(format, (len(dense) // row, *shape[1:]))[:: strides[0] // row]


@adapter("_io._BytesIOBuffer", in_forks=None)
def reduce_bytes_io_buffer(buffer: object, ctx: PackContext) -> Reduced:
    return io.BytesIO.getbuffer, (_viewed(buffer),)
