"""A `Task` is one call as the ranks get it. It runs in the same way in a local rank and under torchrun.

A rank calls `set_up` and then `perform`, which runs the call under the checks and packs an `Outcome`. The caller writes
the outcomes back, and then calls `review`, which warns of what the checks have noticed.
"""

import abc
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torchferry import _context
from torchferry._checks import files, mistakes, report
from torchferry._checks.files import WrittenFile
from torchferry._checks.lost_changes import Finding, Guard
from torchferry._devices import accelerator
from torchferry._launch import stopper
from torchferry._launch.keep import kept
from torchferry._pickling.pack_context import Reduced
from torchferry._workers import late_imports
from torchferry._writeback.links import Scope
from torchferry._writeback.transfer import FinalState, Sender, Withheld

Packed = TypeVar("Packed")


class Observations(NamedTuple):
    """What a rank has noticed about the call. Plain `pickle` can take it."""

    changes: list[Finding]
    training: mistakes.TrainingRecord
    files: list[WrittenFile]
    imported: list[str]


class Outcome(NamedTuple):
    """What a rank sends back. The state comes first, because the result may mention shards that it has."""

    state: FinalState
    result: Any
    observations: Observations | None

    def roots(self) -> dict[str, object]:
        """Returns the task's objects under names that the user knows. They must be the same in the caller and ranks."""
        return {"result": self.result}


#: Packs an outcome with the given substitutes.
Packer = Callable[[Outcome, dict[int, Reduced]], Packed]


class Task(abc.ABC):
    """A call, and the objects that it works on. `launch` and each integration have a subclass."""

    #: Which of the call's changes are written back to the caller's objects, if any.
    scope: Scope | None = None
    #: The seed, if the task seeds the ranks. Under torchrun or `srun`, every rank takes that of rank 0.
    seed: int = 0
    #: What to say about changes that do not come back. With None, the ranks do not look for such changes.
    advice: report.Advice | None = None
    #: Whether the training loop is the user's own, and so may have the mistakes that a framework rules out.
    is_own_loop = False
    #: Whether the task will unpack its payload again. The rank then gives it the payload, as the attribute `payload`.
    unpacks_again = False

    def roots(self) -> Mapping[str, object]:
        """The objects, under the names that the user knows. The caller and the ranks must give the same names."""
        return {}

    def named_roots(self) -> Mapping[str, object]:
        """Returns the roots that an error or a warning may name."""
        return self.roots()

    def set_up(self) -> None:  # noqa: B027
        """Makes the changes that a rank needs and that must not be written back, such as moving a model to a GPU."""

    @abc.abstractmethod
    def run(self) -> Any: ...

    def to_send(self, result: object) -> object:
        """Returns what the caller is to get in place of `result`."""
        return result

    def sends_result(self) -> bool:
        """Returns whether this rank sends its whole result. Otherwise it sends only its shards of the result."""
        return True

    def end_after_failure(self) -> None:  # noqa: B027
        """Puts the objects in the state that the caller is to get, after `run` has raised."""

    def perform(self, sender: Sender, tracked: Container[int], pack: Packer[Packed]) -> Packed:
        """Runs the call, and packs its outcome.

        Args:
            tracked: The ids of the objects whose changes the write-back handles.
        """
        guard = self.advice and Guard(self.named_roots(), self.scope or Scope(), tracked, kept.ids_in_use())
        is_watched, imported = self.advice is not None, late_imports.watch()
        with mistakes.TrainingWatch(is_watched) as watch, files.FileWatch(is_watched) as written, stopper.here():
            result = self.run()
            # On a GPU the last collective may still be waiting for a peer, which would hang if this rank left now.
            accelerator.synchronize(_context.device())
        findings = guard.findings(result) if guard else []
        observations = Observations(findings, watch.record(), written.record(), imported())
        result = self.to_send(result)
        sent = result if self.sends_result() else None
        return sender.pack(
            result,
            lambda state, substitutes: pack(Outcome(state, sent, observations), substitutes),
            is_source=_context.rank() == 0,
        )

    def review(self, by_rank: Sequence[Observations], withheld: Withheld, *, in_place: bool = False) -> None:
        """In the caller, after the write-back: warns of what the ranks have noticed."""
        changes, training, written, _ = zip(*by_rank, strict=True)
        is_compared = self.scope is not None and self.scope.compares_ranks
        differing = report.differing(changes) if is_compared else []
        if self.scope is not None and self.scope.is_default:  # The default write-back has compared the weights itself.
            differing = [each for each in differing if not (each.is_weights or each.is_returned or any(withheld))]
        have_diverged = any(each.is_weights for each in differing)
        if mistakes.warn_of(training, is_own_loop=self.is_own_loop, is_one_model=have_diverged):
            differing = [each for each in differing if not (each.is_weights or each.path == each.owner)]
        files.warn_of(written)
        # Under torchrun the call has changed the caller's own objects. So a change is lost only if it was undone after
        # the call, and no write-back has repeated it.
        lost = report.lost(changes, are_tracked=in_place) if not in_place or self.scope is None else []
        if self.advice is not None:
            report.warn_of(lost, differing, withheld, changes, self.advice)
