"""Describes a variable as a tree, so that the caller can tell which parts of it a rank's own import has made otherwise.

`_graph.digest` would only say that the two differ, and they nearly always do: a library's objects hold locks, caches
and lazy state that belong to one process. So here those count as equal, and every other leaf has its exact digest.
"""

import contextvars
import dataclasses
import enum
import functools
import pathlib
import re
import threading
import types
from collections.abc import Container, Iterator
from typing import Any

import xxhash

from torchferry._compat import raw_memory
from torchferry._graph import code_refs, digest, edges, ownership, variables
from torchferry._util import objects

#: A node without its values, which plain `pickle` can take: its kind, its digest, and its parts by label.
Outline = tuple[str, str, dict[str, Any] | None]
#: How the labels of an attribute, of a dictionary's entry, of an element and of a context variable's value start.
ATTRIBUTE, ENTRY, ELEMENT, CONTENT = ".", "[", "{", "("

_MOST_NODES, _DEEPEST = 20_000, 12
#: A container of more scalars than this is described as a whole.
_MANY = 50
_FUNCTIONS = (types.FunctionType, classmethod, staticmethod, property, types.MethodType, functools.partial)
#: Their instances have no value that can change while they refer to the same objects.
_CONSTANT = (*variables.CODE, enum.Enum, pathlib.PurePath, re.Pattern)
#: Their instances stand for something in this process, and so never have equal insides.
_OPAQUE_PACKAGES = frozenset(
    {"_io", "asyncio", "concurrent", "ctypes", "logging", "multiprocessing", "queue", "socket", "threading", "weakref"}
)


class TooLarge(Exception):
    pass


@dataclasses.dataclass(slots=True)
class Node:
    value: Any
    #: The name, key or position under which its holder has it.
    key: Any
    kind: str
    digest: str
    #: Set where the value can be changed part by part.
    parts: dict[str, "Node"] | None = None
    #: Whether it is, or holds, a function, class or instance of the user's.
    has_user_code: bool = False

    def outline(self) -> Outline:
        parts = None if self.parts is None else {label: part.outline() for label, part in self.parts.items()}
        return self.kind, self.digest, parts


def _hash(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))


class Fingerprinter:
    """Describes one value.

    Args:
        into_instances: Whether the attributes of a library's instance are parts, which can differ one by one.
        unique: The ids of objects that are to differ from whatever another process has.
        is_shallow: Whether a library's instances count by their class alone. Then no value is too large.
    """

    def __init__(self, *, into_instances: bool = False, unique: Container[int] = (), is_shallow: bool = False) -> None:
        self._into_instances, self._unique, self._is_shallow = into_instances, unique, is_shallow
        self._inside: list[int] = []
        self._count = 0
        #: The user's functions, classes and instances that were met, apart from those inside one another.
        self.user_objects: dict[int, object] = {}
        #: What was looked into. It is None after a value that can change without referring to anything else.
        self.opened: list[Any] | None = []

    def describe(self, value: Any, key: object = None) -> Node:
        cls = type(value)
        if cls in objects.SCALARS:
            return Node(value, key, "", "address" if raw_memory.is_address(value) else _scalar(value))
        self._count += 1
        if self._count > _MOST_NODES and not self._is_shallow:
            raise TooLarge
        kind, container = digest.name_of(cls), objects.container_of(cls)
        is_users = ownership.is_user_code(value)
        is_instance = not (is_users or container or edges.is_code(cls))
        if id(value) in self._inside or (is_instance and (self._is_shallow or len(self._inside) > _DEEPEST)):
            return Node(value, key, kind, kind)
        if len(self._inside) > _DEEPEST:
            return Node(value, key, kind, str(digest.of(value)), has_user_code=is_users)
        outer = self.user_objects
        if is_users:
            outer[id(value)], self.user_objects = value, {}
        self._inside.append(id(value))
        text = _whole(value)
        parts = {} if text is not None else dict(self._parts(value))
        self._inside.pop()
        self.user_objects = outer
        if cls is contextvars.ContextVar or (text and not container and not issubclass(cls, _CONSTANT)):
            self.opened = None
        elif self.opened is not None and not issubclass(cls, (type, types.ModuleType)):
            self.opened += value, namespace(value)
        own = f"{kind} {text} {id(value) in self._unique}"
        listed = [label + part.digest for label, part in parts.items()]
        found = _hash(own + "".join(listed if issubclass(cls, (list, tuple)) else sorted(listed)))
        is_fixed = text is not None or is_users or issubclass(cls, (tuple, frozenset, *_FUNCTIONS))
        is_open = not is_fixed and (self._into_instances or container is not None)
        has_user_code = is_users or any(part.has_user_code for part in parts.values())
        return Node(value, key, kind, found, parts if is_open else None, has_user_code)

    def _parts(self, value: Any) -> Iterator[tuple[str, Node]]:
        cls = type(value)
        if cls is types.FunctionType:
            code = value.__code__
            yield "code", Node(code, None, "", f"{digest.name_of(value)} {code.co_name} {code.co_firstlineno}")
        if cls in _FUNCTIONS:
            yield from ((str(at), self.describe(part)) for at, part in enumerate(code_refs.code_inside(value)))
            return
        if cls is contextvars.ContextVar:
            try:
                content = value.get()
            except LookupError:  # It has no default, and has not been set.
                content = None
            yield CONTENT, self.describe(content)
            return
        base = objects.container_of(cls)
        if base is not None and issubclass(base, dict):
            for key, item in list(base.items(value)):
                if not raw_memory.is_address(key):
                    named, node = self.describe(key), self.describe(item, key)
                    node.has_user_code |= named.has_user_code
                    yield ENTRY + named.digest, node
        elif base is not None:
            seen: dict[str, int] = {}
            for position, item in enumerate(objects.contents(value)):
                if base is set and raw_memory.is_address(item):  # Like such a key, it is an id of this process's.
                    continue
                node = self.describe(item, position)
                seen[node.digest] = times = seen.get(node.digest, 0) + 1
                yield f"{ELEMENT}{node.digest} {times}", node
        if objects.namespace(value) is not value:
            # The user's own attributes all count, whatever they are called.
            counts_all = cls is types.SimpleNamespace or ownership.is_user_code(value)
            for name, item in {**objects.attributes(value), **namespace(value)}.items():
                if counts_all or not is_cache(str(name), item):
                    yield f"{ATTRIBUTE}{name}", self.describe(item, name)


def namespace(obj: object) -> dict[str, Any]:
    """Returns the dictionary of an object's attributes. That of a `threading.local` is this thread's."""
    return vars(obj) if issubclass(type(obj), threading.local) else objects.namespace(obj)


def is_cache(name: str, value: object) -> bool:
    """Whether its name says that `value` is a cache. A `cache_dir` or a `use_cache` is a setting."""
    is_setting = type(value) in objects.SCALARS or isinstance(value, pathlib.PurePath)
    return not is_setting and any(word in name.lower() for word in ("cache", "memo"))


def _scalar(value: Any) -> str:
    text = hex(value) if type(value) is int else repr(value)
    return text if len(text) < 64 else _hash(text)


def _is_long_and_flat(value: Any) -> bool:
    """Whether it is a container of many scalars, and of nothing else."""
    items, keys = objects.contents(value), dict.keys(value) if issubclass(type(value), dict) else ()
    return len(items) > _MANY and objects.SCALARS.issuperset(map(type, [*items, *keys])) and not namespace(value)


def _whole(value: Any) -> str | None:
    """Describes a value as a whole, or returns None for one that is described by its parts."""
    cls = type(value)
    if issubclass(cls, (type, types.BuiltinFunctionType)):
        return digest.name_of(value)
    if issubclass(cls, types.ModuleType):
        return str(objects.namespace(value).get("__name__"))
    if issubclass(cls, enum.Enum):
        return str(value.name)
    if issubclass(cls, pathlib.PurePath):
        return str(value)
    if hasattr(cls, "__array_interface__") or hasattr(cls, "__torch_function__") or _is_long_and_flat(value):
        return str(digest.of(value))
    if objects.container_of(cls) or cls in _FUNCTIONS or cls is contextvars.ContextVar:
        return None
    if objects.package_of(cls) in _OPAQUE_PACKAGES:
        return ""
    if cls.__dictoffset__ or issubclass(cls, threading.local) or objects.attributes(value):
        return None
    text = repr(value) if isinstance(cls.__repr__, types.WrapperDescriptorType) else ""
    return "" if "0x" in text or text.startswith("<") else text
