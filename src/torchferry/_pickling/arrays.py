"""Way 3 for NumPy arrays. Those that overlap, each other or a tensor, still do on arrival."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchferry._pickling import unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced, Route, filled
from torchferry._pickling.registry import adapter, reduce_buffer
from torchferry._util.objects import attribute_state, set_attributes


@adapter("numpy.ndarray")
def reduce_array(array: np.ndarray[Any, Any], ctx: PackContext) -> Reduced:
    cls = type(array)
    if cls is not np.ndarray:  # NumPy's own pickle drops a subclass's attributes
        return filled(
            np.ndarray.view, (np.ndarray.view(array, np.ndarray), cls), set_attributes, attribute_state(array)
        )
    if array.dtype.hasobject or array.dtype.kind not in "biufcmMSUV" or not array.nbytes or ctx.route is Route.MESSAGE:
        return NotImplemented
    address = array.__array_interface__["data"][0]
    reach = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    before = -sum(step for step in reach if step < 0)
    size = before + sum(step for step in reach if step > 0) + array.itemsize
    if array.base is not None and (memory := reduce_buffer(array, address - before, size, ctx)):
        return _array_over, (memory, before, array.dtype, array.shape, array.strides, array.flags.writeable)
    region = ctx.arena.add(array, address - before, size)
    return _make_array, (region, size, before, array.dtype, array.shape, array.strides, array.flags.writeable)


def _array_over(
    memory: memoryview, offset: int, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], writeable: bool
) -> np.ndarray[Any, Any]:
    array: np.ndarray[Any, Any] = np.ndarray(shape, dtype, memory, offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def _make_array(
    region: int, size: int, offset: int, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], writeable: bool
) -> np.ndarray[Any, Any]:
    memory, copy = unpack_context.current().region(region, size)
    array: np.ndarray[Any, Any] = np.ndarray(shape, dtype, memory, offset, strides)
    if copy:
        dense = array.flags.c_contiguous or array.flags.f_contiguous
        array = array.copy("K") if dense else np.ndarray(shape, dtype, bytearray(memory), offset, strides)
    array.flags.writeable = writeable
    return array
