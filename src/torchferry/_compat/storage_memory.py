"""Gives a storage other memory, so that every tensor over it follows. tests/compat/test_storage_memory.py checks it.

torch has a method for that from 2.13. In the releases before, which no longer change, the pointers are exchanged in
the C structures.
"""

import ctypes
import functools
from typing import Any

import torch

from torchferry._compat.raw_memory import WORD

_HAS_METHOD = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
#: A `StorageImpl` begins with its virtual table and two counts. Then come its data, their owner and its deleter.
_START, _WORDS = WORD + 8, 3


def _pointers(storage: Any) -> Any:
    return (ctypes.c_size_t * _WORDS).from_address(storage._cdata + _START)


def exchange_pointers(one: Any, other: Any) -> None:
    ours, theirs = _pointers(one), _pointers(other)
    ours[:], theirs[:] = theirs[:], ours[:]


@functools.cache
def can_swap() -> bool:
    """Whether `swap` works. It does not in an older torch whose C structure is not the expected one."""
    return _HAS_METHOD or is_known_layout()


def is_known_layout() -> bool:
    """Checks that the three words are a storage's data, their owner and its deleter.

    A plain storage's memory is its own owner, while a slice has another owner and another deleter.
    """
    whole = torch.UntypedStorage(128)
    part = whole[64:]
    plain, sliced = _pointers(whole)[:], _pointers(part)[:]
    is_plain = whole.data_ptr() == plain[0] and set(plain[1:]) & {plain[0]}
    return bool(is_plain and sliced[0] == part.data_ptr() and set(plain[1:]).isdisjoint(sliced[1:]))


def swap(one: Any, other: Any) -> None:
    """Exchanges the memory of two CPU storages of the same size."""
    one._swap_data_ptr_(other) if _HAS_METHOD else exchange_pointers(one, other)
