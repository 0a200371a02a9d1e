"""Finds what a call has changed in the objects of an inventory, and decides which changes are written back.

`_graph.snapshot` notices every change, but some of them belong to one rank: a shard in the place of a parameter, a
`torch.compile` wrapper, a process group, or a hook that runs a collective. They would break the caller's model, so they
are translated or left out here.
"""

import collections
import copy
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchferry._compat import sharding
from torchferry._compat.diagnosis import MODULE_TABLES
from torchferry._graph import edges, snapshot, tensors
from torchferry._graph.snapshot import Change, ObjectState, Snapshot
from torchferry._graph.tensors import has_values, is_dense
from torchferry._state.inference import usage
from torchferry._util import objects, walk
from torchferry._writeback import links
from torchferry._writeback.inventory import Inventory, Tracking
from torchferry._writeback.links import Kind
from torchferry._writeback.native_state import NativeSnapshot

_PLAIN = ("builtins", "collections")


class CallSnapshot(Snapshot):
    """Remembers the objects of an inventory as they are before a call.

    Args:
        undoable: Also keep copies of their values, for `undo`. That is for a call on the caller's own objects.
    """

    def __init__(self, inventory: Inventory, *, undoable: bool = False) -> None:
        self.inventory, self._undoable = inventory, undoable
        self._reader = links.Reader(inventory.outline.scope)
        #: The numbers of the objects, by id.
        self.numbers = {id(obj): number for number, obj in inventory.objects.items()}
        super().__init__(inventory.objects, copies_values=undoable)
        #: The numbers of the dictionaries in which modules keep their submodules, parameters and buffers.
        self._tables = {
            self.numbers.get(id(record.attributes.get(name)))
            for record in self._before.values()
            if issubclass(record.cls, torch.nn.Module)
            for name in MODULE_TABLES
        }
        self._released: set[int] = set()
        self._native = NativeSnapshot(inventory, self._reader)

    @functools.cached_property
    def _holders(self) -> dict[int, list[int]]:
        """Maps the id of each tensor to the numbers of the objects that held it as an attribute or an item."""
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
        self.numbers[id(stand_in)], self.objects[number] = number, stand_in
        self.inventory.walk.replace(parameter, stand_in)
        for items in (self._before[holder].items for holder in holders):
            items.update({name: stand_in for name, value in items.items() if value is parameter})

    def _record(self, number: int) -> ObjectState:
        """Returns as much of one object's present state as its tracking and its kind call for."""
        obj, tracking = self.objects[number], self.inventory.tracking[number]
        cls, kind = type(obj), self._reader.kind(obj)
        if tracking is Tracking.HOLDER:
            is_mutable = kind is Kind.OBJECT and not isinstance(obj, tuple)
            can_change = is_mutable or isinstance(obj, (type, types.FunctionType))
            return ObjectState(cls, self._reader.searched(obj) if can_change else {})
        if kind is Kind.OBJECT or (kind is Kind.DATASET and self._reader.scope.everything):
            return snapshot.structure(obj, self._reader.attributes(obj))
        if kind is Kind.TENSOR and has_values(obj):
            # A user who asks for a write-back has trained the weights, so sending them costs less than comparing them.
            # Under torchrun, the other ranks need all of this rank's values, since theirs may have differed from the
            # start.
            is_sent = self._undoable or (obj.requires_grad and not self._reader.scope.is_default)
            if is_sent:
                values = object()  # it equals nothing that is recorded later
            else:
                values = sharding.version(obj) if tracking is Tracking.SAMPLES else tensors.checksum(obj)
            memory = obj.device, obj.dtype, is_dense(obj) and obj.data_ptr()
            return ObjectState(cls, dict(objects.namespace(obj)), None, values, memory)
        if kind is Kind.GENERATOR or (kind is Kind.ARRAY and tracking is Tracking.WHOLE and not obj.dtype.hasobject):
            return ObjectState(cls, {}, None, snapshot.values_of(obj))
        return ObjectState(cls, dict(objects.namespace(obj)) if kind is Kind.TENSOR else {})

    def _copy(self, number: int) -> Iterator[Change]:
        if self.inventory.tracking[number] is not Tracking.HOLDER:
            yield from super()._copy(number)
        yield from copy.deepcopy(list(self._own_state(number)))

    def _own_state(self, number: int) -> Iterator[Change]:
        """Yields the state that only the object's own methods can read and set."""
        kind = self._reader.kind(obj := self.objects[number])
        if kind is Kind.STATE_DICT:
            yield Change(number, snapshot.call_method, "load_state_dict", obj.state_dict())
            if isinstance(obj, torch.nn.Module):
                yield Change(number, _set_modes, value=[getattr(each, "training", None) for each in obj.modules()])
        elif kind is Kind.OBJECT and _has_extra_state(type(obj)):
            yield Change(number, snapshot.call_method, "set_extra_state", obj.get_extra_state())

    def changes(self, wholes: Mapping[int, object]) -> tuple[list[Change], set[str]]:
        """Returns the changes since the snapshot, and the paths of the objects whose changes must all stay behind.

        `wholes` has what arrives in place of each sharded value, by id.
        """
        native = self._native.compare()
        found = native.changes + self._all_changes(wholes)
        # A tensor's flag is always sent, so it is no sign of a change.
        changed = {each.number for each in found if each.how not in (tensors.set_requires_grad, tensors.set_gradient)}
        owners = {native.left.get(number, number) for number in native.lost | (changed & native.left.keys())}
        # After a call on the caller's own objects, each process keeps such an object as the call has left it.
        paths = set() if self._undoable else {self.inventory.walk.path(self.objects[number]) for number in owners}
        return [each for each in found if each.number not in native.left], paths

    def _all_changes(self, wholes: Mapping[int, object]) -> list[Change]:
        replaced = dict(self._sharded_parameters())
        found: list[Change] = []
        for number, before in self._before.items():
            if number in self._released and number not in replaced:
                continue
            obj, now = self.objects[number], self._record(number)
            found += filter(self._is_sent, self._differences(number, before, now))
            if number in replaced:
                obj = replaced[number]
                found.append(Change(number, tensors.copy_into, value=wholes[id(obj)]))
            elif self._reader.kind(obj) is not Kind.TENSOR:
                if now.values != before.values:
                    found += snapshot.changes_to_values(number, obj)
                found += self._own_state(number)
            elif now.memory != before.memory and now.memory is not None and not self._frees(before, obj):
                found.append(Change(number, tensors.set_data, value=obj.detach()))
            elif now.values != before.values and not obj.is_meta:
                found.append(Change(number, tensors.copy_into, value=obj.detach().cpu()))
            if self._reader.kind(obj) is Kind.TENSOR and obj.is_leaf:
                has_gradient = self._reader.scope.everything and number not in replaced
                how = tensors.set_gradient if has_gradient else tensors.set_requires_grad
                found.append(Change(number, how, obj.requires_grad, obj.grad if has_gradient else None))
        return found

    def _frees(self, before: ObjectState | None, new: object) -> bool:
        """Whether a default write-back would replace a tensor that had values with `new`, which has none.

        A rank may move a model to the meta device when it has done with it. That must not empty the caller's model.
        """
        had_values = before is not None and isinstance(before.memory, tuple) and before.memory[0].type != "meta"
        return self._reader.scope.is_default and had_values and isinstance(new, torch.Tensor) and new.is_meta

    def _is_for_ranks_only(self, change: Change) -> bool:
        """Whether the change adds a hook that runs a collective, or frees a parameter.

        Either would break the caller's model, which a write-back that nobody asked for must not do.
        """
        if change.how is not snapshot.set_item or not self._reader.scope.is_default:
            return False
        hook = change.value.func if type(change.value) is functools.partial else change.value
        if type(hook) is types.FunctionType:
            return usage.calls_collective(hook.__code__)
        old = self._before[change.number].items.get(change.key)
        return self._frees(self._before.get(self.numbers.get(id(old), -1)), change.value)

    def _sharded_parameters(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields the number of each parameter that a shard has replaced, with that shard.

        The shard takes over the number, so that the caller keeps the parameter that its optimizer holds.
        """
        seen = set()
        for table in filter(None, self._tables):
            for name, old in self._before[table].items.items():
                new, number = self.objects[table].get(name), self.numbers.get(id(old))
                if sharding.is_dtensor(new) and number is not None and number not in seen:
                    seen.add(number)
                    if self.numbers.setdefault(id(new), number) == number:
                        yield number, new

    def undo(self) -> None:
        """Puts the objects back as they were before the call, except around native state. It must be `undoable`."""
        for number, before in self._before.items():
            if type(obj := self.objects[number]) is not before.cls and isinstance(obj, torch.nn.Module):
                sharding.forget(obj)
        self.restore(self._before.keys() - self._native.compare().left.keys())
        self._make(each for changes in self._copies.values() for each in changes if each.how is snapshot.call_method)

    def _differences(self, number: int, old: ObjectState, new: ObjectState) -> Iterator[Change]:
        if self.inventory.tracking[number] is Tracking.HOLDER:
            for link, value in new.attributes.items():
                was = old.attributes.get(link)
                if was is not value and links.is_stateful(was) and links.is_stateful(value):
                    yield Change(number, edges.assign, link, value)
        else:
            yield from super()._differences(number, old, new)

    def _is_sent(self, change: Change) -> bool:
        """Whether the caller is to get this change."""
        obj, value = self.objects[change.number], change.value
        if (change.how is edges.assign and sharding.is_mark(change.key)) or self._is_for_ranks_only(change):
            return False
        if change.link is None or id(value) in self.numbers or self.is_plain(value):
            return True
        if self.inventory.tracking[change.number] is Tracking.HOLDER:
            return not _only_wraps(value, self._before[change.number].attributes[change.key])
        # A device mesh or a process group belongs to the ranks.
        if sharding.is_distributed(type(value)) and not links.is_stateful(value):
            return False
        # What a class keeps out of its pickles is usually a live handle, which must stay in its process.
        state = _pickled_state(obj) if change.how is edges.assign else None
        return state is None or state.get(change.key) is not None

    def is_plain(self, value: object) -> bool:
        """Whether `value` holds only numbers, text, tensors and numbered objects, so that it is sure to cross."""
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
        """Whether the change is to a module's class, submodules, parameters or buffers."""
        return change.number in self._tables or (
            isinstance(change.key, str) and change.key in ("__class__", *MODULE_TABLES)
        )


def _set_modes(module: torch.nn.Module, key: None, modes: list[bool | None]) -> None:
    for each, is_training in zip(module.modules(), modes, strict=True):
        if is_training is not None:  # A frozen module has no mode.
            each.training = is_training


def _has_extra_state(cls: type) -> bool:
    return issubclass(cls, torch.nn.Module) and cls.set_extra_state is not torch.nn.Module.set_extra_state


def _only_wraps(new: object, old: object) -> bool:
    """Whether the module `new` contains `old` and adds no parameter, as the result of `torch.compile` does."""
    if not (isinstance(new, torch.nn.Module) and isinstance(old, torch.nn.Module)):
        return False
    return any(each is old for each in new.modules()) and {*map(id, new.parameters())} == {*map(id, old.parameters())}


def _pickled_state(obj: Any) -> Mapping[str, object] | None:
    """Returns the attributes that the object's own `__getstate__` keeps, or None if there is no such method to ask."""
    if not inspect.isfunction(getattr(type(obj), "__getstate__", None)) or isinstance(obj, torch.optim.Optimizer):
        return None
    try:
        state = obj.__getstate__()
    except Exception:  # a parametrized module refuses to be pickled
        return None
    return state if isinstance(state, Mapping) else {}
