"""Says why an object cannot cross and how to mend it, in the user's own names."""

import dataclasses
import itertools
import re
import types
from collections.abc import Mapping
from typing import TypeVar

from torchferry._diagnosis import places
from torchferry._diagnosis.paths import Path, is_installed, is_raw, is_third_party
from torchferry._diagnosis.report import Entry
from torchferry._diagnosis.steps import KEY
from torchferry._pickling.lossy import LOSES_STATE, MAY_LOSE_STATE, NATIVE_REFUSAL
from torchferry._pickling.pack_context import Refusal, Route
from torchferry._pickling.registry import type_name

T = TypeVar("T")

_KINDS = {
    "_ctypes._Pointer": "ctypes pointer",
    "_ctypes.CFuncPtr": "ctypes function",
    "_cffi_backend._CDataBase": "cffi pointer",
    "builtins.type": "class",
    "builtins.async_generator": "async generator",
}
_CODES = {
    **{f"builtins.{name}": "generator" for name in ("generator", "coroutine", "async_generator", "frame", "traceback")},
    **{f"select.{name}": "connection" for name in ("epoll", "poll", "kqueue")},
    "_socket.socket": "connection",
    "_ssl._SSLSocket": "connection",
    "torch.distributed.distributed_c10d.ProcessGroup": "process-group",
}
_PICKLE_METHODS = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
#: No proxy is offered for these codes. It would block the one thread that serves it, or hide a mistake.
NEVER_PROXIED = frozenset({"too-deep", "fork-only", "process-group", "needs-descriptor", "notebook-magic"})
#: A forked worker can use objects with these codes. Connections, writers and threads are not among them, since the
#: workers would use one at the same time.
CURED_BY_A_FORK = frozenset(
    {"native-handle", "generator", "self-refused", "unsupported", "unsavable-script", "fork-only"}
    | {LOSES_STATE, MAY_LOSE_STATE}
)
_NAMED_CODE = (type, types.FunctionType, types.BuiltinFunctionType)
_SHORTEST_SECRET = 4
_LOOKED_AT = 10_000
_LONGEST_MESSAGE = 300


@dataclasses.dataclass(frozen=True)
class Culprit:
    """An object that cannot cross, with the error that packing it has raised."""

    obj: object
    error: Exception
    #: The object's path. If no expression gives the object, this is the path of its nearest holder that has one.
    path: Path

    @property
    def code(self) -> str:
        """The short name of the problem, such as "native-handle"."""
        if isinstance(self.error, Refusal):
            return self.error.code
        if code := by_class(_CODES, self.obj):
            return code
        if _failed_method(self.error):
            return "self-refused"
        return "native-handle" if is_raw(self.obj) or _has_native_state(self.obj, self.error) else "unsupported"

    @property
    def is_libraries_own(self) -> bool:
        """Whether the fault may lie in how a library builds its object, so that the fix must be for all of it."""
        return self.code in ("native-handle", "self-refused", "unsupported", LOSES_STATE, MAY_LOSE_STATE)

    @property
    def is_library_object(self) -> bool:
        """Whether the path leads to a whole object of a library, which each worker should build for itself."""
        value = self.path.value
        has_own_fix = isinstance(self.error, Refusal) and bool(self.error.fix) and value is self.obj
        is_whole = is_third_party(value) and not (is_raw(value) or self.path.must_cross())
        return self.is_libraries_own and is_whole and not has_own_fix

    @property
    def unit(self) -> Path | None:
        """The path of what a proxy should replace, or None if nothing can stay behind.

        For a handle, it is the owner.
        """
        if self.is_library_object:
            return self.path
        if self.code == "native-handle":
            return self.path.owner()
        return None if self.path.must_cross() else self.path.outermost()


def by_class(table: Mapping[str, T], obj: object) -> T | None:
    """Returns what `table` has under the name of the object's class, or of its nearest base."""
    return next(filter(None, map(table.get, map(type_name, type(obj).__mro__))), None)


def kind_of(obj: object) -> str:
    return by_class(_KINDS, obj) or type(obj).__name__


def _failed_method(error: Exception) -> str:
    """Returns the name of the pickling method that has raised `error`, or "" if it was not such a method."""
    names = (frame.f_code.co_name for frame, _ in places.foreign_frames(error))
    return next((name for name in names if name in _PICKLE_METHODS), "")


def _has_native_state(obj: object, error: Exception) -> bool:
    """Whether the refusal came from C: from `object`, which sees fields that it cannot read, or from an extension."""
    if issubclass(type(obj), _NAMED_CODE):
        return False
    in_python = any(frame.f_code.co_filename.endswith(".py") for frame, _ in places.foreign_frames(error))
    return isinstance(error, TypeError) and not in_python and bool(NATIVE_REFUSAL.search(str(error)))


def describe(culprit: Culprit, route: Route) -> Entry:
    """Returns the entry of a report for `culprit`, with a fix that suits its holder and the route."""
    obj, path, code = culprit.obj, culprit.path, culprit.code
    reason, fix = _diagnose(culprit)
    alternative, where = "", places.of_code(obj) or (places.of_error(culprit.error) if code == "self-refused" else "")
    unit = culprit.unit
    if code == "native-handle":
        belongs, where, rebuild = _native_advice(path, unit)
        reason += belongs
        if not fix or (is_raw(obj) and route.starts):
            fix = rebuild
    if code == LOSES_STATE or (culprit.is_library_object and route.starts):
        fix, where = _build_in_each(path), ""
    if route.is_result:
        if not isinstance(culprit.error, Refusal) or is_raw(obj):
            fix = "leave it out of the result, and return the plain data that you need from it"
    elif route.starts and unit is not None and code not in NEVER_PROXIED and "proxy" not in fix:
        alternative = f"{unit} = torchferry.proxy({unit})" if unit.step.settable else 'pass unsendable="proxy"'
    if path.value is not obj:
        reason = f"The {kind_of(obj)} that it holds cannot cross. {reason}"
    return entry_at(path, code, reason, fix, alternative, where)


def entry_at(path: Path, code: str, reason: str, fix: str, alternative: str = "", where: str = "") -> Entry:
    """Returns the entry for the object at `path`. If a function's variable brings that along, the entry says so."""
    for link, holder in itertools.pairwise(path.upwards()):
        if link.step.variable:
            name, defined = getattr(holder.value, "__name__", ""), places.of_code(holder.value)
            how = "captures the variable" if link.step.variable == "closure" else "uses the global"
            reason += f" It is sent because `{name}` ({defined}) {how} `{link.step.key}`."
            return Entry(str(path), code, kind_of(path.value), reason, fix, alternative, where or defined)
    return Entry(str(path), code, kind_of(path.value), reason, fix, alternative, where)


def _diagnose(culprit: Culprit) -> tuple[str, str]:
    """Returns the reason and the fix, as far as they follow from the object alone."""
    obj, error, code = culprit.obj, culprit.error, culprit.code
    name = type(obj).__name__
    if isinstance(error, Refusal):
        return error.reason, error.fix
    if code == "native-handle":
        raw = is_raw(obj)
        return "It is an address in this process." if raw else "Its state is in native code, out of Python's reach.", ""
    if code == "generator":
        reason = "It is code that is part of the way through running, which Python cannot copy."
        if type(obj) is types.GeneratorType:
            return reason, "send the function that makes it and call that in the worker, or send a list of its items"
        if type(obj) in (types.FrameType, types.TracebackType):
            return reason, "keep its text instead, from the `traceback` module"
        return reason, "send the function that makes it, and call that in the worker"
    if code == "connection":
        return "It is a connection that only one process can use.", "send the address, and connect in the worker"
    if code == "process-group":
        return "It joins this process to its peers.", "call torch.distributed.new_group in the worker"
    said = quoted(error, obj)
    register = f"say how it crosses, with torchferry.register({name}, reducer)"
    if code == "self-refused":
        method = _failed_method(error)
        return f"Its own `{method}` raised {said}", f"make `{name}.{method}` succeed, or {register}"
    if issubclass(type(obj), _NAMED_CODE):
        return f"It cannot be imported by its name: {said}", "send a Python function that looks it up in the worker"
    return f"Pickling it raised {said}", f"make it in the worker, or {register}"


def _build_in_each(path: Path) -> str:
    lazy = "torchferry.per_process(a_function_that_makes_it)"
    how = f"{path} = {lazy}" if path.step.settable else f"send {lazy} in its place"
    return f"{how}, so that each worker builds its own"


def _native_advice(handle: Path, owner: Path | None) -> tuple[str, str, str]:
    """Returns a sentence on the handle's owner, where its class is defined, and how each worker can build its own."""
    if owner is None or owner is handle:
        if is_raw(handle.value):
            return "", "", "make it in the worker, or keep it in a small class of its own with @torchferry.rebuildable"
        return "", "", _build_in_each(handle)
    cls = type(owner.value)
    where = places.of_code(cls)
    belongs = f" It belongs to `{cls.__name__}`{where and f' ({where})'}."
    if is_installed(cls):
        how = f"call torchferry.rebuildable({cls.__name__}) before you make one"
    else:
        how = f"put @torchferry.rebuildable on `{cls.__name__}`"
    return belongs, where, f"{how}, so that each worker builds its own"


def quoted(error: BaseException, obj: object) -> str:
    """Returns the error's type and message for a report, without the values that `obj` holds."""
    try:
        message = str(error)
    except Exception:
        message = ""
    return without_values(f"{type(error).__name__}: {message}" if message else type(error).__name__, obj)


def without_values(message: str, obj: object) -> str:
    """Returns `message` on one line, with `...` for each string and number that `obj` holds.

    A library's error may quote a password or a user's data, and reports end up in logs.
    """
    held = Path.root("", obj).downwards(lambda part: not issubclass(type(part), (type, types.ModuleType)))
    values = (step.value for _, step in held if step.shape != KEY)  # keys are names, and appear in paths anyway
    spellings = {spelling for value in itertools.islice(values, _LOOKED_AT) for spelling in _spellings(value)}
    kind, colon, text = message.partition(": ")
    for spelling in sorted(spellings, key=len, reverse=True):
        if len(spelling) >= _SHORTEST_SECRET and spelling in text:
            text = re.sub(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])", "...", text)
    text = " ".join(text.split())
    return kind + colon + (text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}...")


def _spellings(value: object) -> list[str]:
    if type(value) is str:
        return [value, repr(value[:1000])[1:-1]]
    if type(value) is bytes:
        return [value[:1000].decode(errors="replace"), repr(value[:1000])[2:-1]]
    return [repr(value)] if type(value) is float or (type(value) is int and value.bit_length() < 1000) else []
