"""The write-back after a failure or Ctrl-C: which rank's state is that of the last whole step, and applying it."""

from collections.abc import Callable, Mapping

from torchferry._checks import report
from torchferry._launch import failures
from torchferry._launch.protocol import Standing
from torchferry._launch.task import Outcome, Packed, Task
from torchferry._pickling.pack_context import Reduced
from torchferry._writeback.links import Scope
from torchferry._writeback.transfer import FinalState, Receiver, Sender

_NOTHING = "Nothing was written back"


def choose_source(standings: Mapping[int, Standing], scope: Scope, error: BaseException) -> int | None:
    """Among the ranks that can still answer. A trainer's loggers and checkpoints are known only to rank 0."""
    usable = [rank for rank, each in standings.items() if each.is_sound and not (scope.everything and rank)]
    if not usable:
        failures.add_note(error, f"{_NOTHING}, because no rank that could send it had the last whole step.")
    return max(usable, key=lambda rank: (standings[rank].steps, not standings[rank].is_in_step, -rank), default=None)


def pack(task: Task, sender: Sender, is_source: bool, how: Callable[[Outcome, dict[int, Reduced]], Packed]) -> Packed:
    """In a rank."""
    task.end_after_failure()
    sender.end_unfinished_step()
    return sender.pack(None, lambda state, others: how(Outcome(state, None, None), others), is_source=is_source)


def apply(
    receiver: Receiver,
    unpack: Callable[[], Mapping[int, FinalState]],
    standings: Mapping[int, Standing],
    source: int,
    error: BaseException,
) -> None:
    """In the caller. Whatever goes wrong becomes a note, so that it does not hide `error`."""
    try:
        with receiver.receiving():
            states = dict(unpack())
        own = standings[source]
        if source not in states:
            failures.add_note(error, f"{_NOTHING}, because rank {source} could not send its state.")
            return
        if states[source].shards and any(standings[rank][:2] != own[:2] for rank in states):
            failures.add_note(error, f"{_NOTHING}, because the ranks' shards are from different steps.")
            return
        # Ranks that train together have stopped at different lines, and may differ for that reason alone.
        peers = () if any(each.is_synchronized for each in standings.values()) else standings
        withheld = receiver.finish([states.pop(source), *(states[rank] for rank in peers if rank in states)], [])
    except Exception as problem:
        failures.add_note(error, f"The write-back failed too. {type(problem).__name__}: {problem}")
    else:
        if own.is_in_step:
            failures.add_note(
                error, "This came in the middle of an optimizer's step, so some weights may have taken it."
            )
        for path, why in report.why_withheld(withheld, withheld.differing or ["The model"] * any(withheld)).items():
            failures.add_note(error, f"{path}: {why}")
