"""What a call has changed in the objects of an inventory, as changes that can be repeated elsewhere or undone."""

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import operator
import random
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torchferry._compat import sharding
from torchferry._compat.accelerators import can_share_data
from torchferry._compat.diagnosis import MODULE_TABLES
from torchferry._devices import rng
from torchferry._util import objects, walk
from torchferry._writeback import links, placement, usage
from torchferry._writeback.digests import checksum, generator_checksum, is_private
from torchferry._writeback.inventory import Inventory, Tracking
from torchferry._writeback.links import Kind, Link

_GONE: Any = object()
_PLAIN = ("builtins", "collections")


@dataclasses.dataclass
class Change:
    """`how(obj, key, value)` repeats it on the object of that number."""

    number: int
    how: Callable[[Any, Any, Any], object]
    key: Any = None
    value: Any = None

    @property
    def link(self) -> Link | None:
        return self.key if self.how is links.assign else (self.key,) if self.how is _set_item else None


@dataclasses.dataclass
class _ObjectState:
    cls: type
    attributes: dict[Link, Any]
    #: A dictionary's items, or another container's elements.
    items: Any = None
    #: Equal for as long as the values of a tensor, an array or a generator are, and where a tensor has them.
    values: object = None
    memory: object = None


class Snapshot:
    """Remembers the objects as they are now.

    Args:
        undoable: Also keep copies of their values, for `undo`. That is for a call on the caller's own objects.
    """

    def __init__(self, inventory: Inventory, *, undoable: bool = False) -> None:
        self.inventory, self._undoable = inventory, undoable
        self._reader = links.Reader(inventory.outline.scope)
        #: The numbers of the objects, by id.
        self.numbers = {id(obj): number for number, obj in inventory.objects.items()}
        self._before = {number: self._record(number) for number in inventory.objects}
        self._copies = [change for number in inventory.objects if undoable for change in self._copy(number)]
        self._tables = {
            self.numbers.get(id(record.attributes.get(name)))
            for record in self._before.values()
            if issubclass(record.cls, torch.nn.Module)
            for name in MODULE_TABLES
        }
        self._released: set[int] = set()

    @functools.cached_property
    def _holders(self) -> dict[int, list[int]]:
        """For the id of each tensor, the numbers of the objects that held it as an attribute or an item."""
        found = collections.defaultdict(list)
        for number, record in self._before.items():
            for value in filter(torch.is_tensor, (*record.attributes.values(), *objects.contents(record.items))):
                found[id(value)].append(number)
        return found

    def release(self, parameter: Any) -> None:
        """Lets go of a parameter that a shard has replaced, or each device would keep the whole model."""
        holders = self._holders.get(id(parameter), ())
        if id(parameter) not in self.numbers or not holders or not self._tables.issuperset(holders):
            return
        stand_in = torch.nn.Parameter(torch.empty(0, device="meta"))
        vars(stand_in).update(vars(parameter))
        self._released.add(number := self.numbers.pop(id(parameter)))
        self.numbers[id(stand_in)], self.inventory.objects[number] = number, stand_in
        self.inventory.walk.replace(parameter, stand_in)
        for items in (self._before[holder].items for holder in holders):
            items.update({name: stand_in for name, value in items.items() if value is parameter})

    def _record(self, number: int) -> _ObjectState:
        obj, tracking = self.inventory.objects[number], self.inventory.tracking[number]
        cls, kind = type(obj), self._reader.kind(obj)
        if tracking is Tracking.HOLDER:
            can_change = isinstance(obj, (type, types.FunctionType)) or (
                kind is Kind.OBJECT and not isinstance(obj, tuple)
            )
            return _ObjectState(cls, self._reader.searched(obj) if can_change else {})
        if kind is Kind.OBJECT or (kind is Kind.DATASET and self._reader.scope.everything):
            base, items = objects.container_of(cls), None
            if base not in (None, tuple, frozenset):
                items = dict(base.items(obj)) if issubclass(base, dict) else objects.contents(obj)
            return _ObjectState(cls, self._reader.attributes(obj), items)
        if kind is Kind.TENSOR and placement.has_values(obj):
            # Who asks for a write-back has trained the weights, and sending them costs less than comparing. In place,
            # the other ranks need all of this one's values, since theirs may have differed from the start.
            is_sent = self._undoable or (obj.requires_grad and not self._reader.scope.is_default)
            values = object() if is_sent else sharding.version(obj) if tracking is Tracking.SAMPLES else checksum(obj)
            memory = obj.device, obj.dtype, placement.is_dense(obj) and obj.data_ptr()
            return _ObjectState(cls, dict(objects.namespace(obj)), None, values, memory)
        if kind is Kind.ARRAY and tracking is Tracking.WHOLE and is_private(obj):
            return _ObjectState(cls, {}, None, checksum(obj))
        if kind is Kind.GENERATOR and not isinstance(obj, random.SystemRandom):
            return _ObjectState(cls, {}, None, generator_checksum(obj))
        return _ObjectState(cls, dict(objects.namespace(obj)) if kind is Kind.TENSOR else {})

    def _copy(self, number: int) -> Iterator[Change]:
        """The changes that would give an object its present values again."""
        obj, has_values = self.inventory.objects[number], self._before[number].values is not None
        if self._reader.kind(obj) is not Kind.TENSOR:
            for change in self._values(number, has_values):
                yield dataclasses.replace(change, value=copy.deepcopy(change.value))
        elif obj.is_leaf and self.inventory.tracking[number] is not Tracking.HOLDER:
            if not sharding.is_dtensor(obj):
                yield Change(number, _set_data, value=obj.data)
            if has_values and not obj.is_meta:
                yield Change(number, _copy_into, value=obj.detach().to("cpu", copy=True))
            yield Change(number, _set_gradient, obj.requires_grad, None if obj.grad is None else obj.grad.clone())

    def _values(self, number: int, have_changed: bool) -> Iterator[Change]:
        """The state of anything but a tensor that is neither in its attributes nor in its items."""
        obj = self.inventory.objects[number]
        kind = self._reader.kind(obj)
        if kind is Kind.ARRAY and have_changed:
            yield Change(number, operator.setitem, ..., obj.copy())
        elif kind is Kind.GENERATOR and have_changed:
            yield Change(number, _set_random_state, value=rng.state_of(obj))
        elif kind is Kind.STATE_DICT:
            yield Change(number, _call, "load_state_dict", obj.state_dict())
        elif kind is Kind.OBJECT and _has_extra_state(type(obj)):
            yield Change(number, _call, "set_extra_state", obj.get_extra_state())

    def changes(self, wholes: Mapping[int, object]) -> list[Change]:
        """What has changed since. `wholes` has what is to stand for each sharded value, by id."""
        replaced = dict(self._sharded_parameters())
        found: list[Change] = []
        for number, before in self._before.items():
            if number in self._released and number not in replaced:
                continue
            obj, now = self.inventory.objects[number], self._record(number)
            found += filter(self._is_sent, self._differences(number, before, now))
            if number in replaced:
                obj = replaced[number]
                found.append(Change(number, _copy_into, value=wholes[id(obj)]))
            elif self._reader.kind(obj) is not Kind.TENSOR:
                found += self._values(number, now.values != before.values)
            elif now.memory != before.memory and now.memory is not None and not self._frees(before, obj):
                found.append(Change(number, _set_data, value=obj.detach()))
            elif now.values != before.values and not obj.is_meta:
                found.append(Change(number, _copy_into, value=obj.detach().cpu()))
            if self._reader.kind(obj) is Kind.TENSOR and obj.is_leaf:
                has_gradient = self._reader.scope.everything and number not in replaced
                how = _set_gradient if has_gradient else _set_requires_grad
                found.append(Change(number, how, obj.requires_grad, obj.grad if has_gradient else None))
        return found

    def _frees(self, before: _ObjectState | None, new: object) -> bool:
        """A rank may move a model to the meta device when it has done with it. That must not empty the caller's."""
        had_values = before is not None and isinstance(before.memory, tuple) and before.memory[0].type != "meta"
        return self._reader.scope.is_default and had_values and isinstance(new, torch.Tensor) and new.is_meta

    def _is_for_ranks_only(self, change: Change) -> bool:
        """Such a change would break the caller's model, which a write-back that nobody asked for must not do."""
        if change.how is not _set_item or not self._reader.scope.is_default:
            return False
        if (
            type(hook := change.value.func if type(change.value) is functools.partial else change.value)
            is types.FunctionType
        ):
            return usage.calls_collective(hook.__code__)
        old = self._before[change.number].items.get(change.key)
        return self._frees(self._before.get(self.numbers.get(id(old), -1)), change.value)

    def _sharded_parameters(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Sharding replaces a parameter. To the caller, whose optimizer may hold it, it is still the same one."""
        seen = set()
        for table in filter(None, self._tables):
            for name, old in self._before[table].items.items():
                new, number = self.inventory.objects[table].get(name), self.numbers.get(id(old))
                if sharding.is_dtensor(new) and number is not None and number not in seen:
                    seen.add(number)
                    if self.numbers.setdefault(id(new), number) == number:
                        yield number, new

    def undo(self) -> None:
        for number, before in self._before.items():
            obj, now = self.inventory.objects[number], self._record(number)
            if now.cls is not before.cls and isinstance(obj, torch.nn.Module):
                sharding.forget(obj)
            for change in list(self._differences(number, now, before)):
                change.how(obj, change.key, change.value)
        for change in self._copies:
            change.how(self.inventory.objects[change.number], change.key, change.value)

    def _differences(self, number: int, old: _ObjectState, new: _ObjectState) -> Iterator[Change]:
        if self.inventory.tracking[number] is Tracking.HOLDER:
            for link, value in new.attributes.items():
                was = old.attributes.get(link)
                if was is not value and links.is_stateful(was) and links.is_stateful(value):
                    yield Change(number, links.assign, link, value)
            return
        if new.cls is not old.cls:  # as a lazy module's is, or one that is given a parametrization
            yield Change(number, object.__setattr__, "__class__", new.cls)
        yield from (Change(number, _delete_attribute, name) for name in old.attributes.keys() - new.attributes.keys())
        for name, value in new.attributes.items():
            if old.attributes.get(name, _GONE) is not value:
                yield Change(number, links.assign, name, value)
        if isinstance(new.items, list):
            if len(new.items) != len(old.items) or not all(map(operator.is_, new.items, old.items)):
                yield Change(number, _set_elements, value=new.items)
        elif new.items is not None:
            in_order = all(map(operator.is_, (key for key in old.items if key in new.items), new.items))
            yield from (Change(number, _delete_item, key) for key in old.items if not in_order or key not in new.items)
            for key, value in new.items.items():
                if not in_order or old.items.get(key, _GONE) is not value:
                    yield Change(number, _set_item, key, value)

    def _is_sent(self, change: Change) -> bool:
        obj, value = self.inventory.objects[change.number], change.value
        if (change.how is links.assign and sharding.is_mark(change.key)) or self._is_for_ranks_only(change):
            return False
        if change.link is None or id(value) in self.numbers or self.is_plain(value):
            return True
        if self.inventory.tracking[change.number] is Tracking.HOLDER:
            return not _only_wraps(value, self._before[change.number].attributes[change.key])
        if sharding.is_distributed(type(value)) and not links.is_stateful(value):  # a mesh, or a group
            return False
        # What a class keeps out of its pickles is usually a live handle, which must stay in its process.
        state = _own_state(obj) if change.how is links.assign else None
        return state is None or state.get(change.key) is not None

    def is_plain(self, value: object) -> bool:
        """Whether it is made of numbers, text, tensors and the inventory's objects, so that it is sure to cross."""
        if type(value) in links.VALUES:
            return True

        def children(obj: Any) -> list[Any]:
            if id(obj) in self.numbers or type(obj) is type or sharding.is_dtensor(obj):
                return []
            return [*(obj if isinstance(obj, dict) else ()), *walk.children(obj)]

        return all(
            id(obj) in self.numbers
            or type(obj) in links.VALUES
            or self._reader.kind(obj) is Kind.TENSOR
            or (self._reader.kind(obj) is Kind.ARRAY and not obj.dtype.hasobject)
            or (type(obj) is type and objects.module_of(obj) in _PLAIN)
            or (objects.container_of(type(obj)) and objects.module_of(type(obj)) in _PLAIN)
            for obj in walk.Walk({"": value}, children)
        )

    def is_part_of_model(self, change: Change) -> bool:
        """Whether a module would be another one without this change."""
        return change.number in self._tables or (
            isinstance(change.key, str) and change.key in ("__class__", *MODULE_TABLES)
        )


def _has_extra_state(cls: type) -> bool:
    return issubclass(cls, torch.nn.Module) and cls.set_extra_state is not torch.nn.Module.set_extra_state


def _only_wraps(new: object, old: object) -> bool:
    """As what `torch.compile` returns does."""
    if not (isinstance(new, torch.nn.Module) and isinstance(old, torch.nn.Module)):
        return False
    return any(each is old for each in new.modules()) and {*map(id, new.parameters())} == {*map(id, old.parameters())}


def _own_state(obj: Any) -> Mapping[str, object] | None:
    if not inspect.isfunction(getattr(type(obj), "__getstate__", None)) or isinstance(obj, torch.optim.Optimizer):
        return None
    try:
        state = obj.__getstate__()
    except Exception:  # as a parametrized module's does
        return None
    return state if isinstance(state, Mapping) else {}


def _call(obj: object, method: str, value: object) -> None:
    getattr(obj, method)(value)


def _set_random_state(generator: object, key: None, state: object) -> None:
    rng.set_state(generator, state)


def _delete_attribute(obj: object, name: str, value: None) -> None:
    if objects.namespace(obj).pop(name, _GONE) is _GONE:
        with contextlib.suppress(AttributeError):
            object.__delattr__(obj, name)  # a slot


def _set_item(obj: Any, key: object, value: object) -> None:
    objects.container_of(type(obj)).__setitem__(obj, key, value)


def _delete_item(obj: Any, key: object, value: None) -> None:
    with contextlib.suppress(KeyError):
        objects.container_of(type(obj)).__delitem__(obj, key)


def _set_elements(obj: object, key: None, elements: list[object]) -> None:
    objects.fill(obj, None, elements)


def _copy_into(tensor: torch.Tensor, key: None, values: torch.Tensor) -> None:
    """In place where it can be, so that the views that the caller holds follow."""
    with contextlib.suppress(RuntimeError):  # it is lazy, or expanded
        if (tensor.shape, tensor.dtype, tensor.is_meta) == (values.shape, values.dtype, False):
            is_borrowed = placement.is_dense(tensor) and not tensor.untyped_storage().resizable()  # may be read-only
            if not is_borrowed or checksum(tensor) != checksum(values):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(values)
            return
    _set_data(tensor, None, values.detach() if tensor.is_meta else values.detach().to(tensor.device))


def _set_data(tensor: torch.Tensor, key: None, values: torch.Tensor) -> None:
    if tensor.is_meta == values.is_meta and (tensor.device == values.device or can_share_data(tensor, values)):
        tensor.data = values
    else:
        replacement = torch.nn.Parameter(values, False) if isinstance(tensor, torch.nn.Parameter) else values
        vars(replacement).update(vars(tensor))
        torch.utils.swap_tensors(tensor, replacement)
    old = tensor.grad if tensor.is_leaf else None
    if old is not None and (old.shape, old.dtype, old.device) != (values.shape, values.dtype, values.device):
        tensor.grad = None


def _set_requires_grad(tensor: torch.Tensor, requires_grad: bool, value: object) -> None:
    if tensor.is_leaf and tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad


def _set_gradient(tensor: torch.Tensor, requires_grad: bool, gradient: torch.Tensor | None) -> None:
    _set_requires_grad(tensor, requires_grad, None)
    if tensor.is_leaf and tensor.grad is not gradient:
        tensor.grad = gradient if gradient is None else gradient.to(tensor.device)
