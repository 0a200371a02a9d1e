"""A private copy of the parts of a loader that a pass changes.

A pass seeds generators and replaces the sampler, and the caller's loader must not see that. `copy.deepcopy` would copy
the whole dataset and fail on its open files. A shallow copy would share the sampler. So only the objects that keep the
state of a pass are copied, without running their code, and everything else is shared.
"""

import contextlib
import dataclasses
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from torchferry._compat import dataloader
from torchferry._devices import rng
from torchferry._graph import search
from torchferry._util import objects, walk

#: Outside a sampler, a longer container is searched before its elements are copied one by one. If it holds nothing but
#: data, as the millions of rows of a stream's index do, the copy shares those rows with the original.
_LONG = 1000


class _NeverFinalised:
    """Mixed into the class of a copy, to switch off two methods of the original class."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """The original class's hook may require arguments, or put the new class in a registry."""

    def __del__(self) -> None:
        """The original class's `__del__` would close files that the original object still uses."""


class AlreadySharded(_NeverFinalised):
    """Base of the loaders that `shard` returns. A `LoaderCopy` does not look inside one."""


@dataclasses.dataclass
class _CopiedPart:
    original: Any
    copy: Any
    path: str
    in_sampler: bool
    #: What the original held when it was last copied.
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    elements: Any = ()


class LoaderCopy:
    """Copies loaders, samplers, streams and generators, and the containers between them. Data is shared.

    Samplers shuffle their lists in place and count their epochs, which must not reach the caller's loader. The caller
    sets weights and epochs on the objects that it knows, which must reach the copy: `follow` brings those across.
    """

    def __init__(self, loader: Any) -> None:
        self.original = loader
        self.generators: dict[str, Any] = {}
        #: The paths of iterators that the copy shares with the original, and whether a sampler holds each.
        self.iterators: dict[str, bool] = {}
        #: The loaders inside that `shard` or accelerate has split.
        self.shares: dict[str, Any] = {}
        self._parts: list[_CopiedPart] = []
        self._memo: dict[int, tuple[Any, Any]] = {}
        self.copy = self._copy(loader, "loader", in_sampler=False)

    def members(self) -> dict[str, Any]:
        """Returns the copies that are more than plain containers, by path."""
        return {part.path: part.copy for part in self._parts if objects.attributes(part.copy) or part.copy is self.copy}

    def generators_outside_samplers(self) -> dict[str, Any]:
        """Returns the copies of the generators that no sampler refers to, by path."""
        outside = self.generators
        for part in self._parts:
            if outside and part.in_sampler and not _is_array(part.copy):
                held = set(map(id, walk.children(part.copy)))
                outside = {path: generator for path, generator in outside.items() if id(generator) not in held}
        return outside

    def callers(self, copy: Any, name: str) -> Any:
        """Returns the attribute `name` of the caller's object that `copy` was made from."""
        return next((getattr(part.original, name, None) for part in self._parts if part.copy is copy), None)

    def follow(self, *, reset: bool = False) -> list[Any]:
        """Repeats in the copies what the caller has changed in the originals, and returns the copies that changed.

        `reset` also undoes what the samplers' copies did to themselves.
        """
        changed = []
        for part in list(self._parts):
            if reset and part.in_sampler:
                objects.namespace(part.copy).clear()
                part.attributes, part.elements = {}, None
            if self._refresh(part):
                changed.append(part.copy)
        return changed

    def sampler_changed_itself(self) -> bool:
        """Whether a pass has changed a sampler's copy, so that the next pass may depend on it."""
        for part in self._parts:
            if part.in_sampler:
                now = objects.attributes(part.copy)
                names = now.keys() - {"epoch"} if hasattr(type(part.copy), "set_epoch") else now.keys()
                if any(now[name] is not self._known(part.attributes.get(name)) for name in names):
                    return True
                before = part.elements if _is_array(part.copy) else [self._known(each) for each in part.elements]
                if not _same(_elements(part.copy), before):
                    return True
        return False

    def pass_counter(self) -> str | None:
        """Returns the path of a sampler's own count of passes, if it has one and no `set_epoch`.

        That is a number which is one greater in the copy than in the caller's sampler. It decides only a warning.
        """
        for part in self._parts:
            if part.in_sampler and not hasattr(type(part.copy), "set_epoch"):
                for name, now in objects.attributes(part.copy).items():
                    before = getattr(part.original, name, None) if type(now) is int else None
                    if type(before) is int and now == before + 1:
                        return f"{part.path}.{name}"
        return None

    def _known(self, obj: Any) -> Any:
        return self._memo.get(id(obj), (obj, obj))[1]

    def _copy(self, obj: Any, path: str, in_sampler: bool) -> Any:
        cls: Any = type(obj)
        if cls in objects.SCALARS or id(obj) in self._memo:
            return self._known(obj)
        if issubclass(cls, AlreadySharded) or dataloader.is_accelerate_loader(obj):
            self.shares[path] = obj
            return obj
        if rng.is_generator(obj):
            self.generators[path] = new = rng.clone(obj)
            self._memo[id(obj)] = obj, new
            return new
        if cls is types.MethodType and in_sampler and id(obj.__self__) in self._memo:
            return types.MethodType(obj.__func__, self._known(obj.__self__))
        new = None
        if _is_array(obj):
            new = obj.copy() if in_sampler else None
        elif obj is self.original or _changes_in_a_pass(obj):
            with contextlib.suppress(TypeError):  # its state is in C, so it can only be shared
                frozen = issubclass(cls, (tuple, frozenset))
                elements = self._copy_all(objects.contents(obj), path, in_sampler) if frozen else ()
                new = objects.blank(obj, elements, _without_finaliser(cls) if hasattr(cls, "__del__") else None)
        if new is None:
            if issubclass(cls, Iterator):
                self.iterators[path] = in_sampler
            return obj
        self._memo[id(obj)] = obj, new
        if issubclass(cls, data.DataLoader) and not issubclass(type(obj.dataset), data.IterableDataset):
            self._memo.setdefault(id(obj.dataset), (obj.dataset, obj.dataset))
        self._parts.append(part := _CopiedPart(obj, new, path, in_sampler, elements=None))
        self._refresh(part)
        return new

    def _forget(self, obj: Any) -> None:
        """Lets go of a list or array that the caller has replaced. Keeping one for each epoch would leak memory."""
        if (type(obj) in (list, dict) or _is_array(obj)) and self._known(obj) is not obj:
            del self._memo[id(obj)]
            self._parts = [part for part in self._parts if part.original is not obj]

    def _copy_all(self, elements: list[Any], path: str, in_sampler: bool) -> list[Any]:
        if objects.SCALARS.issuperset(map(type, elements)):
            return elements
        if len(elements) > _LONG and not in_sampler and _are_data(elements):
            return elements
        return [self._copy(each, f"{path}[{index}]", in_sampler) for index, each in enumerate(elements)]

    def _refresh(self, part: _CopiedPart) -> bool:
        """Brings one copy up to date with its original. Returns whether anything had changed."""
        original, first = part.original, not part.attributes
        is_loader = isinstance(original, data.DataLoader)
        attributes, changed = objects.attributes(original), False
        # In torch's own samplers and loaders, only these attributes change in a pass.
        changing: Any = attributes
        if type(original) in (data.BatchSampler, *dataloader.STANDARD_SAMPLERS):
            changing = ("sampler", "generator")
        elif dataloader.iterates_plainly(original):
            changing = ("dataset", "sampler", "batch_sampler")
        # The samplers go first, so that other names for them find the copies.
        for name, value in sorted(attributes.items(), key=lambda item: item[0] not in ("sampler", "batch_sampler")):
            if name in part.attributes and part.attributes[name] is value:
                continue
            if is_loader and name in dataloader.PASS_STATE:
                if first:
                    objects.put(part.copy, name, dataloader.PASS_STATE[name])
                continue
            # This iterator belongs to a pass that the caller has begun over the original.
            if not first and issubclass(type(value), Iterator):
                continue
            if type(value) is torch.Tensor and value.ndim == 0 and hasattr(type(original), "set_epoch"):
                # `set_epoch` may write to this tensor in place. A shared one stays shared, for persistent workers.
                value = value.clone().share_memory_() if value.is_shared() else value.clone()
            elif name in changing:
                self._forget(part.attributes.get(name))
                in_sampler = part.in_sampler or (is_loader and name in ("sampler", "batch_sampler"))
                value = self._copy(value, f"{part.path}.{name}", in_sampler)
            objects.put(part.copy, name, self._known(value))
            changed = True
        part.attributes = attributes

        elements = _elements(original)
        if part.elements is None or not _same(elements, part.elements):
            if _is_array(original):
                part.copy[...] = part.elements = elements.copy()
            else:
                part.elements = elements
                objects.fill(part.copy, original, self._copy_all(elements, part.path, part.in_sampler))
            changed = True
        return changed


@objects.cached_by_class
def _without_finaliser(cls: type) -> type:
    return types.new_class(cls.__name__, (_NeverFinalised, cls))


def _changes_in_a_pass(obj: Any) -> bool:
    cls = type(obj)
    if objects.container_of(cls) or issubclass(cls, (data.DataLoader, data.Sampler)):
        return True
    if isinstance(obj, dataloader.LoaderIterator):
        return False
    # An object with `__del__` is shared. Its copy would need a new class, which cannot be pickled for a worker.
    if hasattr(cls, "__del__") or issubclass(cls, (type, types.ModuleType, torch.nn.Module, torch.Tensor)):
        return False
    if issubclass(cls, data.IterableDataset) or (hasattr(cls, "__iter__") and not hasattr(cls, "__getitem__")):
        return True
    return not issubclass(cls, data.Dataset) and any(
        rng.is_generator(value) or (hasattr(cls, "__iter__") and isinstance(value, data.DataLoader))
        for value in objects.attributes(obj).values()
    )


def _are_data(elements: list[Any]) -> bool:
    """Whether the elements lead to no generator, iterator, stream, sampler or loader, at any depth."""
    stateful = (data.DataLoader, data.Sampler, data.IterableDataset, AlreadySharded, Iterator)
    never_copied = (torch.Tensor, torch.nn.Module, data.Dataset)
    found = search.Search(lambda cls: search.nothing if issubclass(cls, never_copied) else None, records_rows=False)
    levels = found.levels([elements])
    return not any(issubclass(cls, stateful) or rng.makes_generators(cls) for classes in levels for cls in classes)


def _is_array(obj: object) -> bool:
    return (objects.module_of(type(obj)), type(obj).__name__) == ("numpy", "ndarray")


def _elements(obj: Any) -> Any:
    return obj if _is_array(obj) else objects.contents(obj)


def _same(these: Any, those: Any) -> bool:
    if _is_array(these):
        return bool(these.tobytes() == those.tobytes())
    return len(these) == len(those) and all(map(operator.is_, these, those))
