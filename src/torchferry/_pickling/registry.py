"""The table of adapters: which function takes apart the objects of which type."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from torchferry import _context
from torchferry._pickling.pack_context import Call, PackContext, Reduced
from torchferry._util.objects import module_of

Reducer = Callable[[Any, PackContext], Reduced]
R = TypeVar("R", bound=Reducer)

PICKLE_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__")


def every(obj: object) -> bool:
    return True


@dataclasses.dataclass(frozen=True)
class Adapter:
    reduce: Reducer
    #: Whether it also takes subclasses that have a `__reduce__` or `__getstate__` of their own.
    always: bool = False
    #: Says of an object whether a fork of this process needs it renewed too. With None, the fork's own copy is exact.
    in_forks: Callable[[Any], bool] | None = every


class Registrations(dict[type | str, Callable[[Any], Reduced]]):
    """The reducers that users have registered in this process, by class or by name. They come before all else."""


def _registrations(ctx: PackContext) -> list[Call]:
    return [Call(register, *entry) for entry in _context.process.state(Registrations).items()]


#: Built-in adapters, by `type_name`, so that none has to import its library.
ADAPTERS: dict[str, Adapter] = {}
#: Asked about `size` bytes at `address` that an array or a storage does not own, such as those of a mapped file.
#: The answer arrives as a memoryview of them.
BUFFER_REDUCERS: list[Callable[[object, int, int, PackContext], Call | None]] = []
#: Asked at each start for what code reaches without being handed it, such as a tracker's active run.
AMBIENT: list[Callable[[PackContext], list[Any]]] = [_registrations]
#: Reducers for the wrapper functions that libraries make, by the module that holds their code.
WRAPPERS: dict[str, Reducer] = {}
_DEFERRED: dict[str, tuple[str, ...]] = {
    "torch": (f"{__package__}.tensors", f"{__package__}.storages", f"{__package__}.models"),
    "numpy": (f"{__package__}.arrays",),
}


def type_name(cls: type) -> str:
    return f"{module_of(cls)}.{cls.__qualname__}"


def adapter(*names: str, always: bool = False, in_forks: Callable[[Any], bool] | None = every) -> Callable[[R], R]:
    """Makes the decorated function the reducer of the named types and of their subclasses."""

    def add(reduce: R) -> R:
        ADAPTERS.update(dict.fromkeys(names, Adapter(reduce, always, in_forks)))
        return reduce

    return add


def defer(package: str, *modules: str) -> None:
    """Has `modules`, which add adapters, imported when the first type from `package` is looked up."""
    _DEFERRED[package] = (*_DEFERRED.get(package, ()), *modules)


def import_adapters(package: str) -> None:
    for module in _DEFERRED.get(package, ()):
        importlib.import_module(module)


def reduce_buffer(owner: object, address: int, size: int, ctx: PackContext) -> Call | None:
    return next(filter(None, (ask(owner, address, size, ctx) for ask in BUFFER_REDUCERS)), None)


def register(cls: type | str, reducer: Callable[[Any], Reduced]) -> None:
    """Has objects of `cls`, and of its subclasses, cross as `reducer` says.

    It comes before the class's own `__reduce__` and before torchferry's adapters. Plain `pickle` is not affected.
    Workers inherit what is registered when they start.

    Example:
        ```python
        class Client:
            def __init__(self, url):
                self.url = url


        torchferry.register(Client, lambda client: (Client, (client.url,)))  # each worker connects for itself
        ```

    Args:
        cls: A class, or its name as `"module.ClassName"`, which saves importing it.
        reducer: Takes an object, and returns what `__reduce__` would, such as `(function, arguments)`.
            It raises `torchferry.Refusal` for an object that must not cross.

    Raises:
        TypeError: If `cls` is neither a class nor a string, or `reducer` is not callable.
    """
    if not isinstance(cls, (type, str)):
        raise TypeError(f"register() takes a class or its dotted name, not an instance of {type(cls).__name__}")
    if not callable(reducer):
        raise TypeError(f"the reducer must be callable, not an instance of {type(reducer).__name__}")
    _context.process.state(Registrations)[cls] = reducer


def without_context(reduce: Callable[[Any], Reduced]) -> Reducer:
    """Makes a `Reducer` of one that takes only the object, as those of users and of other libraries do."""
    return lambda obj, ctx: reduce(obj)


def find_registered(cls: type) -> Reducer | None:
    registered = _context.process.state(Registrations)
    for base in cls.__mro__ if registered else ():
        if (found := registered.get(base, registered.get(type_name(base)))) is not None:
            return without_context(found)
    return None


def find(cls: type) -> Reducer | None:
    return found.reduce if (found := find_adapter(cls)) else None


def find_adapter(cls: type) -> Adapter | None:
    """The adapter of the nearest base that has one, unless a nearer class has a pickling method of its own."""
    pickles_itself = False
    for base in cls.__mro__:
        name = type_name(base)
        import_adapters(name.partition(".")[0])
        found = ADAPTERS.get(name)
        if found is not None and (found.always or not pickles_itself):
            return found
        pickles_itself = pickles_itself or any(method in vars(base) for method in PICKLE_METHODS)
    return None


def inherits(cls: type, base: type, *methods: str) -> bool:
    """Whether `cls` is pickled as `base` is, in all of `methods` or else in every method that pickle calls."""
    return all(getattr(cls, method, None) is getattr(base, method, None) for method in methods or PICKLE_METHODS)
