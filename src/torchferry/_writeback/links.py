"""Which of an object's parts the write-back follows, and in which of them it looks for models."""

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

STATEFUL = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
#: Their identity means nothing.
VALUES = objects.SCALARS | {torch.dtype, torch.device, torch.Size}
#: A longer container may hold a dataset's samples, so it is searched in C before it is read in Python.
_LONG = 256
#: Stands for a trainable tensor in a search, which shows only classes.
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
    #: Whether the user has not asked for it. What cannot or should not come back then gets a warning, and no error.
    is_default: bool = False


class Kind(enum.Enum):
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
    cls = type(obj)
    return issubclass(cls, (*STATEFUL, torch.nn.Parameter)) or (
        issubclass(cls, torch.Tensor) and obj.requires_grad and obj.is_leaf
    )


class Reader:
    """Tells the kind and the parts of objects, within one scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._classes: dict[type, tuple[Kind, frozenset[str]]] = {}
        #: The objects that are known to lead to no model, by id.
        self._barren: dict[int, object] = {}

    def kind(self, obj: object) -> Kind:
        return self._classify(type(obj))[0]

    def _classify(self, cls: type) -> tuple[Kind, frozenset[str]]:
        if known := self._classes.get(cls):
            return known
        modules = [objects.module_of(base) for base in cls.__mro__]
        of_framework = any(module.startswith(self.scope.framework) for module in modules)
        if any(module.startswith(self.scope.skipped_modules) for module in modules):
            kind = Kind.OPAQUE
        else:
            kind = Kind.GENERATOR if rng.makes_generators(cls) else _kind_of(cls, of_framework)
        self._classes[cls] = kind, self.scope.skipped if of_framework else frozenset()
        return self._classes[cls]

    def attributes(self, obj: object) -> dict[str, Any]:
        found = edges.attributes(obj)
        for name in self._classify(type(obj))[1]:
            found.pop(name, None)
        return found

    def stored(self, obj: Any, enters_long: Callable[[Any], bool] = lambda _: True) -> Parts:
        """The parts whose changes are changes of `obj`."""
        kind = self.kind(obj)
        if kind is Kind.LOADER and self.scope.everything:
            return {"dataset": objects.namespace(obj).get("dataset")}
        if kind is Kind.STATE_DICT and isinstance(obj, torch.nn.Module):
            return dict((*obj.named_parameters(), *obj.named_buffers()))
        if kind is Kind.OBJECT or (kind is Kind.DATASET and self.scope.everything):
            return self.attributes(obj) | _items(obj, enters_long)
        return {}

    def searched(self, obj: Any, enters_long: Callable[[Any], bool] | None = None) -> Parts:
        """The parts through which `obj` may lead to a model. A dataset leads to none: its modules are transforms."""
        kind = self.kind(obj)
        if kind is Kind.CODE:
            return edges.of_code(obj) if self.scope.follows_code else {}
        if kind is Kind.REBUILT:
            return self.attributes(obj)
        parts = {} if kind in (Kind.LOADER, Kind.DATASET) else self.stored(obj, enters_long or self._leads_to_state)
        if kind is Kind.OBJECT and objects.module_of(type(obj)) not in ("builtins", "collections"):
            parts["__class__"] = type(obj)
        return parts

    def _leads_to_state(self, container: object) -> bool:
        def rule(cls: type) -> search.Parts | None:
            kind = self._classify(cls)[0]
            if kind is Kind.TENSOR:
                return lambda tensor: [_FOUND] if is_stateful(tensor) else ()
            if kind is Kind.CODE and self.scope.follows_code:
                return lambda code: edges.of_code(code).values()
            return None if kind in (Kind.OBJECT, Kind.REBUILT) else search.nothing

        found = search.Search(rule, self._barren)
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
    """The tables of Hugging Face's `datasets` serve as datasets without deriving from torch's class."""
    is_table = any(objects.package_of(base) == "datasets" and hasattr(base, "with_format") for base in cls.__mro__)
    return issubclass(cls, data.Dataset) or (is_table and not issubclass(cls, dict))


def _items(obj: Any, enters_long: Callable[[Any], bool]) -> Parts:
    if (base := objects.container_of(type(obj))) is not None:
        size = base.__len__(obj)
        if not size or (size > _LONG and not enters_long(obj)) or VALUES.issuperset(map(type, objects.elements(obj))):
            return {}
    return edges.items(obj)
