"""Finds the globals and class attributes that the sent code can reach, through the user's functions and modules."""

import collections
import functools
import importlib
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

from torchferry import _context
from torchferry._compat import caches
from torchferry._graph import code_refs, digest, fields, ownership, search, variables
from torchferry._graph.variables import Variable
from torchferry._pickling import names, registry
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Route, Use, identity, ignore
from torchferry._state import definitions, delivery
from torchferry._state.delivery import Root
from torchferry._state.namespaces import Namespace, Origin
from torchferry._state.offers import Assignment, Offers, Part, SentRoots
from torchferry._util import objects

#: A longer string or tuple is not sent with each message.
_SHORT = 256
_CODE = (type, types.FunctionType, types.ModuleType, caches.Cache)


class Reach(Offers):
    """What has been reached in one crossing. Each method returns the parts that must go with the code it is given."""

    def __init__(self, ctx: PackContext) -> None:
        super().__init__(ctx)
        self._names = ctx.state(names.Names)
        self._unvisited: collections.deque[tuple[object, Use]] = collections.deque()
        self._visited: dict[int, tuple[object, Use]] = {}
        #: For each degree of use, the data that has been searched for code.
        self._searches: dict[Use, search.Search] = {}
        #: The user's modules of which every global is sent.
        self.whole_modules: set[str] = set()
        #: Whether the code looks modules up by names that it computes, and so may reach any.
        self.imports_by_name = False

    def globals_for(self, function: types.FunctionType) -> object:
        """Returns what arrives as the module of a function that crosses by value."""
        space = self._spaces.of(function.__globals__)
        if space.origin is not Origin.USER or self._ctx.route is not Route.BYTES:
            return space
        used = [name for name in code_refs.global_names(function.__code__) if name in space.values]
        for name in used:
            action = Call(delivery.deliver_to_copy, space.name, name, value := space.values[name])
            self.put_aside(Assignment(Variable(space.values, name, value), action))
        digests = {name: digest.of(space.values[name]) for name in used}
        return Call(delivery.module_or_copy, space.name, digests)

    def used_by(self, function: types.FunctionType) -> list[Part]:
        """Returns the variables to send with a function that crosses by value."""
        is_library = self._spaces.of(function.__globals__).origin is Origin.LIBRARY
        imports = filter(self._names.importable, () if is_library else code_refs.submodules(function))
        found: list[Part] = [Call(importlib.import_module, name) for name in imports]
        return found + self._read_function(function, Use.CERTAIN, by_name=False) + self._follow()

    def used_inside(self, code: Any, module: str, qualname: str, use: Use = Use.CERTAIN) -> list[Part]:
        """What to send with a function, class or module of the user's that crosses by name."""
        if self.by_root:
            module = "__main__" if module in ownership.MAIN_NAMES else module
            return self._root(Root(module, qualname.partition(".")[0]))
        if self._ctx.route is not Route.BYTES:
            self._unvisited.append((code, use))
        return self._follow()

    def checked_load(self, module: str, qualname: str) -> Call | None:
        """Returns how a rank is to look up a function or a class of the user's. Other receivers take what they find."""
        return definitions.checked_load(module, qualname) if self.everything else None

    def needed(self, values: dict[str, Any], used: Iterable[str], use: Use = Use.CERTAIN) -> list[Part]:
        """Returns the variables to send with code that crosses by value and uses these globals."""
        return self._read_globals(self._spaces.of(values), used, use, by_name=False) + self._follow()

    def reduce_module(self, module: types.ModuleType) -> Reduced:
        name = getattr(module, "__name__", "")
        # transformers runs its own `__init__` again as it loads a model, and leaves the user with the earlier module.
        file = ownership.source_file(module)
        is_superseded = file is not None and file == ownership.source_file(sys.modules.get(name))
        is_loaded = sys.modules.get(name) is module or (is_superseded and ownership.is_library(module))
        if is_loaded and self._names.importable(name):
            needed = [] if ownership.is_library(module) else self.used_inside(module, name, "")
            return importlib.import_module, (name,), needed or None, None, None, ignore
        package, _, attribute = name.partition(".")  # such as `torch.ops.aten`, which is only an attribute
        holder = sys.modules.get(package)
        is_attribute = attribute and self._names.importable(package) and names.holds(holder, attribute, module)
        if is_attribute and ownership.is_library(holder):
            return names.load, (package, attribute)
        space = self._spaces.of(vars(module))
        used = code_refs.public_names(space.values) if space.name == "__main__" else list(space.values)
        return identity, (space,), self.needed(space.values, used, Use.POSSIBLE) or None, None, None, ignore

    def edited_modules(self) -> list[object]:
        """Returns the modules that a new worker must not import from their files."""
        edited = self._names.edited
        if not (edited and self._ctx.route.starts):
            return []
        modules = [m for name, m in sorted(ownership.user_modules().items()) if name.partition(".")[0] in edited]
        return [[self._spaces.of(vars(module)) for module in modules], modules]

    def state_of(self, root: Root) -> list[Part]:
        """Returns all the variables that `root` reaches."""
        by_root, self.by_root = self.by_root, False
        module = sys.modules[root.module]
        found = self._read_globals(self._spaces.of(vars(module)), [root.name], Use.CERTAIN, by_name=root.by_name)
        if not root.name:
            self._unvisited.append((module, Use.CERTAIN))
        found += self._follow()
        self.by_root = by_root
        return found

    def _root(self, root: Root) -> list[Part]:
        messages, above = _context.process.state(SentRoots), _context.process.ancestors
        # A worker's messages mostly go to its parent, which has it all.
        if root in messages.sent or above:
            return [Call(delivery.fetch, root, messages.version, (os.getpid(), *above[:1]))]
        self._ctx.on_commit(functools.partial(messages.sent.add, root))
        return [Call(delivery.mark_fetched, root, messages.version), *self.state_of(root)]

    def _follow(self) -> list[Part]:
        """Goes through the code that the receiver makes itself, which the pickler therefore never sees."""
        found: list[Part] = []
        while self._unvisited:
            part, use = self._unvisited.popleft()
            if type(part) in objects.SCALARS or self._visited.get(id(part), (None, 0))[1] >= use:
                continue
            self._visited[id(part)] = part, use
            if issubclass(type(part), types.ModuleType):
                found += self._read_module(part)
            elif issubclass(type(part), type):
                found += self._read_class(part, use)  # type: ignore[arg-type]
            elif type(part) is types.FunctionType:
                self._unvisited += ((inner, use) for inner in code_refs.code_inside(part))
                if self._is_made_there(part.__globals__):
                    found += self._read_function(part, use, by_name=True)
            elif type(part) is caches.Cache:
                self._unvisited.append((vars(part), use))
                self.offer_cache(part)
            else:
                self._search(use).add([part])
        return found + self.take_checks()

    def _search(self, use: Use) -> search.Search:
        """Returns the search through data that hands back the code which it meets."""
        unvisited = self._unvisited  # A rule that held `self` would make a cycle, which keeps the user's data alive.

        def hand_back(code: object) -> tuple[()]:
            unvisited.append((code, use))
            return ()

        if use not in self._searches:
            self._searches[use] = search.Search(lambda cls: hand_back if issubclass(cls, _CODE) else None)
        return self._searches[use]

    def _is_made_there(self, values: dict[str, Any]) -> bool:
        if not ownership.is_users(str(values.get("__name__"))):
            return False
        # Trying each of a package's globals would otherwise go through the whole package once for each of them.
        space = self._spaces.of(values)
        return space.is_made_there and not (self._ctx.is_trial and space.origin is Origin.USER)

    def _is_sent_by_name(self, code: Any) -> bool:
        return self._names.by_name(code, objects.module_of(code), code.__qualname__) is not None

    def _read_function(self, function: types.FunctionType, use: Use, *, by_name: bool) -> list[Part]:
        space = self._spaces.of(function.__globals__)
        if space.origin is Origin.LIBRARY:
            return []
        if use > Use.POSSIBLE:
            self.worker_code.append(function)
        used, indirect = code_refs.global_names(function.__code__), code_refs.indirect_names(function)
        # Such a function may make a global when it finds it missing, once in each process.
        may_make = space.is_made_there and not self.everything and bool({"NameError", "globals"} & {*used})
        found = self._read_globals(space, used, use, by_name=by_name, may_make=may_make)
        found += self._read_globals(space, indirect, min(use, Use.LIKELY), by_name=by_name, may_make=may_make)
        if self._ctx.route is Route.BYTES:
            return found
        self.imports_by_name |= use > Use.POSSIBLE and code_refs.computes_module_names(function.__code__)
        for module, attributes in code_refs.modules_used(function):
            if self._is_made_there(vars(module)):
                found += self._read_globals(self._spaces.of(vars(module)), attributes, use, by_name=by_name)
                if not self.by_root:
                    self._unvisited.append((module, Use.POSSIBLE))
        if by_name and self.everything and self._is_sent_by_name(function):
            for variable in variables.of_function(function):
                found += self.offer(variable, function)
        return found

    def _read_class(self, cls: type, use: Use) -> list[Part]:
        if not ownership.is_user_code(cls):
            return []
        self._unvisited += ((base, use) for base in (*cls.__bases__, type(cls)))
        is_named, members = self._is_sent_by_name(cls), variables.of_class(cls)
        found = self._only(cls, members) if is_named else []
        for variable in members:
            # A program that works under multiprocessing may well have methods that only its parent calls.
            most = Use.POSSIBLE if type(variable.value) in (classmethod, staticmethod) else Use.LIKELY
            self._unvisited.append((variable.value, use if self.everything else min(use, most)))
            if is_named and not fields.is_generated_constructor(variable.value):
                found += self.offer(variable, cls)
        if is_named and self.everything:
            self._unvisited += ((table, use) for table in fields.tables(cls))  # They hold factories and nested models.
            found += (part for variable in variables.of_fields(cls) for part in self.offer(variable, cls))
        return found

    def _read_module(self, module: Any) -> list[Part]:
        values = objects.namespace(module)
        if not self._is_made_there(values):
            return []
        space, members = self._spaces.of(values), variables.of_module(values)
        self.whole_modules.add(space.name)
        found = self._only(space, members) if space.origin is Origin.USER else []
        return found + self._read_globals(space, [each.name for each in members], Use.POSSIBLE, by_name=True)

    def _only(self, owner: object, members: list[Variable]) -> list[Part]:
        is_start = self._ctx.route is Route.LAUNCH
        return [Call(delivery.remove_others, owner, {each.name for each in members})] if is_start else []

    def _read_globals(
        self, space: Namespace, used: Iterable[str], use: Use, *, by_name: bool, may_make: bool = False
    ) -> list[Part]:
        route, top_level = self._ctx.route, self._spaces.script.top_level if self._spaces.script else ()
        found: list[Part] = []
        for name in used if space.origin is not Origin.LIBRARY else ():
            if name not in space.values or name in variables.MACHINERY:
                continue
            variable = Variable(space.values, name, space.values[name])
            is_imported = space.is_made_there and (space.origin is Origin.USER or name in top_level or may_make)
            if route.is_exchange and delivery.is_inherited(space.values, name):
                continue
            if route is Route.BYTES and is_imported:
                continue
            if self.by_root and self._can_be_fetched(space, variable, is_imported):
                found += self._root(Root(space.name, name, by_name=False))
            elif is_imported:
                self._unvisited.append((variable.value, use))
                found += self.offer(variable, space, once=by_name and route is Route.MESSAGE)
            elif variable.key not in self.taken:
                entry = self.assignment(variable, space, replaces=False)
                if use is Use.CERTAIN:
                    self.taken.add(variable.key)
                    found.append(entry)
                else:
                    self.put_aside(entry)
        return found

    def _can_be_fetched(self, space: Namespace, variable: Variable, is_imported: bool) -> bool:
        value = variable.value
        is_short = type(value) in (str, bytes, tuple) and len(value) < _SHORT
        if is_short or (variables.is_constant(value) and type(value) not in (str, bytes)):
            return False
        # Only a worker can ask, and only a process that is no worker is sure to be sending to one.
        is_for_a_worker = space.origin is not Origin.PRIVATE and not _context.process.ancestors
        return is_imported or (is_for_a_worker and not isinstance(value, variables.CODE))


@registry.adapter(f"{delivery.__name__}.RootState")
def reduce_root_state(state: delivery.RootState, ctx: PackContext) -> Reduced:
    reach = ctx.state(Reach)
    reach.by_root, reach.everything = False, state.everything
    return identity, (reach.state_of(state.root),)
