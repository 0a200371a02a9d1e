"""What adapters see of a crossing in progress, and the few values that they build their answers from."""

import contextlib
import enum
import os
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from torchferry._pickling import unpack_context
from torchferry._pickling.arena import Arena
from torchferry._pickling.remote import RemoteRef
from torchferry._util.refusal import Refusal as Refusal

T = TypeVar("T")

#: What `__reduce__` may return, or `NotImplemented` to leave the object to its class.
Reduced = Any


class Route(enum.Enum):
    """Why a payload is made. A result reads the same in messages, whatever started the ranks."""

    LAUNCH = "to the ranks of a launch", "sent to the workers", "start", True
    PROCESS = "to a worker of a drop-in", "sent to the worker", "start", True
    RESULT = "back from a rank", "sent back from the worker", "result", True
    MESSAGE = "through a queue or a pipe", "sent through a queue or a pipe", "message", False
    CALL = "to or from an object that was left at home", "passed to or from a proxy", "call", False
    BYTES = "as self-contained bytes", "turned into bytes", "bytes", False
    GATHER = "to the other ranks", "sent to the other ranks", "gather", False
    #: From a rank under torchrun or srun.
    EXTERNAL_RESULT = "back from a rank", "sent back from the worker", "result", False

    def __init__(self, phrase: str, action: str, kind: str, carries_descriptors: bool) -> None:
        #: How a message ends "It cannot go ...", and how a report's headline ends "... cannot be ...".
        self.phrase, self.action = phrase, action
        self.carries_descriptors = carries_descriptors
        #: Whether the receiver is a new child, which the sender outlives and which can make calls to it.
        self.starts = kind == "start"
        #: Whether the payload is what a rank returned. Only `RESULT` can hand anything over to the receiver.
        self.is_result = kind == "result"
        #: Whether the receiver has no connection to the sender, and so cannot use a proxy that the sender made.
        self.is_one_way = kind in ("result", "gather")
        #: Whether the payload holds values for a process that has its code and its device.
        self.is_exchange = kind in ("result", "gather", "call")


class Note(NamedTuple):
    """An object that crosses, but not as an exact copy."""

    obj: object
    code: str
    reason: str
    fix: str = ""


class Call:
    """Arrives as `function(*args)`."""

    __slots__ = ("args", "function")

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> Reduced:
        return self.function, self.args


def identity(value: T) -> T:
    return value


def ignore(obj: object, state: object) -> None:
    """Does nothing. It is the setter of a state whose parts put themselves in place as they arrive."""


def filled(
    make: Callable[..., object], args: tuple[object, ...], fill: Callable[[Any, Any], object], state: object
) -> Reduced:
    """Reduces to `obj = make(*args); fill(obj, state)`. Unlike `args`, `state` may lead back to the object."""
    return make, args, state, None, None, fill


class Use(enum.IntEnum):
    """How sure it is that the receiver runs some code."""

    POSSIBLE = enum.auto()  #: It is only in a module or a class that is used.
    LIKELY = enum.auto()
    CERTAIN = enum.auto()  #: A global that it needs, and that cannot cross, is an error.


class ProgramState(Protocol):
    """What the pickler asks about the user's variables. `_state` answers, so that this package need not import it.

    The lists hold objects to pickle beside the code. Each puts one variable in place as it arrives.
    """

    def globals_for(self, function: types.FunctionType) -> object:
        """Returns what arrives as the module of a function that crosses by value."""

    def used_by(self, function: types.FunctionType) -> list[Any]:
        """Returns what to send with a function that crosses by value."""

    def used_inside(self, code: Any, module: str, qualname: str) -> list[Any]:
        """Returns what to send with a function or a class of the user's that crosses by name."""

    def checked_load(self, module: str, qualname: str) -> Call | None:
        """Returns how to look up such a function or class, if the receiver must make sure that it is the sender's."""

    def needed(self, values: dict[str, Any], used: Iterable[str], use: Use) -> list[Any]:
        """Returns what to send with code that uses these names among the globals `values`."""

    def offer_cache(self, cached: Any) -> bool:
        """Adds what an `lru_cache` holds to the optional values, if the receiver is to have that. Returns whether."""

    def reduce_module(self, module: types.ModuleType) -> Reduced: ...

    def edited_modules(self) -> list[object]:
        """Returns the modules that a new worker must not import from their files."""

    def offer_library_state(self) -> None:
        """Adds what the code finds in libraries without being handed it to the optional values."""

    def take_optional(self, *, all_code_is_known: bool = True) -> list[Any]:
        """Returns the next values that are sent only if they can cross."""


class PackContext:
    """The state of one `pack`. Until `commit`, nothing of the sender's may change."""

    def __init__(self, route: Route, program: Callable[["PackContext"], ProgramState] | None = None) -> None:
        self.route, self.make_program = route, program
        self.arena = Arena()
        #: The accelerators whose memory is in the arena, in order.
        self.source_devices: list[Any] = []
        #: For the id of each closure's cell, that cell and the empty one that crosses in its place.
        self.cells: dict[int, tuple[types.CellType, types.CellType]] = {}
        self.descriptors: list[int] = []
        #: What was packed, if it has descriptors. Its finalizers could otherwise close them before they are sent.
        self.owner: object = None
        self.notes: list[Note] = []
        #: Modules that the receiver will import.
        self.modules: set[str] = set()
        #: Reduced values that take the place of objects, by the object's id.
        self.substitutes: dict[int, Reduced] = {}
        #: Runs in the receiver before anything is unpacked. Plain `pickle` must be able to take these.
        self.prelude: dict[object, Call] = {}
        #: True once the payload holds something that only one process may unpack.
        self.single_use = False
        #: False while packing what the user did not pass, whose tensors a drop-in must not share.
        self.shares_tensors = route in (Route.PROCESS, Route.MESSAGE)
        #: True while packing a value that the receiver can do without.
        self.is_optional = False
        #: The objects that the receiver has already, by id, since it is to be a fork of this process.
        self.inherited: dict[int, object] = {}
        #: True if that fork is to inherit everything but the objects that belong to one process.
        self.inherits_all = False
        #: The optional values in the payload, and the keys of those that an earlier try has found not to cross.
        self.offered: dict[Any, object] = {}
        self.left_out: set[Any] = set()
        #: True if the only question is whether one value can cross. The variables of imported code then do not matter.
        self.is_trial = False
        self.inline_up_to = 0
        self._states: dict[object, Any] = {}
        self._kept: list[object] = []
        self._commits: list[Callable[[], object]] = []
        self._closing = contextlib.ExitStack()

    @property
    def program(self) -> ProgramState:
        assert self.make_program is not None
        return self.state(self.make_program)

    def state(self, factory: Callable[["PackContext"], T]) -> T:
        """The one result of `factory(self)` in this crossing: a place for what an adapter must remember."""
        if factory not in self._states:
            self._states[factory] = factory(self)
        return cast(T, self._states[factory])

    def note(self, obj: object, code: str, reason: str, fix: str = "") -> None:
        self.notes.append(Note(obj, code, reason, fix))

    def keep(self, obj: object) -> None:
        """Holds `obj` until the receivers have ended."""
        self._kept.append(obj)

    def held(self) -> list[object]:
        """Returns what `keep` was given, for receivers that outlive the crossing."""
        return self._kept.copy()

    def descriptor(self, fd: int, *, close: bool = False) -> Call:
        """Arrives as a descriptor for the same open file, which the receiver owns.

        `fd` must stay open until the payload is sent. With `close`, it is the crossing's to close.
        """
        if close:
            self._closing.callback(os.close, fd)
        if not self.route.carries_descriptors:
            raise Refusal(
                "needs-descriptor",
                f"It is an open file or channel, which cannot go {self.route.phrase}.",
                "pass it as an argument when the worker starts, or send its path and open it on the other side",
            )
        self.descriptors.append(fd)
        return Call(unpack_context.take_descriptor, len(self.descriptors) - 1)

    def leave(self, obj: object) -> RemoteRef:
        """Keeps `obj` in this process. Its `RemoteRef` crosses instead, and runs calls here."""
        self.keep(ref := RemoteRef(obj))
        return ref

    def on_commit(self, action: Callable[[], object]) -> None:
        """Puts off a change to the sender's objects, such as a flush, until the whole payload is known to cross."""
        self._commits.append(action)

    def commit(self) -> None:
        for action in self._commits:
            action()
        self._commits.clear()

    def close(self) -> None:
        self._closing.close()
        self.owner = None
        # These refer back to the crossing, and the cycle would hold the user's tensors until a collection.
        for holder in (self._states, self._kept, self._commits, self.cells, self.inherited, self.offered):
            holder.clear()
