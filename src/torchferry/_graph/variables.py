"""The places where code keeps values: a module's globals, a class's attributes, a function's defaults and closure."""

import abc
import enum
import itertools
import logging
import pathlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchferry._compat import caches, raw_memory
from torchferry._compat.python_pickling import INTERNALS
from torchferry._graph import code_refs, fields, ownership, search
from torchferry._util import objects
from torchferry._util.walk import Walk

#: The id of a holder, and a name in it.
Key = tuple[int, str]
#: A module's dictionary, a class or a function.
Holder = dict[str, Any] | type | types.FunctionType

IDENTITY = ("__name__", "__package__", "__path__", "__file__")
#: What the import system keeps among a module's globals.
MACHINERY = frozenset({*IDENTITY, "__builtins__", "__loader__", "__spec__", "__cached__", "__warningregistry__"})
METHODS = (types.FunctionType, classmethod, staticmethod, property)
CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_CONTAINERS = (dict, list, tuple, set, frozenset)
_VALUES_OF_TORCH = {("torch", "dtype"), ("torch", "device"), ("torch", "Size")}
_LOOKED_AT = 1000


class Variable(NamedTuple):
    holder: Holder
    #: A variable of a function's closure, and the default of a class's field, are written as "<name>".
    name: str
    value: Any

    @property
    def key(self) -> Key:
        return id(self.holder), self.name

    @property
    def field(self) -> str | None:
        return self.name[1:-1] if isinstance(self.holder, type) and self.name.startswith("<") else None

    @property
    def _definition(self) -> Any:
        """The class or the function in whose text the variable stands. A field may be that of a base class."""
        return fields.declared_by(self.holder).get(self.field, self.holder) if self.field else self.holder  # type: ignore[arg-type]

    @property
    def module(self) -> str:
        name = self.holder.get("__name__") if isinstance(self.holder, dict) else objects.module_of(self._definition)
        return "__main__" if name in ownership.MAIN_NAMES else str(name)

    @property
    def qualname(self) -> str:
        if isinstance(self.holder, dict):
            return self.name
        return f"{self._definition.__qualname__}.{self.field or self.name}"

    def __str__(self) -> str:
        return f"{self.module}.{self.qualname}".removeprefix("__main__.")


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_constant(value: object) -> bool:
    cls = type(value)
    return cls in objects.SCALARS or issubclass(cls, pathlib.PurePath)


@objects.cached_by_class
def is_value(cls: type) -> bool:
    """Whether the identity of an instance means nothing, as that of a number or a `torch.dtype` does."""
    return cls in objects.SCALARS or (objects.module_of(cls), cls.__name__) in _VALUES_OF_TORCH


def is_plain(value: object) -> bool:
    """Whether it is a constant, or built-in containers around constants."""
    if is_constant(value) or _is_flat(value):
        return True
    met = search.Search(lambda cls: None if cls in _CONTAINERS else search.nothing).levels([value])
    return all(cls in _CONTAINERS or issubclass(cls, pathlib.PurePath) for classes in met for cls in classes)


def _is_flat(value: Any) -> bool:
    """Whether it is a tuple of scalars. Most functions have one for their defaults, and a search would be slow."""
    return type(value) is tuple and objects.SCALARS.issuperset(map(type, value))


def nearest(value: object) -> Iterator[Any]:
    """`value` and the first objects that it holds, without going into code."""

    def parts(part: object) -> Iterator[object]:
        held = () if issubclass(type(part), CODE) else (objects.attributes(part).values(), objects.elements(part))
        return itertools.islice(itertools.chain(*held), _LOOKED_AT)

    return itertools.islice(Walk({"": value}, parts), _LOOKED_AT)


def has_address(value: object) -> bool:
    """Whether it is an address in this process, or has an object that keeps one to hand to native code."""
    if _is_flat(value) or issubclass(type(value), logging.Logger):  # Most modules have a logger, which leads to all.
        return False
    near = [part for part in nearest(value) if not issubclass(type(part), CODE)]
    owners = (
        p for p in near if type(p) is types.SimpleNamespace or hasattr(type(p), "__del__") or ownership.is_user_code(p)
    )
    held = {each for part in owners for each in objects.attributes(part).values() if type(each) is int}
    return raw_memory.is_address(value) or any(map(raw_memory.is_address, held - set(map(id, near))))


def of_module(values: dict[str, Any]) -> list[Variable]:
    """A package has its loaded submodules as attributes, whoever imported them. Those are left out."""
    own = f"{values.get('__name__')}."
    return [
        Variable(values, name, value)
        for name, value in list(values.items())
        if isinstance(name, str) and not is_dunder(name)
        if not (issubclass(type(value), types.ModuleType) and objects.namespace(value).get("__name__") == own + name)
    ]


def of_class(cls: type) -> list[Variable]:
    """Its methods and data. Descriptors, and the objects that a library's metaclass has made, belong to the class."""
    maker = type(cls)
    is_managed = maker not in (type, abc.ABCMeta) and not ownership.is_user_code(maker)

    def is_data(name: str, value: object) -> bool:
        if is_dunder(name) or name in INTERNALS or hasattr(type(value), "__get__") or issubclass(cls, enum.Enum):
            return False
        return name != "_fields_" and (not is_managed or is_plain(value) or ownership.is_user_code(value))

    members = list(vars(cls).items())
    methods = (*METHODS, caches.Cache)
    return [Variable(cls, name, value) for name, value in members if type(value) in methods or is_data(name, value)]


def of_fields(cls: type) -> list[Variable]:
    return [Variable(cls, f"<{name}>", value) for name, value in fields.defaults(cls).items()]


def of_function(function: types.FunctionType) -> list[Variable]:
    """The defaults of a generated constructor are left to `of_fields`, since each may or may not be a rank's own."""
    defaults = () if fields.is_generated_constructor(function) else _DEFAULTS
    found = {name: value for name in defaults if (value := getattr(function, name))}
    found |= {name: value for name, value in vars(function).items() if not is_dunder(name)}
    found |= {f"<{name}>": v for name, v in code_refs.cell_values(function).items() if not isinstance(v, CODE)}
    return [Variable(function, name, value) for name, value in found.items()]


def assign(holder: Holder, name: str, value: object) -> None:
    if isinstance(holder, dict):
        holder[name] = value
    elif isinstance(holder, type):
        type.__setattr__(holder, name, value) if ownership.is_user_code(type(holder)) else setattr(holder, name, value)
    elif not name.startswith("<"):
        setattr(holder, name, value)
    elif name[1:-1] in (names := holder.__code__.co_freevars):
        holder.__closure__[names.index(name[1:-1])].cell_contents = value  # type: ignore[index]


def is_as_defined(variable: Variable) -> bool:
    """Whether it holds the very class or `def` that its module makes under that name."""
    value = variable.value
    if type(value) in (classmethod, staticmethod, property):
        parts = filter(None, code_refs.code_inside(value))
        return all(is_as_defined(variable._replace(value=part)) for part in parts)
    if type(value) is types.FunctionType:
        is_own = (
            value.__code__.co_name == variable.name and Variable(value.__globals__, "", None).module == variable.module
        )
        return is_own and value.__qualname__ == variable.qualname
    is_class = issubclass(type(value), type)
    return is_class and (Variable(value, "", None).module, value.__qualname__) == (variable.module, variable.qualname)


def is_decorated(variable: Variable) -> bool:
    """Whether it holds what a decorator has made of a `def`: a wrapper function, a compiled kernel, a command."""
    value = variable.value
    if type(value) in (classmethod, staticmethod, property):
        return any(is_decorated(variable._replace(value=part)) for part in code_refs.code_inside(value))
    if type(value) is types.FunctionType:
        is_generated = isinstance(variable.holder, type) and not ownership.is_user_code(value)
        return is_generated or value.__name__ == variable.name
    inner = (part for part in objects.namespace(value).values() if type(part) is types.FunctionType)
    is_wrapper = not isinstance(value, CODE) and not ownership.is_user_code(value)
    return is_wrapper and any(is_as_defined(variable._replace(value=part)) for part in inner)
