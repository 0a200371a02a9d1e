"""Records how the instances of a class were constructed, for `rebuildable`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torchferry._pickling.pack_context import Reduced
from torchferry._util.objects import attribute_state

_RECORD = "_torchferry_record"
_CONTAINERS = (list, dict, set, bytearray)
#: The records of instances that have no `__dict__` to keep them in, by id.
_outside: dict[int, Record] = {}
#: The ids of the instances that are being constructed.
_running: set[int] = set()


def record(cls: type) -> None:
    """Starts to record `cls` and its subclasses. Raises `TypeError` for a class that cannot be changed."""
    if not _is_ours(vars(cls).get("__init_subclass__")):
        _follow_subclasses(cls)
        _record_constructors(cls)


def _is_ours(member: Any) -> bool:
    return getattr(getattr(member, "__func__", member), _RECORD, False)


def _follow_subclasses(cls: Any) -> None:
    original = vars(cls).get("__init_subclass__")

    def __init_subclass__(subclass: Any, /, **keywords: object) -> None:
        (original.__get__(None, subclass) if original else super(cls, subclass).__init_subclass__)(**keywords)
        if "__init__" in vars(subclass):  # given one, `dataclass` would not write its own
            _record_constructors(subclass)

    setattr(__init_subclass__, _RECORD, True)
    cls.__init_subclass__ = classmethod(__init_subclass__)


def _record_constructors(cls: Any) -> None:
    original = vars(cls).get("__init__")
    if not _is_ours(original):

        @functools.wraps(cls.__init__)
        def __init__(self: Any, /, *args: object, **kwargs: object) -> None:
            run = original.__get__(self, type(self)) if original else super(cls, self).__init__
            if original is None and cls.__init__.__wrapped__ is object.__init__:  # `__new__` took the arguments
                run = _do_nothing
            _construct(self, cls, run, args, kwargs)

        setattr(__init__, _RECORD, True)
        cls.__init__ = __init__
    for subclass in type.__subclasses__(cls):
        if "__init__" in vars(subclass):
            _record_constructors(subclass)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


class Seen:
    """A value, and what it held at the time if it is a builtin container."""

    def __init__(self, value: object) -> None:
        self.value = value
        self.contents: Any = copy.copy(value) if isinstance(value, _CONTAINERS) else value

    def still_is(self, value: Any) -> bool:
        if value is not self.value or value is self.contents:
            return value is self.value
        if isinstance(value, (set, bytearray)):
            return bool(value == self.contents)
        return list(map(id, members(value))) == list(map(id, members(self.contents)))

    def as_it_was(self) -> object:
        return self.value if self.still_is(self.value) else self.contents


def members(value: object) -> list[object]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, (list, tuple, set)) else [value]


@dataclasses.dataclass(eq=False)
class Record:
    #: The class whose constructor was called, which is a base where the subclass's own is not recorded.
    maker: Any
    args: list[Seen]
    kwargs: dict[str, Seen]
    #: The attributes before the constructor ran, and after it.
    before: dict[str, object]
    after: dict[str, Seen] = dataclasses.field(default_factory=dict)

    def __deepcopy__(self, memo: object) -> Record:
        return self

    def __reduce__(self) -> Reduced:
        return tuple, ()  # a checkpoint must load without torchferry, whatever the arguments were


def own_attributes(obj: object) -> dict[str, object]:
    values, slots = attribute_state(obj)
    return {name: value for name, value in ((values or {}) | slots).items() if name != _RECORD}


def record_of(obj: object) -> Record | None:
    values = attribute_state(obj)[0]
    record = _outside.get(id(obj)) if values is None else values.get(_RECORD)
    return record if isinstance(record, Record) else None


def _construct(obj: Any, maker: type, run: Callable[..., object], args: Any, kwargs: dict[str, object]) -> None:
    if id(obj) in _running:  # a subclass's constructor has called its base's
        run(*args, **kwargs)
        return
    record = Record(maker, list(map(Seen, args)), {name: Seen(v) for name, v in kwargs.items()}, own_attributes(obj))
    _running.add(id(obj))
    try:
        run(*args, **kwargs)
    finally:
        _running.discard(id(obj))
    record.after = {name: Seen(value) for name, value in own_attributes(obj).items()}
    if (values := attribute_state(obj)[0]) is not None:
        values[_RECORD] = record
        return
    _outside[id(obj)] = record
    if type(obj).__weakrefoffset__:
        weakref.finalize(obj, _outside.pop, id(obj), None)
    elif not _is_ours(getattr(type(obj), "__del__", None)):
        _forget_on_delete(type(obj))


def _forget_on_delete(cls: Any) -> None:
    original = getattr(cls, "__del__", _do_nothing)

    def __del__(self: object) -> None:
        _forget(self)
        original(self)

    setattr(__del__, _RECORD, True)
    cls.__del__ = __del__


def _forget(obj: object) -> None:
    _outside.pop(id(obj), None)
