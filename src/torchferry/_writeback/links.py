"""How objects hold one another, in terms that mean the same in the caller and in a rank."""

import contextlib
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import data

from torchferry._compat import sharding
from torchferry._compat.bytecode import nested_code
from torchferry._compat.diagnosis import MODULE_TABLES
from torchferry._devices import rng
from torchferry._pickling import code_refs, ownership, registry
from torchferry._util import objects
from torchferry._util.walk import NOWHERE, Walk

#: The name of an attribute or of a function's variable, `(key,)` in a dictionary, or else `(position, length)`.
Link = Any
Parts = dict[Link, Any]

STATEFUL = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
#: Their identity means nothing.
VALUES = objects.SCALARS | {torch.dtype, torch.device, torch.Size}
#: A longer container may hold a dataset's samples, which would take long to list.
_LONG = 256
#: What code keeps in C, where `vars` does not show it.
_FIELDS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
}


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


def may_hold_state(container: object) -> bool:
    """Looks a few levels into a long container, at the speed of C."""
    level = [container]
    for _ in range(4):
        level = list(filter(gc.is_tracked, gc.get_referents(*level)))  # what the collector ignores holds no instance
        classes = set(map(type, level))
        if any(issubclass(cls, (*STATEFUL, torch.nn.Parameter)) or cls.__name__ == "DTensor" for cls in classes):
            return True
        if code := {cls for cls in classes if issubclass(cls, (type, types.ModuleType, *_FIELDS))}:
            level = list(itertools.compress(level, map((classes - code).__contains__, map(type, level))))
        level = list(dict(zip(map(id, level), level, strict=True)).values())
    return False


class Reader:
    """Tells the kind and the parts of objects, within one scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._classes: dict[type, tuple[Kind, frozenset[str]]] = {}

    def kind(self, obj: object) -> Kind:
        return (self._classes.get(type(obj)) or self._classify(obj))[0]

    def _classify(self, obj: object) -> tuple[Kind, frozenset[str]]:
        cls, modules = type(obj), [objects.module_of(base) for base in type(obj).__mro__]
        of_framework = any(module.startswith(self.scope.framework) for module in modules)
        if any(module.startswith(self.scope.skipped_modules) for module in modules):
            kind = Kind.OPAQUE
        else:
            kind = Kind.GENERATOR if rng.is_generator(obj) else _kind_of(cls, of_framework)
        self._classes[cls] = kind, self.scope.skipped if of_framework else frozenset()
        return self._classes[cls]

    def attributes(self, obj: object) -> dict[str, Any]:
        if type(obj) in (dict, list, tuple) or objects.namespace(obj) is obj:
            return {}
        found = objects.attributes(obj)
        for name in (self._classes.get(type(obj)) or self._classify(obj))[1]:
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

    def searched(self, obj: Any, enters_long: Callable[[Any], bool] = may_hold_state) -> Parts:
        """The parts through which `obj` may lead to a model. A dataset leads to none: its modules are transforms."""
        kind = self.kind(obj)
        if kind is Kind.CODE:
            return code_parts(obj) if self.scope.follows_code else {}
        if kind is Kind.REBUILT:
            return self.attributes(obj)
        parts = {} if kind in (Kind.LOADER, Kind.DATASET) else self.stored(obj, enters_long)
        if kind is Kind.OBJECT and objects.module_of(type(obj)) not in ("builtins", "collections"):
            parts["__class__"] = type(obj)
        return parts


def _kind_of(cls: type, of_framework: bool) -> Kind:
    if issubclass(cls, torch.Tensor):
        return Kind.TENSOR
    if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
        return Kind.ARRAY
    if cls in _FIELDS or issubclass(cls, type):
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
    if not (of_framework or issubclass(cls, types.SimpleNamespace) or objects.container_of(cls)):
        # What an adapter renews, or a library rebuilds in its own way, holds what belongs to one process.
        is_users = ownership.is_users(objects.module_of(cls))
        is_copied = is_users or registry.inherits(cls, object, "__reduce__", "__reduce_ex__")
        if not is_copied or registry.find_registered(cls) or registry.find(cls):
            is_stdlib = objects.package_of(cls) in sys.stdlib_module_names
            return Kind.OPAQUE if is_stdlib or issubclass(cls, data.Dataset) else Kind.REBUILT
    return Kind.DATASET if issubclass(cls, data.Dataset) or cls.__name__.endswith("Dataset") else Kind.OBJECT


def _items(obj: Any, enters_long: Callable[[Any], bool]) -> Parts:
    base = objects.container_of(type(obj))
    # A set's order differs from process to process.
    if base in (None, set, frozenset) or not (size := base.__len__(obj)) or (size > _LONG and not enters_long(obj)):
        return {}
    items = objects.contents(obj)
    if VALUES.issuperset(map(type, items)):
        return {}
    keys = base.keys(obj) if issubclass(base, dict) else [None] * size
    return {(k,) if type(k) in (str, int) else (at, size): items[at] for at, k in enumerate(keys)}


def code_parts(code: Any) -> Parts:
    if issubclass(type(code), type):
        return {**vars(code), "__bases__": code.__bases__} if ownership.is_users(objects.module_of(code)) else {}
    parts = {name: getattr(code, name) for name in _FIELDS[type(code)]}
    if type(code) is types.FunctionType:
        parts |= {name: values[key] for name, (values, key) in globals_of(code).items()} | code_refs.cell_values(code)
    return parts


def globals_of(function: types.FunctionType) -> dict[str, tuple[dict[str, Any], str]]:
    """The user's globals that a function mentions, `models.head` included, each with its namespace and its key."""
    own = function.__globals__
    name = str(own.get("__name__"))
    if objects.namespace(sys.modules.get(name)) is own and not ownership.is_users(name):
        return {}
    found = {name: (own, name) for name in code_refs.global_names(function.__code__) if name in own}
    mentioned = sorted({name for code in nested_code(function.__code__) for name in code.co_names})
    waiting, seen = [*((name, own[name]) for name in found), *code_refs.cell_values(function).items()], set()
    for path, module in waiting:
        if issubclass(type(module), types.ModuleType) and module not in seen and not ownership.is_library(module):
            seen.add(module)
            for key in filter(vars(module).__contains__, mentioned):
                found[f"{path}.{key}"] = vars(module), key
                waiting.append((f"{path}.{key}", vars(module)[key]))
    return found


def assign(holder: Any, link: Link, value: object) -> None:
    """Makes `value` what `holder` has under `link`, without running code of the holder's class."""
    if type(holder) is types.FunctionType and link in holder.__code__.co_freevars:
        holder.__closure__[holder.__code__.co_freevars.index(link)].cell_contents = value  # type: ignore[index]
    elif type(holder) is types.FunctionType:
        values, key = globals_of(holder)[link]
        values[key] = value
    elif issubclass(type(holder), type):
        type.__setattr__(holder, link, value)
    elif isinstance(link, str):
        objects.put(holder, link, value)
    else:
        key = list(holder)[link[0]] if len(link) == 2 and isinstance(holder, dict) else link[0]
        objects.container_of(type(holder)).__setitem__(holder, key, value)


class LinkWalk(Walk):
    """A walk that remembers the links that it has followed. `read` gives an object's parts."""

    def __init__(self, roots: Mapping[str, object], read: Callable[[Any], Parts]) -> None:
        #: By the id of their holder.
        self.parts: dict[int, Parts] = {}
        # A bound method would make a cycle, which keeps the user's models alive until the next garbage collection.
        super().__init__(roots, functools.partial(self._follow, read, self.parts))

    @staticmethod
    def _follow(read: Callable[[Any], Parts], found: dict[int, Parts], obj: object) -> Iterable[Any]:
        parts = found[id(obj)] = {link: part for link, part in read(obj).items() if type(part) not in VALUES}
        return parts.values()

    def replace(self, old: object, new: object) -> None:
        """`new` takes the place of `old` under the holder through which it was met."""
        number = self.numbers[id(new)] = self.numbers.pop(id(old))
        self.objects[number], self.parts[id(new)] = new, self.parts.pop(id(old), {})
        if self.parents[number] != NOWHERE:
            parts = self.parts[id(self.objects[self.parents[number]])]
            parts.update({link: new for link, part in parts.items() if part is old})

    def _links_to(self, obj: object) -> Iterator[tuple[object, Link]]:
        chain = [self.objects[number] for number in self.chain(self.numbers[id(obj)])]
        for holder, held in itertools.pairwise(chain):
            yield holder, next(link for link, part in self.parts[id(holder)].items() if part is held)

    def path(self, obj: object, last: Link | None = None) -> str:
        """The expression for an object that the walk has met, or for its link `last`."""
        text, is_member = self.roots[self.chain(self.numbers[id(obj)])[0]], False
        for holder, link in [*self._links_to(obj), *([] if last is None else [(obj, last)])]:
            name = link if isinstance(link, str) else link[0] if is_member else None
            if type(holder) is types.FunctionType and not name.startswith("__"):  # type: ignore[union-attr]
                text += f" -> {name}"
            elif link not in MODULE_TABLES:
                text += f"[{link[0]!r}]" if name is None else f"[{name}]" if name.isdigit() else f".{name}"
            is_member = link in MODULE_TABLES
        return text


def substitute(walk: LinkWalk, values: dict[int, Any], undo: contextlib.ExitStack) -> None:
    """In all that `walk` has met, puts these values in place of the objects with these ids, until `undo` is closed.

    A tuple or a `partial` is made anew, for its own holder to take.
    """
    for holder in walk.objects if values else ():
        for link, part in (
            [] if isinstance(holder, (tuple, functools.partial)) else list(walk.parts[id(holder)].items())
        ):
            if _substituted(part, walk, values) is not part:
                assign(holder, link, values[id(part)])
                undo.callback(assign, holder, link, part)


def _substituted(obj: Any, walk: LinkWalk, values: dict[int, Any]) -> Any:
    if id(obj) not in values:
        values[id(obj)] = obj
        if isinstance(obj, (tuple, functools.partial)) and id(obj) in walk.parts:
            before = obj if isinstance(obj, tuple) else (obj.func, obj.args, obj.keywords)
            parts = [_substituted(each, walk, values) for each in before]
            if any(map(operator.is_not, parts, before)):
                values[id(obj)] = _made_of(obj, parts)
    return values[id(obj)]


def _made_of(original: Any, parts: list[Any]) -> object:
    if isinstance(original, functools.partial):
        return functools.partial(parts[0], *parts[1], **parts[2])
    return type(original)(parts) if hasattr(type(original), "n_fields") else tuple.__new__(type(original), parts)
