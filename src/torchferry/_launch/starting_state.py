"""Notices what has changed among the objects that some code can reach, and puts them back as they were."""

import collections
import copy
import itertools
import operator
import sys
import types
from collections.abc import Container, Iterable
from typing import Any

import torch

from torchferry._compat import bytecode, sharding
from torchferry._devices import rng
from torchferry._pickling import code_refs, fingerprints, ownership, variables
from torchferry._util import objects
from torchferry._util.walk import Walk
from torchferry._writeback import digests, links, placement

#: Of a longer container, only the length and evenly spaced elements are watched.
_LONG, _MOST_OBJECTS = 1000, 100_000
_MUTABLE = (dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque, collections.Counter)
_MISSING = object()


class _ReachableState:
    """It covers containers, generators, modules, optimizers, and the user's own objects and variables.

    It only lists the tensors and arrays. It does not enter the objects whose ids are `skipped`.
    """

    def __init__(self, roots: object, skipped: Container[int]) -> None:
        self._skipped = skipped
        self._containers: list[tuple[Any, Any]] = []
        self._long: list[tuple[Any, int]] = []
        self._sampled: list[tuple[list[Any], list[Any]]] = []
        self._cells: list[tuple[types.CellType, object]] = []
        self._variables: list[tuple[Any, str, object]] = []
        self._generators: list[tuple[object, object, object]] = []
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[Any] = []
        for _ in itertools.islice(Walk({"": roots}, self._note), _MOST_OBJECTS):
            pass
        self._referents = self._take_referents()

    def _take_referents(self) -> fingerprints.Referents:
        return fingerprints.Referents([each for each, _ in (*self._containers, *self._cells)])

    def _note(self, obj: Any) -> Iterable[object]:
        cls = type(obj)
        if id(obj) in self._skipped or issubclass(cls, types.ModuleType):
            return ()
        if cls in _MUTABLE:
            if len(obj) > _LONG:
                self._long.append((obj, len(obj)))
                if cls is list:
                    self._sampled.append((obj, sample := _sample(obj)))
                    return sample
            else:
                self._containers.append((obj, copy.copy(obj) if obj else ()))
            return digests.spread(objects.elements(obj), len(obj), _LONG) if obj else ()
        if issubclass(cls, torch.Tensor):
            self.tensors.append(obj)
        elif cls is getattr(sys.modules.get("numpy"), "ndarray", None):
            self.arrays += [obj] * digests.is_private(obj)
        elif rng.is_generator(obj):
            self._generators.append((obj, rng.state_of(obj), digests.generator_checksum(obj)))
        elif cls is types.FunctionType:
            return self._note_function(obj) if ownership.is_user_code(obj) else code_refs.code_inside(obj)
        elif issubclass(cls, type):
            members = variables.of_class(obj) if ownership.is_user_code(obj) else []
            watched = [each for each in members if not callable(each.value)]
            self._variables += [(obj, each.name, each.value) for each in watched]
            return [*obj.__bases__, *(each.value for each in members)]
        elif self._is_entered(obj):
            if objects.container_of(cls) in (dict, list, collections.OrderedDict) and len(obj) <= _LONG:
                self._long.append((obj, len(obj)))
            return [
                *code_refs.code_inside(obj),
                *([objects.namespace(obj)] if objects.container_of(cls) and objects.namespace(obj) else []),
            ]
        return ()

    def _is_entered(self, obj: object) -> bool:
        cls = type(obj)
        is_holder = issubclass(cls, (*links.STATEFUL, tuple, dict, *variables.METHODS)) or ownership.is_user_code(obj)
        return is_holder or cls.__name__.endswith(("Namespace", "Dataset", "DataLoader", "partial", "method"))

    def _note_function(self, function: types.FunctionType) -> list[object]:
        code, values, used = function.__code__, code_refs.cell_values(function), links.globals_of(function)
        if bytecode.writes_closure(code):
            cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
            self._cells += [(cell, values[name]) for name, cell in cells if name in values]
        written = {name for inner in bytecode.nested_code(code) for name in bytecode.globals_written(inner)}
        used |= {name: (function.__globals__, name) for name in written}
        written |= bytecode.attributes_written(code)
        watched = [(holder, key) for holder, key in used.values() if key in written]
        self._variables += [(holder, key, holder.get(key, _MISSING)) for holder, key in watched]
        return [*code_refs.code_inside(function), *(holder.get(key) for holder, key in used.values())]

    def _changed_variables(self) -> list[tuple[Any, str, object]]:
        return [
            (holder, name, value)
            for holder, name, value in self._variables
            if (holder if type(holder) is dict else vars(holder)).get(name, _MISSING) is not value
        ]

    def _have_long_ones_changed(self) -> bool:
        is_resized = any(len(container) != size for container, size in self._long)
        return is_resized or not all(all(map(operator.is_, _sample(now), was)) for now, was in self._sampled)

    def restore(self) -> bool:
        """Returns False if a long container has changed, which cannot be undone."""
        if not self._referents.are_unchanged():
            for container, saved in self._containers:
                if len(container) != len(saved) or not all(map(operator.is_, _flat(container), _flat(saved))):
                    container.clear()
                    (container.extend if hasattr(container, "extend") else container.update)(saved)
            for cell, value in self._cells:
                cell.cell_contents = value
            self._referents = self._take_referents()
        for holder, name, value in self._changed_variables() if self._variables else ():
            holder.pop(name, None) if value is _MISSING else variables.assign(holder, name, value)
        for generator, state, checksum in self._generators:
            if digests.generator_checksum(generator) != checksum:
                rng.set_state(generator, state)
        if not (self._long and self._have_long_ones_changed()):
            return True
        for container, size in self._long:
            if type(container) is list:
                del container[size:]
        return False


class StartingState(_ReachableState):
    """For `map`, so that one item cannot affect the next. It also covers the values of tensors and arrays.

    Without `copies_values` it takes no memory for those, and can only tell that they have changed.
    """

    def __init__(self, roots: object, kept: Container[int], *, copies_values: bool = False) -> None:
        super().__init__(roots, kept)
        tensors = [each for each in self.tensors if placement.is_dense(each) and not (each.is_cpu and each.is_shared())]
        self._leaves = [(each, each.requires_grad, each.grad) for each in tensors if each.is_leaf]
        self._values: list[Any] = [*tensors, *(grad for *_, grad in self._leaves if grad is not None), *self.arrays]
        self._copies = [
            each.detach().clone() if torch.is_tensor(each) else each.copy() for each in self._values * copies_values
        ]
        self._marks = self._take_marks()
        self._restored = {id(each) for each, _ in self._containers} | {*map(id, self._values)}
        #: Whether there is nothing that an item could change.
        self.is_constant = not any((self._restored, self._long, self._cells, self._variables, self._generators))

    def would_alter(self, result: object) -> bool:
        """Whether `restore` may change `result`, because it holds some of this state."""
        inside = itertools.islice(Walk({"": result}, code_refs.code_inside), _LONG if self._restored else 0)
        return not self._restored.isdisjoint(map(id, inside))

    def _take_marks(self) -> list[object]:
        return [
            (torch.is_tensor(each) and sharding.version(each), digests.sample(each, 1 << 16)) for each in self._values
        ]

    def restore(self) -> bool:
        """Returns False if tensors, arrays or long containers have changed, and so must be made again."""
        is_whole = super().restore()
        if self._marks and self._take_marks() != self._marks:
            if not self._copies:
                return False
            for value, saved in zip(self._values, self._copies, strict=True):
                (value.data if torch.is_tensor(value) else value)[...] = saved
            self._marks = self._take_marks()
        for tensor, requires_grad, gradient in self._leaves:
            if tensor.requires_grad != requires_grad or tensor.grad is not gradient:
                tensor.requires_grad, tensor.grad = requires_grad, gradient
        return is_whole


def _sample(long: list[Any]) -> list[Any]:
    """With the last element, since that is where a new one would have been appended."""
    return [*digests.spread(long, len(long), _LONG), long[-1]]


def _flat(container: Any) -> Iterable[object]:
    return itertools.chain(container, container.values()) if isinstance(container, dict) else container
