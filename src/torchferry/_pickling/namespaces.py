"""The globals that code needs: which of them are sent, and into which module they go on arrival.

A function that crosses by value gets a real module as its globals wherever the receiver has one, so it shares its
state with the code that crossed by name, and plain `pickle` can find its classes there.
"""

import dataclasses
import enum
import importlib
import sys
import types
from collections.abc import Iterable
from typing import Any

from torchferry import _context
from torchferry._pickling import code_refs, names, registry, unpack_context
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Route, identity
from torchferry._util.walk import Walk

#: One global: the id of its namespace, and its name.
Key = tuple[int, str]

_IDENTITY = ("__name__", "__package__", "__path__", "__file__")
_MACHINERY = frozenset({*_IDENTITY, "__builtins__", "__loader__", "__spec__", "__cached__", "__warningregistry__"})
_CONSTANT = (type(None), bool, int, float, complex, str, bytes)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class Origin(enum.Enum):
    LIBRARY = "imported afresh"
    USER = "imported afresh, then given the sender's values of what code by value uses"
    SCRIPT = "run again, then given what the guarded block changed"
    SENT = "made from what is sent, under its own name"
    PRIVATE = "made from what is sent, and known to nothing else"


@dataclasses.dataclass(eq=False)
class Namespace:
    """A dictionary of globals. It arrives as a module."""

    values: dict[str, Any]
    name: str
    origin: Origin

    def __reduce__(self) -> Reduced:
        if self.origin in (Origin.LIBRARY, Origin.USER, Origin.SCRIPT):
            return importlib.import_module, (self.name,)
        attributes = {name: self.values[name] for name in _IDENTITY if name in self.values}
        if "__path__" in attributes:
            attributes["__path__"] = list(attributes["__path__"])
        return _make_module, (self.name, attributes, self.origin is Origin.SENT)


@dataclasses.dataclass(frozen=True)
class Global:
    """Puts its value in place as it arrives."""

    space: Namespace
    name: str
    value: object
    #: Whether it is only to replace what the script's top level made.
    once: bool = False

    def __reduce__(self) -> Reduced:
        return deliver, (self.space, self.name, self.value, self.once)


class Namespaces:
    """The globals of one crossing."""

    def __init__(self, ctx: PackContext) -> None:
        self._ctx = ctx
        self._names = ctx.state(names.Names)
        self._spaces: dict[int, Namespace] = {}
        self._required: set[Key] = set()
        self._waiting: list[Global | Call] = []
        self._followed: dict[int, object] = {}
        #: The globals that are sent if they can cross, and those of them that were found not to.
        self.offered: dict[Key, object] = {}
        self.left_out: set[Key] = set()
        if ctx.route is Route.PROCESS and self._names.script:
            ctx.on_commit(self._names.script.note_start)

    def of(self, values: dict[str, Any]) -> Namespace:
        if id(values) not in self._spaces:
            name = "__main__" if values.get("__name__") in names.MAIN_NAMES else str(values.get("__name__"))
            self._spaces[id(values)] = Namespace(values, name, self._origin(values, name))
        return self._spaces[id(values)]

    def _origin(self, values: dict[str, Any], name: str) -> Origin:
        module = sys.modules.get(name)
        own = getattr(module, "__dict__", None) is values
        if own and self._names.importable(name):
            return Origin.LIBRARY if names.is_library(module) else Origin.USER
        if not own or self._ctx.route is Route.BYTES:
            return Origin.PRIVATE
        return Origin.SCRIPT if name == "__main__" and self._names.script else Origin.SENT

    def edited_modules(self) -> list[object]:
        """The modules that a new worker must not import from their files."""
        edited = self._names.edited
        if not (edited and self._ctx.route.starts):
            return []
        modules = [m for name, m in sorted(names.user_modules().items()) if name.partition(".")[0] in edited]
        return [[self.of(vars(module)) for module in modules], modules]

    def needed(
        self, space: Namespace, used: Iterable[str], *, required: bool = True, by_name: bool = False
    ) -> list[Global]:
        """The globals to send with code that uses these names. Optional ones are put aside for `take_optional`."""
        route, script = self._ctx.route, self._names.script
        found: list[Global] = []
        for name in used:
            if space.origin is Origin.LIBRARY or name not in space.values or name in _MACHINERY:
                continue
            value = space.values[name]
            if route.is_exchange and _is_inherited(space.values, name):
                continue
            if space.origin is Origin.USER:
                # A bare `object` is a sentinel: only its identity counts.
                if route.starts and type(value) is not object:
                    self._offer(space, name)
            elif space.origin is Origin.SCRIPT and script is not None and name in script.top_level:
                if name not in script.rebound and (name not in script.touched or isinstance(value, _CONSTANT + _CODE)):
                    found += self.used_inside(value, required=required)
                elif not (by_name and route is Route.MESSAGE):
                    self._offer(space, name)
                else:  # multiprocessing can send this code too, and never shows a running worker a later value
                    for first in script.at_start(name):
                        self._put_aside((id(space.values), name), first, Global(space, name, first, once=True))
            elif not required:
                self._offer(space, name)
            elif (key := (id(space.values), name)) not in self._required:
                self._required.add(key)
                found.append(Global(space, name, value))
        return found

    def used_inside(self, value: object, *, required: bool = True) -> list[Global]:
        """The globals used by the script's own code in `value`, which the worker makes itself."""
        script, main = self._names.script, vars(sys.modules["__main__"])
        if script is None or not self._is_unseen(value):
            return []
        found: list[Global] = []
        walk = Walk({"": value}, lambda part: filter(self._is_unseen, code_refs.code_inside(part)))
        for number, part in enumerate(walk):
            if isinstance(part, types.FunctionType) and part.__globals__ is main:
                # A program that works under multiprocessing may well have methods that only its parent calls.
                in_class = any(isinstance(walk.objects[above], type) for above in walk.chain(number))
                needed = required and (self._ctx.route is Route.LAUNCH or not in_class)
                found += self.used_by(part, required=needed, by_name=True)
            elif isinstance(part, type):
                for name, attribute in script.attributes:
                    if attribute in vars(part) and id(main.get(name)) == id(part):
                        self.offer(part, attribute)
        return found

    def _is_unseen(self, value: object) -> bool:
        """Whether `used_inside` has yet to look into `value`, which counts as seen from now on."""
        if id(value) in self._followed or isinstance(value, _CONSTANT):
            return False
        self._followed[id(value)] = value
        return not isinstance(value, type) or value.__module__ in names.MAIN_NAMES

    def used_by(self, function: types.FunctionType, *, required: bool = True, by_name: bool = False) -> list[Global]:
        space = self.of(function.__globals__)
        if space.origin is Origin.LIBRARY:
            return []
        found = self.needed(space, code_refs.global_names(function.__code__), required=required, by_name=by_name)
        if space.origin is not Origin.USER:
            self.needed(space, code_refs.indirect_names(function), required=False, by_name=by_name)
        return found

    def offer_ambient(self) -> None:
        for source in registry.AMBIENT if self._ctx.route.starts else ():
            for number, value in enumerate(source(self._ctx.route)):
                if (key := (id(source), str(number))) not in self.left_out:
                    self._put_aside(key, value, Call(identity, value))

    def offer(self, holder: dict[str, Any] | type, name: str) -> None:
        """Sends a global or a class attribute if it can cross, also where the worker would make its own."""
        if isinstance(holder, type):
            value = vars(holder)[name]
            self._put_aside((id(holder), name), value, Call(setattr, holder, name, value))
        elif (space := self.of(holder)).origin is not Origin.LIBRARY:
            self._offer(space, name)

    def _offer(self, space: Namespace, name: str) -> None:
        value = space.values[name]
        self._put_aside((id(space.values), name), value, Global(space, name, value))

    def _put_aside(self, key: Key, value: object, entry: Global | Call) -> None:
        if key in self.left_out:
            reason = f"The global `{key[1]}` cannot cross. The worker has the value that its own import gives, if any."
            self._ctx.note(entry, "left-behind", reason, "pass it as an argument, to be told what is in the way")
        elif key not in self.offered and key not in self._required:
            self.offered[key] = value
            self._waiting.append(entry)

    def take_optional(self) -> list[Global | Call]:
        waiting, self._waiting = self._waiting, []
        return waiting


def reduce_module(module: types.ModuleType, ctx: PackContext) -> Reduced:
    name = getattr(module, "__name__", "")
    known = ctx.state(names.Names)
    if sys.modules.get(name) is module and known.importable(name):
        return importlib.import_module, (name,)
    package, _, attribute = name.partition(".")  # such as `torch.ops.aten`, which is only an attribute
    holder = sys.modules.get(package)
    if attribute and known.importable(package) and names.is_library(holder) and names.holds(holder, attribute, module):
        return names.load, (package, attribute)
    spaces = ctx.state(Namespaces)
    space = spaces.of(vars(module))
    used = code_refs.public_names(space.values) if space.name == "__main__" else list(space.values)
    spaces.needed(space, used, required=False)
    return identity, (space,)


class _Delivered:
    """What has arrived in this process."""

    def __init__(self) -> None:
        #: What each global was when the parent last set it. One that the worker has rebound since is the worker's own.
        self.inherited: dict[Key, object] = {}
        #: The globals that are still as the script's top level made them.
        self.from_top_level: set[Key] = set()
        #: The names in `sys.modules` that are already those of sent modules.
        self.modules = {"__main__"}


def adopt(values: dict[str, Any]) -> None:
    """Records the globals that running the script's top level has made."""
    delivered = _context.process.state(_Delivered)
    delivered.inherited.update({(id(values), name): value for name, value in values.items()})
    delivered.from_top_level.update((id(values), name) for name in values)


def forget() -> None:
    _context.process.state(_Delivered).inherited.clear()


def _is_inherited(values: dict[str, Any], name: str) -> bool:
    key, inherited = (id(values), name), _context.process.state(_Delivered).inherited
    return key in inherited and inherited[key] is values[name]


def deliver(module: types.ModuleType, name: str, value: object, once: bool) -> None:
    """Sets a global. After the start, a message must not undo what a pool's initializer has set up or filled."""
    values, delivered = vars(module), _context.process.state(_Delivered)
    key = id(values), name
    may_replace = key in delivered.from_top_level or (not once and isinstance(value, (*_CONSTANT, *_CODE, tuple)))
    if unpack_context.current().route.starts or name not in values or (may_replace and _is_inherited(values, name)):
        values[name] = value
        if _context.process.ancestors and sys.modules.get(module.__name__) is module:
            delivered.inherited[key] = value
            delivered.from_top_level.discard(key)


def _make_module(name: str, attributes: dict[str, object], public: bool) -> types.ModuleType:
    made = _context.process.state(_Delivered).modules
    replaces = unpack_context.current().route.starts and name not in made
    if public and name in sys.modules and not replaces:
        return sys.modules[name]
    module = types.ModuleType(name)
    vars(module).update(attributes)
    if public:
        made.add(name)
        sys.modules[name] = module
        package, _, attribute = name.rpartition(".")
        if package in sys.modules:
            setattr(sys.modules[package], attribute, module)
    return module
