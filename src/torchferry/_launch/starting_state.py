"""Puts a function and its arguments back as they were, so that one item of a `map` cannot affect the next."""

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

#: Of a longer container, only the length and a few elements are watched.
_LONG, _MOST_OBJECTS = 1000, 50_000
_MUTABLE = (dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque, collections.Counter)
_MISSING = object()


class StartingState:
    """It covers tensors, arrays, generators, containers, modules, optimizers and the user's own objects and variables.

    Without `copies_values` it takes no memory for tensors and arrays, and can only tell that they have changed.
    """

    def __init__(self, roots: object, kept: Container[int], *, copies_values: bool = False) -> None:
        self._kept = kept
        self._containers: list[tuple[Any, Any]] = []
        self._long: list[Any] = []
        self._cells: list[tuple[types.CellType, object]] = []
        self._variables: list[tuple[Any, str, object]] = []
        self._values: list[Any] = []
        self._generators: list[tuple[object, object, object]] = []
        for _ in itertools.islice(Walk({"": roots}, self._note), _MOST_OBJECTS):
            pass
        self._restored = {id(each) for each, _ in self._containers} | {*map(id, self._values)}
        self._referents = fingerprints.Referents([each for each, _ in (*self._containers, *self._cells)])
        self._leaves = [
            (each, each.requires_grad, each.grad) for each in self._values if torch.is_tensor(each) and each.is_leaf
        ]
        self._copies = [
            each.detach().clone() if torch.is_tensor(each) else each.copy() for each in self._values * copies_values
        ]
        self._marks = self._take_marks()
        #: Whether there is nothing that an item could change.
        self.is_constant = not any(
            (self._containers, self._long, self._cells, self._variables, self._values, self._generators)
        )

    def _note(self, obj: Any) -> Iterable[object]:
        cls = type(obj)
        if id(obj) in self._kept or issubclass(cls, types.ModuleType):
            return ()
        if issubclass(cls, torch.Tensor):
            self._values += [obj] * (placement.is_dense(obj) and not (obj.is_cpu and obj.is_shared()))
            return [obj.grad] if obj.is_leaf else ()
        if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
            self._values += [obj] * digests.is_private(obj)
            return ()
        if rng.is_generator(obj):
            self._generators.append((obj, rng.state_of(obj), digests.generator_checksum(obj)))
            return ()
        if cls in _MUTABLE:
            self._long.append(obj) if len(obj) > _LONG else self._containers.append((obj, copy.copy(obj)))
            return digests.spread(objects.elements(obj), len(obj), _LONG)
        if cls is types.FunctionType:
            return self._note_function(obj) if ownership.is_user_code(obj) else code_refs.code_inside(obj)
        if issubclass(cls, type):
            members = variables.of_class(obj) if ownership.is_user_code(obj) else []
            self._variables += [(obj, each.name, each.value) for each in members if not callable(each.value)]
            return [*obj.__bases__, *(each.value for each in members)]
        is_entered = issubclass(cls, (*links.STATEFUL, tuple, *variables.METHODS)) or ownership.is_user_code(obj)
        is_entered |= cls.__name__.endswith(("Namespace", "Dataset", "DataLoader", "partial", "method"))
        return code_refs.code_inside(obj) if is_entered else ()

    def _note_function(self, function: types.FunctionType) -> list[object]:
        values = code_refs.cell_values(function)
        written = {name for code in bytecode.nested_code(function.__code__) for name in bytecode.globals_written(code)}
        written |= bytecode.attributes_written(function.__code__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._cells += (
                [(cell, values[name])] if name in values and bytecode.writes_closure(function.__code__) else []
            )
        used = links.globals_of(function)
        self._variables += [(holder, key, holder[key]) for name, (holder, key) in used.items() if key in written]
        return [*code_refs.code_inside(function), *(holder[key] for holder, key in used.values())]

    def would_alter(self, result: object) -> bool:
        """Whether `restore` may change `result`, because it holds some of this state."""
        inside = itertools.islice(Walk({"": result}, code_refs.code_inside), _LONG if self._restored else 0)
        return not self._restored.isdisjoint(map(id, inside))

    def _take_marks(self) -> list[object]:
        values = [
            (sharding.version(each) if torch.is_tensor(each) else 0, digests.sample(each, 1 << 16))
            for each in self._values
        ]
        return [*map(len, self._long), *values]

    def restore(self) -> bool:
        """Returns False if tensors, arrays or long containers have changed, and so must be made again."""
        if not self._referents.are_unchanged():
            for container, saved in self._containers:
                if len(container) != len(saved) or not all(map(operator.is_, _flat(container), _flat(saved))):
                    container.clear()
                    (container.extend if hasattr(container, "extend") else container.update)(saved)
            for cell, value in self._cells:
                cell.cell_contents = value
            self._referents = fingerprints.Referents([each for each, _ in (*self._containers, *self._cells)])
        for holder, name, value in self._variables:
            if (holder if type(holder) is dict else vars(holder)).get(name, _MISSING) is not value:
                variables.assign(holder, name, value)
        for generator, state, checksum in self._generators:
            if digests.generator_checksum(generator) != checksum:
                rng.set_state(generator, state)
        if self._marks and self._take_marks() != self._marks:
            if not self._copies:
                return False
            for value, saved in zip(self._values, self._copies, strict=True):
                (value.data if torch.is_tensor(value) else value)[...] = saved
            self._marks = self._take_marks()
        for tensor, requires_grad, gradient in self._leaves:
            if tensor.requires_grad != requires_grad or tensor.grad is not gradient:
                tensor.requires_grad, tensor.grad = requires_grad, gradient
        return True


def _flat(container: Any) -> Iterable[object]:
    return itertools.chain(container, container.values()) if isinstance(container, dict) else container
