"""The globals and class attributes that the sent code can reach: which of them are sent, and to which module.

A function that crosses by value gets a real module as its globals wherever the receiver has one, so it shares its
state with the code that crossed by name, and plain `pickle` can find its classes there.

Where the receiver makes a value itself, by an import or by running the script, the sender's is *offered*: it is sent
after the object if it can cross. A launch offers every such value, and the drop-ins only those that `settings` picks.
"""

import collections
import dataclasses
import enum
import functools
import importlib
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

from torchferry import _context
from torchferry._pickling import (
    code_refs,
    delivery,
    fingerprints,
    names,
    ownership,
    registry,
    settings,
    sources,
    unpack_context,
    variables,
)
from torchferry._pickling.delivery import Root
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Route, identity
from torchferry._pickling.variables import Key, Variable
from torchferry._util import objects

#: How many objects that are not code are searched for code, in values that the receiver makes itself.
_SEARCHED = 20_000
#: A longer string or tuple is not sent with each message.
_SHORT = 256


class Origin(enum.Enum):
    LIBRARY = "imported afresh"
    USER = "imported afresh, then given the sender's values"
    SCRIPT = "run again, then given the sender's values"
    SENT = "made from what is sent, under its own name"
    PRIVATE = "made from what is sent, and known to nothing else"


class Use(enum.IntEnum):
    """How sure it is that the receiver runs some code."""

    POSSIBLE = enum.auto()  #: It is only in a module or a class that is used.
    LIKELY = enum.auto()
    CERTAIN = enum.auto()  #: A global that it needs, and that cannot cross, is an error.


@dataclasses.dataclass(eq=False)
class Namespace:
    """A dictionary of globals. It arrives as a module."""

    values: dict[str, Any]
    name: str
    origin: Origin

    def __reduce__(self) -> Reduced:
        if self.origin in (Origin.LIBRARY, Origin.USER, Origin.SCRIPT):
            return importlib.import_module, (self.name,)
        attributes = {name: self.values[name] for name in variables.IDENTITY if name in self.values}
        if "__path__" in attributes:
            attributes["__path__"] = list(attributes["__path__"])
        return delivery.make_module, (self.name, attributes, self.origin is Origin.SENT)


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Puts a variable's value in place as it arrives."""

    variable: Variable
    action: Call

    def __reduce__(self) -> Reduced:
        return self.action.__reduce__()


Part = Assignment | Call


class _Messages:
    """A pool's tasks use the same globals again and again. Only the first message has them, and a worker asks once."""

    def __init__(self) -> None:
        self.version = 0
        self.sent: set[Root] = set()
        #: What was sent, and must be sent again once its name is bound to something else.
        self.watched: dict[Key, Variable] = {}

    def refresh(self) -> None:
        if any(each.holder.get(each.name) is not each.value for each in list(self.watched.values())):  # type: ignore[union-attr]
            self.version, self.sent, self.watched = self.version + 1, set(), {}


class Namespaces:
    """The variables of one crossing."""

    def __init__(self, ctx: PackContext) -> None:
        self._ctx = ctx
        self._names = ctx.state(names.Names)
        self._spaces: dict[int, Namespace] = {}
        self._taken: set[Key] = set()
        self._waiting: list[Part] = []
        self._unvisited: collections.deque[tuple[object, Use]] = collections.deque()
        self._visited: dict[int, tuple[object, Use]] = {}
        self._searched = 0
        #: For the drop-ins: the variables to judge once all the code is known, and that code.
        self._undecided: dict[Key, tuple[Variable, bool]] = {}
        self._worker_code: list[types.FunctionType] = []
        #: Whether the receiver is to see the sender's value of every variable.
        self.everything = ctx.route is Route.LAUNCH
        #: Whether the state of each root is left to `delivery.fetch`, after the first message.
        self.by_root = ctx.route is Route.MESSAGE
        #: The values that are sent if they can cross, and those of them that were found not to.
        self.offered: dict[Key, object] = {}
        self.left_out: set[Key] = set()
        #: For a launch: the variables that are not sent, and that a rank compares with its own instead.
        self.compared: dict[Key, Variable] = {}
        #: For a launch: the objects that libraries hold as globals, by id, with the module and the name of each.
        self.of_libraries: dict[int, tuple[str, str]] = {}
        #: The user's modules of which every global is sent.
        self.whole_modules: set[str] = set()
        #: Whether the code looks modules up by names that it computes, and so may reach any.
        self.imports_by_name = False
        if ctx.route is Route.PROCESS:
            ctx.on_commit(functools.partial(settings.note_start, self._names.script))
        elif self.by_root:
            _context.process.state(_Messages).refresh()

    def of(self, values: dict[str, Any]) -> Namespace:
        if id(values) not in self._spaces:
            name = "__main__" if values.get("__name__") in ownership.MAIN_NAMES else str(values.get("__name__"))
            self._spaces[id(values)] = Namespace(values, name, self._origin(values, name))
        return self._spaces[id(values)]

    def _origin(self, values: dict[str, Any], name: str) -> Origin:
        module = sys.modules.get(name)
        own = getattr(module, "__dict__", None) is values
        if own and self._names.importable(name):
            return Origin.LIBRARY if ownership.is_library(module) else Origin.USER
        if not own or self._ctx.route is Route.BYTES:
            return Origin.PRIVATE
        return Origin.SCRIPT if name == "__main__" and self._names.script else Origin.SENT

    def edited_modules(self) -> list[object]:
        """The modules that a new worker must not import from their files."""
        edited = self._names.edited
        if not (edited and self._ctx.route.starts):
            return []
        modules = [m for name, m in sorted(ownership.user_modules().items()) if name.partition(".")[0] in edited]
        return [[self.of(vars(module)) for module in modules], modules]

    def globals_for(self, function: types.FunctionType) -> object:
        """What arrives as the module of a function that crosses by value."""
        space = self.of(function.__globals__)
        if space.origin is not Origin.USER or self._ctx.route is not Route.BYTES:
            return space
        used = [name for name in code_refs.global_names(function.__code__) if name in space.values]
        for name in used:
            action = Call(delivery.deliver_to_copy, space.name, name, value := space.values[name])
            self._put_aside(Assignment(Variable(space.values, name, value), action))
        return Call(
            delivery.module_or_copy, space.name, {name: fingerprints.digest(space.values[name]) for name in used}
        )

    def used_by(self, function: types.FunctionType) -> list[Part]:
        """What to send with a function that crosses by value."""
        return self._read_function(function, Use.CERTAIN, by_name=False) + self._follow()

    def used_inside(self, code: Any, module: str, qualname: str, use: Use = Use.CERTAIN) -> list[Part]:
        """What to send with a function, class or module of the user's that crosses by name."""
        if self.by_root:
            return self._root(
                Root("__main__" if module in ownership.MAIN_NAMES else module, qualname.partition(".")[0])
            )
        if self._ctx.route is not Route.BYTES:
            self._unvisited.append((code, use))
        return self._follow()

    def needed(self, space: Namespace, used: Iterable[str], use: Use = Use.CERTAIN) -> list[Part]:
        """What to send with code by value that uses these globals."""
        return self._read_globals(space, used, use, by_name=False) + self._follow()

    def state_of(self, root: Root) -> list[Part]:
        """All that `root` reaches."""
        by_root, self.by_root = self.by_root, False
        module = sys.modules[root.module]
        found = self._read_globals(self.of(vars(module)), [root.name], Use.CERTAIN, by_name=root.by_name)
        if not root.name:
            self._unvisited.append((module, Use.CERTAIN))
        found += self._follow()
        self.by_root = by_root
        return found

    def _root(self, root: Root) -> list[Part]:
        messages, above = _context.process.state(_Messages), _context.process.ancestors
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
            elif type(part) is types.FunctionType or self._searched < _SEARCHED:
                self._searched += type(part) is not types.FunctionType
                self._unvisited += ((inner, use) for inner in code_refs.code_inside(part))
                if type(part) is types.FunctionType and self._is_made_there(part.__globals__):
                    found += self._read_function(part, use, by_name=True)
        return found

    def _is_made_there(self, values: dict[str, Any]) -> bool:
        return ownership.is_users(str(values.get("__name__"))) and self.of(values).origin in (
            Origin.USER,
            Origin.SCRIPT,
        )

    def _is_sent_by_name(self, code: Any) -> bool:
        return self._names.by_name(code, code.__module__, code.__qualname__) is not None

    def _read_function(self, function: types.FunctionType, use: Use, *, by_name: bool) -> list[Part]:
        space = self.of(function.__globals__)
        if space.origin is Origin.LIBRARY:
            return []
        if use > Use.POSSIBLE:
            self._worker_code.append(function)
        found = self._read_globals(space, code_refs.global_names(function.__code__), use, by_name=by_name)
        found += self._read_globals(space, code_refs.indirect_names(function), min(use, Use.LIKELY), by_name=by_name)
        if self._ctx.route is Route.BYTES:
            return found
        self.imports_by_name |= use > Use.POSSIBLE and code_refs.computes_module_names(function.__code__)
        for module, attributes in code_refs.modules_used(function, self._ctx.state(_user_modules)):
            if self._is_made_there(vars(module)):
                found += self._read_globals(self.of(vars(module)), attributes, use, by_name=by_name)
                if not self.by_root:
                    self._unvisited.append((module, Use.POSSIBLE))
        if by_name and self.everything and self._is_sent_by_name(function):
            for variable in variables.of_function(function):
                if not (variable.name == "__defaults__" and all(map(variables.is_constant, variable.value))):
                    found += self._offer(variable, function)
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
            found += self._offer(variable, cls) if is_named else ()
        return found

    def _read_module(self, module: Any) -> list[Part]:
        values = objects.namespace(module)
        if not self._is_made_there(values):
            return []
        space, members = self.of(values), variables.of_module(values)
        self.whole_modules.add(space.name)
        found = self._only(space, members) if space.origin is Origin.USER else []
        return found + self._read_globals(space, [each.name for each in members], Use.POSSIBLE, by_name=True)

    def _only(self, owner: object, members: list[Variable]) -> list[Part]:
        is_start = self._ctx.route is Route.LAUNCH
        return [Call(delivery.remove_others, owner, {each.name for each in members})] if is_start else []

    def _read_globals(self, space: Namespace, used: Iterable[str], use: Use, *, by_name: bool) -> list[Part]:
        route, script = self._ctx.route, self._names.script
        found: list[Part] = []
        for name in used if space.origin is not Origin.LIBRARY else ():
            if name not in space.values or name in variables.MACHINERY:
                continue
            variable = Variable(space.values, name, space.values[name])
            is_imported = space.origin is Origin.USER or (space.origin is Origin.SCRIPT and name in script.top_level)  # type: ignore[union-attr]
            if (route.is_exchange and delivery.is_inherited(space.values, name)) or (
                route is Route.BYTES and is_imported
            ):
                continue
            if self.by_root and self._can_be_fetched(space, variable, is_imported):
                found += self._root(Root(space.name, name, by_name=False))
            elif is_imported:
                self._unvisited.append((variable.value, use))
                found += self._offer(variable, space, once=by_name and route is Route.MESSAGE)
            elif variable.key not in self._taken:
                entry = self._assignment(variable, space, sender=0)
                if use is Use.CERTAIN:
                    self._taken.add(variable.key)
                    found.append(entry)
                else:
                    self._put_aside(entry)
        return found

    def _can_be_fetched(self, space: Namespace, variable: Variable, is_imported: bool) -> bool:
        value = variable.value
        is_short = type(value) in (str, bytes, tuple) and len(value) < _SHORT
        if is_short or (variables.is_constant(value) and type(value) not in (str, bytes)):
            return False
        # Only a worker can ask, and only a process that is no worker is sure to be sending to one.
        is_for_a_worker = space.origin is not Origin.PRIVATE and not _context.process.ancestors
        return is_imported or (is_for_a_worker and not isinstance(value, variables.CODE))

    def _offer(self, variable: Variable, owner: object, *, once: bool = False) -> list[Part]:
        """Deals with a variable that the receiver has too. Returns what to send at once."""
        value = variable.value
        # A bare `object` is a sentinel: only its identity counts.
        if variable.key in self._taken or self._ctx.route.is_exchange or type(value) is object:
            return []
        script = self._names.script
        is_rebound = script is not None and variable.module == "__main__" and variable.qualname in script.rebound
        if variables.is_as_defined(variable) and not is_rebound:
            return []
        if not self.everything:
            self._undecided[variable.key] = settings.at_start(variable) if once else variable, once
            return []
        self._taken.add(variable.key)
        if not is_rebound and self._is_per_rank(variable):
            return []
        if not is_rebound and variables.is_decorated(variable):
            if type(value) in variables.METHODS:  # a compiled kernel differs by what it has compiled
                self.compared[variable.key] = variable
        elif variables.has_address(value):  # the receiver's own object holds one that is good there
            self.compared[variable.key] = variable
        elif variables.is_plain(value) and id(value) not in self.of_libraries:
            return [self._assignment(variable, owner)]  # ahead of the objects whose unpacking may read it
        else:
            self._put_aside(self._assignment(variable, owner), again=True)
        return []

    def _is_per_rank(self, variable: Variable) -> bool:
        """Whether it is a value such as `int(os.environ["RANK"])`, of which the caller's would be wrong in a rank."""
        value = variable.value
        is_simple = variables.is_plain(value) or registry.type_name(type(value)) == "torch.device"
        if not is_simple or type(value) is dict or not isinstance(variable.holder, dict):
            return False
        return variable.name in _context.process.state(sources.PerRankNames)[variable.module]

    def _assignment(
        self, variable: Variable, owner: object, sender: int | None = None, once: bool = False
    ) -> Assignment:
        is_sent_once = self._ctx.route is Route.MESSAGE and not (once or self.by_root)
        if is_sent_once and isinstance(variable.holder, dict) and delivery.is_replaceable(variable.value):
            _context.process.state(_Messages).watched[variable.key] = variable
        if (place := self.of_libraries.get(id(variable.value))) is not None:
            return Assignment(variable, Call(_deliver_from_library, owner, variable.name, *place))
        sender = os.getpid() if sender is None else sender
        return Assignment(variable, Call(delivery.deliver, owner, variable.name, variable.value, sender, once))

    def offer_ambient(self) -> None:
        for source in registry.AMBIENT if self._ctx.route.starts else ():
            for number, value in enumerate(source(self._ctx)):
                if (key := (id(source), str(number))) not in self.left_out:
                    self.offered[key] = value
                    self._waiting.append(Call(identity, value))

    def _put_aside(self, entry: Assignment, *, again: bool = False) -> None:
        variable = entry.variable
        if variable.key in self.left_out:
            reason = f"`{variable.name}` cannot cross. The worker has the value that its own import gives, if any."
            self._ctx.note(entry, "left-behind", reason, "pass it as an argument, to be told what is in the way")
            if again and not isinstance(variable.holder, types.FunctionType):
                self.compared[variable.key] = variable
        elif variable.key not in self.offered and (again or variable.key not in self._taken):
            self.offered[variable.key] = entry.action.args
            self._waiting.append(entry)

    def take_optional(self, *, all_code_is_known: bool = True) -> list[Part]:
        if self._undecided and all_code_is_known:
            self._decide()
        waiting, self._waiting = self._waiting, []
        return waiting

    def _decide(self) -> None:
        rule = self._ctx.state(_settings)
        rule.add_worker_code(self._worker_code)
        undecided, self._undecided, self._worker_code = self._undecided, {}, []
        for variable, once in undecided.values():
            self._taken.add(variable.key)
            owner = self.of(variable.holder) if isinstance(variable.holder, dict) else variable.holder
            if rule.is_workers_own(variable):
                self._waiting.append(Call(delivery.keep_own, owner, variable.name, os.getpid()))
            elif rule.was_changed(variable) and not variables.has_address(variable.value):
                self._put_aside(self._assignment(variable, owner, once=once), again=True)


def _user_modules(ctx: PackContext) -> dict[str, types.ModuleType]:
    return ownership.user_modules()


def _settings(ctx: PackContext) -> settings.Settings:
    return settings.Settings(ctx.state(names.Names).script, starting=ctx.route.starts)


def _deliver_from_library(owner: object, name: str, module: str, attribute: str) -> None:
    """The global is the library's own object there too, once the library has been given the caller's state."""
    library = importlib.import_module(module)
    unpack_context.current().afterwards.append(
        lambda: delivery.deliver(owner, name, getattr(library, attribute), 0, False)
    )


@registry.adapter(f"{delivery.__name__}.RootState")
def reduce_root_state(state: delivery.RootState, ctx: PackContext) -> Reduced:
    spaces = ctx.state(Namespaces)
    spaces.by_root, spaces.everything = False, state.everything
    return identity, (spaces.state_of(state.root),)


def reduce_module(module: types.ModuleType, ctx: PackContext) -> Reduced:
    name = getattr(module, "__name__", "")
    known, spaces = ctx.state(names.Names), ctx.state(Namespaces)
    if sys.modules.get(name) is module and known.importable(name):
        needed = [] if ownership.is_library(module) else spaces.used_inside(module, name, "")
        return importlib.import_module, (name,), needed or None, None, None, ignore
    package, _, attribute = name.partition(".")  # such as `torch.ops.aten`, which is only an attribute
    holder = sys.modules.get(package)
    is_attribute = attribute and known.importable(package) and names.holds(holder, attribute, module)
    if is_attribute and ownership.is_library(holder):
        return names.load, (package, attribute)
    space = spaces.of(vars(module))
    used = code_refs.public_names(space.values) if space.name == "__main__" else list(space.values)
    return identity, (space,), spaces.needed(space, used, Use.POSSIBLE) or None, None, None, ignore


def ignore(obj: object, state: object) -> None:
    """For a state whose parts put themselves in place."""
