"""`rebuildable`: instances that cross as the arguments of their constructor, and the attributes changed since.

An object that wraps a native handle cannot be copied, but its constructor can make a new handle. Running only the
constructor would lose what was assigned afterwards, and copying all attributes would overwrite the new handle with the
sender's address. So `recording` remembers the attributes as the constructor left them, and only those that differ now
are sent.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torchferry._adapters import recording
from torchferry._adapters._parts import is_instance, restore
from torchferry._adapters.per_process import per_process
from torchferry._adapters.recording import RecordedValue, members, record_of
from torchferry._adapters.trial import TrialPack
from torchferry._compat import raw_memory
from torchferry._compat.diagnosis import MODULE_TABLES
from torchferry._pickling import registry, unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, filled, identity
from torchferry._util import objects
from torchferry._util.walk import Walk

__all__ = ["per_process", "rebuildable"]

C = TypeVar("C", bound=type)


def rebuildable(cls: C) -> C:
    """Makes the instances of a class cross to a worker by running their constructor again there.

    ```python
    @torchferry.rebuildable
    class Buffer:
        def __init__(self, size):
            (malloc := ctypes.CDLL(None).malloc).restype = ctypes.POINTER(ctypes.c_char)
            self.size, self.memory = size, malloc(size)  # a pointer means nothing in another process


    torchferry.launch(lambda buffer: buffer.size, Buffer(64), nprocs=2)  # each rank allocates its own
    ```

    For someone else's class, call `torchferry.rebuildable(TheirClass)` before any instance is made.

    The constructor's arguments are recorded, and must be able to cross. Attributes that have changed since it ran cross
    too, apart from native handles. Changes to native state are lost. The record is not among `vars(obj)`, and is not
    saved with a pickle or a checkpoint: an instance that was loaded from one crosses as its pickle does. `copy.copy`
    and `copy.deepcopy` pass the record on.

    Args:
        cls: A class written in Python. Its subclasses become rebuildable too.

    Returns:
        The same class.

    Raises:
        TypeError: If `cls` is not a class, or is written in C. Use `per_process` for such a class.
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
    registry.register(cls, _RebuildReducer(cls))
    return cls


@dataclasses.dataclass(frozen=True)
class _RebuildReducer:
    cls: type

    def __reduce__(self) -> Reduced:
        """Makes the class rebuildable in the receiver too, which may have imported it afresh."""
        return _reducer_for, (self.cls,)

    def __call__(self, obj: object) -> Reduced:
        cls, record = type(obj), record_of(obj)
        if record is recording.UNPICKLED:  # its own pickle made it, and can make it again
            reduced: Any = obj.__reduce_ex__(5)
            make, arguments, *rest = reduced
            if not any(map(_has_address, Walk({"pickle": reduced}, members))):
                return _make_recorded, (self.cls, make, *arguments), *rest
        if record is None or record is recording.UNPICKLED:
            raise Refusal(
                "native-handle",
                f"This {cls.__name__} was made before its class became rebuildable, or without its constructor.",
                f"call `torchferry.rebuildable({cls.__name__})` first, and make the object with `{cls.__name__}(...)`",
            )
        args = [recorded.as_it_was() for recorded in record.args]
        kwargs = {name: recorded.as_it_was() for name, recorded in record.kwargs.items()}
        for_new = (args, kwargs) if inspect.isfunction(cls.__new__) else ([], {})
        plan = _RebuildPlan(self.cls, record.maker, args, kwargs)
        return filled(_new, (cls, *for_new), _rebuild, Rebuilding(obj, plan, record))


def _make_recorded(base: type, make: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Calls `make` once `base` is rebuildable. The receiver may have imported that class afresh."""
    rebuildable(base)
    return make(*args, **kwargs)


def _reducer_for(cls: type) -> _RebuildReducer:
    return _RebuildReducer(rebuildable(cls))


@dataclasses.dataclass
class _RebuildPlan:
    """What the receiver needs to rebuild one instance: the constructor's call, and the changes since."""

    base: type
    maker: Any
    args: list[object]
    kwargs: dict[str, object]
    before: dict[str, object] = dataclasses.field(default_factory=dict)
    #: Whether the arguments lead back to the object, and so are not whole until the payload is.
    in_cycle: bool = False
    changed: dict[str, object] = dataclasses.field(default_factory=dict)
    #: These are copied into the arrays that the constructor makes, whose addresses it may have given to native code.
    buffers: dict[str, Any] = dataclasses.field(default_factory=dict)
    deleted: list[str] = dataclasses.field(default_factory=list)

    def add_changes(self, now: dict[str, object], made: dict[str, RecordedValue], trial: TrialPack) -> list[str]:
        """Compares the attributes `now` with those that the constructor `made`, and adds the differences to the plan.

        Returns the names of the changed attributes that cannot be sent.
        """
        left = []
        self.deleted = [name for name in made if name not in now]
        for name, value in now.items():
            # Optimizers hold these very parameters, so the new constructor's must give way to them.
            if is_instance(value, "torch.nn", "Module", "Parameter") or (name in MODULE_TABLES and value):
                self.changed[name] = value
            elif name in made and made[name].still_is(value):
                if is_instance(value, "torch", "Tensor") or is_instance(value, "numpy", "ndarray"):
                    self.buffers[name] = value
            elif _has_address(value) or (name in made and not trial.crosses(value)):
                left.append(name)
            else:
                self.changed[name] = value
        return left

    def run(self, obj: object) -> None:
        rebuildable(self.base)
        restore(obj, self.before)
        self.maker.__init__(obj, *self.args, **self.kwargs)
        made = objects.attributes(obj)
        for name, value in self.buffers.items():
            _copy_into(obj, name, made.get(name), value)
        restore(obj, self.changed)
        for name in made.keys() & self.deleted:
            object.__delattr__(obj, name)


@dataclasses.dataclass
class Rebuilding:
    """Arrives as the finished plan.

    Finishing it needs the `PackContext`, which an adapter is given and a registered reducer is not.
    """

    obj: object
    plan: _RebuildPlan
    record: recording.Record


@registry.adapter(f"{__name__}.Rebuilding")
def reduce_rebuilding(rebuilding: Rebuilding, ctx: PackContext) -> Reduced:
    obj, record = rebuilding.obj, rebuilding.record
    plan = dataclasses.replace(rebuilding.plan, before=record.before, changed={}, buffers={})
    trial = TrialPack(obj, ctx)
    for value in (*plan.args, *plan.kwargs.values(), *plan.before.values()):
        trial.crosses(value)
    plan.in_cycle = trial.led_back
    left = plan.add_changes(objects.attributes(obj), record.after, trial)
    ctx.note(
        obj,
        "rebuilt",
        f"{type(obj).__name__}'s constructor runs again, so what has been done to its native state since is lost."
        + (f" These start as the constructor leaves them: {', '.join(left)}." if left else ""),
    )
    return identity, (plan,)


def _has_address(value: object) -> bool:
    """Whether `value` is an address in this process, or has one among its first members."""
    return any(map(raw_memory.may_be_address, members(value)[:64]))


def _copy_into(obj: object, name: str, own: Any, sent: Any) -> None:
    """Copies the array `sent` into the constructor's `own`. If that is not possible, `sent` replaces it."""
    if own is sent:
        return
    if type(own) is not type(sent) or (own.shape, own.dtype) != (sent.shape, sent.dtype):
        objects.put(obj, name, sent)
    elif is_instance(own, "torch", "Tensor"):
        if own.requires_grad or not own.is_contiguous():
            objects.put(obj, name, sent)
        else:
            own.copy_(sent)
    elif own.flags.writeable and not is_instance(own, "numpy", "memmap"):
        own[...] = sent


def _new(cls: Any, args: list[object], kwargs: dict[str, object]) -> object:
    return cls.__new__(cls, *args, **kwargs)


def _rebuild(obj: object, plan: _RebuildPlan) -> None:
    if plan.in_cycle:
        unpack_context.current().afterwards.append(functools.partial(plan.run, obj))
    else:
        plan.run(obj)
