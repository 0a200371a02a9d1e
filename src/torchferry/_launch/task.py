"""What every rank does, whoever has started it."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from torchferry._pickling.pack_context import Reduced
from torchferry._writeback.links import Scope
from torchferry._writeback.snapshot import Snapshot
from torchferry._writeback.transfer import FinalState, Sender

Packed = TypeVar("Packed")


class Outcome(NamedTuple):
    """What a rank sends back. The state comes first, because the result may mention shards that it has."""

    state: FinalState
    result: Any

    def roots(self) -> dict[str, object]:
        return {"result": self.result}


class Task(abc.ABC):
    """A call, and the objects that it works on. `launch` and each integration have a subclass."""

    #: Which of the call's changes are written back to the caller's objects, if any.
    scope: Scope | None
    #: For a task that seeds the ranks. Ranks that are their own callers all take rank 0's.
    seed: int = 0

    @abc.abstractmethod
    def roots(self) -> Mapping[str, object]:
        """The objects, under the names that the user knows. The caller and the ranks must give the same names."""

    def set_up(self) -> None:  # noqa: B027
        """Makes the changes that a rank needs and the caller must not get."""

    @abc.abstractmethod
    def run(self) -> Any: ...

    def perform(self, snapshot: Snapshot | None, pack: Callable[[Outcome, dict[int, Reduced]], Packed]) -> Packed:
        """Runs the call, and packs its outcome with the given substitutes. Only rank 0 has a snapshot."""
        sender = Sender({} if self.scope is None else self.roots(), self.scope, snapshot)
        result = self.run()
        with sender.outgoing(result) as (state, substitutes):
            return pack(Outcome(state, result), substitutes)
