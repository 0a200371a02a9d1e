"""NumPy arrays, whose bytes go in the arena. Those that overlap, each other or a tensor, still do on arrival."""

from typing import Any

import numpy as np

from torchferry._pickling import unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced, Route, filled
from torchferry._pickling.registry import adapter, reduce_buffer
from torchferry._util.objects import attribute_state, set_attributes


@adapter("numpy.ndarray", in_forks=None)
def reduce_array(array: Any, ctx: PackContext) -> Reduced:
    cls = type(array)
    if cls is not np.ndarray:  # NumPy's own pickle drops a subclass's attributes
        plain = np.ndarray.view(array, np.ndarray)
        return filled(np.ndarray.view, (plain, cls), set_attributes, attribute_state(array))
    if array.dtype.hasobject or array.dtype.kind not in "biufcmMSUV" or not array.nbytes or ctx.route is Route.MESSAGE:
        return NotImplemented
    address = array.__array_interface__["data"][0]
    reach = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    before = -sum(step for step in reach if step < 0)
    size = before + sum(step for step in reach if step > 0) + array.itemsize
    layout = array.flags.writeable, array.shape, array.dtype, before, array.strides
    if array.base is not None and (memory := reduce_buffer(array, address - before, size, ctx)):
        return _array_over, (memory, False, *layout)
    return _make_array, (ctx.arena.add(array, address - before, size), size, *layout)


def _make_array(region: int, size: int, *layout: Any) -> object:
    return _array_over(*unpack_context.current().region(region, size), *layout)


def _array_over(memory: memoryview, copy: bool, writeable: bool, shape: Any, dtype: Any, *place: Any) -> object:
    """`place` is the offset of the first item in `memory`, and the strides."""
    array: Any = np.ndarray(shape, dtype, memory, *place)
    if copy:
        dense = array.flags.c_contiguous or array.flags.f_contiguous
        array = array.copy("K") if dense else np.ndarray(shape, dtype, bytearray(memory), *place)
    if not writeable:
        array.flags.writeable = False
    return array
