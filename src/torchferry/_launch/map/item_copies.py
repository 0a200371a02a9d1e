"""Takes an item of a `map` as it is at this moment. Its source may refill it, and other items may share its parts."""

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
    """What arrives in a rank as a copy of `item` that shares nothing."""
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
    if type(obj) is torch.Tensor:
        is_plain = is_dense(obj) and not (obj.requires_grad or objects.namespace(obj))
        is_own = is_plain and (not obj.is_cpu or (obj.untyped_storage().resizable() and not obj.is_shared()))
        return is_own or (is_plain and not mapped_arrays.is_shared(obj))
    is_array = type(obj) is getattr(sys.modules.get("numpy"), "ndarray", None)
    if not is_array or obj.dtype.hasobject:
        return False
    is_own = obj.base is None or (type(obj.base) is type(obj) and obj.base.base is None)
    return is_own or not mapped_arrays.is_shared(obj)  # which takes far longer to find out


def shown(taken: Any) -> Any:
    """The item for which `private_copy` has returned this."""
    return pickle.loads(taken.data) if type(taken) is pickler.Pickled else taken
