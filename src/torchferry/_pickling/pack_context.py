"""What adapters see of a crossing in progress, and the few values that they build their answers from."""

import contextlib
import dataclasses
import enum
import os
from collections.abc import Callable
from typing import Any, TypeVar

from torchferry._pickling import unpack_context
from torchferry._pickling.arena import Arena
from torchferry._pickling.remote import RemoteRef

T = TypeVar("T")

#: What `__reduce__` may return, or `NotImplemented` to leave the object to its class.
Reduced = Any


class Route(enum.Enum):
    LAUNCH = "to the ranks of a launch"
    PROCESS = "to a worker of a drop-in"
    RESULT = "back from a rank"
    MESSAGE = "through a queue or a pipe"
    CALL = "to or from an object that was left at home"
    BYTES = "as self-contained bytes"
    GATHER = "to the other ranks"
    EXTERNAL_RESULT = "back from a rank under torchrun or srun"

    @property
    def phrase(self) -> str:
        """How a message ends "It cannot go ...". A result reads the same whatever started the ranks."""
        return (Route.RESULT if self.is_result else self).value

    @property
    def is_result(self) -> bool:
        """Whether the payload is what a rank returned. Only `RESULT` can hand anything over to the receiver."""
        return self in (Route.RESULT, Route.EXTERNAL_RESULT)

    @property
    def is_one_way(self) -> bool:
        """Whether the receiver has no connection to the sender, and so cannot use a proxy that the sender made."""
        return self.is_result or self is Route.GATHER

    @property
    def is_exchange(self) -> bool:
        """Whether it is a result, a gather or a remote call: values for a process that has its code and its device."""
        return self.is_one_way or self is Route.CALL

    @property
    def starts(self) -> bool:
        """Whether the receiver is a new child, which the sender outlives and which can make calls to it."""
        return self in (Route.LAUNCH, Route.PROCESS)

    @property
    def carries_descriptors(self) -> bool:
        return self in (Route.LAUNCH, Route.PROCESS, Route.RESULT)


class Refusal(Exception):
    """Raised by a reducer, to say why an object cannot cross and what the user should do.

    torchferry adds the object's path and reports it in `explain` and in `CrossingError`, so callers never catch this.

    Example:
        ```python
        def reduce_session(session):
            if session.in_transaction:
                raise torchferry.Refusal("connection", "It is in a transaction.", "call commit() first")
            return Session, (session.url,)


        torchferry.register(Session, reduce_session)
        ```

    Args:
        code: A short name for the kind of problem, for programs to test. It may be one of your own.
        reason: A whole sentence on why the object cannot cross.
        fix: What to do, as a phrase that follows "fix:".
    """

    __module__ = "torchferry"

    def __init__(self, code: str, reason: str, fix: str) -> None:
        super().__init__(code, reason, fix)
        self.code, self.reason, self.fix = code, reason, fix

    def __str__(self) -> str:
        return f"{self.reason} Fix: {self.fix}"


@dataclasses.dataclass(frozen=True)
class Note:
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


def filled(
    make: Callable[..., object], args: tuple[object, ...], fill: Callable[[Any, Any], object], state: object
) -> Reduced:
    """Reduces to `obj = make(*args); fill(obj, state)`. Unlike `args`, `state` may lead back to the object."""
    return make, args, state, None, None, fill


class PackContext:
    """The state of one `pack`. Until `commit`, nothing of the sender's may change."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.arena = Arena()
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
        self.inline_up_to = 0
        self._states: dict[object, Any] = {}
        self._kept: list[object] = []
        self._commits: list[Callable[[], object]] = []
        self._closing = contextlib.ExitStack()

    def state(self, factory: Callable[["PackContext"], T]) -> T:
        """The one result of `factory(self)` in this crossing: a place for what an adapter must remember."""
        if factory not in self._states:
            self._states[factory] = factory(self)
        state: T = self._states[factory]
        return state

    def note(self, obj: object, code: str, reason: str, fix: str = "") -> None:
        self.notes.append(Note(obj, code, reason, fix))

    def keep(self, obj: object) -> None:
        """Holds `obj` until the receivers have ended."""
        self._kept.append(obj)

    def held(self) -> list[object]:
        """What `keep` was given, for receivers that outlive the crossing."""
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
        for holder in (self._states, self._kept, self._commits, self.inherited):
            holder.clear()
