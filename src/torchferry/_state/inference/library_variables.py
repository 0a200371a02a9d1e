"""Finds the places in libraries that the user's program may have changed.

A process with torch and transformers has half a million globals and class attributes, which is too many to compare at
each launch. Most of those that do differ from a fresh import are caches and lazy state. So this starts from the user's
source. It takes the library variables that this names, and those that the functions which it names write to. No library
is known by name, except those whose state a rank gets in another way.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torchferry import _context
from torchferry._compat import bytecode
from torchferry._compat.python_pickling import HEAP_TYPE, IMMUTABLE_TYPE, INTERNALS
from torchferry._devices import accelerator
from torchferry._graph import code_refs, edges, ownership, variables
from torchferry._pickling import functions, names
from torchferry._state import fingerprints
from torchferry._state.inference import mentions
from torchferry._state.inference.mentions import Chain, Mentions
from torchferry._util import objects
from torchferry._util.walk import Walk

#: How the functions that change a library's settings are named.
_SETTER = re.compile(
    r"_*(set|enable|disable|use|register|unregister|add|config|update|override|patch|apply|define|allow|install)",
    re.IGNORECASE,
)
#: `launch` sets these up itself, or they are about the caller's process alone. Only patched functions are sent.
_PER_PROCESS = re.compile(
    r"(sys|os|posix|io|builtins|atexit|signal|threading|asyncio|concurrent|multiprocessing|importlib|linecache|logging"
    r"|warnings|random|numpy\.random|torch\.(distributed|accelerator|cuda|backends|random|multiprocessing|_dynamo|_inductor"
    r"|_functorch)|accelerate\.state|loguru|mlflow|wandb|IPython|ipykernel|_?pytest)(\..*)?|torch"
)
#: A pair such as `get_rng_state` and `set_rng_state` is no switch, and asking may start a device.
_NO_SWITCH = re.compile(r"state|seed|device|stream|loop|trace|profile", re.IGNORECASE)
#: Switches that a `with` block sets, such as `numpy.errstate`.
_ALWAYS_LOOKED_AT = (("", "numpy", "seterr"), ("", "numpy", "set_printoptions"))
#: Switches that one function both tells and sets.
_OWN_GETTER = frozenset({"field_size_limit"})
#: Their objects hold no setting, or a rank gets it in another way.
_NO_STATE = frozenset({"typing", "logging", "re", "_thread"})
_DEEPEST_CALL = 3


class Absent:
    """Stands for the value of a variable or an entry that does not exist. As a class, it crosses by name."""


class Evidence(enum.IntEnum):
    """Why a slot is looked at, which decides the differences that count as the user's doing."""

    NEARBY = enum.auto()  #: Only those that hold the user's code.
    NAMED = enum.auto()  #: All but the closures that a library has made.
    WRITTEN = enum.auto()  #: All.


@dataclasses.dataclass(frozen=True, order=True)
class Slot:
    """A global, a class attribute, or a switch that a pair of functions tell and set."""

    module: str
    #: The qualified name of the class, if any.
    owner: str
    name: str
    setter: str = ""

    def __str__(self) -> str:
        path = ".".join(filter(None, (self.module, self.owner, self.name)))
        return path.removeprefix("__main__.") + ("()" if self.setter else "")

    def holder(self) -> Any:
        module = sys.modules[self.module]
        return names.resolve(module, self.owner) if self.owner else module

    def read(self) -> Any:
        with contextlib.suppress(Exception):
            value = vars(self.holder())[self.name]
            return value() if self.setter else value
        return Absent

    def write(self, value: Any) -> None:
        holder = self.holder()
        if value is Absent:
            delattr(holder, self.name)
        elif not self.setter:
            functions.remember_replaced(self.read())
            variables.assign(holder if self.owner else vars(holder), self.name, value)
        elif type(value) is dict:
            getattr(holder, self.setter)(**value)
        else:
            getattr(holder, self.setter)(*(value if type(value) is tuple else [value]))


class _LastSearch:
    found: "Findings | None" = None


def find() -> "Findings":
    last, program = _context.process.state(_LastSearch), mentions.of_program()
    if last.found is None or not last.found.still_holds(program):
        last.found = Findings(program)
    return last.found


def _package(name: object) -> str:
    return str(name).partition(".")[0]


def _module_name(holder: Any) -> str:
    return str(objects.module_of(holder) if isinstance(holder, type) else objects.namespace(holder).get("__name__"))


def _is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)


def _is_holder(value: Any) -> bool:
    """Whether it is a library's module or class that can be changed, and that a rank can find by its name."""
    if _is_module(value):
        name = _module_name(value)
        return sys.modules.get(name) is value and not ownership.is_users(name) and _package(name) != "torchferry"
    if not issubclass(type(value), type) or not value.__flags__ & HEAP_TYPE or value.__flags__ & IMMUTABLE_TYPE:
        return False
    return _is_holder(module := sys.modules.get(_module_name(value))) and names.holds(module, value.__qualname__, value)


def _function_in(value: Any) -> types.FunctionType | None:
    value = value.__func__ if type(value) in (classmethod, staticmethod, types.MethodType) else value
    value = inspect.unwrap(value) if type(value) is types.FunctionType else value
    return value if type(value) is types.FunctionType and not ownership.is_user_code(value) else None


class Findings:
    """Making one searches the libraries, from what the program mentions."""

    def __init__(self, program: list[tuple[Mentions, dict[str, Any]]]) -> None:
        self.slots: dict[Slot, Evidence] = {}
        #: For each slot, every name in each of the user's modules that lead to it.
        self.words: dict[Slot, dict[int, set[str]]] = {}
        self._sources, self._module_count = [source for source, _ in program], len(sys.modules)
        self._holders: dict[int, Any] = {}
        self._read: set[object] = set()
        self._on_any_class = sorted({name for source in self._sources for name in source.on_any_class})
        classes = filter(_is_holder, ownership.all_classes() if self._on_any_class else ())
        self._classes = [(cls, vars(cls)) for cls in classes]
        # By the id of the globals, which a notebook's cells share, and the name.
        aliases: dict[variables.Key, set[Chain]] = collections.defaultdict(set)
        for source, values in program:
            for name, chain in source.aliases:
                aliases[id(values), name].add(chain)
        words: dict[int, set[str]] = {}
        #: Those of the module that is being gone through.
        self._words: set[str] = set()
        for source, values in program:
            self._words = words.setdefault(id(values), set())
            for chain, is_written in source.chains.items():
                self._words.update(chain)
                for whole in _expanded(chain, aliases, id(values)):
                    self._resolve(whole, values, is_written)
        for chain in _ALWAYS_LOOKED_AT:
            self._resolve(chain, {}, False)
        for cls, name in self._patched_classes():
            self._add(cls, name, Evidence.NEARBY)
        self._contents = self._take_contents()

    def still_holds(self, program: list[tuple[Mentions, dict[str, Any]]]) -> bool:
        """Whether a new search would find the same, since nothing that this one read has been bound again."""
        is_same = self._sources == [source for source, _ in program] and len(sys.modules) == self._module_count
        return is_same and self._contents == self._take_contents()

    def _take_contents(self) -> object:
        return [hash(tuple(map(id, vars(each).values()))) for each in self._holders.values()], self._patched_classes()

    def _patched_classes(self) -> list[tuple[type, str]]:
        found = [(cls, name) for name in self._on_any_class for cls, members in self._classes if name in members]
        return [(cls, name) for cls, name in found if ownership.is_user_code(vars(cls)[name])]

    def _is_new(self, *case: object) -> bool:
        is_new = case not in self._read
        self._read.add(case)
        return is_new

    def _resolve(self, chain: Chain, values: dict[str, Any], is_written: bool) -> None:
        """Follows a dotted name through modules and classes, and takes the variable at which it ends."""
        root = sys.modules.get(chain[1]) if not chain[0] else values.get(chain[0])
        path = chain[1 + (not chain[0]) :]
        if root is None or not self._is_new(id(root), path, is_written, id(self._words)):
            return
        self._follow(root, None)
        for number, name in enumerate(path):
            if not (_is_module(root) or issubclass(type(root), type)):
                return
            self._visit(root)
            cls = root if isinstance(root, type) else None
            holder = next((each for each in (cls.__mro__ if cls else [root]) if name in vars(each)), None)
            if holder is None:
                if _is_holder(root):  # so that the search is made again once it has that name
                    self._holders[id(root)] = root
                return
            root = vars(holder)[name]
            if _is_holder(holder) and not _is_module(root):
                is_end = number == len(path) - 1 or not isinstance(root, type)
                self._add(holder, name, Evidence.WRITTEN if is_written and is_end else Evidence.NAMED)
                if not self._add_switch(holder, name):
                    self._follow(root, cls)
        self._visit(root)

    def _visit(self, holder: Any) -> None:
        """Takes the user's functions in a module or a class, and the registries that subclassing it fills."""
        if not _is_holder(holder) or not self._is_new(id(holder)):
            return
        self._holders[id(holder)] = holder
        for name, value in list(vars(holder).items()):
            is_registry = type(value) is dict and isinstance(holder, type)  # such as a YAML loader's constructors
            held = value.values() if is_registry else _functions_of(value) if hasattr(type(value), "__get__") else ()
            if any(map(ownership.is_user_code, held)):
                self._add(holder, name, Evidence.NEARBY)
        if isinstance(holder, type):
            hooks = [vars(holder).get("__enter__"), *(vars(type(holder)).get(name) for name in ("__new__", "__init__"))]
            for hook in hooks + [vars(base).get("__init_subclass__") for base in holder.__mro__]:
                self._follow(hook, holder)

    def _add_owner(self, method: types.MethodType) -> None:
        """Adds the object behind a function that is made as in `register = _registry.register`."""
        module = sys.modules.get(objects.module_of(type(method.__self__)))
        for name, value in list(vars(module).items()) if _is_holder(module) else ():
            if value is method.__self__:
                self._add(module, name, Evidence.NAMED if _SETTER.match(method.__name__) else Evidence.NEARBY)

    def _add(self, holder: Any, name: str, evidence: Evidence) -> None:
        value, module = vars(holder)[name], _module_name(holder)
        is_code = isinstance(value, (*variables.CODE, types.MethodType, functools.partial))
        is_code = is_code or hasattr(type(value), "__get__")
        self._holders[id(holder)] = holder
        if name in INTERNALS or objects.package_of(type(value)) in _NO_STATE:
            return
        if is_code:
            is_wanted = evidence is Evidence.WRITTEN or _holds_user_code(value)
        elif variables.is_constant(value):
            # One that the program only reads may be the library's note of its rank or its process.
            is_wanted = evidence is Evidence.WRITTEN and not variables.is_dunder(name)
        else:
            is_nearby_stdlib = evidence is Evidence.NEARBY and _package(module) in sys.stdlib_module_names
            is_wanted = not (variables.is_dunder(name) or fingerprints.is_cache(name, value) or is_nearby_stdlib)
        is_new_builtin = module == "builtins" and evidence is Evidence.WRITTEN
        if is_wanted and (is_code or is_new_builtin or not _is_per_process(module)):
            slot = Slot(module, holder.__qualname__ if isinstance(holder, type) else "", name)
            self.slots[slot] = max(evidence, self.slots.get(slot, evidence))
            self.words.setdefault(slot, {})[id(self._words)] = self._words

    def _add_switch(self, holder: Any, name: str) -> bool:
        module = _module_name(holder)
        if isinstance(holder, type) or _NO_SWITCH.search(name) or (module != "sys" and _is_per_process(module)):
            return False
        getter, setter = (name, name) if name in _OWN_GETTER else (f"get{name[3:]}", f"set{name[3:]}")
        if len(name) < 5 or name not in (getter, setter) or not {getter, setter} <= vars(holder).keys():
            return False
        value = (slot := Slot(module, "", getter, setter)).read()
        if is_switch := variables.is_plain(value) or objects.module_of(type(value)) == "decimal":
            self.slots[slot] = Evidence.WRITTEN
        return is_switch

    def _follow(self, value: object, cls: type | None, depth: int = 0) -> None:
        """Takes the variables that a library's function mentions. Only a setter's helpers are read as well."""
        function = _function_in(value)
        if type(value) is types.MethodType and not depth and self._is_new(id(value.__self__), value.__name__):
            self._add_owner(value)
        if function is None or not self._is_new(function, cls, depth, id(self._words)):
            return
        code, module = function.__code__, sys.modules.get(str(function.__globals__.get("__name__")))
        if not _is_holder(module) or _is_per_process(_module_name(module)):
            return
        mentioned = {name for inner in bytecode.nested_code(code) for name in inner.co_names}
        is_setter = bool(_SETTER.match(function.__name__)) or (not depth and bytecode.only_stores(code))
        evidence = Evidence.WRITTEN if is_setter else Evidence.NAMED if depth else Evidence.NEARBY
        # A `with` block such as `pandas.option_context` works through setters that the program never names.
        is_block = inspect.isgeneratorfunction(function) or function.__name__ == "__enter__"
        written = bytecode.globals_written(code) | bytecode.attributes_written(code) if is_setter else frozenset()
        holders = [module, *(cls.__mro__ if cls else ()), *map(sys.modules.get, sorted(mentioned) if is_setter else ())]
        for holder in holders:
            for name in sorted(mentioned.intersection(vars(holder))) if _is_holder(holder) else ():
                member = vars(holder)[name]
                is_fixed = variables.is_constant(member) or isinstance(member, variables.CODE + variables.METHODS)
                if not _is_module(member) and (name in written or not is_fixed):
                    self._add(holder, name, evidence)
                if evidence is Evidence.NEARBY:
                    if is_block and holder is module and _SETTER.match(name):
                        self._follow(member, None)
                    continue
                if (_is_module(member) or isinstance(member, type)) and not any(member is h for h in holders):
                    holders.append(member)
                    self._visit(member if isinstance(member, type) else None)
                elif depth < _DEEPEST_CALL and _package(_module_name(holder)) == _package(_module_name(module)):
                    self._follow(member, holder if isinstance(holder, type) else None, depth + 1)


def _expanded(chain: Chain, aliases: dict[variables.Key, set[Chain]], scope: int, depth: int = 3) -> Iterator[Chain]:
    yield chain
    for start in aliases.get((scope, chain[0]), ()) if depth else ():
        yield from _expanded(start + chain[1:], aliases, scope, depth - 1)


def _functions_of(value: object) -> Iterable[object]:
    """A function, or what a descriptor such as a property or one of pandas' accessors holds."""
    if type(value) is types.FunctionType:
        return [value]
    return code_refs.code_inside(value) if type(value) in variables.METHODS else objects.namespace(value).values()


def _holds_user_code(value: object) -> bool:
    if type(value) is types.MethodType:
        return False
    return any(map(ownership.is_user_code, Walk({"": value}, _wrapped)))


def _wrapped(code: object) -> Iterable[object]:
    """Returns what a wrapper may call. Going on into a library's data would lead through most of that library."""
    is_wrapper = type(code) in edges.FIELDS or (hasattr(type(code), "__get__") and not isinstance(code, type))
    return [*code_refs.code_inside(code), *objects.namespace(code).values()] if is_wrapper else ()


def _is_per_process(module: str) -> bool:
    is_runtime = f"{module}.".startswith(f"torch.{accelerator.kind()}.") or module == accelerator.provider()
    return is_runtime or bool(_PER_PROCESS.fullmatch(module))
