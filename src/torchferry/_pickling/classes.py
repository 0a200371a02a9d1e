"""Classes by value.

A class is made empty, without running its metaclass or `__init_subclass__`, and then given the attributes that those
left on the original. Each has a token, so a process that meets it again uses the class that it has, and only
updates its attributes. The process that defined the class never takes another's.
"""

import abc
import contextlib
import enum
import inspect
import os
import sys
import threading
import types
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

from torchferry import _context
from torchferry._compat import python_pickling
from torchferry._compat.python_pickling import INTERNALS
from torchferry._graph import code_refs, digest, ownership, variables
from torchferry._pickling import functions, names
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Route, Use, filled
from torchferry._pickling.registry import adapter
from torchferry._util import collection
from torchferry._util.objects import module_of

#: The process that first sent the class, and a text that no other class has.
Token = tuple[int, str]

_BUILTIN = {cls: name for name, cls in vars(types).items() if isinstance(cls, type) and module_of(cls) == "builtins"}
_INITIAL = ("__module__", "__slots__", "__doc__", "__orig_bases__", "_type_", "_length_", "__class__")


class _SentClasses:
    """Remembers the classes that this process has sent or received by value."""

    def __init__(self) -> None:
        self.tokens: weakref.WeakKeyDictionary[type, Token] = weakref.WeakKeyDictionary()
        self.classes: weakref.WeakValueDictionary[Token, type] = weakref.WeakValueDictionary()
        self.unfilled: weakref.WeakSet[type] = weakref.WeakSet()
        #: For each class that was received, the digests of the attributes that it last came with.
        self.digests: weakref.WeakKeyDictionary[type, dict[str, int | None]] = weakref.WeakKeyDictionary()
        #: An instance can still be in a queue when the worker that sent it, and all else that held its class, has gone.
        self.in_messages: set[type] = set()
        self.lock = threading.RLock()
        #: The process of which this one is a fork, if it is one.
        self.forked_from: int | None = None


def _sent() -> _SentClasses:
    return _context.process.state(_SentClasses)


def forget_received() -> None:
    """Has the next payload make its classes anew, so that it does not change those of the earlier ones."""
    _context.process.reset(_SentClasses)


def token_of(cls: type) -> Token:
    with _sent().lock:
        if (token := _sent().tokens.get(cls)) is None:
            # Listing all classes would take the caller longer than a fork does. So it has given no token to one that
            # only a library holds, but it can find that class again by its address.
            if (caller := _sent().forked_from) and collection.is_inherited_class(cls):
                token = caller, _address(cls)
            else:
                token = os.getpid(), uuid.uuid4().hex
        _sent().tokens[cls], _sent().classes[token] = token, cls
    return token


def _address(cls: type) -> str:
    return f"{module_of(cls)}.{cls.__qualname__} at {id(cls)}"


def known_token(cls: type) -> Token | None:
    return _sent().tokens.get(cls)


def with_token(token: Token) -> type | None:
    if token not in _sent().classes and token[0] == os.getpid():
        address = token[1].rpartition(" at ")[2]
        for cls in (cls for cls in ownership.all_classes() if str(id(cls)) == address and _address(cls) == token[1]):
            _sent().classes[token] = cls
            _sent().tokens.setdefault(cls, token)
    return _sent().classes.get(token)


def after_fork() -> None:
    """In a worker that is a fork: its classes take the attributes that arrive, which other objects may refer to."""
    _sent().lock, _sent().forked_from = threading.RLock(), os.getppid()
    _sent().digests.update({cls: {} for cls in _sent().tokens})


def reduce_class(cls: type, ctx: PackContext) -> Reduced:
    if (found := functions.by_name(cls, module_of(cls), cls.__qualname__, ctx)) is not None:
        return found
    if cls in _BUILTIN:
        return names.load, ("types", _BUILTIN[cls])
    if python_pickling.is_native(cls):
        return NotImplemented

    token = token_of(cls)
    ctx.keep(cls)
    if ctx.route in (Route.PROCESS, Route.MESSAGE):
        _sent().in_messages.add(cls)
    if token[0] in _context.process.ancestors and (ctx.route.is_exchange or ctx.route is Route.MESSAGE):
        return _find_class, (token,)

    members = {name: v for name, v in vars(cls).items() if name not in INTERNALS and not _is_made_for(cls, v)}
    initial = {name: members.pop(name) for name in _INITIAL if name in members} | {"__qualname__": cls.__qualname__}
    if written := code_refs.annotations_of(cls):
        members["__annotations__"] = written
    annotated: list[Any] = []
    if module := sys.modules.get(module_of(cls)):
        annotated = ctx.program.needed(vars(module), code_refs.annotation_names(written), Use.POSSIBLE)
    # Methods go first: an attribute may hold instances, which need their `__hash__` and `__setstate__` to arrive.
    methods = {name: members.pop(name) for name, value in list(members.items()) if inspect.isroutine(value)}
    known = ctx.state(names.Names)
    makers = filter(None, (_hook_owner(cls.__mro__[1:]), type(cls)))
    imported = [maker for maker in makers if known.by_name(maker, module_of(maker), maker.__qualname__) is not None]
    first = functions.published(cls, ctx), annotated, Call(_set_members, cls, methods)
    state = (*first, methods | members, python_pickling.virtual_subclasses(cls), imported, token[0] == os.getpid())
    return filled(_make_class, (token, type(cls), cls.__name__, cls.__bases__, initial), _fill_class, state)


def _is_made_for(cls: type, member: object) -> bool:
    """Whether `member` is one that making the class, or setting a structure's `_fields_`, will make again."""
    if isinstance(member, (types.MemberDescriptorType, types.GetSetDescriptorType)):
        return member.__objclass__ is cls
    return type(member).__name__ == "CField"


def _native_metaclass(metaclass: type) -> Any:
    def is_native(base: type) -> bool:
        slot = vars(base).get("__setattr__", vars(base).get("__call__"))
        return issubclass(base, type) and (
            python_pickling.is_native(base) or isinstance(slot, types.WrapperDescriptorType)
        )

    return next(base for base in metaclass.__mro__ if base is abc.ABCMeta or is_native(base))


def _hook_owner(bases: tuple[type, ...]) -> type | None:
    return next((base for base in bases if isinstance(vars(base).get("__init_subclass__"), classmethod)), None)


@contextlib.contextmanager
def _without_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    """Silences `__init_subclass__`, whose keywords are not on record, for the classes that this thread makes."""
    thread = threading.get_ident()

    def muted(hook: Any) -> Any:
        return classmethod(lambda cls, **keywords: threading.get_ident() == thread or hook.__func__(cls, **keywords))

    owners = {owner: vars(owner)["__init_subclass__"] for base in bases if (owner := _hook_owner(base.__mro__))}
    try:
        for owner, hook in owners.items():
            _set(owner, "__init_subclass__", muted(hook))
        yield
    finally:
        for owner, hook in owners.items():
            _set(owner, "__init_subclass__", hook)


def _set(cls: type, name: str, value: object) -> None:
    _native_metaclass(type(cls)).__setattr__(cls, name, value)


def _make_class(token: Token, metaclass: type, name: str, bases: tuple[type, ...], members: dict[str, object]) -> type:
    with _sent().lock:
        if (cls := with_token(token)) is None:
            maker = _native_metaclass(metaclass)
            with _without_hooks(bases):
                cls = maker.__new__(metaclass, name, bases, dict(members))
            maker.__init__(cls, name, bases, members)
            _sent().classes[token], _sent().tokens[cls] = cls, token
            _sent().unfilled.add(cls)
    return cls


def _set_members(cls: type, members: dict[str, object]) -> None:
    if cls in _sent().unfilled:
        # A structure's layout is fixed by `_fields_`, once, from the attributes that it has by then.
        for name, value in sorted(members.items(), key=lambda member: member[0] == "_fields_"):
            if name not in vars(cls) or vars(cls)[name] is not value:
                _set(cls, name, value)


def _fill_class(cls: Any, state: tuple[Any, ...]) -> None:
    *_, members, virtual_subclasses, imported_makers, is_original = state
    if cls not in _sent().unfilled:
        if is_original and cls in _sent().digests:
            _update(cls, members)
        return
    _sent().digests[cls] = _digests(members)
    _set_members(cls, members)
    # An imported base or metaclass may keep a registry of classes, which did not cross. It gets to see the class
    # whole, and whatever it changes on the class is changed back.
    for maker in imported_makers:
        with contextlib.suppress(Exception):
            if maker is type(cls):
                maker.__init__(cls, cls.__name__, cls.__bases__, dict(vars(cls)))
            else:
                parameters = inspect.signature(hook := super(cls, cls).__init_subclass__).parameters.values()
                if all(each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters):
                    hook()
    _set_members(cls, members)
    for subclass in virtual_subclasses:
        abc.ABCMeta.register(cls, subclass)
    _sent().unfilled.discard(cls)


def _digests(members: dict[str, object]) -> dict[str, int | None]:
    """A method has none: it may bring globals of its own, and so is always replaced."""
    return {name: None if type(v) in variables.METHODS else digest.of(v) for name, v in members.items()}


def _update(cls: type, members: dict[str, object]) -> None:
    """Takes over what the class's own process has changed since it last sent it. What changed only here stays."""
    before, now = _sent().digests[cls], _digests(members)
    _sent().digests[cls] = now
    for name in (before.keys() - now.keys()) & vars(cls).keys():
        _native_metaclass(type(cls)).__delattr__(cls, name)
    for name, found in now.items():
        if (found is None or found != before.get(name)) and name != "_fields_":
            _set(cls, name, members[name])


def _find_class(token: Token) -> type:
    """The class that an ancestor sent. A sibling of the sender may not have met it, and asks."""
    cls = with_token(token)
    if cls is None and _context.process.parent is not None and token[0] in _context.process.ancestors:
        cls = _context.process.parent.ask(token[0], _find_class, (token,))
    if cls is None:
        raise LookupError(f"This object's class was defined in process {token[0]}, which cannot be asked for it.")
    return cls


@adapter("enum.Enum", in_forks=None)
def reduce_member(member: enum.Enum, ctx: PackContext) -> Reduced:
    """The members of a class that goes by value are among its attributes, so they cannot be looked up in it."""
    cls = type(member)
    if ctx.state(names.Names).by_name(cls, module_of(cls), cls.__qualname__) is not None:
        return NotImplemented
    mixin, name, value = python_pickling.enum_parts(member)
    arguments = () if mixin is object else None
    if hasattr(mixin, "__getnewargs__") and python_pickling.is_native(mixin):
        arguments = mixin.__getnewargs__(member)
    return filled(_make_member, (cls, name, value, arguments), _fill_member, vars(member))


def _make_member(cls: Any, name: str, value: object, arguments: tuple[object, ...] | None) -> object:
    if cls not in _sent().unfilled:
        return cls.__members__[name] if name in cls.__members__ else cls(value)
    mixin = next(base for base in cls.__mro__ if not issubclass(base, enum.Enum) and python_pickling.is_native(base))
    if arguments is None:
        arguments = () if mixin is object else value if isinstance(value, tuple) else (value,)
    member = mixin.__new__(cls, *arguments)
    python_pickling.name_enum_member(member, name, value)
    return member


def _fill_member(member: enum.Enum, attributes: dict[str, object]) -> None:
    if type(member) in _sent().unfilled:
        vars(member).update(attributes)
