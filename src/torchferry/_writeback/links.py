"""Decides which parts of an object the write-back follows, and in which parts it looks for models.

Following everything would overwrite the caller's locks, files and loggers with a rank's, and would compare every sample
of a dataset. So each class has a `Kind`, which says what can change in its instances.
"""

import dataclasses
import enum
import logging
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data

from torchferry._compat import sharding
from torchferry._devices import rng
from torchferry._graph import edges, ownership, search
from torchferry._graph.edges import Parts
from torchferry._pickling import registry
from torchferry._util import objects

#: The classes whose instances a write-back restores. `STATEFUL[1:]` are those that are not modules.
STATEFUL = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
#: Instances of these types are plain values, whose identity means nothing.
VALUES = objects.SCALARS | {torch.dtype, torch.device, torch.Size}
#: A longer container may hold a dataset's samples, so it is searched in C before it is read in Python.
_LONG = 256
#: A search reports only classes, so it is given this module in place of a trainable tensor.
_FOUND = torch.nn.Identity()


@dataclasses.dataclass(frozen=True)
class Scope:
    """What is written back. By default, that is each module, optimizer, scheduler and parameter, with all it holds."""

    #: For a framework's trainer: the roots come back whatever they are, with their datasets and gradients.
    everything: bool = False
    #: The framework's modules, by prefix. Their objects come back even where an adapter sends them.
    framework: tuple[str, ...] = ()
    #: Attributes of the framework's objects that stay as they are, and modules whose objects all do.
    skipped: frozenset[str] = frozenset()
    skipped_modules: tuple[str, ...] = ()
    #: Attributes that get no warning when they cannot be sent back.
    optional: frozenset[str] = frozenset()
    #: Whether closures and globals are searched, and whether to warn if the ranks end with different values.
    follows_code: bool = True
    compares_ranks: bool = True
    #: Whether the write-back is on by default, and not because the user asked for it. What cannot or should not come
    #: back then gets a warning instead of an error.
    is_default: bool = False


class Kind(enum.Enum):
    """What can change in an object. Each member's value describes such an object."""

    OPAQUE = "only its identity is known"
    TENSOR = "its values can change"
    ARRAY = "so can an array's"
    GENERATOR = "it draws random numbers"
    STATE_DICT = "its state is native or tied to a device, so it moves through `state_dict`"
    CODE = "its variables and its fields may lead to a model"
    REBUILT = "it is made anew for each process, but may lead to a model"
    LOADER = "a framework sets it up for one rank, so only its dataset can change"
    DATASET = "it is an object whose long containers are samples"
    OBJECT = "its attributes can change, and its items if it is a container"


def is_stateful(obj: Any) -> bool:
    """Whether `obj` is a module, an optimizer, a scheduler, a gradient scaler or a trainable tensor."""
    cls = type(obj)
    return issubclass(cls, (*STATEFUL, torch.nn.Parameter)) or (
        issubclass(cls, torch.Tensor) and obj.requires_grad and obj.is_leaf
    )


class Reader:
    """Tells the kind and the parts of objects, within one scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._classes: dict[type, tuple[Kind, bool]] = {}
        #: The objects that are known to lead to no model, by id.
        self._barren: dict[int, object] = {}

    def kind(self, obj: object) -> Kind:
        return self._classify(type(obj))[0]

    def is_of_framework(self, obj: object) -> bool:
        return self._classify(type(obj))[1]

    def _classify(self, cls: type) -> tuple[Kind, bool]:
        """Returns the kind of the instances of `cls`, and whether it derives from a class of the framework."""
        if known := self._classes.get(cls):
            return known
        modules = [objects.module_of(base) for base in cls.__mro__]
        of_framework = any(module.startswith(self.scope.framework) for module in modules)
        if any(module.startswith(self.scope.skipped_modules) for module in modules):
            kind = Kind.OPAQUE
        else:
            kind = Kind.GENERATOR if rng.makes_generators(cls) else _kind_of(cls, of_framework)
        self._classes[cls] = kind, of_framework
        return self._classes[cls]

    def attributes(self, obj: object) -> dict[str, Any]:
        found = edges.attributes(obj)
        for name in self.scope.skipped if self.is_of_framework(obj) else ():
            found.pop(name, None)
        return found

    def stored(self, obj: Any, enters_long: Callable[[Any], bool] = lambda _: True) -> Parts:
        """Returns the parts whose changes count as changes of `obj`.

        A long container's items are included only if `enters_long(container)` is true.
        """
        kind = self.kind(obj)
        if kind is Kind.LOADER and self.scope.everything:
            return {"dataset": objects.namespace(obj).get("dataset")}
        if kind is Kind.STATE_DICT and isinstance(obj, torch.nn.Module):
            return dict((*obj.named_parameters(), *obj.named_buffers()))
        if kind is Kind.OBJECT or (kind is Kind.DATASET and self.scope.everything):
            return self.attributes(obj) | _items(obj, enters_long)
        return {}

    def searched(self, obj: Any, enters_long: Callable[[Any], bool] | None = None) -> Parts:
        """Returns the parts through which `obj` may lead to a model.

        A dataset leads to none, since the modules in it are transforms.
        """
        kind = self.kind(obj)
        if kind is Kind.CODE:
            return edges.of_code(obj) if self.scope.follows_code else {}
        if kind is Kind.REBUILT:
            return self.attributes(obj)
        if kind is Kind.ARRAY and obj.dtype == object:  # such as a population of models
            return _items(obj.ravel().tolist(), enters_long or self._leads_to_state)
        parts = {} if kind in (Kind.LOADER, Kind.DATASET) else self.stored(obj, enters_long or self._leads_to_state)
        if kind is Kind.OBJECT and objects.module_of(type(obj)) not in ("builtins", "collections"):
            parts["__class__"] = type(obj)
        return parts

    def _leads_to_state(self, container: object) -> bool:
        """Whether anything in `container` is stateful, at any depth. It runs at the speed of C."""

        def rule(cls: type) -> search.Parts | None:
            kind = self._classify(cls)[0]
            if kind is Kind.TENSOR:
                return lambda tensor: [_FOUND] if is_stateful(tensor) else ()
            if kind is Kind.CODE and self.scope.follows_code:
                return lambda code: edges.of_code(code).values()
            return None if kind in (Kind.OBJECT, Kind.REBUILT) else search.nothing

        found = search.Search(rule, self._barren, records_rows=False)
        if any(issubclass(cls, STATEFUL) for classes in found.levels([container]) for cls in classes):
            return True
        self._barren.update(found.objects)
        return False


def _kind_of(cls: type, of_framework: bool) -> Kind:
    if issubclass(cls, torch.Tensor):
        return Kind.TENSOR
    if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
        return Kind.ARRAY
    if edges.is_code(cls):
        return Kind.CODE
    if issubclass(cls, (torch.jit.ScriptModule, torch.amp.GradScaler)):
        return Kind.STATE_DICT
    if sharding.is_per_process(cls):
        return Kind.REBUILT
    if issubclass(cls, (types.ModuleType, enum.Enum, logging.Logger)):
        return Kind.OPAQUE
    if issubclass(cls, data.DataLoader):
        return Kind.LOADER
    if issubclass(cls, STATEFUL):
        return Kind.OBJECT
    if not (of_framework or issubclass(cls, (types.SimpleNamespace, *edges.VIEWS)) or objects.container_of(cls)):
        # What an adapter renews, or a library rebuilds in its own way, holds what belongs to one process.
        is_users = ownership.is_users(objects.module_of(cls))
        is_copied = is_users or registry.inherits(cls, object, "__reduce__", "__reduce_ex__")
        if not is_copied or registry.find_registered(cls) or registry.find(cls):
            is_stdlib = objects.package_of(cls) in sys.stdlib_module_names
            return Kind.OPAQUE if is_stdlib or is_dataset(cls) else Kind.REBUILT
    return Kind.DATASET if is_dataset(cls) else Kind.OBJECT


def is_dataset(cls: type) -> bool:
    """Whether `cls` is a dataset of torch's, or a table of Hugging Face's `datasets`, which has another base."""
    is_table = any(objects.package_of(base) == "datasets" and hasattr(base, "with_format") for base in cls.__mro__)
    return issubclass(cls, data.Dataset) or (is_table and not issubclass(cls, dict))


def _items(obj: Any, enters_long: Callable[[Any], bool]) -> Parts:
    """Returns the items of a container, or nothing if they are all plain values or it is not to be entered."""
    if (base := objects.container_of(type(obj))) is not None:
        size = base.__len__(obj)
        if not size or (size > _LONG and not enters_long(obj)) or VALUES.issuperset(map(type, objects.elements(obj))):
            return {}
    return edges.items(obj)
