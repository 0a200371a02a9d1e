"""Finds the places in libraries that the user's program may have changed.

A process with torch and transformers has half a million globals and class attributes, which is too many to compare at
each launch. Most of those that do differ from a fresh import are caches and lazy state. So this starts from the words
in the user's source. It takes the library variables that they name, and those that the functions which they name
write to. No library is known by name, except those whose state a rank gets in another way.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import logging
import re
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

from torchferry import _context
from torchferry._compat import bytecode
from torchferry._compat.python_pickling import HEAP_TYPE, IMMUTABLE_TYPE, INTERNALS
from torchferry._pickling import code_refs, fingerprints, names, ownership, sources, variables
from torchferry._util import objects

MISSING = types.new_class("Missing")

#: How the functions that change a library's settings are named.
_SETTER = re.compile(
    r"_*(set|enable|disable|use|register|unregister|add|config|update|override|patch|apply|define|allow|install)",
    re.IGNORECASE,
)
#: `launch` sets these up itself, or they are about the caller's process alone. Only patched functions are sent.
_PER_PROCESS = re.compile(
    r"(sys|os|posix|io|builtins|atexit|signal|threading|asyncio|concurrent|multiprocessing|importlib|linecache|logging"
    r"|warnings|random|numpy\.random|torch\.(distributed|cuda|backends|random|multiprocessing|_dynamo|_inductor"
    r"|_functorch)|accelerate\.state|loguru|mlflow|wandb|IPython|ipykernel|_?pytest|torchferry)(\..*)?|torch"
)
#: A pair such as `get_rng_state` and `set_rng_state` is no switch, and asking may start a device.
_NO_SWITCH = re.compile(r"state|seed|device|stream|loop|trace|profile", re.IGNORECASE)
#: Switches that a `with` block sets, or that one function both tells and sets.
_ALWAYS_LOOKED_AT = frozenset({"numpy", "seterr", "set_printoptions"})
_OWN_GETTER = frozenset({"field_size_limit"})
_DEEPEST_CALL = 3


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
        return path.removeprefix("__main__.") + "()" * bool(self.setter)

    def holder(self) -> Any:
        module = sys.modules[self.module]
        return names.resolve(module, self.owner) if self.owner else module

    def read(self) -> Any:
        with contextlib.suppress(Exception):
            value = vars(self.holder())[self.name]
            return value() if self.setter else value
        return MISSING

    def write(self, value: Any) -> None:
        holder = self.holder()
        if not self.setter:
            variables.assign(holder if self.owner else vars(holder), self.name, value)
        elif type(value) is dict:
            getattr(holder, self.setter)(**value)
        else:
            getattr(holder, self.setter)(*(value if type(value) is tuple else [value]))


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    words: frozenset[str] = frozenset()
    #: The attributes that the program assigns, other than on `self`.
    assigned: frozenset[str] = frozenset()
    #: Those that it assigns on a class that it does not name, as in `type(model).forward = ...`.
    on_any_class: frozenset[str] = frozenset()


@functools.lru_cache(4096)
def _vocabulary_of(file: str) -> Vocabulary:
    text = sources.text_of(file)
    patches = " ".join(re.findall(r"(?:setattr|patch)\b.*", text))
    return Vocabulary(
        frozenset(re.findall(r"\w+", text) + re.findall(r"\w+(?:\.\w+)+", text)),
        frozenset(re.findall(r"(?<!\bself)\.(\w+)\s*=(?!=)", text) + re.findall(r"(\w+)['\"]", patches)),
        frozenset(re.findall(r"(?:__class__|\btype\(.*\))\.(\w+)\s*=(?!=)", text)),
    )


@functools.lru_cache(4)
def _vocabulary(files: tuple[str, ...], without_source: frozenset[types.CodeType]) -> Vocabulary:
    parts = [*map(_vocabulary_of, files), Vocabulary(_ALWAYS_LOOKED_AT)]
    for code in without_source:
        stored = frozenset(bytecode.attributes_written(code))
        parts.append(Vocabulary(code_refs.words(code), stored))
    return Vocabulary(*(frozenset().union(*same) for same in zip(*map(dataclasses.astuple, parts), strict=True)))


def _program() -> Vocabulary:
    """That of the script, the notebook's cells, the user's modules, and code such as a prompt's that has no source."""
    main = sys.modules["__main__"]
    files = filter(None, map(ownership.source_file, (main, *ownership.user_modules().values())))
    codes = [frame.f_code for frame in sources.user_frames()]
    codes += (value.__code__ for value in list(vars(main).values()) if type(value) is types.FunctionType)
    unread = frozenset(code for code in codes if code.co_filename.startswith("<"))
    return _vocabulary((*files, *sources.cells()), unread)


class _LastSearch:
    search: "_Search | None" = None


def find() -> Mapping[Slot, Evidence]:
    last, vocabulary = _context.process.state(_LastSearch), _program()
    if last.search is None or not last.search.still_holds(vocabulary):
        last.search = _Search(vocabulary)
    return last.search.slots


def _package(name: object) -> str:
    return str(name).partition(".")[0]


def _module_name(holder: Any) -> str:
    return str(holder.__module__ if isinstance(holder, type) else objects.namespace(holder).get("__name__"))


def _is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)


def _is_holder(value: Any) -> bool:
    """Whether it is a library's module or class that can be changed, and that a rank can find by its name."""
    if _is_module(value):
        return sys.modules.get(name := _module_name(value)) is value and not ownership.is_users(name)
    if not issubclass(type(value), type) or not value.__flags__ & HEAP_TYPE or value.__flags__ & IMMUTABLE_TYPE:
        return False
    return _is_holder(module := sys.modules.get(_module_name(value))) and names.holds(module, value.__qualname__, value)


def _function_in(value: Any) -> types.FunctionType | None:
    value = value.__func__ if type(value) in (classmethod, staticmethod, types.MethodType) else value
    value = inspect.unwrap(value) if type(value) is types.FunctionType else value
    return value if type(value) is types.FunctionType and not ownership.is_user_code(value) else None


class _Search:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.slots: dict[Slot, Evidence] = {}
        self._vocabulary, self._module_count = vocabulary, len(sys.modules)
        self._holders: dict[int, Any] = {}
        self._read: set[object] = set()
        main = list(vars(sys.modules["__main__"]).values())
        waiting = [*self._modules_named(vocabulary.words), *filter(_is_module, main)]
        for holder in waiting:
            if ("visited", id(holder)) not in self._read and _is_holder(holder):
                self._read.add(("visited", id(holder)))
                waiting += self._visit(holder)
        for cls, name in self._patched_classes():
            self._add(cls, name, Evidence.NEARBY)
        self._contents = self._take_contents()

    def still_holds(self, vocabulary: Vocabulary) -> bool:
        """Whether a new search would find the same, since nothing that this one read has been bound again."""
        is_same = vocabulary is self._vocabulary and len(sys.modules) == self._module_count
        return is_same and self._contents == self._take_contents()

    def _take_contents(self) -> object:
        return [hash(tuple(map(id, vars(each).values()))) for each in self._holders.values()], self._patched_classes()

    def _patched_classes(self) -> list[tuple[type, str]]:
        wanted = self._vocabulary.on_any_class
        classes = ownership.all_classes() if wanted else []
        found = [(cls, name) for name in sorted(wanted) for cls in classes if name in vars(cls)]
        return [(cls, name) for cls, name in found if ownership.is_user_code(vars(cls)[name]) and _is_holder(cls)]

    def _modules_named(self, words: Iterable[str]) -> list[Any]:
        return [sys.modules[name] for name in sorted(words) if name in sys.modules]

    def _visit(self, holder: Any) -> list[Any]:
        """Takes what the program names in a module or a class. Returns the modules and classes among that."""
        self._holders[id(holder)] = holder
        words, inner = self._vocabulary.words, []
        for name, value in list(vars(holder).items()):
            if not isinstance(name, str):
                continue
            if name not in words:
                if type(value) in variables.METHODS and any(map(ownership.is_user_code, _functions_of(value))):
                    self._add(holder, name, Evidence.NEARBY)
            elif not _is_module(value):
                self._add(holder, name, Evidence.WRITTEN if name in self._vocabulary.assigned else Evidence.NAMED)
                self._add_switch(holder, name)
                inner += [value] * issubclass(type(value), type)
                if type(value) is types.MethodType:  # `register = _registry.register`
                    self._add_holders_of(value)
            elif _package(_module_name(value)) == _package(_module_name(holder)):
                inner.append(value)
        if not isinstance(holder, type):
            for name in sorted(words.intersection(vars(holder))):
                if Slot(_module_name(holder), "", f"get{name[3:]}", name) not in self.slots:
                    self._follow(vars(holder)[name], None)
            return inner
        hooks = [vars(type(holder)).get(name) for name in ("__new__", "__init__")]
        for base in holder.__mro__:
            for name in sorted({"__init_subclass__"} | words.intersection(vars(base))):
                hooks.append(vars(base).get(name))
        for hook in hooks:
            self._follow(hook, holder)
        return inner + list(holder.__bases__)

    def _add_holders_of(self, method: types.MethodType) -> None:
        module = sys.modules.get(type(method.__self__).__module__)
        for name, value in list(vars(module).items()) if _is_holder(module) else ():
            if value is method.__self__:
                self._add(module, name, Evidence.NAMED if _SETTER.match(method.__name__) else Evidence.NEARBY)

    def _add(self, holder: Any, name: str, evidence: Evidence) -> None:
        value, module = vars(holder)[name], _module_name(holder)
        is_code = (
            isinstance(value, variables.CODE) or hasattr(type(value), "__get__") or type(value) is types.MethodType
        )
        is_assigned = name in self._vocabulary.assigned
        if name in INTERNALS or issubclass(type(value), (logging.Logger, logging.Handler)):
            return
        if _PER_PROCESS.fullmatch(module):
            is_patch = is_assigned and (is_code or type(value) is functools.partial)
            if not (is_patch or (is_code and _holds_user_code(value))):
                return
        elif is_code:
            if evidence < Evidence.WRITTEN and not _holds_user_code(value):
                return
        elif (
            variables.is_dunder(name)
            or (fingerprints.is_cache(name, value) and not is_assigned)
            or (variables.is_constant(value) and evidence < (Evidence.WRITTEN if name[0] == "_" else Evidence.NAMED))
        ):
            return
        slot = Slot(module, holder.__qualname__ if isinstance(holder, type) else "", name)
        self._holders[id(holder)] = holder
        self.slots[slot] = max(evidence, self.slots.get(slot, evidence))

    def _add_switch(self, holder: Any, name: str) -> None:
        module = _module_name(holder)
        if isinstance(holder, type) or _NO_SWITCH.search(name) or (module != "sys" and _PER_PROCESS.fullmatch(module)):
            return
        if name in _OWN_GETTER:
            self.slots[Slot(module, "", name, name)] = Evidence.WRITTEN
        elif (
            len(name) > 4 and name[:3] in ("get", "set") and {f"get{name[3:]}", f"set{name[3:]}"} <= vars(holder).keys()
        ):
            value = (slot := Slot(module, "", f"get{name[3:]}", f"set{name[3:]}")).read()
            if variables.is_plain(value) or type(value).__module__ == "decimal":
                self.slots[slot] = Evidence.WRITTEN

    def _follow(self, value: object, cls: type | None, depth: int = 0) -> None:
        """Takes the variables that a library's function mentions. Only a setter's helpers are read as well."""
        function = _function_in(value)
        if function is None or (function, cls, depth) in self._read:
            return
        self._read.add((function, cls, depth))
        code, module = function.__code__, sys.modules.get(str(function.__globals__.get("__name__")))
        if not _is_holder(module) or _PER_PROCESS.fullmatch(_module_name(module)):
            return
        mentioned = {name for inner in bytecode.nested_code(code) for name in inner.co_names}
        is_setter = bool(_SETTER.match(function.__name__)) or (not depth and _only_stores(code))
        evidence = Evidence.WRITTEN if is_setter else Evidence.NAMED if depth else Evidence.NEARBY
        written = bytecode.globals_written(code) | bytecode.attributes_written(code) if is_setter else frozenset()
        holders = [module, *(cls.__mro__ if cls else ()), *(self._modules_named(mentioned) if is_setter else ())]
        for holder in holders:
            for name in sorted(mentioned.intersection(vars(holder))) if _is_holder(holder) else ():
                member = vars(holder)[name]
                is_fixed = variables.is_constant(member) or isinstance(member, variables.CODE + variables.METHODS)
                if not _is_module(member) and (name in written or not is_fixed):
                    self._add(holder, name, evidence)
                if evidence is Evidence.NEARBY:
                    continue
                if (_is_module(member) or isinstance(member, type)) and not any(member is h for h in holders):
                    holders.append(member)
                elif depth < _DEEPEST_CALL and _package(_module_name(holder)) == _package(_module_name(module)):
                    self._follow(member, holder if isinstance(holder, type) else None, depth + 1)


def _functions_of(value: object) -> Iterable[object]:
    return [value] if type(value) is types.FunctionType else code_refs.code_inside(value)


def _holds_user_code(value: object) -> bool:
    try:
        return type(value) is not types.MethodType and fingerprints.Fingerprinter().describe(value).has_user_code
    except fingerprints.TooLarge:
        return False


def _only_stores(code: types.CodeType) -> bool:
    """Whether a function sets a global without asking what it held, and returns nothing. Lazy set-up asks first."""
    if not bytecode.may_write_globals(code):
        return False
    return bool(bytecode.globals_written(code) - set(code_refs.global_names(code))) and bytecode.returns_nothing(code)
