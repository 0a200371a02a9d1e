"""Moves any batch to a device, whatever its class, and leaves the original as it was."""

import collections
import copy
import enum
import inspect
import logging
import types
from typing import Any, TypeVar

import torch
from torch.utils import data

from torchferry import _context
from torchferry._util import objects
from torchferry._util.walk import Walk, named

Batch = TypeVar("Batch")

# A batch may point at these, but they are not part of it.
_NOT_IN_BATCH = torch.nn.Module, torch.optim.Optimizer, data.Dataset, data.DataLoader, data.Sampler, logging.Logger
_NEVER_COPIED = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)
_FLAT = objects.SCALARS | {torch.Tensor}


def to_device(batch: Batch, device: torch.device | str | int | None = None, *, non_blocking: bool = False) -> Batch:
    """Returns `batch` with its tensors on `device`.

    An object with a `to` method is moved by that method. Any other object that holds a tensor is copied, without its
    constructor, and the original stays as it was. Datasets and modules that the batch refers to are left alone.

    Example:
        ```python
        batch = torchferry.to_device({"pixels": torch.ones(2, 3), "names": ["cat", "dog"]})
        ```

    Args:
        batch: A tensor, or any container or object with tensors in it at any depth.
        device: Where the tensors go. By default it is this rank's device.
        non_blocking: Passed on to each `to` method that accepts it.

    Raises:
        RuntimeError: torch does not know the device.
    """
    target = _context.device() if device is None else torch.device(device)
    cls: Any = type(batch)
    if cls is dict or cls is list or cls is tuple:
        flat: Any = batch
        values = flat.values() if cls is dict else flat
        if _FLAT.issuperset(map(type, values)):  # most batches, and several times quicker than the walk below
            tensors = {id(value): value for value in values if type(value) is torch.Tensor}
            moved = {key: tensor.to(target, non_blocking=non_blocking) for key, tensor in tensors.items()}
            values = [moved.get(id(value), value) for value in values]
            return cls(zip(flat, values, strict=True) if cls is dict else values)  # type: ignore[return-value]
    return _BatchMove(batch, target, non_blocking).result()  # type: ignore[no-any-return]


class _BatchMove:
    """Finds what can move, then copies only the objects that lead there. Everything else keeps its identity."""

    def __init__(self, batch: Any, device: torch.device, non_blocking: bool) -> None:
        self.batch = batch
        self.new: dict[int, Any] = {}
        #: The elements and the attributes of each object that was looked into, by its id.
        self.opened: dict[int, tuple[list[Any], dict[str, Any]]] = {}
        holders: dict[int, list[Any]] = collections.defaultdict(list)

        def parts(obj: Any) -> list[Any]:
            cls: Any = type(obj)
            if issubclass(cls, _NEVER_COPIED) or (obj is not batch and _is_outside_batch(cls)):
                return []
            if callable(getattr(cls, "to", None)):
                self.new[id(obj)] = _by_own_method(obj, device, non_blocking)
                return []
            elements = list(obj.values()) if cls is types.MappingProxyType else objects.contents(obj)
            attributes = objects.attributes(obj)
            self.opened[id(obj)] = elements, attributes
            found = [part for part in (*elements, *attributes.values()) if type(part) not in objects.SCALARS]
            for part in found:
                holders[id(part)].append(obj)
            return found

        moved = named(obj for obj in list(Walk({"batch": batch}, parts)) if id(obj) in self.new)
        #: The objects that lead to a moved one, by id, from the innermost outwards.
        self.to_copy = {id(obj): obj for obj in Walk(moved, lambda obj: holders[id(obj)]) if id(obj) in self.opened}

    def result(self) -> Any:
        for key, obj in self.to_copy.items():
            for name, value in self.opened[key][1].items():
                objects.put(self._counterpart(obj), name, self._counterpart(value))
        for key, obj in self.to_copy.items():  # after the attributes, by which a set may hash its elements
            objects.fill(self._counterpart(obj), obj, map(self._counterpart, self.opened[key][0]))
        return self._counterpart(self.batch)

    def _counterpart(self, obj: Any) -> Any:
        """Returns what takes the place of `obj`. A copy that can be filled later is left empty, so cycles close."""
        key = id(obj)
        if key in self.to_copy and key not in self.new:
            elements = map(self._counterpart, self.opened[key][0])
            if type(obj) is types.MappingProxyType:
                self.new[key] = types.MappingProxyType(dict(zip(obj, elements, strict=True)))
            elif isinstance(obj, (tuple, frozenset)):
                self.new[key] = objects.blank(obj, list(elements))
            else:
                try:
                    self.new[key] = objects.blank(obj)
                except TypeError:  # only the class knows how to copy its state in C
                    self.new[key] = copy.copy(obj)
                    if objects.namespace(self.new[key]) is objects.namespace(obj):
                        self.new[key].__dict__ = dict(objects.namespace(obj))
        return self.new.get(key, obj)


@objects.cached_by_class
def _is_outside_batch(cls: type) -> bool:
    # Many datasets, Hugging Face's among them, do not derive from torch's.
    return issubclass(cls, _NOT_IN_BATCH) or any(base.__name__.endswith("Dataset") for base in cls.__mro__)


def _by_own_method(obj: Any, device: torch.device, non_blocking: bool) -> Any:
    options = {"non_blocking": True} if non_blocking and _takes_non_blocking(obj.__class__) else {}
    moved = obj.to(device, **options)
    return obj if moved is None else moved


@objects.cached_by_class
def _takes_non_blocking(cls: Any) -> bool:
    try:
        parameters = inspect.signature(cls.to).parameters.values()
    except ValueError:  # written in C
        return issubclass(cls, torch.Tensor)
    return any(each.name == "non_blocking" or each.kind is each.VAR_KEYWORD for each in parameters)
