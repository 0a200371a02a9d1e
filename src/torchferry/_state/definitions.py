"""Makes sure that a function or a class that crosses by name is the caller's.

A rank that imports a module usually gets the same definitions as the caller. But an `if` may choose another `def` now
that a checkpoint exists, and `Enum("Label", list(names))` numbers a set in another order in each process. Sending all
code by value would cure that, at the price of time, and of the rank's own objects being instances of other classes.

So each name crosses with a small *signature* of what it stands for. A rank that finds another asks for the caller's
definition, and puts it under that name. A definition that the top level has chosen by the rank stays.
"""

import dataclasses
import enum
import importlib
import sys
import types
from typing import Any

from torchferry import _context
from torchferry._compat import python_pickling
from torchferry._graph import code_refs, digest, ownership, variables
from torchferry._pickling import names, registry
from torchferry._pickling.pack_context import Call, PackContext, Reduced, identity
from torchferry._state.inference import per_rank
from torchferry._util import objects
from torchferry._util.walk import Walk


def checked_load(module: str, qualname: str) -> Call:
    """Arrives as what `qualname` names in the user's module, once that is what it names here."""
    return Call(_load, module, qualname, _signature(_stored(sys.modules[module], qualname)))


def checked_together(defined: list[variables.Variable]) -> Call:
    """Does that for many. A large package has thousands, and a call for each would take long to pickle."""
    return Call(_check_all, [(each.module, each.qualname, _signature(each.value)) for each in defined])


def _stored(module: object, qualname: str) -> Any:
    """Unlike `names.resolve`, this leaves a `classmethod` as it is. It returns None for a name that is not there."""
    found = module
    for name in qualname.split("."):
        found = (vars(found) if issubclass(type(found), type) else objects.namespace(found)).get(name)
    return found


def _signature(value: Any) -> object:
    """A class's methods and attributes are variables of their own, and so are no part of its signature."""
    if issubclass(type(value), type):
        bases = [digest.name_of(base) for cls in _lineage(value) for base in cls.__bases__]
        if not issubclass(value, enum.Enum):
            return digest.name_of(value), bases
        members = {name: python_pickling.enum_parts(member)[2] for name, member in value.__members__.items()}
        return digest.name_of(value), bases, digest.of(members)
    if type(value) is types.FunctionType:
        *_, innermost = Walk({"": value}, _wrapped) if vars(value) else [value]
        return digest.name_of(innermost), innermost.__code__.co_firstlineno
    return list(map(_signature, code_refs.code_inside(value))) if type(value) in variables.METHODS else None


def _lineage(cls: type) -> list[type]:
    return list(filter(ownership.is_user_code, cls.__mro__))


def _wrapped(function: types.FunctionType) -> list[object]:
    return [inner] if type(inner := vars(function).get("__wrapped__")) is types.FunctionType else []


def _load(module: str, qualname: str, signature: object) -> Any:
    _check_all([(module, qualname, signature)])
    return names.load(module, qualname)


def _check_all(expected: list[tuple[str, str, object]]) -> None:
    modules = {module: importlib.import_module(module) for module in dict.fromkeys(each[0] for each in expected)}
    for module, qualname, signature in expected:
        if signature is not None and _signature(_stored(modules[module], qualname)) != signature:
            _replace(modules[module], module, qualname)


def _replace(imported: types.ModuleType, module: str, qualname: str) -> None:
    process, holders = _context.process, per_rank.holders(module, qualname)
    if process.parent is None or any([] in per_rank.own_parts(*each) for each in holders):
        return
    # A method needs its class, which this import may not have made at all.
    path = next((path for _, path in holders if _stored(imported, path) is None), qualname)
    *_, definition = process.parent.ask(process.ancestors[0], _Definition, (module, path))
    owner, _, name = path.rpartition(".")
    variables.assign(_stored(imported, owner) if owner else vars(imported), name, definition)


@dataclasses.dataclass(frozen=True)
class _Definition:
    """The caller's answer to a rank. It arrives as a list that ends with the definition."""

    module: str
    qualname: str


@registry.adapter(f"{__name__}._Definition")
def reduce_definition(wanted: _Definition, ctx: PackContext) -> Reduced:
    value, known = _stored(sys.modules[wanted.module], wanted.qualname), ctx.state(names.Names)

    def parts(code: object) -> list[object]:
        """Returns the methods and the nested classes, whose names would lead to the rank's own."""
        inside = (each for each in code_refs.code_inside(code) if isinstance(each, (type, *variables.METHODS)))
        prefix = f"{wanted.qualname}."
        return [each for each in inside if f"{getattr(each, '__qualname__', wanted.qualname)}.".startswith(prefix)]

    known.by_value.update(map(id, Walk({"": value}, parts)))
    bases = [(cls, cls.__module__, cls.__qualname__) for cls in _lineage(value)] if isinstance(value, type) else []
    first = [checked_load(*base[1:]) for base in reversed(bases) if known.by_name(*base) is not None]
    return identity, ([*first, value],)
