"""Remembers some objects as they are, and later tells what has changed in them or puts them back.

A deep copy would do neither. It cannot take a handle, and whoever holds one of the objects would not get the copy. So a
snapshot records, for each object by itself, which objects it holds and a digest of its values. Each difference is a
`Change`, which can be made to that object here or, by its number, to its original in another process.
"""

import array
import contextlib
import dataclasses
import gc
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torchferry._compat import sharding
from torchferry._devices import rng
from torchferry._graph import digest, edges, tensors, writes
from torchferry._graph.edges import Link
from torchferry._graph.referents import Referents, are_same
from torchferry._util import objects

_GONE: Any = object()


@dataclasses.dataclass
class Change:
    """`how(obj, key, value)` makes it to the object of that number."""

    number: int
    how: Callable[[Any, Any, Any], object]
    key: Any = None
    value: Any = None

    @property
    def link(self) -> Link | None:
        return self.key if self.how is edges.assign else (self.key,) if self.how is set_item else None


@dataclasses.dataclass
class ObjectState:
    cls: type
    attributes: edges.Parts
    #: A dictionary's items, or another container's elements.
    items: Any = None
    #: Equal for as long as the values of a tensor, an array or a native object are. None where there are none.
    values: object = None
    #: Where a tensor has its values.
    memory: object = None


class Snapshot:
    """Making one records the objects as they are now.

    Args:
        numbered: The objects. Those that they hold are compared by identity, unless they are among these too.
        copies_values: Whether to keep a copy of each tensor, array and native object, which `restore` needs.
    """

    def __init__(self, numbered: dict[int, Any], *, copies_values: bool) -> None:
        self.objects = numbered
        self._before = {number: self._record(number) for number in numbered}
        self._copies = {number: list(self._copy(number)) for number in numbered if copies_values}

    def _record(self, number: int) -> ObjectState:
        obj = self.objects[number]
        state = structure(obj, edges.of(obj) if edges.is_code(type(obj)) else edges.attributes(obj))
        if issubclass(type(obj), torch.Tensor):
            state.memory = memory_of(obj), obj.requires_grad, id(obj.grad) if obj.is_leaf else None
        state.values = values_of(obj)
        return state

    def _copy(self, number: int) -> Iterator[Change]:
        """Yields the changes that would give an object its present values again."""
        obj, has_values = self.objects[number], self._before[number].values is not None
        if not issubclass(type(obj), torch.Tensor):
            yield from changes_to_values(number, obj) if has_values else ()
        elif obj.is_leaf:
            if not sharding.is_dtensor(obj):
                yield Change(number, tensors.set_data, value=obj.data)
            if has_values and not obj.is_meta:
                yield Change(number, tensors.copy_into, value=obj.detach().to("cpu", copy=True))
            yield Change(number, _restore_gradient, obj.requires_grad, None if obj.grad is None else obj.grad.clone())

    def _differences(self, number: int, old: ObjectState, new: ObjectState) -> Iterator[Change]:
        """Yields the changes that turn `old` into `new`, apart from those to its values."""
        if new.cls is not old.cls:  # as a lazy module's is, or one that is given a parametrization
            yield Change(number, object.__setattr__, "__class__", new.cls)
        yield from (Change(number, _delete_attribute, name) for name in old.attributes.keys() - new.attributes.keys())
        for name, value in new.attributes.items():
            if old.attributes.get(name, _GONE) is not value:
                yield Change(number, edges.assign, name, value)
        if isinstance(new.items, list):
            if not are_same(new.items, old.items):
                yield Change(number, objects.fill, value=new.items)
        elif new.items is not None:
            in_order = all(map(operator.is_, (key for key in old.items if key in new.items), new.items))
            yield from (Change(number, _delete_item, key) for key in old.items if not in_order or key not in new.items)
            for key, value in new.items.items():
                if not in_order or old.items.get(key, _GONE) is not value:
                    yield Change(number, set_item, key, value)

    def restore(self, numbers: Iterable[int] | None = None) -> bool:
        """Puts back these objects, or all. Returns False if some values have changed of which there is no copy."""
        is_whole, copied = True, []
        for number in self._before if numbers is None else numbers:
            before, now = self._before[number], self._record(number)
            self._make(list(self._differences(number, now, before)))
            if (now.values, now.memory) != (before.values, before.memory):
                is_whole &= bool(self._copies.get(number))
                copied += [number] if self._copies else []
        for number in copied:
            self._make(self._copies[number])
        for number in copied:  # a gradient is a new object now, and an accelerator's memory has been written to
            self._before[number] = self._record(number)
        return is_whole

    def _make(self, changes: Iterable[Change]) -> None:
        for change in changes:
            change.how(self.objects[change.number], change.key, change.value)


class RepeatedSnapshot(Snapshot):
    """For a caller that restores often, while few objects change. It reads in Python only those that may have."""

    def __init__(self, numbered: dict[int, Any], *, copies_values: bool) -> None:
        super().__init__(numbered, copies_values=copies_values)
        self._valued = [number for number, state in self._before.items() if state.values is not None or state.memory]
        self._holders = {number: _holders_of(obj) for number, obj in numbered.items()}
        self._each = {number: Referents(holders) for number, holders in self._holders.items()}
        self._all = self._take_all()

    def _take_all(self) -> Referents:
        return Referents({id(each): each for holders in self._holders.values() for each in holders}.values())

    def restore(self, numbers: Iterable[int] | None = None) -> bool:
        moved = [] if self._all.are_unchanged() else [n for n, each in self._each.items() if not each.are_unchanged()]
        is_whole = super().restore({*moved, *self._valued})
        if moved:
            self._each.update({number: Referents(self._holders[number]) for number in moved})
            self._all = self._take_all()
        return is_whole


def _holders_of(obj: Any) -> list[object]:
    """Returns the objects in which `obj` stores its parts."""
    if type(obj) is types.FunctionType:
        return [obj, *(obj.__closure__ or ()), *(values for values, _ in edges.globals_of(obj).values())]
    if issubclass(type(obj), type):
        return gc.get_referents(vars(obj))
    return [obj, objects.namespace(obj)] if type(obj).__dictoffset__ else [obj]


def structure(obj: Any, attributes: edges.Parts) -> ObjectState:
    base, items = objects.container_of(type(obj)), None
    if base not in (None, tuple, frozenset):
        items = dict(base.items(obj)) if issubclass(base, dict) else objects.contents(obj)
    return ObjectState(type(obj), attributes, items)


def memory_of(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.dtype, tensor.is_cpu and tensors.is_dense(tensor) and tensor.data_ptr()


def is_private(array: Any) -> bool:
    """A mapped file may be far larger than memory, and every process sees what is written to it anyway."""
    return bool(array.flags.writeable and not hasattr(array.base, "filename") and not hasattr(array, "filename"))


def values_of(obj: Any) -> object:
    """Describes what `obj` holds outside its attributes and its elements, or returns None if that cannot change."""
    cls = type(obj)
    if issubclass(cls, torch.Tensor):
        if not tensors.is_dense(obj):
            return digest.of(obj)
        if obj.is_cpu:
            return None if obj.is_shared() else tensors.checksum(obj)
        return obj.shape, obj.stride(), writes.stamp(obj, obj.untyped_storage(), 0, 0)  # a digest would wait
    if issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())):
        if not is_private(obj):
            return None
        return list(map(id, obj.flat)) if obj.dtype.hasobject else digest.of_array(sys.modules["numpy"].asarray(obj))
    if not (digest.has_mutable_native_state(cls) or rng.is_generator(obj)):
        return None
    # What has no digest still shows the collector which objects it holds, as a DataFrame's manager does its blocks.
    return digest.of(obj) or _Held(id(each) for each in gc.get_referents(obj) if each is not None) or None


class _Held(set[int]):
    """The ids of what an object holds. One that has only filled its empty slots, as a first read may, is the same."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held) and (self <= other or other <= self)

    def __ne__(self, other: object) -> bool:
        return not self == other


def changes_to_values(number: int, obj: Any) -> Iterator[Change]:
    """Yields what gives a copy of `obj`, which is no tensor, the same values. Not every native object can take them."""
    if issubclass(type(obj), getattr(sys.modules.get("numpy"), "ndarray", ())):
        yield Change(number, operator.setitem, ..., obj.copy())
    elif isinstance(obj, (bytearray, array.array)):
        yield Change(number, operator.setitem, slice(None), obj[:])
    elif rng.is_generator(obj):
        yield Change(number, _set_random_state, value=rng.state_of(obj))
    elif hasattr(type(obj), "__setstate__"):
        with contextlib.suppress(Exception):  # It cannot be pickled, or its pickle has no state to set.
            yield Change(number, call_method, "__setstate__", obj.__reduce_ex__(5)[2])


def call_method(obj: object, method: str, value: object) -> None:
    getattr(obj, method)(value)


def _set_random_state(generator: object, key: None, state: object) -> None:
    rng.set_state(generator, state)


def _restore_gradient(tensor: torch.Tensor, requires_grad: bool, gradient: torch.Tensor | None) -> None:
    """A backward pass adds to the gradient in place, so the tensor must not get the copy itself."""
    tensors.set_gradient(tensor, requires_grad, None if gradient is None else gradient.clone())


def _delete_attribute(obj: object, name: str, value: None) -> None:
    edges.delete(obj, name)


def set_item(obj: Any, key: object, value: object) -> None:
    objects.container_of(type(obj)).__setitem__(obj, key, value)


def _delete_item(obj: Any, key: object, value: None) -> None:
    with contextlib.suppress(KeyError):
        objects.container_of(type(obj)).__delitem__(obj, key)
