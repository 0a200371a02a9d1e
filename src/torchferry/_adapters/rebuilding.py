"""`rebuildable`: instances that cross as the arguments of their constructor, and what has been done to them since."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from typing import Any, TypeVar

from torchferry._adapters import raw_memory, recording
from torchferry._adapters.per_process import per_process
from torchferry._adapters.recording import Seen, members, own_attributes, record_of
from torchferry._adapters.trial import Trial
from torchferry._pickling import registry, unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, filled, identity

__all__ = ["per_process", "rebuildable"]

C = TypeVar("C", bound=type)

#: Optimizers hold the very parameters that these do, so the new constructor's must give way to them.
_MODULE_STATE = ("_parameters", "_buffers", "_modules")


def rebuildable(cls: C) -> C:
    """Has instances of `cls`, and of its subclasses, cross by running their constructor again in the receiver.

    It is a class decorator, and can be called on someone else's class before the instances are made. Attributes that
    have changed since the constructor ran cross too, apart from native handles.
    """
    if not isinstance(cls, type):
        raise TypeError(
            f"rebuildable() takes a class, not an instance of {type(cls).__name__}: "
            f"call rebuildable({type(cls).__name__}) before making the instance"
        )
    try:
        recording.record(cls)
    except TypeError:
        raise TypeError(
            f"{cls.__name__} is written in C, so its constructor cannot be recorded: "
            f"use torchferry.per_process(lambda: {cls.__name__}(...))"
        ) from None
    registry.register(cls, _Reducer(cls))
    return cls


@dataclasses.dataclass(frozen=True)
class _Reducer:
    cls: type

    def __reduce__(self) -> Reduced:
        """A worker imports someone else's class afresh, and must record it too."""
        return _reducer_for, (self.cls,)

    def __call__(self, obj: object) -> Reduced:
        cls, record = type(obj), record_of(obj)
        if record is None:
            raise Refusal(
                "native-handle",
                f"This {cls.__name__} was made before its class became rebuildable, or without its constructor.",
                f"call `torchferry.rebuildable({cls.__name__})` first, and make the object with `{cls.__name__}(...)`",
            )
        args = [seen.as_it_was() for seen in record.args]
        kwargs = {name: seen.as_it_was() for name, seen in record.kwargs.items()}
        for_new = (args, kwargs) if inspect.isfunction(cls.__new__) else ([], {})
        return filled(
            _new, (cls, *for_new), _rebuild, Rebuilding(obj, _Plan(self.cls, record.maker, args, kwargs), record)
        )


def _reducer_for(cls: type) -> _Reducer:
    return _Reducer(rebuildable(cls))


@dataclasses.dataclass
class Rebuilding:
    """Arrives as the finished plan. Making that takes the crossing, which a registered reducer does not see."""

    obj: object
    plan: _Plan
    record: recording.Record


@registry.adapter(f"{__name__}.Rebuilding")
def reduce_rebuilding(rebuilding: Rebuilding, ctx: PackContext) -> Reduced:
    obj, record = rebuilding.obj, rebuilding.record
    plan = dataclasses.replace(rebuilding.plan, before=record.before, changed={}, buffers={})
    trial = Trial(obj, ctx)
    for value in (*plan.args, *plan.kwargs.values(), *plan.before.values()):
        trial.crosses(value)
    plan.in_cycle = trial.led_back
    left = plan.add_changes(own_attributes(obj), record.after, trial)
    ctx.note(
        obj,
        "rebuilt",
        f"{type(obj).__name__}'s constructor runs again, so what has been done to its native state since is lost."
        + (f" These start as the constructor leaves them: {', '.join(left)}." if left else ""),
    )
    return identity, (plan,)


@dataclasses.dataclass
class _Plan:
    base: type
    maker: Any
    args: list[object]
    kwargs: dict[str, object]
    before: dict[str, object] = dataclasses.field(default_factory=dict)
    #: Whether the arguments lead back to the object, and so are not whole until the payload is.
    in_cycle: bool = False
    changed: dict[str, object] = dataclasses.field(default_factory=dict)
    #: Copied into the new constructor's own arrays, whose addresses it may have given to native code.
    buffers: dict[str, Any] = dataclasses.field(default_factory=dict)
    deleted: list[str] = dataclasses.field(default_factory=list)

    def add_changes(self, now: dict[str, object], made: dict[str, Seen], trial: Trial) -> list[str]:
        """Returns the names of the changes that stay behind."""
        left = []
        self.deleted = [name for name in made if name not in now]
        for name, value in now.items():
            if _is_instance(value, "torch.nn", "Module", "Parameter") or (name in _MODULE_STATE and value):
                self.changed[name] = value
            elif name in made and made[name].still_is(value):
                if _is_instance(value, "torch", "Tensor") or _is_instance(value, "numpy", "ndarray"):
                    self.buffers[name] = value
            elif any(map(_is_address, members(value)[:64])) or (name in made and not trial.crosses(value)):
                left.append(name)
            else:
                self.changed[name] = value
        return left

    def run(self, obj: object) -> None:
        rebuildable(self.base)
        _set(obj, self.before)
        self.maker.__init__(obj, *self.args, **self.kwargs)
        made = own_attributes(obj)
        for name, value in self.buffers.items():
            _copy_into(obj, name, made.get(name), value)
        _set(obj, self.changed)
        for name in made.keys() & self.deleted:
            object.__delattr__(obj, name)


def _is_instance(value: object, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, name) for name in classes))


def _is_address(value: object) -> bool:
    """ctypes gives a `void *` to Python as a plain integer."""
    return type(value) is int and value % raw_memory.WORD == 0 and raw_memory.read(value, 1) is not None


def _copy_into(obj: object, name: str, own: Any, sent: Any) -> None:
    if own is sent:
        return
    if type(own) is not type(sent) or (own.shape, own.dtype) != (sent.shape, sent.dtype):
        _set(obj, {name: sent})
    elif _is_instance(own, "torch", "Tensor"):
        if own.requires_grad or not own.is_contiguous():
            _set(obj, {name: sent})
        else:
            own.copy_(sent)
    elif own.flags.writeable and not _is_instance(own, "numpy", "memmap"):
        own[...] = sent


def _set(obj: object, values: dict[str, object]) -> None:
    for name, value in values.items():
        slot = inspect.getattr_static(type(obj), name, None)
        if inspect.ismemberdescriptor(slot):
            slot.__set__(obj, value)
        else:
            object.__getattribute__(obj, "__dict__")[name] = value


def _new(cls: Any, args: list[object], kwargs: dict[str, object]) -> object:
    return cls.__new__(cls, *args, **kwargs)


def _rebuild(obj: object, plan: _Plan) -> None:
    if plan.in_cycle:
        unpack_context.current().afterwards.append(functools.partial(plan.run, obj))
    else:
        plan.run(obj)
