"""Looks inside any object, and copies it, without running any code of its class.

`getattr`, `iter` and `copy.copy` call the user's methods, which may be slow, have effects, or hide what is stored.
These functions call the methods of the built-in base class instead.
"""

import collections
import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range})

# A subclass comes before its base: an OrderedDict that is filled as a dict loses its order.
_CONTAINERS = (collections.OrderedDict, dict, list, tuple, collections.deque, set, frozenset)


def cached_by_class(function: Function) -> Function:
    """Remembers the answers of a function whose first argument is a class, and keeps its signature for mypy."""
    return cast(Function, functools.lru_cache(maxsize=1024)(function))


def module_of(code: object) -> str:
    """Returns the name of a class's or a function's module. A class without one, as SWIG makes, gets "builtins"."""
    return str(getattr(code, "__module__", "builtins"))


def package_of(code: object) -> str:
    return module_of(code).partition(".")[0]


@cached_by_class
def container_of(cls: type) -> Any:
    """Returns the built-in container that `cls` derives from, or None."""
    return next((base for base in _CONTAINERS if issubclass(cls, base)), None)


@cached_by_class
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base) or base is collections.defaultdict
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def namespace(obj: object) -> dict[str, Any]:
    """Returns `vars(obj)` without calling any `__getattr__`, or an empty dictionary if the object has none."""
    try:
        return object.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _with_slots(obj: object, found: dict[str, Any]) -> dict[str, Any]:
    for name, slot in _slots(type(obj)).items():
        with contextlib.suppress(AttributeError):  # a slot that was never set
            found[name] = slot.__get__(obj)
    return found


def attributes(obj: object) -> dict[str, Any]:
    """Returns a new dictionary of the attributes that the instance itself stores, slots included."""
    return _with_slots(obj, dict(namespace(obj)))


def attribute_state(obj: object) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Returns the attributes in the form of pickle's state: the object's own `__dict__` or None, and its slots."""
    return namespace(obj) if type(obj).__dictoffset__ else None, _with_slots(obj, {})


def set_attributes(obj: object, state: Any) -> None:
    """Restores `attribute_state`, or the state that pickle takes by default."""
    values, slots = state if isinstance(state, tuple) else (state, None)
    if values:
        object.__getattribute__(obj, "__dict__").update(values)
    for name, value in (slots or {}).items():
        put(obj, name, value)


def put(obj: object, name: str, value: object) -> None:
    """Sets an attribute, even of a frozen dataclass or an initialized DataLoader."""
    if slot := _slots(type(obj)).get(name):
        slot.__set__(obj, value)
    else:
        namespace(obj)[name] = value


def elements(obj: object) -> Iterable[Any]:
    """Iterates over the elements of a container, or the values of a dictionary. Other objects have none."""
    base = container_of(type(obj))
    return () if base is None else base.values(obj) if issubclass(base, dict) else base.__iter__(obj)


def contents(obj: object) -> list[Any]:
    return list(elements(obj))


def blank(obj: Any, elements: Iterable[Any] = (), cls: Any = None) -> Any:
    """Returns an empty object of the same class, or of the subclass `cls`. Raises TypeError if its state is in C.

    A tuple or a frozenset cannot be filled later, so it takes its `elements` here.
    """
    cls = cls or type(obj)
    base = container_of(cls)
    if base in (tuple, frozenset):
        # The result types of torch.max and its kin refuse tuple.__new__.
        return cls(elements) if hasattr(cls, "n_sequence_fields") else base.__new__(cls, elements)
    new = (base or (types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object)).__new__(cls)
    if base is collections.deque:
        collections.deque.__init__(new, (), obj.maxlen)
    if namespace(obj) is obj:  # the `self.__dict__ = self` idiom
        object.__setattr__(new, "__dict__", new)
    return new


def fill(new: Any, model: Any, elements: Iterable[Any]) -> None:
    """Makes `elements` the contents of the container `new`. A dictionary takes its keys from `model`."""
    base = container_of(type(new))
    if base in (None, tuple, frozenset):
        return
    base.clear(new)
    if issubclass(base, dict):
        for key, value in zip(base.keys(model), elements, strict=True):
            base.__setitem__(new, key, value)
    elif base is set:
        set.update(new, elements)
    else:
        base.extend(new, elements)


def holding(obj: Any, elements: list[Any], cls: Any = None) -> Any:
    """Returns a shallow copy of a container, with other elements."""
    new = blank(obj, elements, cls)
    fill(new, obj, elements)
    if namespace(obj) is not obj:  # with `self.__dict__ = self`, the elements are the attributes
        for name, value in attributes(obj).items():
            put(new, name, value)
    return new


def duplicate(obj: Any, **changes: object) -> Any:
    """Returns a shallow copy, with some attributes replaced."""
    new = holding(obj, contents(obj))
    for name, value in changes.items():
        put(new, name, value)
    return new


def instances(cls: object, candidates: list[Any]) -> list[Any]:
    """Returns the candidates that are instances of `cls`. It is quick enough for all of `gc.get_objects()`."""
    kinds = {kind for kind in set(map(type, candidates)) if cls in kind.__mro__}
    return list(itertools.compress(candidates, map(kinds.__contains__, map(type, candidates)))) if kinds else []


def comes_from(obj: object, package: str, *names: str) -> bool:
    """Whether the object's class or a base is from `package` and has one of `names`, without importing the package."""
    return any(base.__name__ in names and package_of(base) == package for base in type(obj).__mro__)
