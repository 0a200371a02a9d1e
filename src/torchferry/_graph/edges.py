"""What one object holds, under links that mean the same in every process. None of the object's own code runs."""

import collections
import contextlib
import functools
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torchferry._compat import bytecode, caches
from torchferry._compat.diagnosis import MODULE_TABLES
from torchferry._graph import code_refs, ownership, search, unchanging, variables
from torchferry._util import objects
from torchferry._util.walk import NOWHERE, Walk, named

#: The name of an attribute or of a function's variable, `(key,)` in a dictionary, or else `(position, length)`.
Link = Any
Parts = dict[Link, Any]

#: What these types keep in C, where `vars` does not show it.
FIELDS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
    caches.Cache: ("__wrapped__",),
}
#: Each shows one dictionary, and has no attribute that leads to it.
VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))


def is_code(cls: type) -> bool:
    """Whether the instances of `cls` are classes or functions, or wrap a function."""
    return cls in FIELDS or issubclass(cls, type)


def of(obj: Any) -> Parts:
    """Returns all that `obj` holds, except for the keys of a dictionary and the members of a set."""
    if is_code(type(obj)):
        return of_code(obj)
    if type(obj) is types.CellType:
        return dict(zip(["cell_contents"], gc.get_referents(obj), strict=False))
    return attributes(obj) | items(obj)


def attributes(obj: object) -> Parts:
    if type(obj) in (dict, list, tuple) or objects.namespace(obj) is obj:  # the last holds its items as attributes
        return {}
    return objects.attributes(obj)


def items(obj: Any) -> Parts:
    """Returns a container's elements. Those of a set have no link, since their order differs by process."""
    if type(obj) in VIEWS:
        return items(gc.get_referents(obj)[0])
    if (base := objects.container_of(type(obj))) in (None, set, frozenset):
        return {}
    elements = objects.contents(obj)
    keys = base.keys(obj) if issubclass(base, dict) else [None] * len(elements)
    return {(key,) if type(key) in (str, int) else (at, len(elements)): elements[at] for at, key in enumerate(keys)}


def of_code(code: Any) -> Parts:
    """Returns the values that calling a function, or using a class of the user's, can reach directly."""
    if issubclass(cls := type(code), type):
        return {**vars(code), "__bases__": code.__bases__} if ownership.is_user_code(code) else {}
    parts: Parts = {name: getattr(code, name, None) for name in FIELDS[cls]}
    if cls is types.FunctionType:
        parts |= {link: values[key] for link, (values, key) in globals_of(code).items() if key in values}
        parts |= code_refs.cell_values(code)
    elif cls is caches.Cache:
        parts |= {link: result for link, (_, _, result) in remembered(code).items()}
    return parts


def remembered(cached: Any) -> dict[Link, caches.Entry]:
    """Returns the calls that a cache around one of the user's functions holds. A library's own is its business."""
    function, found = objects.namespace(cached).get("__wrapped__"), dict[Link, caches.Entry]()
    is_users = type(function) is types.FunctionType and ownership.is_users(str(function.__module__))
    for entry in caches.entries(cached) if is_users else ():
        # A call changes the order of the entries, so a link must not be a position.
        shown = [repr(each) if variables.is_constant(each) else "..." for each in (*entry[0], *entry[1].values())]
        link = f"__call__({', '.join(shown)})"
        found[f"{link} {len(found)}" if link in found else link] = entry
    return found


def with_code(cls: type) -> search.Parts | None:
    """The rule for a `Search` that goes on through the user's functions and classes to the variables that they use."""
    if cls is types.FunctionType:
        return lambda function: [*of_code(function).values(), vars(function)]
    return (lambda code: of_code(code).values()) if issubclass(cls, type) else None


@unchanging.once
def globals_of(function: types.FunctionType) -> dict[str, tuple[dict[str, Any], str]]:
    """Returns the user's globals that a function reads or assigns, `models.head` included, by their links.

    Each comes as its module's dictionary and its key there. One that the function has yet to assign is not in that.
    """
    own = function.__globals__
    name = str(own.get("__name__"))
    if objects.namespace(sys.modules.get(name)) is own and not ownership.is_users(name):
        return {}
    read = (*code_refs.global_names(function.__code__), *code_refs.computed_names(function))
    written = [name for code in bytecode.nested_code(function.__code__) for name in bytecode.globals_written(code)]
    found = {name: (own, name) for name in (*filter(own.__contains__, read), *written)}
    for module, names in code_refs.modules_used(function):
        found |= {f"{module.__name__}.{name}": (vars(module), name) for name in names}
    return found


def assign(holder: Any, link: Link, value: object) -> None:
    """Makes `value` what `holder` has under `link`."""
    cls = type(holder)
    if cls is types.FunctionType and link in holder.__code__.co_freevars:
        variables.assign(holder, f"<{link}>", value)
    elif cls is types.CellType or (cls is types.FunctionType and link in FIELDS[cls]):
        setattr(holder, link, value)
    elif cls is types.FunctionType:
        values, key = globals_of(holder)[link]
        values[key] = value
    elif cls is caches.Cache:
        caches.fill(holder, [(*remembered(holder)[link][:2], value)])
    elif issubclass(cls, type):
        type.__setattr__(holder, link, value)
    elif isinstance(link, str):
        objects.put(holder, link, value)
    else:
        key = list(holder)[link[0]] if len(link) == 2 and isinstance(holder, dict) else link[0]
        objects.container_of(cls).__setitem__(holder, key, value)


def delete(holder: Any, name: str) -> None:
    """Removes an attribute, or a variable of a function, if `holder` has it."""
    cls = type(holder)
    with contextlib.suppress(AttributeError, KeyError):
        if cls is types.FunctionType:
            values, key = globals_of(holder)[name]
            del values[key]
        elif issubclass(cls, type):
            type.__delattr__(holder, name)
        elif name in objects.namespace(holder):
            del objects.namespace(holder)[name]
        else:
            object.__delattr__(holder, name)  # a slot


class LinkWalk(Walk):
    """A walk that remembers the links that it has followed. `read` gives an object's parts."""

    def __init__(self, roots: Mapping[str, object], read: Callable[[Any], Parts]) -> None:
        #: By the id of their holder.
        self.parts: dict[int, Parts] = {}
        # A bound method would make a cycle, which keeps the user's models alive until the next garbage collection.
        super().__init__(roots, functools.partial(self._follow, read, self.parts))

    @staticmethod
    def _follow(read: Callable[[Any], Parts], found: dict[int, Parts], obj: object) -> Iterable[Any]:
        parts = found[id(obj)] = {link: part for link, part in read(obj).items() if not variables.is_value(type(part))}
        return parts.values()

    def replace(self, old: object, new: object) -> None:
        """`new` takes the place of `old` under the holder through which it was met."""
        number = self.numbers[id(new)] = self.numbers.pop(id(old))
        self.objects[number], self.parts[id(new)] = new, self.parts.pop(id(old), {})
        if self.parents[number] != NOWHERE:
            parts = self.parts[id(self.objects[self.parents[number]])]
            parts.update({link: new for link, part in parts.items() if part is old})

    def leading_to(self, targets: Iterable[object]) -> set[int]:
        """Finishes the walk, and returns the ids of `targets` and of every object in it that leads to one."""
        holders = collections.defaultdict(list)
        for obj in list(self):
            for part in self.parts[id(obj)].values():
                holders[id(part)].append(obj)
        return set(map(id, Walk(named(targets), lambda obj: holders[id(obj)])))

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
