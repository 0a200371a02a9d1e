"""What the user's own methods do with an object's attributes, as far as the names in their code tell."""

import inspect
import types

from torchferry._compat import bytecode
from torchferry._graph import code_refs, ownership
from torchferry._util import objects

_COLLECTIVES = ("all_gather", "all_reduce", "gather_object", "gather_all", "gather_for_metrics")


def calls_collective(code: types.CodeType) -> bool:
    words = code_refs.words(code)
    return any(word.startswith(_COLLECTIVES) for word in words) or {"torchferry", "gather"} <= words


def _methods(cls: type) -> list[types.CodeType]:
    members = [member for base in filter(ownership.is_user_code, cls.__mro__) for member in vars(base).values()]
    members += [
        inner for each in members if type(each) is not types.FunctionType for inner in code_refs.code_inside(each)
    ]
    functions = (inspect.unwrap(each) for each in members if type(each) is types.FunctionType)
    return [each.__code__ for each in functions if type(each) is types.FunctionType]


@objects.cached_by_class
def mentioned(cls: type) -> frozenset[str]:
    """The names in the methods and the annotations of the user's classes among these bases. Empty for a library's."""
    fields = ({"__class__", *code_refs.annotations_of(base)} for base in filter(ownership.is_user_code, cls.__mro__))
    return frozenset().union(*fields, *map(code_refs.words, _methods(cls)))


@objects.cached_by_class
def joined(cls: type) -> frozenset[str]:
    """The attributes that a method reads, without adding to them, where it also calls a collective."""
    readers = (code for code in _methods(cls) if {"append", "extend"}.isdisjoint(code_refs.words(code)))
    return frozenset().union(
        *(code_refs.words(code) - bytecode.attributes_written(code) for code in filter(calls_collective, readers))
    )
