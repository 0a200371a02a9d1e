"""Puts the globals and class attributes that arrive in their places, and fetches those that a message left out."""

import dataclasses
import importlib
import logging
import pickle
import secrets
import sys
import types
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any, NamedTuple

from torchferry import _context
from torchferry._devices import rng
from torchferry._graph import digest, ownership, search, variables
from torchferry._graph.variables import Holder, Key
from torchferry._pickling import unpack_context
from torchferry._util import objects

_MISSING = object()


class Root(NamedTuple):
    """A global, or with an empty name a module, that stands for all that its value's code reaches."""

    module: str
    name: str
    #: Whether it is reached from code that crosses by name.
    by_name: bool = True


@dataclasses.dataclass(frozen=True)
class RootState:
    """A parent's answer to `fetch`. Packing it sends what `root` reaches."""

    root: Root
    #: Whether every value is wanted, as in a launch. Otherwise the drop-ins' rule holds.
    everything: bool


class _Delivered:
    """Remembers which of the sender's variables have arrived in this process."""

    def __init__(self) -> None:
        #: What each variable was when the parent or the script's top level last set it.
        self.inherited: dict[Key, object] = {}
        #: The variables that the parent has set, with what they held before.
        self.replaced: dict[Key, object] = {}
        #: Those that this worker's code changes, which the parent's values must not replace.
        self.own: set[Key] = set()
        #: The version of each root's state that is here.
        self.fetched: dict[Root, int] = {}
        self.is_rank = False
        #: In a rank: the globals that exist only because the parent has sent them, with their namespaces.
        self.created: dict[Key, dict[str, Any]] = {}
        #: The names in `sys.modules` that are already those of sent modules.
        self.modules = {"__main__"}


def _delivered() -> _Delivered:
    return _context.process.state(_Delivered)


def adopt(values: dict[str, Any]) -> None:
    """Records the globals that a new worker starts with."""
    _delivered().inherited.update({(id(values), name): value for name, value in values.items()})


def forget() -> None:
    _context.process.reset(_Delivered)


def after_fork() -> None:
    """Notes that this worker is a fork, whose modules are the caller's already."""
    forget()
    _delivered().modules.update(ownership.user_modules())
    for module in (sys.modules["__main__"], *ownership.user_modules().values()):
        adopt(vars(module))


def is_inherited(values: dict[str, Any], name: str) -> bool:
    return _delivered().inherited.get((id(values), name), _MISSING) is values[name]


def is_replaceable(value: object) -> bool:
    """Whether a running worker is given a new one. It may have filled a list or a dictionary that it was given."""
    return variables.is_constant(value) or isinstance(value, (*variables.CODE, tuple))


def _holder(owner: Any) -> tuple[Holder, Mapping[str, object]]:
    return vars(owner) if issubclass(type(owner), types.ModuleType) else owner, vars(owner)


def deliver(owner: Any, name: str, value: object, sender: int = 0, once: bool = False) -> None:
    """Sets a variable. After the start, a message must not undo what a pool's initializer has set up or filled.

    Args:
        owner: The module, class or function.
        name: The variable's name.
        value: Its value in the sender.
        sender: The process that wants it to replace what an import has made, or 0.
        once: Whether a running worker keeps the first value that it was sent.
    """
    (holder, values), delivered = _holder(owner), _delivered()
    key, before = (id(holder), name), values.get(name, _MISSING)
    if before is not _MISSING and not unpack_context.current().route.starts:
        is_first = key not in delivered.replaced
        if key in delivered.own or delivered.inherited.get(key, before) is not before:
            return
        if not (sender in _context.process.ancestors if is_first else not once and is_replaceable(value)):
            return
    variables.assign(holder, name, value)
    is_private = isinstance(holder, dict) and sys.modules.get(owner.__name__) is not owner
    if _context.process.ancestors and not is_private:
        delivered.inherited[key] = value
        if before is _MISSING and delivered.is_rank and isinstance(holder, dict):
            delivered.created[key] = holder
        # A rank never takes its own value back, and holding it would keep a second model in memory.
        delivered.replaced.setdefault(key, _MISSING if delivered.is_rank else before)


def keep_own(owner: Any, name: str, sender: int) -> None:
    """From now on this worker has its own value, also if a task that only reads it was given the parent's."""
    (holder, values), delivered = _holder(owner), _delivered()
    key = id(holder), name
    if sender in _context.process.ancestors and key not in delivered.own:
        delivered.own.add(key)
        if _context.process.is_fork_of_caller:  # or all workers would draw the same numbers
            for generator in search.find(values.get(name), rng.makes_generators):
                rng.reseed(generator, secrets.randbits(63))
        if key in delivered.replaced and not delivered.is_rank and delivered.inherited[key] is values.get(name):
            before = delivered.replaced[key]
            delattr(owner, name) if before is _MISSING else variables.assign(holder, name, before)


def remove_others(owner: Any, names: Collection[str]) -> None:
    """Deletes the variables that the sender has deleted."""
    holder, _ = _holder(owner)
    for variable in variables.of_module(holder) if isinstance(holder, dict) else variables.of_class(owner):
        if variable.name not in names:
            delattr(owner, variable.name)


def _withdraw(keys: Iterable[Key]) -> None:
    delivered = _delivered()
    for key in list(keys):
        delivered.created.pop(key).pop(key[1], None)
        delivered.inherited.pop(key, None)


def withdraw_data(needed: Container[Key]) -> None:
    """After a call: frees the globals that it was sent. Code and constants stay, for hooks that it has left."""
    created = _delivered().created
    stays = (*variables.CODE, *objects.SCALARS)
    _withdraw(key for key, values in created.items() if key not in needed and not isinstance(values.get(key[1]), stays))


def withdraw_value(value: object) -> None:
    _withdraw(key for key, values in _delivered().created.items() if values.get(key[1]) is value)


def withdraw_names(values: dict[str, Any], names: Collection[str]) -> None:
    """Deletes the globals that the parent has deleted."""
    _withdraw({(id(values), name) for name in names} & _delivered().created.keys())
    for name in names if _context.process.is_fork_of_caller else ():
        values.pop(name, None)


def become_rank() -> None:
    _delivered().is_rank = True


def mark_fetched(root: Root, version: int) -> None:
    _delivered().fetched[root] = version


def fetch(root: Root, version: int, sources: tuple[int, ...]) -> None:
    """Asks the first of `sources` that is above this process for the state of `root`, unless that is here."""
    process, delivered = _context.process, _delivered()
    source = next((pid for pid in sources if pid in process.ancestors), None)
    if source is not None and process.parent is not None and delivered.fetched.get(root, -1) < version:
        mark_fetched(root, version)
        try:
            process.parent.ask(source, RootState, (root, delivered.is_rank))
        except pickle.PicklingError as error:  # a pool's worker that raised while reading a task would leave it hanging
            logging.getLogger("torchferry").error("The globals of %s.%s did not arrive. %s", *root[:2], error)


def keep_module(name: str) -> None:
    """Has a module that is about to arrive fill the one that is here, whose globals existing functions use."""
    _delivered().modules.add(name)


def make_module(name: str, attributes: dict[str, object], public: bool) -> types.ModuleType:
    made = _delivered().modules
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


def module_or_copy(name: str, digests: dict[str, int | None]) -> types.ModuleType:
    """For `loads`, which changes no module: the module if its globals have these digests, or else a private copy."""
    module, copies = importlib.import_module(name), unpack_context.current().prelude
    values = objects.namespace(module)
    if all(found and key in values and digest.of(values[key]) == found for key, found in digests.items()):
        return module
    if ("copy", name) not in copies:
        copies["copy", name] = make_module(name, values, public=False)
    copy: types.ModuleType = copies["copy", name]
    return copy


def deliver_to_copy(module: str, name: str, value: object) -> None:
    if copy := unpack_context.current().prelude.get(("copy", module)):
        setattr(copy, name, value)
