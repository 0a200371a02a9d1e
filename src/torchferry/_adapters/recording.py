"""Records how the instances of a class were constructed, for `rebuildable`.

A record may lead back to its instance, so a table of records would keep such an instance alive for ever. The instance
must own the record, without having it as an attribute. So its `__dict__` becomes a dictionary with a slot for the
record. Only where that is not possible does the record go in a table.
"""

import contextlib
import copy
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torchferry import _context
from torchferry._adapters._parts import do_nothing
from torchferry._pickling.pack_context import Reduced
from torchferry._util import objects

#: Marks the methods that this file has put on a class. An instance in a checkpoint that version 0.1 saved has it as an
#: attribute, and must still load.
_MARK = "_torchferry_record"
_CONTAINERS = (list, dict, set, bytearray)


class RecordedValue:
    """A value, with a shallow copy if it is a builtin container, which shows whether it was changed in place."""

    def __init__(self, value: object) -> None:
        self.value = value
        self.contents: Any = copy.copy(value) if isinstance(value, _CONTAINERS) else value

    def still_is(self, value: Any) -> bool:
        """Whether `value` is the recorded object, with the same members as then."""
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
    """How one instance was constructed."""

    #: The class whose constructor was called. It is a base class if the subclass's own constructor is not recorded.
    maker: Any
    args: list[RecordedValue]
    kwargs: dict[str, RecordedValue]
    #: The attributes before the constructor ran, and after it.
    before: dict[str, object]
    after: dict[str, RecordedValue] = dataclasses.field(default_factory=dict)


#: The record of an instance that came out of a pickle, which keeps no arguments.
UNPICKLED = Record(None, [], {}, {})


class _DictWithRecord(dict[str, Any]):
    __slots__ = ("record",)

    def __reduce__(self) -> Reduced:
        # A checkpoint must load without torchferry, whatever the arguments were.
        return dict, (), None, None, iter(self.items())


@dataclasses.dataclass
class _Recordings:
    #: The records of instances that have no `__dict__` of their own, by id.
    outside: dict[int, Record] = dataclasses.field(default_factory=dict)
    #: The ids of the instances that are being constructed.
    running: set[int] = dataclasses.field(default_factory=set)


def record(cls: type) -> None:
    """Starts to record `cls` and its subclasses. Raises `TypeError` for a class that cannot be changed."""
    if not _is_ours(vars(cls).get("__init_subclass__")):
        _follow_subclasses(cls)
        _wrap(cls, "__init__", _construct)
        _wrap(cls, "__setstate__", _set_state)
        _wrap_methods(cls)


def record_of(obj: object) -> Record | None:
    values = objects.namespace(obj)
    found: Record | None = getattr(values, "record", None) if type(values) is _DictWithRecord else None
    return found or _context.process.state(_Recordings).outside.get(id(obj), UNPICKLED if _MARK in values else None)


def _is_ours(member: Any) -> bool:
    return getattr(getattr(member, "__func__", member), _MARK, False)


def _follow_subclasses(cls: Any) -> None:
    original = vars(cls).get("__init_subclass__")

    def __init_subclass__(subclass: Any, /, **keywords: object) -> None:
        (original.__get__(None, subclass) if original else super(cls, subclass).__init_subclass__)(**keywords)
        _wrap_methods(subclass)

    setattr(__init_subclass__, _MARK, True)
    cls.__init_subclass__ = classmethod(__init_subclass__)


def _wrap_methods(cls: type) -> None:
    if "__init__" in vars(cls):  # given one, `dataclass` would not write its own
        _wrap(cls, "__init__", _construct)
    for name, around in _COPYING.items():
        if hasattr(cls, name) and not _is_ours(getattr(cls, name)):
            _wrap(cls, name, around)
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        _wrap_methods(subclass)


def _wrap(cls: Any, name: str, around: Callable[[Any, Any, functools.partial[Any]], object]) -> None:
    """Has each call of a method go to `around(obj, cls, call)`, where `call()` does what the method did."""
    original = vars(cls).get(name)
    if not _is_ours(original):

        @functools.wraps(getattr(cls, name, do_nothing))
        def method(self: object, /, *args: object, **kwargs: object) -> object:
            run = original.__get__(self, type(self)) if original else getattr(super(cls, self), name, do_nothing)
            return around(self, cls, functools.partial(run, *args, **kwargs))

        setattr(method, _MARK, True)
        setattr(cls, name, method)


def _construct(obj: object, maker: Any, call: functools.partial[Any]) -> None:
    """Runs a constructor, and records its arguments and the attributes that it leaves."""
    # The constructor of `object` would refuse the arguments that `__new__` took.
    run = do_nothing if getattr(maker.__init__, "__wrapped__", None) is object.__init__ else call
    running = _context.process.state(_Recordings).running
    if id(obj) in running:  # a subclass's constructor has called its base's
        run()
        return
    keywords = {name: RecordedValue(value) for name, value in call.keywords.items()}
    record = Record(maker, list(map(RecordedValue, call.args)), keywords, objects.attributes(obj))
    # This must come first, since the constructor may hand its `__dict__` to others, or start a thread that writes to
    # it.
    _make_room(obj)
    running.add(id(obj))
    try:
        run()
    finally:
        running.discard(id(obj))
    record.after = {name: RecordedValue(value) for name, value in objects.attributes(obj).items()}
    _attach(obj, record)


def _make_room(obj: object) -> None:
    """Exchanges the `__dict__` for one with a slot, unless something else holds it too and would lose sight of it."""
    # The two references are the object's and the argument.
    if type(objects.namespace(obj)) is dict and sys.getrefcount(objects.namespace(obj)) == 2:
        with contextlib.suppress(AttributeError, TypeError):  # some bases written in C do not allow it
            object.__setattr__(obj, "__dict__", _DictWithRecord(objects.namespace(obj)))


def _attach(obj: Any, record: Record | None) -> Any:
    """Makes `record` the record of `obj`, and returns `obj`."""
    if record is None or record is record_of(obj):
        return obj
    _make_room(obj)
    if type(values := objects.namespace(obj)) is _DictWithRecord:
        values.record = record  # type: ignore[attr-defined]
        return obj
    outside = _context.process.state(_Recordings).outside
    outside[id(obj)] = record
    if type(obj).__weakrefoffset__:
        weakref.finalize(obj, outside.pop, id(obj), None)
    else:
        _wrap(type(obj), "__del__", _delete)
    return obj


def _delete(obj: object, cls: type, call: functools.partial[Any]) -> None:
    _context.process.state(_Recordings).outside.pop(id(obj), None)
    call()


def _reduce(obj: object, cls: type, call: functools.partial[Any]) -> Reduced:
    """Wraps `__reduce_ex__`, so that `copy` passes the record on and pickle does not save it.

    `copy` calls the function that makes the empty instance, so a wrapper around that can attach the record. Pickle only
    looks at the function's name, and writes an opcode for `__newobj__`.
    """
    reduced, record = call(), record_of(obj)
    make = reduced[0]
    if record in (None, UNPICKLED) or getattr(make, "__name__", "") not in ("__newobj__", "__newobj_ex__"):
        return reduced
    make_copy = functools.wraps(make)(lambda *arguments: _attach(make(*arguments), record))
    return make_copy, *(dict(part) if type(part) is _DictWithRecord else part for part in reduced[1:])


def _copy(obj: object, cls: type, call: functools.partial[Any]) -> object:
    new = call()
    return _attach(new, record_of(obj)) if type(new) is type(obj) and record_of(new) in (None, UNPICKLED) else new


def _set_state(obj: object, cls: type, call: functools.partial[Any]) -> None:
    """Wraps `__setstate__`, so that the instance keeps its record, or is marked as coming from a pickle."""
    record = record_of(obj)  # `self.__dict__ = state` would lose it
    if call.func is do_nothing:
        objects.set_attributes(obj, *call.args)
    call()
    objects.namespace(obj).pop(_MARK, None)
    _attach(obj, record_of(obj) or record or UNPICKLED)


#: The methods through which a copy is made, each with the function that passes the record on.
_COPYING = {"__reduce_ex__": _reduce, "__copy__": _copy, "__deepcopy__": _copy, "__setstate__": _set_state}
