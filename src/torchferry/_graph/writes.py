"""Tells whether a tensor's memory has been written to.

torch's version counter misses `.data`, NumPy and fused optimizers. On the CPU a stamp is therefore a digest of every
byte. On an accelerator, reading a digest would wait for the device. There the storage is marked as copy-on-write, with
no second owner. Whoever then asks for its address in order to write takes the mark off, and nothing is copied.

The mark cannot see a writer that has had the address from before: another library's view, or a CUDA graph. So a storage
that has been exported counts as changed every time, and so does every storage after a graph's replay.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch
import xxhash

from torchferry import _context
from torchferry._compat import dispatch


class _Replays:
    count = 0


def stamp(tensor: torch.Tensor, source: Any, start: int, nbytes: int) -> object:
    """Equal stamps mean that these bytes of the storage `source` are equal. `tensor` is any view of that."""
    if tensor.is_cpu:
        return xxhash.xxh3_128_intdigest(_array_type(nbytes).from_address(source.data_ptr() + start))
    known = vars(source)
    if not dispatch.is_unwritten(tensor) or "_ferry_epoch" not in known:
        known.pop("_ferry_epoch", None)
        if "_ferry_is_exported" in known or not dispatch.mark_unwritten(tensor):
            return object()
        known["_ferry_epoch"] = object()
    return known["_ferry_epoch"], _context.process.state(_Replays).count


@functools.lru_cache(1 << 12)
def _array_type(nbytes: int) -> Any:
    """ctypes would make this class again each time, since it holds it only weakly."""
    return ctypes.c_char * nbytes


def after_reading(tensor: torch.Tensor) -> None:
    """Some kernels ask for a writable address of what they only read. That must not count as a change."""
    if not tensor.is_cpu and not dispatch.is_unwritten(tensor) and "_ferry_epoch" in vars(tensor.untyped_storage()):
        dispatch.mark_unwritten(tensor)


def note_export(value: object) -> None:
    if isinstance(value, torch.Tensor) and not value.is_cpu and value.layout is torch.strided:
        vars(source := value.untyped_storage())["_ferry_is_exported"] = True
        vars(source).pop("_ferry_epoch", None)


@functools.cache
def watch_other_writers() -> None:
    def exporting(usual: Any) -> Any:
        @functools.wraps(usual)
        def export(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result = usual(self, *args, **kwargs)
            note_export(self)
            return result

        return export

    plain: Any = torch.Tensor
    plain.__dlpack__ = exporting(plain.__dlpack__)
    plain.__cuda_array_interface__ = property(exporting(plain.__cuda_array_interface__.fget))
    usual_replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(usual_replay)
    def replay(self: Any) -> None:
        _context.process.state(_Replays).count += 1
        usual_replay(self)

    torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign]
