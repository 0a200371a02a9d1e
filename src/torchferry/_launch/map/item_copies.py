"""Copies an item of a `map` at the moment that it is read.

Items wait in a chunk before they are sent. By then the source may have refilled the same buffer for a later item. Items
that share a part would also share it in the rank, where one could change it for the next.
"""

import copy
import enum
import pickle
import sys
import types
from typing import Any

import torch

from torchferry._adapters.third_party import mapped_arrays
from torchferry._graph.tensors import is_dense
from torchferry._pickling import pickler, registry
from torchferry._util import objects, walk

_CONSTANT = (type, types.ModuleType, types.BuiltinFunctionType, enum.Enum, torch.dtype, torch.device)


class NotCopied(Exception):
    """The item holds something that only packing can take, such as a model, a closure or an open file."""


def private_copy(item: Any) -> Any:
    """Returns an object that arrives in a rank as a copy of `item` which shares nothing. It may raise `NotCopied`."""
    if (plain := pickler.dumps_plain(item)) is not None:
        return pickler.Pickled(plain)
    memo: dict[int, Any] = {}

    def parts(obj: Any) -> list[Any]:
        cls = type(obj)
        if _is_private_memory(obj):
            memo[id(obj)] = obj.clone() if cls is torch.Tensor else obj.copy("K")
        elif issubclass(cls, _CONSTANT):
            memo[id(obj)] = obj
        elif registry.find(cls) or registry.find_registered(cls) or callable(obj) or hasattr(cls, "__del__"):
            raise NotCopied
        else:
            return [*(obj if isinstance(obj, dict) else ()), *walk.children(obj)]
        return []

    for _ in walk.Walk({"": item}, parts):
        pass
    try:
        return copy.deepcopy(item, memo)
    except Exception:
        raise NotCopied from None


def _is_private_memory(obj: Any) -> bool:
    """Returns whether `obj` is a plain tensor or array. One in shared or mapped memory must stay shared."""
    if type(obj) is torch.Tensor:
        is_plain = is_dense(obj) and not (obj.requires_grad or objects.namespace(obj))
        is_own = is_plain and (not obj.is_cpu or (obj.untyped_storage().resizable() and not obj.is_shared()))
        return is_own or (is_plain and not mapped_arrays.is_shared(obj))
    is_array = type(obj) is getattr(sys.modules.get("numpy"), "ndarray", None)
    if not is_array or obj.dtype.hasobject:
        return False
    is_own = obj.base is None or (type(obj.base) is type(obj) and obj.base.base is None)
    return is_own or not mapped_arrays.is_shared(obj)  # `is_shared` is slow, so it is asked last.


def shown(taken: Any) -> Any:
    """Returns the item itself, given what `private_copy` has returned for it."""
    return pickle.loads(taken.data) if type(taken) is pickler.Pickled else taken
