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
from torchferry._adapters._parts import State, Step, restore, run_steps
from torchferry._adapters.per_process import per_process
from torchferry._adapters.recording import RecordedValue, members, record_of
from torchferry._adapters.trial import TrialPack
from torchferry._compat import raw_memory
from torchferry._compat.diagnosis import MODULE_TABLES
from torchferry._graph import edges
from torchferry._pickling import registry, unpack_context
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal, filled, identity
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
        return _RebuildReducer, (Call(rebuildable, self.cls),)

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
        return filled(_new, (cls, *for_new), _rebuild, Rebuilding(obj, self.cls, record, args, kwargs))


def _make_recorded(base: type, make: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Calls `make` once `base` is rebuildable. The receiver may have imported that class afresh."""
    rebuildable(base)
    return make(*args, **kwargs)


@dataclasses.dataclass
class Rebuilding:
    """Arrives as the arguments of `_rebuild`: the steps that construct an instance, and repeat the changes to `obj`.

    Finding those changes needs the `PackContext`, which an adapter is given and a registered reducer is not.
    """

    obj: object
    base: type
    record: recording.Record
    args: list[object]
    kwargs: dict[str, object]


@registry.adapter(f"{__name__}.Rebuilding")
def reduce_rebuilding(rebuilding: Rebuilding, ctx: PackContext) -> Reduced:
    obj, record, args, kwargs = rebuilding.obj, rebuilding.record, rebuilding.args, rebuilding.kwargs
    trial = TrialPack(obj, ctx)
    for value in (*args, *kwargs.values(), *record.before.values()):
        trial.crosses(value)
    in_cycle = trial.led_back
    changes, left = _changes(objects.attributes(obj), record.after, trial)
    ctx.note(
        obj,
        "rebuilt",
        f"{type(obj).__name__}'s constructor runs again, so what has been done to its native state since is lost."
        + (f" These start as the constructor leaves them: {', '.join(left)}." if left else ""),
    )
    steps = (restore, record.before), (_construct, rebuilding.base, record.maker, args, kwargs), *changes
    return identity, ((steps, in_cycle),)


def _changes(now: State, made: dict[str, RecordedValue], trial: TrialPack) -> tuple[list[Step], list[str]]:
    """Compares the attributes `now` with those that the constructor `made`.

    Returns the steps that repeat the differences, and the names of the changed attributes that cannot be sent.
    """
    steps: list[Step] = [(edges.delete, name) for name in made if name not in now]
    left = []
    for name, value in now.items():
        # Optimizers hold these very parameters, so the new constructor's must give way to them.
        if objects.comes_from(value, "torch", "Module", "Parameter") or (name in MODULE_TABLES and value):
            steps.append((objects.put, name, value))
        elif name in made and made[name].still_is(value):
            if objects.comes_from(value, "torch", "Tensor") or objects.comes_from(value, "numpy", "ndarray"):
                steps.append((_copy_into, name, value))
        elif _has_address(value) or (name in made and not trial.crosses(value)):
            left.append(name)
        else:
            steps.append((objects.put, name, value))
    return steps, left


def _has_address(value: object) -> bool:
    """Whether `value` is an address in this process, or has one among its first members."""
    return any(map(raw_memory.may_be_address, members(value)[:64]))


def _construct(obj: object, base: type, maker: Any, args: list[object], kwargs: dict[str, object]) -> None:
    rebuildable(base)
    maker.__init__(obj, *args, **kwargs)


def _copy_into(obj: object, name: str, sent: Any) -> None:
    """Copies the array `sent` into the one that the constructor has made, whose address native code may have.

    If that is not possible, `sent` replaces it.
    """
    own: Any = objects.attributes(obj).get(name)
    if own is sent:
        return
    if type(own) is not type(sent) or (own.shape, own.dtype) != (sent.shape, sent.dtype):
        objects.put(obj, name, sent)
    elif objects.comes_from(own, "torch", "Tensor"):
        if own.requires_grad or not own.is_contiguous():
            objects.put(obj, name, sent)
        else:
            own.copy_(sent)
    elif own.flags.writeable and not objects.comes_from(own, "numpy", "memmap"):
        own[...] = sent


def _new(cls: Any, args: list[object], kwargs: dict[str, object]) -> object:
    return cls.__new__(cls, *args, **kwargs)


def _rebuild(obj: object, plan: tuple[list[Step], bool]) -> None:
    steps, in_cycle = plan
    if in_cycle:  # the arguments lead back to the object, and so are not whole until the payload is
        unpack_context.current().afterwards.append(functools.partial(run_steps, obj, steps))
    else:
        run_steps(obj, steps)
