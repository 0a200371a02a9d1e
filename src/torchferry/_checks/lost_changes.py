"""In every rank: notices what a call changes among its arguments, closures and globals, whether or not that comes back.

A `Snapshot` has to be exact, and so reads and holds all that it tracks. The guard runs in every call, so it does
neither. It looks at a bounded number of objects and at samples of large values, and it holds no tensor or module,
which the function may want to free or to shard.
"""

import dataclasses
import functools
import itertools
import queue
import re
import sys
import time
import types
import weakref
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from torchferry import _context
from torchferry._adapters.stdlib import sqlite
from torchferry._adapters.third_party import mapped_arrays
from torchferry._checks import samples
from torchferry._compat import sharding
from torchferry._compat.diagnosis import MODULE_TABLES
from torchferry._devices import rng
from torchferry._graph import edges, ownership, variables
from torchferry._graph.edges import Link
from torchferry._graph.snapshot import is_private
from torchferry._graph.tensors import is_dense
from torchferry._pickling import bulk, registry
from torchferry._state.inference import usage
from torchferry._util import objects
from torchferry._util.walk import Walk
from torchferry._writeback import links
from torchferry._writeback.links import VALUES, Kind, Reader, Scope

#: The objects that are watched, nearest first. Modules do not count.
_MOST_OBJECTS = 2000
#: Of a longer container, so many elements are looked into, and so many are compared by identity.
_ENTERED, _COMPARED = 64, 10_000
#: Of a larger tensor on an accelerator, only a sample is copied to the host.
_READ_FROM_DEVICE = 1 << 18
#: A private attribute with such a name, or one of a dataset, only saves making a value again.
_CACHE = re.compile("cach|memo(?!r)", re.IGNORECASE)
_OF_RANK = re.compile("(rank|device|world_size)$")
_OPTIMIZING = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
#: A container's elements, taken together.
_CONTENTS = ()


class Finding(NamedTuple):
    """Records one thing that a rank has changed."""

    path: str
    #: The path of the outermost module, optimizer, scheduler or parameter that it is part of.
    owner: str | None
    is_weights: bool
    #: None for what differs among the ranks of any correct run.
    digest: int | None
    #: Whether the write-back handles it, and whether this rank's result has it.
    is_tracked: bool
    is_returned: bool = False
    #: Whether the result has an equal value, which may be chance.
    is_matched: bool = False


@dataclasses.dataclass(slots=True)
class _Watched:
    get: Callable[[], Any]
    path: str
    owner: str | None
    #: False inside a framework's objects, whose own changes are the framework's business.
    is_users: bool
    #: Whether the user's code joins it with the other ranks', and so expects it to differ.
    is_joined: bool = False
    before: dict[Link, object] = dataclasses.field(default_factory=dict)


class _Roots(dict[str, object]):
    """Holds the arguments as if they were attributes."""


class Guard:
    """Making one looks at the objects as they are now.

    `tracked` has the ids of those that the write-back handles, and `kept` of those that stay in the rank.
    """

    def __init__(
        self, roots: Mapping[str, object], scope: Scope, tracked: Container[int], kept: Container[int] = ()
    ) -> None:
        self._reader, self._tracked, self._kept = Reader(scope), tracked, kept
        self._watched: list[_Watched] = []
        self._clocks = {clock: clock() for clock in (time.time, time.monotonic, time.perf_counter)}
        top = _Roots(roots)
        met, others = {id(top): _Watched(lambda: top, "", None, True)}, itertools.count()

        def children(obj: Any) -> Iterator[Any]:
            self._watched.append(watched := met[id(obj)])
            parts = self._parts(obj)
            watched.before = self._tokens(obj, parts, watched)
            for link, part in parts.items():
                if type(part) in VALUES or id(part) in met or not self._is_entered(part):
                    continue
                is_module = issubclass(type(part), torch.nn.Module)
                if is_module or next(others) < _MOST_OBJECTS:
                    path = _path(watched.path, obj, link)
                    owner = watched.owner or (path if is_module else None)
                    get = weakref.ref(part) if is_module else functools.partial(next, itertools.repeat(part))
                    is_joined = not is_module and (watched.is_joined or link in usage.joined(type(obj)))
                    met[id(part)] = _Watched(get, path, owner, self._is_users(obj, link, watched), is_joined)
                    yield part

        for _ in Walk({"": top}, children):
            pass

    def findings(self, result: object) -> list[Finding]:
        found: dict[tuple[str, bool], Finding] = {}
        returned = functools.cache(lambda: self._contents_of(result))
        for watched in self._watched:
            obj = watched.get()
            for link, value in self._changes(obj, watched).items() if obj is not None else ():
                finding = self._finding(obj, watched, link, value)
                if not finding.is_tracked or self._reader.scope.is_default:
                    is_equal = finding.digest in returned()
                    is_telling = issubclass(type(value), torch.nn.Parameter) or objects.container_of(type(value))
                    is_returned = not returned().isdisjoint((id(obj), id(value) if type(value) not in VALUES else 0))
                    finding = finding._replace(is_returned=is_returned or bool(is_equal and is_telling))
                    finding = finding._replace(is_matched=is_equal and not finding.is_weights)
                if _is_statistic(obj, link, value) or watched.is_joined or link in usage.joined(type(obj)):
                    finding = finding._replace(digest=None)
                if earlier := found.get(key := (finding.path, finding.digest is None)):  # another of a model's weights
                    both = None if finding.digest is None else rng.derive(earlier.digest, finding.digest)
                    finding = finding._replace(digest=both, is_returned=finding.is_returned or earlier.is_returned)
                found[key] = finding
        return list(found.values())

    def _changes(self, obj: Any, watched: _Watched) -> dict[Link, Any]:
        """The present values of the links that have changed. A container's elements count as one."""
        parts = self._parts(obj)
        changes: dict[Link, Any] = {}
        now = self._tokens(obj, parts, watched)
        for link in now | watched.before:
            before, value = watched.before.get(link), parts.get(link)
            is_element = type(link) is tuple and (before is None or not links.is_stateful(value))
            if now.get(link) == before or (is_element and _CONTENTS in changes):
                continue
            if self._is_about_this_rank(link, value):
                continue
            if not (self._is_made_on_first_use(obj, link, value) if before is None else self._is_shared(value)):
                changes.update({_CONTENTS: obj} if is_element else {link: value})
        return changes

    def _finding(self, obj: Any, watched: _Watched, link: Link, value: Any) -> Finding:
        path = watched.path if link == _CONTENTS else _path(watched.path, obj, link)
        owner, before = watched.owner, watched.before.get(link)
        is_tracked = id(obj) in self._tracked or id(value) in self._tracked
        if owner is None and before is not None and links.is_stateful(value):
            owner = path
            is_tracked |= type(before) is _Identity and before in self._tracked  # one model has taken another's place
        is_weights = (torch.is_tensor(value) and links.is_stateful(value)) or _is_statistic(obj, link, value)
        path = owner if is_weights and owner else path
        return Finding(path, owner, is_weights, samples.digest(value, self._reader), is_tracked)

    def _is_about_this_rank(self, link: Link, value: Any) -> bool:
        """Whether it is a reading of a clock, or names the rank or its device."""
        if type(value) is float:
            return any(start <= value <= clock() for clock, start in self._clocks.items())
        if type(value) not in (int, str, torch.device) or not (isinstance(link, str) and _OF_RANK.search(link)):
            return False
        here = _context.current()
        return str(value) in map(str, (*vars(here).values(), _context.device().type))

    def _is_shared(self, value: Any) -> bool:
        kind = self._reader.kind(value)
        is_memory = kind is Kind.ARRAY or (kind is Kind.TENSOR and is_dense(value) and value.is_cpu)
        return is_memory and not isinstance(value, torch.nn.Parameter) and mapped_arrays.is_shared(value)

    def _contents_of(self, result: object) -> set[int]:
        """The ids of the objects in a result, and the digests of its tensors and its first few values."""

        def parts(obj: Any) -> list[Any]:
            held = () if self._reader.kind(obj) is Kind.CODE else objects.attributes(obj).values()
            return list(itertools.islice(itertools.chain(objects.elements(obj), held), _MOST_OBJECTS))

        inside = list(itertools.islice(Walk({"": result}, parts), _MOST_OBJECTS))
        values = [result, *parts(result)[:_ENTERED], *inside[:_ENTERED], *filter(torch.is_tensor, inside)]
        return {*map(id, inside), *(samples.digest(each, self._reader) for each in values if each is not None)}

    def _is_entered(self, obj: Any) -> bool:
        cls, kind = type(obj), self._reader.kind(obj)
        if kind is Kind.CODE:
            return not issubclass(cls, type) or ownership.is_user_code(obj)
        is_holder = kind in (Kind.OBJECT, Kind.REBUILT, Kind.DATASET) and not issubclass(cls, _OPTIMIZING)
        return (is_holder and not samples.is_literal(obj)) or issubclass(cls, (torch.nn.Module, queue.Queue))

    def _parts(self, obj: Any) -> dict[Link, Any]:
        parts = self._all_parts(obj)
        return (
            {link: part for link, part in parts.items() if id(part) not in self._kept or type(part) in VALUES}
            if self._kept
            else parts
        )

    def _all_parts(self, obj: Any) -> dict[Link, Any]:
        """What the object holds, scalars too, without its caches and what a library keeps private."""
        cls, kind = type(obj), self._reader.kind(obj)
        if cls is _Roots:
            return dict(obj)
        if issubclass(cls, queue.Queue):
            return {"queue": objects.namespace(obj).get("queue")}
        if kind is Kind.CODE:
            found = edges.of_code(obj)
            if issubclass(cls, type):
                found = {each.name: each.value for each in variables.of_class(obj)} | {"__bases__": obj.__bases__}
            elif cls is types.FunctionType:
                found |= {name: value for name, value in vars(obj).items() if not name.startswith("_")}
        else:
            own = usage.mentioned(cls)
            attributes = self._reader.attributes(obj).items()
            found = {name: value for name, value in attributes if name in own or not str(name).startswith("_")}
            if own:
                found["__class__"] = cls
        if kind is Kind.DATASET:  # it fills in what it has loaded, but a list that grows may be a replay buffer
            return {name: value for name, value in found.items() if _is_sequence(value) and not _CACHE.search(name)}
        if issubclass(cls, torch.nn.Module):
            found.pop("training", None)
            for table in MODULE_TABLES:
                found.pop(table, None)
                found.update(vars(obj).get(table, {}).items())
        found = {name: value for name, value in found.items() if not _is_cache(name, value)}
        base = objects.container_of(cls)
        if base not in (None, set, frozenset) and (size := base.__len__(obj)):
            keys = base.keys(obj) if issubclass(base, dict) else range(size)
            items = zip(samples.spread(keys, size, _ENTERED), samples.spread_in(obj, size, _ENTERED), strict=True)
            found |= {(key if type(key) in VALUES else f"<key {at}>",): item for at, (key, item) in enumerate(items)}
        return found

    def _tokens(self, obj: Any, parts: dict[Link, Any], watched: _Watched) -> dict[Link, object]:
        """For each link of the user's, something that stays equal for as long as it leads to the same value."""
        base = objects.container_of(type(obj)) if type(obj) is not _Roots else None
        found: dict[Link, object] = {}
        for link, part in parts.items():
            is_member = _is_member(obj, link)
            if is_member or self._is_users(obj, link, watched) or issubclass(type(part), torch.nn.Parameter):
                found[link] = self._token(part, is_member)
        if base is not None and watched.is_users:
            size = base.__len__(obj)
            is_hidden = size > _ENTERED or base in (set, frozenset)
            # Each element that is touched copies a page of the memory that ranks share for bulk data.
            most = _COMPARED if size < bulk.SHORTEST else _COMPARED // 10
            rest = hash(tuple(map(id, samples.spread_in(obj, size, most)))) if is_hidden else None
            found[_CONTENTS] = size, rest
        return found

    def _token(self, value: Any, is_member: bool) -> object:
        cls = type(value)
        if cls in VALUES:
            return value if value == value else "nan"
        kind = self._reader.kind(value)
        if kind is Kind.TENSOR:
            if is_dense(value) and value.is_cpu and value.untyped_storage().is_shared():
                return "shared"
            # DDP's broadcasts raise the versions of a model's tensors, and training changes those all over.
            if is_member or issubclass(cls, torch.nn.Parameter) or not is_dense(value):
                return samples.sample(value)
            most = samples.READ_WHOLE if value.is_cpu else _READ_FROM_DEVICE
            return samples.sample(value, most), value.numel() * value.element_size() > most and sharding.version(value)
        if kind is Kind.ARRAY:
            return is_private(value) and samples.sample(value, samples.READ_WHOLE)
        if objects.comes_from(value, "sqlite3", "Connection"):
            return sqlite.changes_in_memory(value)
        if issubclass(cls, torch.nn.Module):
            return _Identity(id(sharding.unwrapped(value)))
        if samples.is_table(cls):
            return samples.digest(value, self._reader)
        if kind is Kind.OBJECT and self._is_entered(value):
            return id(value)
        is_described = issubclass(cls, _OPTIMIZING) or samples.is_literal(value) or samples.is_memory(cls)
        return samples.digest(value, self._reader) if is_described else "handle"

    def _is_users(self, obj: Any, link: Link, watched: _Watched) -> bool:
        cls, kind = type(obj), self._reader.kind(obj)
        if type(link) is tuple or cls is _Roots:
            return watched.is_users
        if kind is Kind.CODE:
            return ownership.is_user_code(obj) or (watched.is_users and cls is not types.FunctionType)
        if kind is Kind.REBUILT and not self._reader.scope.framework:
            return False
        is_in_framework = bool(self._reader.scope.framework) and not cls.__name__.endswith("Namespace")
        return link in usage.mentioned(cls) or (watched.is_users and not is_in_framework)

    def _is_made_on_first_use(self, obj: Any, link: Link, value: object) -> bool:
        """Whether a value, where there was none before, is a handle or is kept only to save making it again."""
        if not isinstance(link, str) or links.is_stateful(value):
            return False
        if isinstance(getattr(type(obj), link, None), functools.cached_property):
            return True
        if type(value) in VALUES:  # a library's own object may work out a setting that it was not given
            return self._reader.kind(obj) is Kind.OBJECT and not _is_plain_holder(obj)
        return link.startswith("_") or _is_handle(value, self._reader.kind(value))


class _Identity(int):
    """Holds the id of an `nn.Module`, which counts as changed only when another takes its place."""


def _is_plain_holder(obj: object) -> bool:
    cls = type(obj)
    is_bare = issubclass(cls, torch.nn.Module) or objects.container_of(cls) or cls.__name__.endswith("Namespace")
    return bool(is_bare) or ownership.is_user_code(obj)


def _is_handle(value: object, kind: Kind) -> bool:
    """Whether it is a means to do the work, and not a result of it."""
    cls = type(value)
    if kind in (Kind.TENSOR, Kind.ARRAY) or objects.container_of(cls) or samples.is_literal(value):
        return False
    is_stdlib = objects.package_of(cls) in sys.stdlib_module_names and not _is_plain_holder(value)
    is_tool = callable(value) or any(hasattr(cls, method) for method in ("close", "__enter__", "__del__"))
    return is_stdlib or is_tool or kind in (Kind.LOADER, Kind.DATASET, Kind.GENERATOR) or bool(registry.find(cls))


def _is_member(obj: Any, link: Link) -> bool:
    """Whether `obj` is a module with a layer, a parameter or a buffer of that name."""
    is_module = issubclass(type(obj), torch.nn.Module) and isinstance(link, str)
    return is_module and any(link in vars(obj).get(table, ()) for table in MODULE_TABLES)


def _is_statistic(obj: Any, link: Link, value: object) -> bool:
    """Whether it is a buffer of a library's layer. In each rank, batch normalization has seen another last batch."""
    is_buffer = issubclass(type(value), torch.Tensor) and not issubclass(type(value), torch.nn.Parameter)
    return is_buffer and _is_member(obj, link) and not ownership.is_user_code(obj)


def _is_sequence(value: object) -> bool:
    return hasattr(objects.container_of(type(value)), "append")


def _is_cache(name: object, value: object) -> bool:
    return str(name).startswith("_") and not issubclass(type(value), torch.nn.Module) and bool(_CACHE.search(str(name)))


def _path(path: str, holder: object, link: Link) -> str:
    if type(holder) is _Roots:
        return str(link)
    if type(link) is tuple:
        return f"{path}[{link[0]!r}]"
    if type(holder) is types.FunctionType and not link.startswith("__"):
        return f"{path} -> {link}"
    return f"{path}[{link}]" if str(link).isdigit() else f"{path}.{link}"
