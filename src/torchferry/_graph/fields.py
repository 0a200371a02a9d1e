"""Reads and assigns the field defaults of a dataclass, a named tuple, an attrs class or a pydantic model.

Assigning the class attribute does not change such a default, and some of these classes have no such attribute. The
library has copied the value into its table of fields, and from there into a generated constructor or a validator.
"""

import importlib
import sys
import types
import typing
from typing import Any

from torchferry._graph import code_refs, ownership
from torchferry._util import objects
from torchferry._util.walk import Walk, named

#: The class attributes that hold an object for each field. The last one is what counts if a class has several.
_TABLES = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__", "__private_attributes__")


def tables(cls: type) -> list[Any]:
    return [vars(cls)[name] for name in _TABLES if name in vars(cls)]


def _declarations(cls: type) -> list[tuple[str, Any]]:
    listed = (t.items() if isinstance(t, dict) else ((each.name, each) for each in t) for t in tables(cls))
    return [entry for entries in listed for entry in entries]


def is_generated_constructor(member: object) -> bool:
    function = member.__func__ if type(member) is staticmethod else member
    if type(function) is not types.FunctionType:
        return False
    return function.__name__ in ("__init__", "__new__") and function.__code__.co_filename.startswith("<")


def _constructor(cls: type) -> Any:
    name = "__new__" if issubclass(cls, tuple) else "__init__"
    return getattr(cls, name) if is_generated_constructor(vars(cls).get(name)) else None


def _positional(constructor: types.FunctionType) -> dict[str, object]:
    code, given = constructor.__code__, constructor.__defaults__ or ()
    return dict(zip(code.co_varnames[code.co_argcount - len(given) : code.co_argcount], given, strict=False))


def _parameter(name: str, declaration: object) -> str:
    """attrs takes a field `_size` through a parameter `size`."""
    return getattr(declaration, "alias", None) or name


@objects.cached_by_class
def declared_by(cls: type) -> dict[str, type]:
    """Returns the fields that the user's code has declared, each with the class whose body has done so."""
    found: dict[str, type] = {}
    for base in reversed(cls.__mro__):
        is_named_tuple = issubclass(base, tuple) and "_field_defaults" in vars(base)
        names = vars(base)["_fields"] if is_named_tuple else [name for name, _ in _declarations(base)]
        annotated = code_refs.annotations_of(base) if names else {}
        found |= {name: base for name in names if name in annotated or name not in found}
    return {name: base for name, base in found.items() if ownership.is_user_code(base)}


def defaults(cls: type) -> dict[str, object]:
    """Returns what an instance gets for each of the user's fields that its constructor is not given."""
    if not (tables(cls) or issubclass(cls, tuple)):
        return {}
    names, declarations, constructor = declared_by(cls), dict(_declarations(cls)), _constructor(cls)
    found = {name: each.default for name, each in declarations.items() if name in names}
    if constructor is not None:
        given = _positional(constructor) | (constructor.__kwdefaults__ or {})
        found |= {name: given[key] for name in names if (key := _parameter(name, declarations.get(name))) in given}
    return {name: value for name, value in found.items() if not _is_marker(value)}


def _is_marker(value: object) -> bool:
    """Whether it stands for "no default" or for a factory. pydantic also has types for real values, such as URLs."""
    core = sys.modules.get("pydantic_core")
    is_undefined = core is not None and value is core.PydanticUndefined
    return is_undefined or objects.package_of(type(value)) in ("dataclasses", "attr")


def set_default(cls: type, name: str, value: object) -> None:
    declarations = [each for key, each in _declarations(cls) if key == name]
    for each in declarations:
        object.__setattr__(each, "default", value)  # attrs freezes its own.
    if (constructor := _constructor(cls)) is not None:
        key, code = _parameter(name, next(iter(declarations), None)), constructor.__code__
        if key in (positional := code.co_varnames[: code.co_argcount]):
            # The caller may have given more parameters a default. Those that are still None here arrive later.
            given = _positional(constructor) | {key: value}
            constructor.__defaults__ = tuple(map(given.get, positional[min(map(positional.index, given)) :]))
        elif key in (constructor.__kwdefaults__ or ()):
            constructor.__kwdefaults__[key] = value


def is_validated(cls: type) -> bool:
    return "__pydantic_fields__" in vars(cls)


def rebuild_validators(cls: Any, inside: tuple[type, ...] = ()) -> None:
    """Has pydantic take up a new default. The validator of a model includes those of the models in its fields."""
    if hasattr(cls, "model_rebuild"):
        cls.model_rebuild(force=True, raise_errors=False)
    elif is_validated(cls):
        importlib.import_module("pydantic.dataclasses").rebuild_dataclass(cls, force=True, raise_errors=False)
    for outer in filter(is_validated, ownership.user_classes()):
        annotations = [each.annotation for each in vars(outer)["__pydantic_fields__"].values()]
        mentioned = Walk(named(annotations), typing.get_args)
        if outer is not cls and outer not in inside and any(each is cls for each in mentioned):
            rebuild_validators(outer, (*inside, cls))
